"""The order of launches, and its stored form, which docs/contributing/kernels.md describes."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch

from export.kernels.compact.shape import CompactShape
from export.kernels.compiler import Compiled, Kernel
from export.kernels.paper.shape import Shape
from export.kernels.tiles import Settings, Tiles

Json = dict[str, Any]
Args = tuple[str | int, ...]
Sizes = TypeVar("Sizes", Shape, CompactShape)

_POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32"}
_INTEGERS = dict.fromkeys(("step", "steps", "frames", "blocks", "samples"), "i32")
_FIXED_TYPES = {**_INTEGERS, "a": "fp32", "b": "fp32"}


@dataclass(frozen=True)
class Launch:
    phase: str  # "setup", "prepare" or "step"
    name: str  # launches with one name share their machine code
    kernel: Kernel
    grid: Json  # `blocks` or `blocks_by_frames`, and perhaps `context_blocks`
    args: Args


@dataclass(frozen=True)
class PackedModel(ABC, Generic[Sizes]):
    """A model ready for the kernels."""

    shape: Sizes
    tensors: dict[str, torch.Tensor]
    fp16_buffers: ClassVar[tuple[str, ...]]  # how their arguments start

    @abstractmethod
    def buffers(self) -> Json:
        """Bytes of scratch memory."""

    @abstractmethod
    def launches(self, settings: Settings, arch: str) -> Iterator[Launch]: ...

    def min_frames(self, few: Settings) -> int:
        """The fewest frames for which a causal model takes any other settings than `few`."""
        return 1

    def kernels(self, settings: Settings, kind: str, arch: str) -> list[Kernel]:
        """The distinct kernels that the settings for one kind of kernel govern."""
        launches = self.launches(settings, arch)
        found = {each.name: each.kernel for each in launches if each.kernel.source.endswith(kind)}
        return list(found.values())

    def target(
        self,
        variants: dict[int, Settings],
        arch: str,
        compile_kernel: Callable[[Kernel, str], Compiled] | None = None,
    ) -> tuple[Json, dict[str, bytes]]:
        """One of the program's `targets`, and its cubins. The interpreter needs none."""
        target: Json = {"kernels": {}, "variants": []}
        if self.shape.causal:
            target["causal"] = True
        cubins = {}
        known: dict[str, tuple[str, list[str]]] = {}
        for min_rows, settings in sorted(variants.items()):
            phases: Json = {"setup": [], "prepare": [], "step": []}
            launch: Launch
            for launch in self.launches(settings, arch):
                kernel = launch.kernel
                if repr(kernel) not in known:
                    name = launch.name if min_rows == 1 else f"{launch.name}_from_{min_rows}"
                    entry = target["kernels"][name] = _describe(kernel)
                    scratch: list[str] = []
                    if compile_kernel:
                        code = compile_kernel(kernel, arch)
                        cubins[f"{arch}/{name}"] = code.image(arch)
                        entry |= {"cubin": f"{arch}/{name}", "symbol": code.symbol}
                        entry |= {"threads": code.threads, "shared": code.shared}
                        scratch = ["null"] * (len(code.parameters) - len(launch.args))
                    known[repr(kernel)] = name, scratch
                name, scratch = known[repr(kernel)]
                phases[launch.phase].append(
                    {
                        "kernel": name,
                        **launch.grid,
                        "overlap": kernel.constants.get("OVERLAP", False),
                        "args": [*launch.args, *scratch],
                    }
                )
            target["setup"] = phases.pop("setup")
            variant = {"min_rows": min_rows, **phases}
            if self.shape.causal and min_rows > 1:
                variant["min_frames"] = self.min_frames(variants[1])
            target["variants"].append(variant)
        return target, cubins

    def kernel(self, source: str, args: Args, tiles: Tiles, **constants: Any) -> Kernel:
        types = tuple(map(self._type, args))
        return Kernel(source, types, constants, tiles.warps, tiles.stages, tiles.registers)

    def _type(self, arg: str | int) -> str:
        if isinstance(arg, int):
            return "i32"
        if arg.startswith("tensor:"):
            return _POINTERS[self.tensors[arg.removeprefix("tensor:")].dtype]
        return "*fp16" if arg.startswith(self.fp16_buffers) else _FIXED_TYPES.get(arg, "*fp32")


def kernel_of(entry: Json) -> Kernel:
    """The source, types and constants that a stored kernel was compiled from."""
    sizes = CompactShape if entry["source"].startswith("compact.") else Shape
    constants = {k: sizes(**v) if k == "SHAPE" else v for k, v in entry["constants"].items()}
    return Kernel(entry["source"], tuple(entry["types"]), constants)


def _describe(kernel: Kernel) -> Json:
    fields = dataclasses.asdict(kernel)
    return {key: fields[key] for key in ("source", "types", "constants")}
