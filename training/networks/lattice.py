"""Moving values among cells, patches and windows, on a grid with any number of axes.

Values on patches or tokens are (batch, *axes, feature). `periodic` has a flag for each axis.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def pad_axis(u: Tensor, dim: int, before: int, after: int, wraps: bool) -> Tensor:
    """Extend one dimension with values from its other end, or else with zeros."""
    if before == after == 0:
        return u
    if not wraps:
        return F.pad(u, (0, 0) * (u.ndim - 1 - dim) + (before, after))
    size = u.shape[dim]
    whole, rest = divmod(after, size)
    parts = [u.narrow(dim, size - before, before), *[u] * (1 + whole), u.narrow(dim, 0, rest)]
    return torch.cat([part for part in parts if part.shape[dim]], dim)


def convolve(
    u: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Sequence[tuple[int, int]],
    periodic: Sequence[bool],
) -> Tensor:
    """A convolution, depthwise if `weight` has one input, after each axis's `padding`."""
    for axis, (ends, wraps) in enumerate(zip(padding, periodic, strict=True)):
        u = pad_axis(u, 1 + axis, *ends, wraps)
    convolution = (F.conv1d, F.conv2d, F.conv3d)[len(periodic) - 1]
    groups = u.shape[-1] // weight.shape[1]
    return convolution(u.movedim(-1, 1), weight, bias, groups=groups).movedim(1, -1)


def split(u: Tensor, side: int) -> Tensor:
    """(batch, *axes, feature) to (batch, *blocks, *places in a block, feature)."""
    axes = u.ndim - 2
    u = u.reshape(len(u), *(n for size in u.shape[1:-1] for n in (size // side, side)), -1)
    return u.permute(0, *range(1, 2 * axes, 2), *range(2, 2 * axes + 1, 2), -1)


def join(u: Tensor) -> Tensor:
    """The inverse of `split`."""
    axes = u.ndim // 2 - 1
    pairs = [(1 + axis, 1 + axes + axis) for axis in range(axes)]
    sizes = [u.shape[blocks] * u.shape[places] for blocks, places in pairs]
    return u.permute(0, *(dim for pair in pairs for dim in pair), -1).reshape(len(u), *sizes, -1)


def to_patches(fields: Tensor, patch: int, periodic: Sequence[bool]) -> Tensor:
    """(batch, field, *grid) to (batch, *patches, field * cells in a patch)."""
    for axis, wraps in enumerate(periodic):
        fields = pad_axis(fields, 2 + axis, 0, -fields.shape[2 + axis] % patch, wraps)
    first_place = 1 + len(periodic)
    return split(fields.movedim(1, -1), patch).movedim(-1, first_place).flatten(first_place)


def to_cells(patches: Tensor, patch: int, grid: Sequence[int]) -> Tensor:
    """The inverse of `to_patches`."""
    blocks = patches.unflatten(-1, (-1, *[patch] * len(grid))).movedim(1 + len(grid), -1)
    return join(blocks).movedim(-1, 1)[tuple(slice(size) for size in (None, None, *grid))]


def to_windows(u: Tensor, side: int, shift: int, periodic: Sequence[bool]) -> Tensor:
    """(batch, *axes, feature) to (batch, window, slot, feature), with zeros in empty slots.

    Tokens first move `shift` places up each axis, and round it if it is periodic.
    """
    for dim, wraps in enumerate(periodic, 1):
        before = 0 if wraps else shift
        u = u.roll(shift, dim) if wraps and shift else u
        u = pad_axis(u, dim, before, -(before + u.shape[dim]) % side, wraps=False)
    return split(u, side).reshape(len(u), -1, side ** len(periodic), u.shape[-1])


def from_windows(
    windows: Tensor, side: int, shift: int, periodic: Sequence[bool], sizes: Sequence[int]
) -> Tensor:
    """The inverse of `to_windows`, for axes of these `sizes`."""
    starts = [0 if wraps else shift for wraps in periodic]
    counts = [math.ceil((start + size) / side) for start, size in zip(starts, sizes, strict=True)]
    u = join(windows.reshape(len(windows), *counts, *[side] * len(sizes), -1))
    for dim, (start, size, wraps) in enumerate(zip(starts, sizes, periodic, strict=True), 1):
        u = u.narrow(dim, start, size) if size < u.shape[dim] else u
        u = u.roll(-shift, dim) if wraps and shift else u
    return u
