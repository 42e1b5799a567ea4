"""Compiling a Triton kernel ahead of time, which needs no GPU."""

import dataclasses
import functools
import hashlib
import importlib
import math
import os
import re
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager

from export.kernels import hazards
from export.kernels.archs import HOPPER, PORTABLE, SHARED_LIMITS
from runtime.errors import EngineError

# Every driver from CUDA 12.0 on reads this version. Triton would choose a newer one.
PTX_VERSION = 80
_TRITON_SETTINGS = threading.Lock()  # they belong to the whole process


class RegisterRace(EngineError):
    """The compiler made machine code whose result would depend on timing."""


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
        module, name = self.source.rsplit(".", 1)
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
        return _dump(self.cubin, "-sass")

    def usage(self) -> tuple[int, int]:
        """The registers of a thread, and the bytes that it spills."""
        report = dict(re.findall(r"(\w+):(\d+)", _dump(self.cubin, "-res-usage")))
        return int(report["REG"]), int(report["STACK"]) + int(report["LOCAL"])

    def excess(self, arch: str) -> float:
        """The bytes that a thread spills, or infinity if a block needs too much shared memory."""
        return math.inf if self.shared > SHARED_LIMITS[arch] else self.usage()[1]

    def image(self, arch: str) -> bytes:
        """What an engine stores, and the driver loads."""
        return self.ptx.encode() if arch == PORTABLE else self.cubin


def oldest_cuda() -> int:
    """The oldest major version of CUDA whose drivers load the machine code made here."""
    return int(triton.knobs.nvidia.ptxas.version.split(".")[0])


def compile_kernel(kernel: Kernel, arch: str) -> Compiled:
    """Compile for `arch`, such as "sm_90". Every pointer passed must be aligned to 16 bytes.

    Hopper has PTX of its own. All the others share that of sm_80.
    """
    code = _compile_with_triton(kernel, 90 if arch == HOPPER else 80)
    if arch == HOPPER and (races := hazards.find(code.sass())):
        raise RegisterRace(
            f"Triton {triton.__version__} compiled the kernel {kernel.source} for {arch} with a "
            f"race: {races[0]}"
        )
    if arch in ("sm_80", HOPPER, PORTABLE):
        return code
    return dataclasses.replace(code, cubin=_assemble(code, arch))


def _compile_with_triton(kernel: Kernel, capability: int) -> Compiled:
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
    with _TRITON_SETTINGS, triton.knobs.compilation.scope(), triton.knobs.nvidia.scope():
        # Line tables would put the paths of the exporting machine into the engine.
        triton.knobs.compilation.disable_line_info = True
        # Triton 3.9 would give Hopper to CUDA 13's assembler, whose code no CUDA 12 driver loads.
        triton.knobs.nvidia.ptxas_blackwell = triton.knobs.nvidia.ptxas.path
        result = triton.compile(
            ASTSource(function, signature, dict(sorted(constants.items())), aligned),
            GPUTarget("cuda", capability, 32),
            options,
        )
    facts = result.metadata
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise EngineError(f"the kernel {kernel.source} needs scratch memory, which no engine has")
    return Compiled(
        result.asm["cubin"], result.asm["ptx"], facts.name, 32 * facts.num_warps, facts.shared
    )


def _assemble(code: Compiled, arch: str) -> bytes:
    """The cubin for another architecture. It is kept in Triton's cache, as Triton's own are."""
    ptxas, flags = triton.knobs.nvidia.ptxas, ["--fmad=false", f"--gpu-name={arch}"]
    cache = get_cache_manager(
        hashlib.sha256(f"{ptxas.version}{flags}{code.ptx}".encode()).hexdigest()
    )
    if cached := cache.get_file(f"{code.symbol}.cubin"):
        return Path(cached).read_bytes()
    source = cache.put(code.ptx, f"{code.symbol}.ptx")
    with tempfile.NamedTemporaryFile() as file:
        done = _run(ptxas.path, *flags, source, "-o", file.name)
        if done.returncode:
            raise EngineError(
                f"ptxas {ptxas.version} cannot make code for {arch}. If your GPU is another, name "
                f"it with --arch. ptxas says: {done.stderr.strip()}"
            )
        cubin = Path(file.name).read_bytes()
    cache.put(cubin, f"{code.symbol}.cubin")
    return cubin


@functools.lru_cache(maxsize=256)
def _dump(cubin: bytes, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        done = _run(triton.knobs.nvidia.cuobjdump.path, flag, file.name)
    done.check_returncode()
    return done.stdout


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    # Not the process's own environment, which Triton's settings change from other threads.
    kept = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
    return subprocess.run(command, env=kept, capture_output=True, text=True)
