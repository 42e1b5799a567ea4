"""Space-time attention, for both `dit.kernels` and the TensorRT plugin.

Logits are at most 11, so their exponentials fit fp16 and the softmax needs no running maximum.
`qkv` is (rows, TOKENS, 3, HEADS, HEAD_SIZE) and `out` is (rows, TOKENS - FIRST_QUERY, HEADS,
HEAD_SIZE). A block takes TILE queries of one head: the grid is (tiles * HEADS, rows).
"""

import triton
import triton.language as tl

from export.kernels.paper.tile_places import locate, origin, qkv_origins
from export.kernels.shared.fragments import load_operand
from export.kernels.shared.primitives import (
    QUERY_LENGTH,
    fold,
    join_pairs,
    padded,
    rotate,
    row_sums,
    wait_for_inputs,
)

_padded = triton.constexpr_function(padded)


@triton.jit
def attention(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    FIRST_QUERY: tl.constexpr,
    CONTEXT_TOKENS: tl.constexpr,  # that every query sees: all of them under the full mask
    FRAME_TOKENS: tl.constexpr,
    TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    ROTATE: tl.constexpr,  # False if q and k are rotated already; cos and sin are then unused
    PARK: tl.constexpr,  # whether q stays in shared memory, to free its registers
    OVERLAP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * HEAD_SIZE
    QUERIES: tl.constexpr = TOKENS - FIRST_QUERY
    head, tile = head_and_tile((QUERIES + TILE - 1) // TILE)
    start = FIRST_QUERY + tile * TILE
    row = tl.program_id(1).to(tl.int64)
    qkv += row * (TOKENS * 3 * WIDTH) + head * HEAD_SIZE
    out += row * (QUERIES * WIDTH) + head * HEAD_SIZE

    wait_for_inputs(OVERLAP)
    q = load_queries(qkv, cos, sin, start, TOKENS, WIDTH, HEAD_SIZE, TILE, ROTATE, PARK)
    weighted, total = attend(
        q,
        qkv,
        None,
        cos,
        sin,
        start,
        TOKENS,
        CONTEXT_TOKENS,
        FRAME_TOKENS,
        WIDTH,
        HEAD_SIZE,
        KEY_TILE,
        ROTATE,
        CONTEXT_TOKENS < TOKENS,
    )
    store_attended(out, weighted, total, tile * TILE, QUERIES, WIDTH, HEAD_SIZE)


@triton.jit
def cached_attention(
    qkv: tl.tensor,  # of the futures alone
    out: tl.tensor,  # of contexts and futures, as `tile_places.origin` lays them out
    cache: tl.tensor,  # the contexts' own `qkv`
    frames: tl.tensor,
    blocks: tl.tensor,
    samples: tl.tensor,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    CONTEXT_TOKENS: tl.constexpr,
    FRAME_TOKENS: tl.constexpr,
    TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    PARK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Causal attention, on the grid of `tile_places.py`. Later frames may hold anything."""
    WIDTH: tl.constexpr = HEADS * HEAD_SIZE
    context, row, future, index = locate(blocks, samples)
    # The future's late queries see the most keys, so they start first.
    tile = tl.where(future, blocks - 1 - index, index) // HEADS
    column = index % HEADS * HEAD_SIZE
    start = tl.where(future, CONTEXT_TOKENS, 0) + tile * TILE
    tokens = CONTEXT_TOKENS + tl.where(future, frames, 0) * FRAME_TOKENS
    qkv, cache = qkv_origins(
        qkv + column, cache + column, context, row, future, CONTEXT_TOKENS, TOKENS, 3 * WIDTH
    )
    out += origin(context, row, CONTEXT_TOKENS, TOKENS) * WIDTH + column

    wait_for_inputs(OVERLAP)
    q = load_queries(qkv, None, None, start, tokens, WIDTH, HEAD_SIZE, TILE, False, PARK)
    weighted, total = attend(
        q,
        qkv,
        cache,
        None,
        None,
        start,
        tokens,
        CONTEXT_TOKENS,
        FRAME_TOKENS,
        WIDTH,
        HEAD_SIZE,
        KEY_TILE,
        False,
        True,
    )
    store_attended(out, weighted, total, start, tokens, WIDTH, HEAD_SIZE)


@triton.jit
def head_and_tile(tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Neighbouring blocks share their keys. Late queries see the most keys, so they start first."""
    return tl.program_id(0) // tiles, tiles - 1 - tl.program_id(0) % tiles


@triton.jit
def load_queries(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    start: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    ROTATE: tl.constexpr,
    PARK: tl.constexpr,
) -> tl.tensor:
    if ROTATE or PARK:
        sources = tl.minimum(start + tl.arange(0, TILE), tokens - 1)
        q = _load_rotated(qkv, cos, sin, sources, QUERY_LENGTH, WIDTH, HEAD_SIZE, ROTATE)
    else:
        q = load_operand(qkv, start, tokens - 1, 3 * WIDTH, TILE, HEAD_SIZE)
    return q


@triton.jit
def attend(
    q: tl.tensor,  # of the tokens from `start` on
    qkv: tl.tensor,
    cache: tl.tensor,  # where the first CONTEXT_TOKENS tokens lie instead, or None
    cos: tl.tensor,
    sin: tl.tensor,
    start: tl.tensor,
    tokens: tl.tensor,
    CONTEXT_TOKENS: tl.constexpr,
    FRAME_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    ROTATE: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The softmax's numerator times v, and its denominator in 8 parts."""
    TILE: tl.constexpr = q.shape[0]
    weighted = tl.zeros(q.shape, tl.float32)
    total = tl.zeros((TILE, 8), tl.float32)  # folding p to 8 columns stays within a thread

    # Every query of the tile sees the keys before `shared`, and none sees those from `end` on.
    if CAUSAL:
        shared = _visible(start, tokens, CONTEXT_TOKENS, FRAME_TOKENS) // KEY_TILE * KEY_TILE
        end = _visible(start + TILE - 1, tokens, CONTEXT_TOKENS, FRAME_TOKENS)
        RAGGED: tl.constexpr = _straddles(TILE, FRAME_TOKENS) or FRAME_TOKENS % KEY_TILE
    else:
        shared: tl.constexpr = CONTEXT_TOKENS // KEY_TILE * KEY_TILE  # type: ignore[no-redef]
        end: tl.constexpr = CONTEXT_TOKENS  # type: ignore[no-redef]
        RAGGED: tl.constexpr = CONTEXT_TOKENS % KEY_TILE  # type: ignore[no-redef]
    for masked in tl.static_range(2 if RAGGED else 1):
        for first in range(shared if masked else 0, end if masked else shared, KEY_TILE):
            keys = first + tl.arange(0, KEY_TILE)
            places = tl.minimum(keys, tokens - 1) if masked else keys
            # One loop over both keeps one pipeline full.
            if cache is None:
                source = qkv
            elif CONTEXT_TOKENS % KEY_TILE:
                source = tl.where(keys[:, None] < CONTEXT_TOKENS, cache, qkv)
                source = tl.multiple_of(source, (16, 16))  # or Triton 3.9 loads value by value
            else:
                source = tl.where(first < CONTEXT_TOKENS, cache, qkv)
            k = _load_rotated(source + WIDTH, cos, sin, places, 1.0, WIDTH, HEAD_SIZE, ROTATE)
            p = tl.exp2(tl.dot(q, k.T))
            if masked:
                visible = _visible(start + tl.arange(0, TILE), tokens, CONTEXT_TOKENS, FRAME_TOKENS)
                p = tl.where(keys[None, :] < visible[:, None], p, 0.0)
            total += fold(p, 8)
            v = _load_columns(source + 2 * WIDTH, places, 3 * WIDTH, HEAD_SIZE, q.shape[1])
            weighted = tl.dot(p.to(tl.float16), v.to(tl.float16), weighted)
    return weighted, total


@triton.jit
def store_attended(
    out: tl.tensor,
    weighted: tl.tensor,
    total: tl.tensor,
    start: tl.tensor,
    queries: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> None:
    attended = weighted * (1 / row_sums(total))
    places = start + tl.arange(0, attended.shape[0])[:, None]
    dims = tl.arange(0, attended.shape[1])[None, :]
    tl.store(out + places * WIDTH + dims, attended, (places < queries) & (dims < HEAD_SIZE))


@triton.constexpr_function
def _straddles(tile: int, frame_tokens: int) -> bool:
    return frame_tokens % tile > 0


@triton.jit
def _visible(
    query: tl.tensor, tokens: tl.tensor, CONTEXT_TOKENS: tl.constexpr, FRAME_TOKENS: tl.constexpr
) -> tl.tensor:
    """How many keys a query sees."""
    frame_end = (query // FRAME_TOKENS + 1) * FRAME_TOKENS
    return tl.minimum(tl.maximum(frame_end, CONTEXT_TOKENS), tokens)


@triton.jit
def _load_columns(
    matrix: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, PADDED)[None, :]
    sources = matrix + tokens[:, None] * STRIDE + columns
    return tl.load(sources) if COLUMNS == PADDED else tl.load(sources, columns < COLUMNS, 0.0)


@triton.jit
def _load_rotated(
    vectors: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTATE: tl.constexpr,
) -> tl.tensor:
    PAIRS: tl.constexpr = HEAD_SIZE // 2
    PADDED: tl.constexpr = _padded(HEAD_SIZE)
    if ROTATE:
        a = _load_columns(vectors, tokens, 3 * WIDTH, PAIRS, PADDED // 2)
        b = _load_columns(vectors + PAIRS, tokens, 3 * WIDTH, PAIRS, PADDED // 2)
        cosines = _load_columns(cos, tokens, PAIRS, PAIRS, PADDED // 2)
        sines = _load_columns(sin, tokens, PAIRS, PAIRS, PADDED // 2)
        u = join_pairs(a, b).to(tl.float32)
        rotated = rotate(u, tl.sum(u * u, 1)[:, None], cosines, sines, LENGTH)
    else:
        rotated = _load_columns(vectors, tokens, 3 * WIDTH, HEAD_SIZE, PADDED)
    return rotated
