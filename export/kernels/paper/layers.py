"""All that the network does to each token alone: before, between and after the attentions.

A block of threads takes TILE tokens of one row through several layers without leaving registers.
`h` is the float32 residual stream in fragment order, `width` values a slot. `qkv`, `cache` and
`attended` are as `attention.py` describes them, and `weights.py` gives the layout of the weights.
x holds `frames` frames a row, and `tile_places.py` explains `blocks` and `samples`. Under the full
mask these three are constants, and `cache` is None.
"""

import triton
import triton.language as tl

from export.kernels.paper.tile_places import locate, origin, qkv_origins
from export.kernels.shared.dense import add_mlp, linear, matrix_rows
from export.kernels.shared.fragments import load_fragments, store_fragments
from export.kernels.shared.primitives import (
    NORM_EPS,
    QUERY_LENGTH,
    rotate,
    row_sums,
    split_pairs,
    square_sums,
    wait_for_inputs,
)


@triton.jit
def embed(
    x: tl.tensor,
    past: tl.tensor,  # the contexts' frames
    h: tl.tensor,
    table: tl.tensor,
    weight: tl.tensor,
    slot_bias: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    rotary: tl.tensor,
    qkv_weight: tl.tensor,
    qkv_bias: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    frames: tl.tensor,
    blocks: tl.tensor,
    samples: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Cut frames into patches, embed them, and make the first block's q, k and v."""
    context, row, future, tile = locate(blocks, samples)
    slot, tokens, inside = _tile(tile, future, SHAPE, TILE)
    count = tl.where(future, frames, SHAPE.context)
    source = _frames(tl.where(future, x, past), tl.where(future, row, context), count, SHAPE)
    table += tl.where(future, step, steps).to(tl.int64) * SHAPE.table
    h += (origin(context, row, SHAPE.context_slots, SHAPE.slots) + slot) * SHAPE.width
    qkv = _own_qkv(qkv, cache, context, row, future, SHAPE)
    wait_for_inputs(OVERLAP)
    norm = _load_affine(table, 0, SHAPE)
    stream = load_fragments(slot_bias + slot * SHAPE.width, TILE, SHAPE.width)
    # Not pipelined: on Hopper the next slice would overwrite registers that a product still reads.
    for first in tl.range(0, SHAPE.patch_size, SHAPE.patch_slice, num_stages=1):
        pixels, exists = _pixels(source, count, tile, first, SHAPE, TILE)
        patches = tl.load(pixels, exists, 0.0).to(tl.float16)
        stream = tl.dot(patches, matrix_rows(weight, first, SHAPE.patch_slice, SHAPE.width), stream)
    store_fragments(h, stream)
    normed = _modulate(stream, norm, SHAPE)
    _store_qkv(qkv, normed, slot, tokens, inside, rotary, qkv_weight, qkv_bias, SHAPE, STAGES)


@triton.jit
def block(
    h_in: tl.tensor,
    h_out: tl.tensor,
    attended: tl.tensor,
    table: tl.tensor,
    projection: tl.tensor,
    up: tl.tensor,
    up_bias: tl.tensor,
    down: tl.tensor,
    index: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    rotary: tl.tensor,
    qkv_weight: tl.tensor,
    qkv_bias: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    samples: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    SLICE: tl.constexpr,
    PARK: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Finish block `index` after its attention, and make the next block's q, k and v."""
    context, row, future, tile = locate(blocks, samples)
    slot, tokens, inside = _tile(tile, future, SHAPE, TILE)
    table += tl.where(future, step, steps).to(tl.int64) * SHAPE.table + index * (8 * SHAPE.width)
    place = (origin(context, row, SHAPE.context_slots, SHAPE.slots) + slot) * SHAPE.width
    h_in, h_out = h_in + place, h_out + place
    first_token = origin(context, row, SHAPE.context_tokens, SHAPE.tokens)
    attended += (first_token + tokens) * (SHAPE.heads * SHAPE.head_size)
    qkv = _own_qkv(qkv, cache, context, row, future, SHAPE)
    wait_for_inputs(OVERLAP)
    norm = _load_affine(table, 4, SHAPE)
    stream = _finish_block(
        h_in,
        h_out,
        attended,
        inside,
        table,
        projection,
        up,
        up_bias,
        down,
        SHAPE,
        SLICE,
        PARK,
        STAGES,
    )
    store_fragments(h_out, stream)
    normed = _modulate(stream, norm, SHAPE)
    _store_qkv(qkv, normed, slot, tokens, inside, rotary, qkv_weight, qkv_bias, SHAPE, STAGES)


@triton.jit
def head(
    h_in: tl.tensor,
    h_out: tl.tensor,
    attended: tl.tensor,
    table: tl.tensor,
    projection: tl.tensor,
    up: tl.tensor,
    up_bias: tl.tensor,
    down: tl.tensor,
    step: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    frames: tl.tensor,
    blocks: tl.tensor,
    samples: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    SLICE: tl.constexpr,
    PARK: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Finish the last block for the future frames, predict v, and leave a·x + b·v in x."""
    context, row, _, tile = locate(blocks, samples)
    slot, tokens, inside = _tile(tile, True, SHAPE, TILE)
    table += step.to(tl.int64) * SHAPE.table + (SHAPE.depth - 1) * 8 * SHAPE.width
    place = (origin(context, row, SHAPE.context_slots, SHAPE.slots) + slot) * SHAPE.width
    h_in, h_out = h_in + place, h_out + place
    if SHAPE.causal:
        first_token = origin(context, row, SHAPE.context_tokens, SHAPE.tokens)
    else:  # the last attention left no room for the context
        first_token = row * (SHAPE.tokens - SHAPE.context_tokens) - SHAPE.context_tokens
    attended += (first_token + tokens) * (SHAPE.heads * SHAPE.head_size)
    x = _frames(x, row, frames, SHAPE)
    wait_for_inputs(OVERLAP)
    norm = _load_affine(table, 4, SHAPE)
    stream = _finish_block(
        h_in,
        h_out,
        attended,
        inside,
        table,
        projection,
        up,
        up_bias,
        down,
        SHAPE,
        SLICE,
        PARK,
        STAGES,
    )
    normed = _modulate(stream, norm, SHAPE)
    bypass = tl.load(table + 10 * SHAPE.width)
    for first in range(0, SHAPE.patch_size, SHAPE.patch_slice):
        v = linear(normed, weight, bias, first, SHAPE.patch_slice)
        pixels, exists = _pixels(x, frames, tile, first, SHAPE, TILE)
        tl.store(pixels, tl.fma(a + b * bypass, tl.load(pixels, exists, 0.0), b * v), exists)


@triton.jit
def _finish_block(
    h_in: tl.tensor,
    h_out: tl.tensor,
    attended: tl.tensor,
    inside: tl.tensor,
    table: tl.tensor,
    projection: tl.tensor,
    up: tl.tensor,
    up_bias: tl.tensor,
    down: tl.tensor,
    SHAPE: tl.constexpr,
    SLICE: tl.constexpr,  # hidden units in one product
    PARK: tl.constexpr,  # whether the stream waits in h_out during the MLP, to free its registers
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Add the gated projection of `attended` and the gated MLP to a tile of the stream."""
    TILE: tl.constexpr = attended.shape[0]
    WIDTH: tl.constexpr = SHAPE.width
    attention_gate = _load_affine(table, 1, SHAPE)
    norm = _load_affine(table, 2, SHAPE)
    mlp_gate = _load_affine(table, 3, SHAPE)
    if not PARK:
        stream = load_fragments(h_in, TILE, WIDTH)
    change = tl.zeros((TILE, WIDTH), tl.float32)
    for first in range(0, SHAPE.heads * SHAPE.head_size, SHAPE.head_size):
        dims = first + tl.arange(0, SHAPE.head_size)
        values = tl.load(attended[:, None] + dims[None, :], inside[:, None], 0.0)
        change = tl.dot(values, matrix_rows(projection, first, SHAPE.head_size, WIDTH), change)
    if PARK:
        stream = load_fragments(h_in, TILE, WIDTH)
    stream += _affine(change, attention_gate)
    if PARK:
        store_fragments(h_out, stream)

    normed = _modulate(stream, norm, SHAPE)
    change = tl.zeros((TILE, WIDTH), tl.float32)
    change = add_mlp(change, normed, up, up_bias, down, 0, SHAPE.hidden, SLICE, STAGES)
    if PARK:
        tl.debug_barrier()
        stream = load_fragments(h_out, TILE, WIDTH)
    return stream + _affine(change, mlp_gate)


@triton.jit
def _own_qkv(
    qkv: tl.tensor,
    cache: tl.tensor,
    context: tl.tensor,
    row: tl.tensor,
    future: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Where this block counts its tokens' q, k and v from."""
    STRIDE: tl.constexpr = 3 * SHAPE.heads * SHAPE.head_size
    if cache is None:
        own = qkv + row * (SHAPE.tokens * STRIDE)
    else:
        PAST: tl.constexpr = SHAPE.context_tokens
        own, _ = qkv_origins(qkv, cache, context, row, future, PAST, SHAPE.tokens, STRIDE)
    return own


@triton.jit
def _store_qkv(
    qkv: tl.tensor,
    normed: tl.tensor,
    slot: tl.tensor,
    tokens: tl.tensor,
    inside: tl.tensor,
    rotary: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    SHAPE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    TILE: tl.constexpr = normed.shape[0]
    SIZE: tl.constexpr = SHAPE.head_size
    ALL_HEADS: tl.constexpr = SHAPE.heads * SIZE
    targets = qkv + tokens[:, None] * (3 * ALL_HEADS) + tl.arange(0, SIZE)[None, :]
    cos, sin = split_pairs(load_fragments(rotary + slot * SIZE, TILE, SIZE))
    # Two loops, as Triton 3.6 cannot pipeline one that holds a run-time `if`.
    for first in tl.range(0, 2 * ALL_HEADS, SIZE, num_stages=STAGES):
        u = linear(normed, weight, bias, first, SIZE)
        length = tl.where(first < ALL_HEADS, QUERY_LENGTH, 1.0)
        tl.store(targets + first, rotate(u, square_sums(u), cos, sin, length), inside[:, None])
    for first in tl.range(2 * ALL_HEADS, 3 * ALL_HEADS, SIZE, num_stages=STAGES):
        v = linear(normed, weight, bias, first, SIZE)
        tl.store(targets + first, v.to(tl.float16), inside[:, None])


@triton.jit
def _tile(
    tile: tl.tensor, future: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first slot of a tile of the context or the future, its tokens, and which exist."""
    tokens = tile * TILE + tl.where(future, SHAPE.context_tokens, 0) + tl.arange(0, TILE)
    if SHAPE.context_tokens % TILE == 0 and SHAPE.tokens % TILE == 0:
        inside = tl.full((TILE,), True, tl.int1)
    else:
        inside = tokens < tl.where(future, SHAPE.tokens, SHAPE.context_tokens)
    return tile * TILE + tl.where(future, SHAPE.context_slots, 0), tokens, inside


@triton.jit
def _frames(array: tl.tensor, row: tl.tensor, count: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return array + row * count * (SHAPE.channels * SHAPE.grid_x * SHAPE.grid_y)


@triton.jit
def _pixels(
    frames: tl.tensor,
    count: tl.tensor,
    tile: tl.tensor,
    first: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a slice of each token's patch, and which of them lie within `count` frames."""
    PATCH: tl.constexpr = SHAPE.patch
    tokens = tile * TILE + tl.arange(0, TILE)
    # The tile's other tokens go through all layers too, but no other token sees them.
    inside = tokens < count * SHAPE.frame_tokens
    frame = tokens[:, None] // SHAPE.frame_tokens
    patch = tokens[:, None] % SHAPE.frame_tokens
    elements = first + tl.arange(0, SHAPE.patch_slice)[None, :]
    plane = frame * SHAPE.channels + elements // (PATCH * PATCH)
    x = patch // SHAPE.patches_y * PATCH + elements // PATCH % PATCH
    y = patch % SHAPE.patches_y * PATCH + elements % PATCH
    exists = inside[:, None] & (elements < SHAPE.patch_size)
    if SHAPE.grid_x % PATCH or SHAPE.grid_y % PATCH:
        exists = exists & (x < SHAPE.grid_x) & (y < SHAPE.grid_y)
    return frames + ((plane * SHAPE.grid_x + x) * SHAPE.grid_y + y), exists


@triton.jit
def _modulate(stream: tl.tensor, norm: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Layer norm in float32, then adaLN."""
    centred = stream - row_sums(stream) * (1 / SHAPE.true_width)
    if SHAPE.true_width < SHAPE.width:
        centred = tl.where(tl.arange(0, SHAPE.width)[None, :] < SHAPE.true_width, centred, 0.0)
    variance = square_sums(centred) * (1 / SHAPE.true_width)
    return _affine(centred * tl.rsqrt(variance + NORM_EPS), norm).to(tl.float16)


@triton.jit
def _load_affine(table: tl.tensor, INDEX: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """A factor and an offset for each column. Load it early: it takes two registers until used."""
    return tl.load(table + INDEX * 2 * SHAPE.width + tl.arange(0, 2 * SHAPE.width))


@triton.jit
def _affine(tile: tl.tensor, coefficients: tl.tensor) -> tl.tensor:
    factor, offset = coefficients.reshape(tile.shape[1], 2).split()
    return tl.fma(tile, factor[None, :], offset[None, :])
