"""The trunk's attention, from the stream to the stream. q, k and v never leave the block.

As in `attention.py`, the softmax needs no running maximum.
"""

import triton
import triton.language as tl

from export.kernels.compact.stream import load_stream, store_stream, stream_places
from export.kernels.shared.dense import bias_rows, matrix_rows, to_half
from export.kernels.shared.fragments import load_fragments
from export.kernels.shared.primitives import (
    QUERY_LENGTH,
    release_next,
    rotate,
    row_sums,
    split_pairs,
    square_sums,
    wait_for_inputs,
)


@triton.jit
def window_attention(
    h_in: tl.tensor,
    h_out: tl.tensor,
    rotary: tl.tensor,
    weight: tl.tensor,  # of q, k, v and the projection: (4, head, head_size, width)
    qkv_bias: tl.tensor,
    projection_bias: tl.tensor,
    shift: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,  # the slots of one or more whole windows
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = SHAPE.width
    HEADS: tl.constexpr = SHAPE.heads
    release_next(OVERLAP and EARLY)
    slot = tl.arange(0, TILE)
    visible = _token_in(slot[None, :], shift, SHAPE, TILE)[1]
    if SHAPE.window < TILE:
        visible &= slot[:, None] // SHAPE.window == slot[None, :] // SHAPE.window
    origin = tl.program_id(1).to(tl.int64) * (SHAPE.tokens * WIDTH)
    tokens, _ = _token_in(slot[:, None], shift, SHAPE, TILE)
    offsets = tokens * WIDTH + tl.arange(0, WIDTH)[None, :]
    rows, columns = stream_places(TILE, WIDTH)
    tokens, filled = _token_in(rows, shift, SHAPE, TILE)
    own = tokens * WIDTH + columns
    cos, sin = split_pairs(load_fragments(rotary, TILE, SHAPE.head_size))
    if AHEAD:
        loaded = ()
        for index in tl.static_range(4 * HEADS):
            loaded += (_weights(weight, False, index // HEADS, index % HEADS, SHAPE),)  # type: ignore[assignment]
    wait_for_inputs(OVERLAP)

    inputs = to_half(tl.load(h_in + origin + offsets))
    h_in, h_out = h_in + origin + own, h_out + origin + own
    if AHEAD or STAGES == 1:  # the stream then needs no registers until every head has attended
        source, attended = loaded if AHEAD else weight, ()
        for head in tl.static_range(HEADS):
            values = _attend(inputs, source, AHEAD, qkv_bias, head, cos, sin, visible, SHAPE)
            attended += (values,)  # type: ignore[assignment]
        # Always true. Before Hopper, Triton gives all products of one scope the same split among
        # the warps, and the projection's would make every warp hold all of `inputs`.
        if AHEAD or shift >= 0:
            stream = load_stream(h_in) + bias_rows(projection_bias, TILE, WIDTH)
            for each in tl.static_range(HEADS):
                stream = tl.dot(attended[each], _weights(source, AHEAD, 3, each, SHAPE), stream)
            store_stream(h_out, stream, filled)
    else:
        stream = load_stream(h_in) + bias_rows(projection_bias, TILE, WIDTH)
        for head in tl.range(0, HEADS, num_stages=STAGES):
            values = _attend(inputs, weight, False, qkv_bias, head, cos, sin, visible, SHAPE)
            stream = tl.dot(values, _weights(weight, False, 3, head, SHAPE), stream)
        store_stream(h_out, stream, filled)


@triton.jit
def _token_in(
    slot: tl.tensor, shift: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The token in a slot of this block, and whether there is one. If not it is the first."""
    SIDE: tl.constexpr = SHAPE.window_side
    window = tl.program_id(0) * (TILE // SHAPE.window) + slot // SHAPE.window
    slot %= SHAPE.window
    x = window // SHAPE.windows_y * SIDE + slot // SIDE
    y = window % SHAPE.windows_y * SIDE + slot % SIDE
    x, filled_x = _unshift(x, shift, SHAPE.corners_x, SHAPE.wraps_x)
    y, filled_y = _unshift(y, shift, SHAPE.corners_y, SHAPE.wraps_y)
    filled = filled_x & filled_y & (slot < SIDE * SIDE)
    return tl.where(filled, x * SHAPE.corners_y + y, 0), filled


@triton.jit
def _unshift(
    place: tl.tensor, shift: tl.tensor, SIZE: tl.constexpr, WRAPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Along one axis, the inverse of `training.networks.lattice.to_windows`."""
    if WRAPS:
        index, filled = (place + (SIZE - shift % SIZE)) % SIZE, place < SIZE
    else:
        index, filled = place - shift, (place >= shift) & (place - shift < SIZE)
    return index, filled


@triton.jit
def _weights(
    source: tl.tensor,
    LOADED: tl.constexpr,
    LAYER: tl.constexpr,
    head: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """A head's matrix, from memory or from those loaded ahead."""
    SIZE: tl.constexpr = SHAPE.head_size
    if LOADED:
        matrix = source[LAYER * SHAPE.heads + head]
    else:
        matrix = matrix_rows(source, (LAYER * SHAPE.heads + head) * SIZE, SIZE, SHAPE.width)
        if LAYER < 3:
            matrix = matrix.T
    return matrix


@triton.jit
def _attend(
    inputs: tl.tensor,
    source: tl.tensor,
    LOADED: tl.constexpr,
    bias: tl.tensor,
    head: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    visible: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    TILE: tl.constexpr = inputs.shape[0]
    SIZE: tl.constexpr = SHAPE.head_size
    bias += head * SIZE
    k = tl.dot(
        inputs,
        _weights(source, LOADED, 1, head, SHAPE),
        bias_rows(bias + SHAPE.heads * SIZE, TILE, SIZE),
    )
    k = rotate(k, square_sums(k), cos, sin, 1.0)
    v = tl.dot(
        inputs,
        _weights(source, LOADED, 2, head, SHAPE),
        bias_rows(bias + 2 * SHAPE.heads * SIZE, TILE, SIZE),
    )
    v = v.to(tl.float16)
    q = tl.dot(inputs, _weights(source, LOADED, 0, head, SHAPE), bias_rows(bias, TILE, SIZE))
    q = rotate(q, square_sums(q), cos, sin, QUERY_LENGTH)
    p = tl.where(visible, tl.exp2(tl.dot(q, k.T)), 0.0)
    return (tl.dot(p.to(tl.float16), v) * (1 / row_sums(p))).to(tl.float16)
