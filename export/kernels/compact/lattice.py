"""Where a tile's tokens and patches lie, and who their neighbours are. Both count along y first."""

import triton
import triton.language as tl


@triton.jit
def position(
    items: tl.tensor, COUNT: tl.constexpr, ALONG_Y: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """x and y. A ragged tile repeats the last item, so that its loads need no mask."""
    items = tl.minimum(items, COUNT - 1).to(tl.uint32)
    return (items // ALONG_Y).to(tl.int32), (items % ALONG_Y).to(tl.int32)


@triton.jit
def wrap(index: tl.tensor, SIZE: tl.constexpr, WRAPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """An index from -1 to SIZE, brought round a periodic axis, and whether it exists."""
    if WRAPS:
        index = tl.where(index < 0, SIZE - 1, tl.where(index >= SIZE, 0, index))
        exists = tl.full(index.shape, True, tl.int1)
    else:
        exists = (index >= 0) & (index < SIZE)
    return index, exists


@triton.jit
def token_at(x: tl.tensor, y: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    x, exists_x = wrap(x, SHAPE.corners_x, SHAPE.wraps_x)
    y, exists_y = wrap(y, SHAPE.corners_y, SHAPE.wraps_y)
    return x * SHAPE.corners_y + y, exists_x & exists_y


@triton.jit
def patch_at(
    x: tl.tensor, y: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    x, exists_x = wrap(x, SHAPE.patches_x, SHAPE.wraps_x)
    y, exists_y = wrap(y, SHAPE.patches_y, SHAPE.wraps_y)
    return x, y, exists_x & exists_y


@triton.jit
def cell_along(
    patch: tl.tensor,
    within: tl.tensor,
    CELLS: tl.constexpr,
    WRAPS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A cell of a padded patch along one axis, and whether it exists."""
    cell = patch * SHAPE.patch + within
    exists = tl.full(cell.shape, True, tl.int1)
    if SHAPE.side > SHAPE.patch:
        exists &= within < SHAPE.patch
    if CELLS % SHAPE.patch:
        if WRAPS:
            cell %= CELLS
        else:
            exists &= cell < CELLS
    return cell, exists


@triton.jit
def to_lines(tile: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """(patch, line and cell) to (line, patch and cell), in which a row runs along the grid's y."""
    PATCHES: tl.constexpr = tile.shape[0]
    LINES: tl.constexpr = tile.shape[1] // SIDE
    return tile.reshape(PATCHES, LINES, SIDE).permute(1, 0, 2).reshape(LINES, PATCHES * SIDE)
