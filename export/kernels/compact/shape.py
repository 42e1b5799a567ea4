"""A compact model's sizes as the kernels see them, padded to whole tensor-core tiles."""

from dataclasses import dataclass
from typing import Self

from triton import cdiv, next_power_of_2

from export.kernels.paper.shape import MAX_HEAD_SIZE, MAX_TILE, MAX_WIDTH, REMEDY, round_up
from export.kernels.shared.primitives import padded
from runtime.errors import EngineError
from training.networks.compact import has_ends
from training.networks.dit import Config

SLICE = 64  # the widest slice of a loop. Sums over features or hidden units are padded to it
GROUP = 16  # patches in one partial sum of a conserved field
# The most values of one matrix that a block holds in registers while it waits for its inputs.
MOST_AHEAD = 32768
MAX_PATCH = 32
MAX_NOISE = 28


@dataclass(frozen=True)
class CompactShape:
    """A compile-time argument. It has no properties, as Triton's cache sees only the fields."""

    grid_x: int
    grid_y: int
    wraps_x: bool
    wraps_y: bool
    has_ends: bool
    patch: int
    side: int  # of a patch, padded to a power of two
    patches_x: int
    patches_y: int
    patches: int
    patch_slots: int  # the patches, padded to whole tiles
    corners_x: int
    corners_y: int
    tokens: int
    given: int  # channels of the context
    channels: int
    context: int
    future: int
    features: int  # that a token reads from the context
    features_ahead: int
    width: int
    hidden: int
    hidden_ahead: int
    heads: int
    head_size: int
    window: int  # slots, padded to a power of two
    window_side: int
    windows_x: int  # under the shift that needs the most
    windows_y: int
    noise: int
    noise_features: int  # the noise of 3 × 3 patches
    # A patch's outputs are (frame, channel, side, side), in `parts` of `columns` each. A plane is
    # one channel of one frame.
    columns: int  # also the tail's width
    parts: int
    conserves: bool
    part_planes: int  # the planes that a part reaches
    groups: int
    plane_sums: int  # partial sums of one plane: one for each group and part
    causal: bool = True

    @classmethod
    def of(cls, config: Config) -> Self:
        _check(config)
        side, width = next_power_of_2(config.patch), max(padded(config.width), 32)
        given, columns = config.channels + config.inputs, max(padded(config.tail_width), 64)
        features = round_up(config.context * given * 4 * side**2, SLICE)
        hidden = round_up(config.mlp_ratio * config.width, SLICE)
        groups = cdiv(config.frame_tokens, GROUP)
        windows = [
            cdiv(count + (not wraps) * (config.attention_window // 2), config.attention_window)
            for count, wraps in zip(config.corners, config.periodic, strict=True)
        ]
        shape = cls(
            grid_x=config.grid[0],
            grid_y=config.grid[1],
            wraps_x=config.periodic[0],
            wraps_y=config.periodic[1],
            has_ends=has_ends(config, 0) or has_ends(config, 1),
            patch=config.patch,
            side=side,
            patches_x=config.patches[0],
            patches_y=config.patches[1],
            patches=config.frame_tokens,
            patch_slots=round_up(config.frame_tokens, MAX_TILE),
            corners_x=config.corners[0],
            corners_y=config.corners[1],
            tokens=config.tokens,
            given=given,
            channels=config.channels,
            context=config.context,
            future=config.future,
            features=features,
            features_ahead=_ahead(features, width),
            width=width,
            hidden=hidden,
            hidden_ahead=_ahead(hidden, width),
            heads=config.heads,
            head_size=padded(config.head_size),
            window=padded(config.attention_window**2),
            window_side=config.attention_window,
            windows_x=windows[0],
            windows_y=windows[1],
            noise=config.noise,
            noise_features=padded(9 * config.noise),
            columns=columns,
            parts=cdiv(config.future * config.channels * side**2, columns),
            conserves=bool(config.conserved),
            part_planes=cdiv(columns, side**2),
            groups=groups,
            plane_sums=groups * cdiv(side**2, columns),
        )
        # Only the offset from one row to the next has 64 bits.
        most = max(width, features, (shape.parts + 1) * columns)
        if round_up(shape.tokens, MAX_TILE) * most >= 2**31:
            raise EngineError(f"{config.tokens} tokens are too many for dit.kernels; {REMEDY}")
        return shape


def _ahead(size: int, width: int) -> int:
    return min(1 << (size.bit_length() - 1), MOST_AHEAD // width, 256)


def _check(config: Config) -> None:
    if len(config.grid) != 2:
        raise EngineError(f"dit.kernels takes 2-D grids, not {len(config.grid)}-D; {REMEDY}")
    limits = {
        "width": (config.width, MAX_WIDTH),
        "tail width": (config.tail_width, MAX_WIDTH),
        "patch size": (config.patch, MAX_PATCH),
        "noise": (config.noise, MAX_NOISE),
    }
    if config.attention_every:
        limits["head size"] = (config.head_size, MAX_HEAD_SIZE)
        limits["attention window"] = (config.attention_window, int(MAX_TILE**0.5))
    for name, (value, most) in limits.items():
        if value > most:
            raise EngineError(f"dit.kernels takes a {name} up to {most}, not {value}; {REMEDY}")
