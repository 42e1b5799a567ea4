"""The tail: from a trajectory's cache and a row's noise to that row's sample.

A row of the grid is a row of x, and a block takes TILE of its patches. There are two launches, as
a sample overwrites the noise that its neighbours read, and a conserved field needs its whole sum.
"""

import triton
import triton.language as tl

from export.kernels.compact import shape
from export.kernels.compact.lattice import cell_along, patch_at, position, to_lines
from export.kernels.shared.dense import bias_rows, matrix_rows
from export.kernels.shared.fragments import load_fragments
from export.kernels.shared.primitives import fold, release_next, wait_for_inputs

GROUP = tl.constexpr(shape.GROUP)


@triton.constexpr_function
def _chunk(plane_sums: int, planes: int) -> int:
    return min(triton.next_power_of_2(plane_sums), max(1024 // planes, 1))


@triton.jit
def perturb(
    x: tl.tensor,
    cache: tl.tensor,
    moves: tl.tensor,  # (row, patch, column): the gate times the mixed noise
    sums: tl.tensor,  # (row, part, plane, group), of the sample before its gains
    noise_weight: tl.tensor,
    weight: tl.tensor,
    frames: tl.tensor,
    samples: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Read the noise. If a field is conserved, each block also sums one part of the sample."""
    COLUMNS: tl.constexpr = SHAPE.columns
    PLANES: tl.constexpr = SHAPE.part_planes
    release_next(OVERLAP and EARLY)
    row, tile, part, place = _locate(SHAPE, TILE)
    x += row * frames * (SHAPE.channels * SHAPE.grid_x * SHAPE.grid_y)
    cache += row // samples * ((SHAPE.parts + 1) * SHAPE.patch_slots * COLUMNS) + place
    # Features are (noise, 3, 3). Neighbouring threads read neighbouring patches.
    features = tl.arange(0, SHAPE.noise_features)[:, None]
    i, j = position(tile * TILE + tl.arange(0, TILE)[None, :], SHAPE.patches, SHAPE.patches_y)
    i, j, exists = patch_at(i + features // 3 % 3 - 1, j + features % 3 - 1, SHAPE)
    x += features // 9 * SHAPE.patches + i * SHAPE.patches_y + j
    noise_weights = matrix_rows(noise_weight, 0, SHAPE.noise_features, COLUMNS)
    if SHAPE.conserves:
        weights = matrix_rows(weight, part * COLUMNS, COLUMNS, COLUMNS).T
    wait_for_inputs(OVERLAP)

    noise = tl.load(x, exists & (features < 9 * SHAPE.noise), 0.0)
    gate = load_fragments(cache + SHAPE.parts * SHAPE.patch_slots * COLUMNS, TILE, COLUMNS)
    if SHAPE.conserves:
        central = load_fragments(cache + part * SHAPE.patch_slots * COLUMNS, TILE, COLUMNS)
    move = (gate * tl.dot(noise.to(tl.float16).T, noise_weights)).to(tl.float16)
    if part == 0:
        tl.store(_moves(moves, row, place, SHAPE, TILE), move)
    if SHAPE.conserves:
        _, exists = _cells(tile, part, SHAPE, TILE)
        values = tl.where(exists, to_lines(tl.dot(move, weights, central), SHAPE.side), 0.0)
        values = values.reshape(
            PLANES, values.shape[0] // PLANES, TILE // GROUP, GROUP * SHAPE.side
        )
        values = values.permute(0, 2, 1, 3).reshape(
            PLANES * TILE // GROUP, COLUMNS // PLANES * GROUP
        )
        groups = tile * (TILE // GROUP) + tl.arange(0, TILE // GROUP)[None, :]
        planes = (row * SHAPE.parts + part) * PLANES + tl.arange(0, PLANES)[:, None]
        totals = fold(values, 1).reshape(PLANES, TILE // GROUP)
        tl.store(sums + planes * SHAPE.groups + groups, totals, groups < SHAPE.groups)


@triton.jit
def sample(
    x: tl.tensor,
    cache: tl.tensor,
    moves: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    gains: tl.tensor,  # for each output
    shares: tl.tensor,  # for each output: 1 / cells if its field is conserved, and else 0
    b: tl.tensor,
    frames: tl.tensor,
    samples: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Leave one part of b·v in x. The model has a single DDIM step, in which a is 0."""
    COLUMNS: tl.constexpr = SHAPE.columns
    LINES: tl.constexpr = COLUMNS // SHAPE.side
    release_next(OVERLAP and EARLY)
    row, tile, part, place = _locate(SHAPE, TILE)
    x += row * frames * (SHAPE.channels * SHAPE.grid_x * SHAPE.grid_y)
    cache += (row // samples * (SHAPE.parts + 1) + part) * (SHAPE.patch_slots * COLUMNS) + place
    cells, exists = _cells(tile, part, SHAPE, TILE)
    planes = (part * LINES + tl.arange(0, LINES)[:, None]) // SHAPE.side
    factors = bias_rows(gains + part * COLUMNS, TILE, COLUMNS) * -b
    if SHAPE.conserves:
        share = bias_rows(shares + part * COLUMNS, TILE, COLUMNS)
    weights = matrix_rows(weight, part * COLUMNS, COLUMNS, COLUMNS).T
    wait_for_inputs(OVERLAP)

    move = tl.load(_moves(moves, row, place, SHAPE, TILE))
    central = load_fragments(cache, TILE, COLUMNS)
    if SHAPE.conserves:
        sums += row * (SHAPE.parts * SHAPE.part_planes * SHAPE.groups)
        means = _totals(sums, part, SHAPE) * share
    values = tl.dot(move, weights, central)
    if SHAPE.conserves:
        values -= means
    values = to_lines(values * factors, SHAPE.side)
    tl.store(x + cells, values, exists & (planes < frames * SHAPE.channels))


@triton.jit
def _locate(SHAPE: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This block's row, tile and part, and where the tile starts in a (patch, column) matrix."""
    TILES: tl.constexpr = (SHAPE.patches + TILE - 1) // TILE
    tile, part = tl.program_id(0) % TILES, tl.program_id(0) // TILES
    return tl.program_id(1).to(tl.int64), tile, part, tile * (TILE * SHAPE.columns)


@triton.jit
def _moves(
    moves: tl.tensor, row: tl.tensor, place: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    offsets = tl.arange(0, TILE)[:, None] * SHAPE.columns + tl.arange(0, SHAPE.columns)[None, :]
    return moves + (row * (SHAPE.patch_slots * SHAPE.columns) + place) + offsets


@triton.jit
def _cells(
    tile: tl.tensor, part: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the values that `to_lines` gives lie in a row of x, and which are on the grid."""
    SIDE: tl.constexpr = SHAPE.side
    lines = part * (SHAPE.columns // SIDE) + tl.arange(0, SHAPE.columns // SIDE)[:, None]
    along = tl.arange(0, TILE * SIDE)[None, :]
    patches = tile * TILE + along // SIDE
    x, y = position(patches, SHAPE.patches, SHAPE.patches_y)
    x, exists_x = cell_along(x, lines % SIDE, SHAPE.grid_x, False, SHAPE)
    y, exists = cell_along(y, along % SIDE, SHAPE.grid_y, False, SHAPE)
    if SHAPE.patches % TILE:
        exists &= patches < SHAPE.patches
    return (lines // SIDE * SHAPE.grid_x + x) * SHAPE.grid_y + y, exists & exists_x


@triton.jit
def _totals(sums: tl.tensor, part: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """For each column of a part, the sum over its whole plane, in an order that no tile changes."""
    PLANES: tl.constexpr = SHAPE.part_planes
    COLUMNS: tl.constexpr = SHAPE.columns
    CHUNK: tl.constexpr = _chunk(SHAPE.plane_sums, PLANES)
    planes = part * COLUMNS // (SHAPE.side * SHAPE.side) + tl.arange(0, PLANES)[:, None]
    totals = tl.zeros((PLANES, CHUNK), tl.float32)
    for first in range(0, SHAPE.plane_sums, CHUNK):
        terms = first + tl.arange(0, CHUNK)[None, :]
        totals += tl.load(sums + planes * SHAPE.plane_sums + terms, terms < SHAPE.plane_sums, 0.0)
    return fold(totals, 1).broadcast_to(PLANES, COLUMNS // PLANES).reshape(1, COLUMNS)
