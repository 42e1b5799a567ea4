"""Compiling a Triton kernel ahead of time, which needs no GPU."""

import importlib
import math
import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from runtime.errors import EngineError

# The most shared memory that one block can have, in bytes.
SHARED_LIMITS = {"sm_80": 163 * 1024, "sm_89": 99 * 1024, "sm_90": 227 * 1024}
ARCHS = tuple(SHARED_LIMITS)
# Drivers from CUDA 12.8 on read this version. Triton's own choice can be too new for CUDA 13.0.
PTX_VERSION = 87


@dataclass(frozen=True)
class Kernel:
    """A Triton function with everything fixed that its machine code depends on."""

    source: str  # "module.function", within this package
    types: tuple[str, ...]  # of the run-time arguments, such as "*fp16" or "i32"
    constants: dict[str, Any]
    warps: int = 4
    stages: int = 3
    registers: int | None = None  # a cap for each thread

    @property
    def function(self) -> Any:
        module, name = self.source.split(".")
        return getattr(importlib.import_module(f"{__package__}.{module}"), name)

    @property
    def variables(self) -> list[str]:
        """The names of the run-time arguments. Any that are left over keep their default, None."""
        names = [name for name in self.function.arg_names if name not in self.constants]
        return names[: len(self.types)]


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    symbol: str
    threads: int
    shared: int  # bytes of dynamic shared memory

    @property
    def parameters(self) -> list[str]:
        """The PTX type of each parameter: the kernel's own, then Triton's scratch pointers."""
        header = self.ptx[self.ptx.index(".entry") :]
        return re.findall(r"\.param \.(\w+)", header[: header.index(")")])

    def sass(self) -> str:
        return self._dump("-sass")

    def usage(self) -> tuple[int, int]:
        """The registers of a thread, and the bytes that it spills."""
        report = dict(re.findall(r"(\w+):(\d+)", self._dump("-res-usage")))
        return int(report["REG"]), int(report["STACK"]) + int(report["LOCAL"])

    def excess(self, arch: str) -> float:
        """The bytes that a thread spills, or infinity if a block needs too much shared memory."""
        return math.inf if self.shared > SHARED_LIMITS[arch] else self.usage()[1]

    def _dump(self, flag: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
            return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def archs_for(major: int, minor: int) -> list[str]:
    """Those whose cubins a GPU of this compute capability runs, the best last."""
    return [arch for arch in ARCHS if 10 * major <= int(arch[3:]) <= 10 * major + minor]


def compile_kernel(kernel: Kernel, arch: str) -> Compiled:
    """Compile for `arch`, such as "sm_90". Every pointer passed must be aligned to 16 bytes."""
    if triton.knobs.runtime.interpret:
        raise EngineError("Triton cannot compile while TRITON_INTERPRET is set; unset it")
    function = kernel.function
    signature = dict.fromkeys(function.arg_names, "constexpr")
    signature |= zip(kernel.variables, kernel.types, strict=True)
    constants = {name: kernel.constants.get(name) for name in signature.keys() - kernel.variables}
    types = signature.values()
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if kind[0] == "*"}
    options = {
        "num_warps": kernel.warps,
        "num_stages": kernel.stages,
        "maxnreg": kernel.registers,
        "enable_fp_fusion": False,  # only `tl.fma` fuses, so all tile sizes round alike
        "ptx_version": PTX_VERSION,
    }
    # Line tables would put the paths of the exporting machine into the engine.
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True
        result = triton.compile(
            ASTSource(function, signature, dict(sorted(constants.items())), aligned),
            GPUTarget("cuda", int(arch.removeprefix("sm_")), 32),
            options,
        )
    facts = result.metadata
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise EngineError(f"the kernel {kernel.source} needs scratch memory, which no engine has")
    return Compiled(
        result.asm["cubin"], result.asm["ptx"], facts.name, 32 * facts.num_warps, facts.shared
    )
