"""The launches and buffers of the paper's model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from triton import cdiv

from export.kernels.archs import HOPPER
from export.kernels.compiler import Kernel
from export.kernels.paper.shape import Shape
from export.kernels.program import Args, Json, Launch, PackedModel
from export.kernels.tiles import Settings, Tiles


@dataclass(frozen=True)
class PackedPaper(PackedModel[Shape]):
    fp16_buffers = ("buffer:qkv", "buffer:first_qkv", "buffer:attended", "buffer:cache")

    def buffers(self) -> Json:
        shape = self.shape
        token = 2 * shape.heads * shape.head_size  # one fp16 vector for each head
        table = {"per_level": 4 * shape.table}

        def sized(each: int, past: int, whole: int) -> Json:
            if shape.causal:
                return {"per_row": each * (whole - past), "per_trajectory": each * past}
            return {"per_row": each * whole}

        h = sized(4 * shape.width, shape.context_slots, shape.slots)
        qkv, attended = (sized(n * token, shape.context_tokens, shape.tokens) for n in (3, 1))
        sizes = {"table": table, "h": h, "qkv": qkv, "attended": attended}
        if shape.causal:
            # Later steps need the context's part of every block.
            cache = {"per_trajectory": qkv.pop("per_trajectory")}
            return sizes | {f"cache_{index}": cache for index in range(shape.depth)}
        # The first block has its own, where the context's part lasts.
        return sizes | {"first_h": h, "first_qkv": qkv}

    def launches(self, settings: Settings, arch: str) -> Iterator[Launch]:
        chain = _Chain(self, settings, overlap=arch == HOPPER)
        yield self._modulation()
        if not self.shape.causal:
            yield chain.embed("prepare")
        yield chain.embed("step")
        for index in range(self.shape.depth):
            yield chain.cached_attention(index) if self.shape.causal else chain.attention(index)
            yield chain.block(index)

    def min_frames(self, few: Settings) -> int:
        # Larger tiles would pad frames that one small tile holds. The context follows them.
        return few["block"].tokens // self.shape.frame_tokens + 1

    def _modulation(self) -> Launch:
        layers = _layers("level_in", "level_out", "modulation")
        args = ("levels", "buffer:table", "tensor:frequencies", *layers)
        kernel = self.kernel(
            "paper.modulation.modulation", args, Tiles(0, stages=1), SHAPE=self.shape
        )
        blocks = self.shape.table // self.shape.width
        return Launch("setup", "modulation", kernel, {"blocks": blocks}, args)


class _Chain:
    """A window's launches. Under the causal mask, the first step's take the context along."""

    def __init__(self, network: PackedPaper, settings: Settings, overlap: bool) -> None:
        self.network, self.settings, self.overlap = network, settings, overlap
        self.shape = network.shape

    def embed(self, phase: str) -> Launch:
        args = ("x", "context", self._h(0), "buffer:table", "tensor:embed", "tensor:embed_bias")
        return self._layer(
            "embed",
            (*args, "step", "steps", *self._qkv_args(0)),
            ("frames", "blocks", "samples"),
            context=self.shape.causal or phase == "prepare",
            phase=phase,
        )

    def attention(self, index: int) -> Launch:
        shape, tiles = self.shape, self.settings["attention"]
        first_query = shape.context_tokens if index == shape.depth - 1 else 0
        args = (self._qkv(index), "null", "null", "buffer:attended")
        kernel = self._attention_kernel(
            "attention", args, shape.tokens, FIRST_QUERY=first_query, ROTATE=False
        )
        grid = {"blocks": shape.heads * cdiv(shape.tokens - first_query, tiles.tokens)}
        return Launch("step", "attention_last" if first_query else "attention", kernel, grid, args)

    def cached_attention(self, index: int) -> Launch:
        shape, tiles = self.shape, self.settings["attention"]
        buffers = ("buffer:qkv", "buffer:attended", f"buffer:cache_{index}")
        args = (*buffers, "frames", "blocks", "samples")
        kernel = self._attention_kernel("cached_attention", args, shape.context_tokens)
        # The context's last block has nothing to give but the keys and values that enter it.
        grid = self._shared_grid(tiles, context=index < shape.depth - 1, each=shape.heads)
        return Launch("step", "cached_attention", kernel, grid, args)

    def block(self, index: int) -> Launch:
        args: Args = (
            *(self._h(index), "buffer:h", "buffer:attended", "buffer:table"),
            *(f"tensor:{index}.{name}" for name in ("projection", "up", "up_bias", "down")),
        )
        if index == self.shape.depth - 1:
            args += ("step", "x", *_layers("head"), "a", "b")
            return self._layer("head", args, ("frames", "blocks", "samples"), context=False)
        args += (index, "step", "steps", *self._qkv_args(index + 1))
        return self._layer("block", args, ("blocks", "samples"), context=True)

    def _layer(
        self, kind: str, args: Args, sizes: tuple[str, ...], context: bool, phase: str = "step"
    ) -> Launch:
        """A kernel of layers.py. Its last arguments, `sizes`, are constants under the full mask."""
        shape, tiles = self.shape, self.settings[kind]
        grid = self._shared_grid(tiles, context)
        constants: Json = {} if kind == "embed" else {"SLICE": tiles.slice, "PARK": tiles.park}
        if shape.causal:
            args += sizes
        else:
            blocks = grid["blocks_by_frames"][-1] if phase == "step" else 0
            grid = {"blocks": blocks + grid["context_blocks"]}
            known = {"frames": shape.future, "blocks": blocks, "samples": 1}
            constants |= {name: known[name] for name in sizes}
            constants |= {} if kind == "head" else {"cache": None}
        kernel = self.network.kernel(
            f"paper.layers.{kind}",
            args,
            tiles,
            SHAPE=shape,
            TILE=tiles.tokens,
            STAGES=tiles.stages,
            OVERLAP=self.overlap and phase == "step",
            **constants,
        )
        return Launch(phase, kind if phase == "step" else f"{kind}_context", kernel, grid, args)

    def _attention_kernel(
        self, function: str, args: Args, context_tokens: int, **constants: Any
    ) -> Kernel:
        shape, tiles = self.shape, self.settings["attention"]
        return self.network.kernel(
            f"paper.attention.{function}",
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

    def _shared_grid(self, tiles: Tiles, context: bool, each: int = 1) -> Json:
        """`each` blocks for every tile of 1 to F future frames, and of the context if asked."""
        shape = self.shape

        def blocks(frames: int) -> int:
            return each * cdiv(frames * shape.frame_tokens, tiles.tokens)

        return {
            "blocks_by_frames": [blocks(n) for n in range(1, shape.future + 1)],
            "context_blocks": blocks(shape.context) if context else 0,
        }

    def _h(self, index: int) -> str:
        """The stream that enters a block."""
        return "buffer:h" if index or self.shape.causal else "buffer:first_h"

    def _qkv(self, index: int) -> str:
        return "buffer:qkv" if index or self.shape.causal else "buffer:first_qkv"

    def _qkv_args(self, index: int) -> Args:
        """What makes a block's q, k and v, and where they go."""
        cache = (f"buffer:cache_{index}",) if self.shape.causal else ()
        return ("tensor:rotary", *_layers(f"{index}.qkv"), self._qkv(index), *cache)


def _layers(*names: str) -> tuple[str, ...]:
    return tuple(f"tensor:{name}{part}" for name in names for part in ("", "_bias"))
