"""The trunk's attention, from the stream to the stream. q, k and v never leave the block.

As in `attention.py`, the softmax needs no running maximum.
"""

import triton
import triton.language as tl

from export.kernels.dense import bias_rows, matrix_rows
from export.kernels.fragments import load_fragments
from export.kernels.primitives import (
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
    slots: tl.tensor,  # the token in each slot of each window, or -1
    rotary: tl.tensor,
    qkv: tl.tensor,
    qkv_bias: tl.tensor,
    projection: tl.tensor,
    projection_bias: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,  # the slots of one or more whole windows
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = SHAPE.width
    release_next(OVERLAP and EARLY)
    slot = tl.arange(0, TILE)
    tokens = tl.load(slots + tl.program_id(0) * TILE + slot)
    filled = tokens >= 0
    visible = filled[None, :]
    if TILE > SHAPE.window:
        visible &= slot[:, None] // SHAPE.window == slot[None, :] // SHAPE.window
    origin = tl.program_id(1).to(tl.int64) * (SHAPE.tokens * WIDTH)
    offsets = tokens[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    cos, sin = split_pairs(load_fragments(rotary, TILE, SHAPE.head_size))
    heads = ()
    for head in tl.static_range(SHAPE.heads if AHEAD else 0):
        heads += (_head_weights(qkv, projection, head, SHAPE),)  # type: ignore[assignment]
    change = bias_rows(projection_bias, TILE, WIDTH)
    wait_for_inputs(OVERLAP)

    inputs = tl.load(h_in + origin + offsets, filled[:, None], 0.0).to(tl.float16)
    if AHEAD:
        for head in tl.static_range(SHAPE.heads):
            change = _add_head(change, inputs, heads[head], qkv_bias, head, cos, sin, visible, SHAPE)
    else:
        for head in tl.range(0, SHAPE.heads, num_stages=STAGES):
            weights = _head_weights(qkv, projection, head, SHAPE)
            change = _add_head(change, inputs, weights, qkv_bias, head, cos, sin, visible, SHAPE)
    stream = tl.load(h_in + origin + offsets, filled[:, None], 0.0, cache_modifier=".cg")
    tl.store(h_out + origin + offsets, stream + change, filled[:, None])


@triton.jit
def _head_weights(
    qkv: tl.tensor, projection: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    SIZE: tl.constexpr = SHAPE.head_size
    return (
        matrix_rows(qkv, head * SIZE, SIZE, SHAPE.width).T,
        matrix_rows(qkv, (SHAPE.heads + head) * SIZE, SIZE, SHAPE.width).T,
        matrix_rows(qkv, (2 * SHAPE.heads + head) * SIZE, SIZE, SHAPE.width).T,
        matrix_rows(projection, head * SIZE, SIZE, SHAPE.width),
    )


@triton.jit
def _add_head(
    change: tl.tensor,
    inputs: tl.tensor,
    weights: tuple[tl.tensor, ...],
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
    k = tl.dot(inputs, weights[1], bias_rows(bias + SHAPE.heads * SIZE, TILE, SIZE))
    k = rotate(k, square_sums(k), cos, sin, 1.0)
    v = tl.dot(inputs, weights[2], bias_rows(bias + 2 * SHAPE.heads * SIZE, TILE, SIZE))
    v = v.to(tl.float16)
    q = tl.dot(inputs, weights[0], bias_rows(bias, TILE, SIZE))
    q = rotate(q, square_sums(q), cos, sin, QUERY_LENGTH)
    p = tl.where(visible, tl.exp2(tl.dot(q, k.T)), 0.0)
    attended = tl.dot(p.to(tl.float16), v) * (1 / row_sums(p))
    return tl.dot(attended.to(tl.float16), weights[3], change)
