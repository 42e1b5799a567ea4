"""A model's sizes as the kernels see them, padded to whole tensor-core tiles."""

from dataclasses import dataclass
from typing import Self

from export.kernels.shared.primitives import padded
from runtime.errors import EngineError
from training.networks.dit import Config

# A token's whole residual vector stays in the registers of four threads.
MAX_WIDTH = 256
MAX_HEAD_SIZE = 128
# The largest tile of tokens, and the largest slice of the MLP.
MAX_TILE = 128
PATCH_SLICE = 32
REMEDY = "export dit.onnx or dit.plan for this model"


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Shape:
    """A compile-time argument. It has no properties, as Triton's cache sees only the fields."""

    grid_x: int
    grid_y: int
    channels: int
    patch: int
    patches_y: int
    patch_size: int
    patch_slice: int  # elements of a patch in one product
    context: int
    future: int
    frame_tokens: int
    context_tokens: int
    tokens: int
    # Slots are tokens with the context and the future each padded to whole tiles. No tile then
    # mixes two noise levels, and none needs a mask on the residual stream.
    context_slots: int
    slots: int
    causal: bool
    depth: int
    heads: int
    true_width: int
    width: int
    head_size: int
    hidden: int
    table: int  # values for each level: 8 vectors a block, then the head's 2 and the bypass

    @classmethod
    def of(cls, config: Config) -> Self:
        if config.width > MAX_WIDTH or config.head_size > MAX_HEAD_SIZE:
            raise EngineError(
                f"dit.kernels takes widths up to {MAX_WIDTH} and head sizes up to {MAX_HEAD_SIZE}, "
                f"not {config.width} and {config.head_size}; {REMEDY}"
            )
        width = padded(config.width)
        context_tokens = config.context * config.frame_tokens
        context_slots = round_up(context_tokens, MAX_TILE)
        shape = cls(
            grid_x=config.grid[0],
            grid_y=config.grid[1],
            channels=config.channels,
            patch=config.patch,
            patches_y=config.patches[1],
            patch_size=config.patch_size,
            patch_slice=min(padded(config.patch_size), PATCH_SLICE),
            context=config.context,
            future=config.future,
            frame_tokens=config.frame_tokens,
            context_tokens=context_tokens,
            tokens=config.tokens,
            context_slots=context_slots,
            slots=context_slots + round_up(config.tokens - context_tokens, MAX_TILE),
            causal=config.mask == "causal",
            depth=config.depth,
            heads=config.heads,
            true_width=config.width,
            width=width,
            head_size=padded(config.head_size),
            hidden=round_up(config.mlp_ratio * config.width, MAX_TILE),
            table=(8 * config.depth + 3) * width,
        )
        # Only the offset from one row to the next has 64 bits.
        if shape.slots * max(width, 3 * shape.heads * shape.head_size, shape.patch_size) >= 2**31:
            raise EngineError(f"{config.tokens} tokens are too many for dit.kernels; {REMEDY}")
        return shape
