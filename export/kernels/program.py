"""The order of launches, and its stored form, which docs/kernels.md describes."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from triton import cdiv

from export.kernels.compiler import Compiled, Kernel
from export.kernels.shape import Shape
from export.kernels.tiles import Settings, Tiles

Json = dict[str, Any]

_POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32"}
_INTEGERS = dict.fromkeys(("step", "steps", "frames", "samples"), "i32")
_FIXED_TYPES = {**_INTEGERS, "a": "fp32", "b": "fp32"}
_FP16_BUFFERS = ("buffer:qkv", "buffer:first_qkv", "buffer:attended", "buffer:cache")


@dataclass(frozen=True)
class Launch:
    phase: str  # "setup", "prepare" or "step"
    name: str  # launches with one name share their machine code
    kernel: Kernel
    blocks: int | list[int]  # a list has the blocks for 1 to F frames
    args: tuple[str | int, ...]


@dataclass(frozen=True)
class Network:
    """A model ready for the kernels. `tensors` comes from `weights.pack`."""

    shape: Shape
    tensors: dict[str, torch.Tensor]

    def buffers(self) -> Json:
        """Bytes of scratch memory."""
        shape = self.shape
        token = 2 * shape.heads * shape.head_size  # one fp16 vector for each head
        # A causal model's context and future take turns in these.
        held = shape.part(max(shape.context, shape.future)) if shape.causal else shape
        sizes = {
            "table": {"per_level": 4 * shape.table},
            "h": {"per_row": 4 * held.slots * shape.width},
            "qkv": {"per_row": 3 * token * held.tokens},
            "attended": {"per_row": token * held.tokens},
        }
        if shape.causal:
            cache = {"per_trajectory": 3 * token * shape.context_tokens}
            return sizes | {f"cache_{index}": cache for index in range(shape.depth)}
        # The first block has its own, where the context's part lasts.
        return sizes | {"first_h": sizes["h"], "first_qkv": sizes["qkv"]}

    def launches(self, settings: Settings, arch: str) -> Iterator[Launch]:
        shape = self.shape
        prepare, step = (_Chain(self, settings, arch, phase) for phase in ("prepare", "step"))
        yield self._modulation()
        yield prepare.embed()
        # The context's last block has nothing to give but the keys and values that enter it.
        for index in range(shape.depth - 1 if shape.causal else 0):
            yield prepare.attention(index)
            yield prepare.block(index)
        yield step.embed()
        for index in range(shape.depth):
            yield step.cached_attention(index) if shape.causal else step.attention(index)
            yield step.block(index)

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
            for launch in self.launches(settings, arch):
                kernel = launch.kernel
                if repr(kernel) not in known:
                    name = launch.name if min_rows == 1 else f"{launch.name}_from_{min_rows}"
                    entry = target["kernels"][name] = _describe(kernel)
                    scratch = []
                    if compile_kernel:
                        code = compile_kernel(kernel, arch)
                        cubins[f"{arch}/{name}"] = code.cubin
                        entry |= {"cubin": f"{arch}/{name}", "symbol": code.symbol}
                        entry |= {"threads": code.threads, "shared": code.shared}
                        scratch = ["null"] * (len(code.parameters) - len(launch.args))
                    known[repr(kernel)] = name, scratch
                name, scratch = known[repr(kernel)]
                size = "blocks" if isinstance(launch.blocks, int) else "blocks_by_frames"
                phases[launch.phase].append(
                    {
                        "kernel": name,
                        size: launch.blocks,
                        "overlap": kernel.constants.get("OVERLAP", False),
                        "args": [*launch.args, *scratch],
                    }
                )
            target["setup"] = phases.pop("setup")
            variant = {"min_rows": min_rows, **phases}
            if self.shape.causal and min_rows > 1:
                # Larger tiles would only add padding to frames that one small tile holds.
                variant["min_frames"] = variants[1]["block"].tokens // self.shape.frame_tokens + 1
            target["variants"].append(variant)
        return target, cubins

    def _modulation(self) -> Launch:
        layers = _layers("level_in", "level_out", "modulation")
        args = ("levels", "buffer:table", "tensor:frequencies", *layers)
        kernel = self.kernel("modulation.modulation", args, Tiles(0, stages=1), SHAPE=self.shape)
        blocks = self.shape.table // self.shape.width
        return Launch("setup", "modulation", kernel, blocks, args)

    def kernel(
        self, source: str, args: tuple[str | int, ...], tiles: Tiles, **constants: Any
    ) -> Kernel:
        types = tuple(map(self._type, args))
        return Kernel(source, types, constants, tiles.warps, tiles.stages, tiles.registers)

    def _type(self, arg: str | int) -> str:
        if isinstance(arg, int):
            return "i32"
        if arg.startswith("tensor:"):
            return _POINTERS[self.tensors[arg.removeprefix("tensor:")].dtype]
        return "*fp16" if arg.startswith(_FP16_BUFFERS) else _FIXED_TYPES.get(arg, "*fp32")


class _Chain:
    """The launches of one phase. Under the causal mask each phase has only its own tokens."""

    def __init__(self, network: Network, settings: Settings, arch: str, phase: str) -> None:
        self.network, self.settings, self.phase = network, settings, phase
        self.overlap, self.future = arch == "sm_90", phase == "step"
        whole = self.whole = network.shape
        self.frames = whole.future if self.future else whole.context
        self.shape = whole.part(self.frames) if whole.causal else whole
        self.level = "step" if self.future else "steps"
        self.caching = whole.causal and not self.future
        self.count = ("frames",) if whole.causal and self.future else ()
        self.prefix = "context." if self.caching else ""  # of tensors' and kernels' names

    def embed(self) -> Launch:
        frames, tiles = "x" if self.future else "context", self.settings["embed"]
        args = (
            *(frames, self._h(0), self._qkv(0), "buffer:table", f"tensor:{self.prefix}rotary"),
            *("tensor:embed", f"tensor:{self.prefix}embed_bias", *_layers("0.qkv"), self.level),
            *self.count,
        )
        kernel = self.network.kernel(
            "layers.embed",
            args,
            tiles,
            SHAPE=self.shape,
            FUTURE=self.future or self.caching,
            TILE=tiles.tokens,
            STAGES=tiles.stages,
            OVERLAP=self.overlap and self.future,  # the context comes from a kernel of the core
        )
        return Launch(self.phase, f"embed_{frames}", kernel, self._blocks(tiles), args)

    def attention(self, index: int) -> Launch:
        shape, tiles = self.shape, self.settings["attention"]
        first_query = shape.context_tokens if index == shape.depth - 1 else 0
        args = (self._qkv(index), "null", "null", "buffer:attended")
        kernel = self._attention_kernel(
            "attention", args, shape.tokens, FIRST_QUERY=first_query, ROTATE=False
        )
        blocks = shape.heads * cdiv(shape.tokens - first_query, tiles.tokens)
        name = "attention_last" if first_query else f"{self.prefix}attention"
        return Launch(self.phase, name, kernel, blocks, args)

    def cached_attention(self, index: int) -> Launch:
        args = ("buffer:qkv", f"buffer:cache_{index}", "buffer:attended", "frames", "samples")
        kernel = self._attention_kernel("cached_attention", args, self.whole.context_tokens)
        blocks = self._blocks(self.settings["attention"], self.shape.heads)
        return Launch(self.phase, "cached_attention", kernel, blocks, args)

    def block(self, index: int) -> Launch:
        shape = self.shape
        name = "head" if index == shape.depth - 1 else "block"
        tiles = self.settings[name]
        args: tuple[str | int, ...] = (
            *(self._h(index), "buffer:h", "buffer:attended", "buffer:table"),
            *(f"tensor:{index}.{name}" for name in ("projection", "up", "up_bias", "down")),
        )
        blocks = self._blocks(tiles)
        if name == "head":
            args += ("step", "x", *_layers("head"), "a", "b", *self.count)
        else:
            args += (index, self.level, "steps", self._qkv(index + 1))
            args += (f"tensor:{self.prefix}rotary", *_layers(f"{index + 1}.qkv"))
            if isinstance(blocks, int):
                blocks += cdiv(shape.context_tokens, tiles.tokens)
        kernel = self.network.kernel(
            f"layers.{name}",
            args,
            tiles,
            SHAPE=shape,
            TILE=tiles.tokens,
            SLICE=tiles.slice,
            PARK=tiles.park,
            STAGES=tiles.stages,
            OVERLAP=self.overlap,
        )
        return Launch(self.phase, self.prefix + name, kernel, blocks, args)

    def _attention_kernel(
        self, function: str, args: tuple[str, ...], context_tokens: int, **constants: Any
    ) -> Kernel:
        shape, tiles = self.shape, self.settings["attention"]
        return self.network.kernel(
            f"attention.{function}",
            args,
            tiles,
            TOKENS=shape.tokens,
            HEADS=shape.heads,
            HEAD_SIZE=shape.head_size,
            CONTEXT_TOKENS=context_tokens,
            FRAME_TOKENS=shape.frame_tokens,
            TILE=tiles.tokens,
            KEY_TILE=tiles.slice,
            PARK=tiles.park,
            OVERLAP=self.overlap,
            **constants,
        )

    def _blocks(self, tiles: Tiles, each: int = 1) -> int | list[int]:
        """`each` for every tile of this phase's frames. A causal step may stop short of them."""
        tokens = self.shape.frame_tokens
        counts = [each * cdiv(n * tokens, tiles.tokens) for n in range(1, self.frames + 1)]
        return counts if self.count else counts[-1]

    def _h(self, index: int) -> str:
        """The stream that enters a block."""
        return "buffer:h" if index or self.whole.causal else "buffer:first_h"

    def _qkv(self, index: int) -> str:
        if self.caching:
            return f"buffer:cache_{index}"
        return "buffer:qkv" if index or self.whole.causal else "buffer:first_qkv"


def kernel_of(entry: Json) -> Kernel:
    """The source, types and constants that a stored kernel was compiled from."""
    constants = {k: Shape(**v) if k == "SHAPE" else v for k, v in entry["constants"].items()}
    return Kernel(entry["source"], tuple(entry["types"]), constants)


def _describe(kernel: Kernel) -> Json:
    fields = dataclasses.asdict(kernel)
    return {key: fields[key] for key in ("source", "types", "constants")}


def _layers(*names: str) -> tuple[str, ...]:
    return tuple(f"tensor:{name}{part}" for name in names for part in ("", "_bias"))
