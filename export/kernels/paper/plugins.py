"""Attention on the ONNX graph's own tensors, as TensorRT's plugins launch it.

The kernels keep within the 48 KiB of shared memory that TensorRT grants a plugin.
"""

from typing import Any

import triton
import triton.language as tl

from export.kernels.compiler import Kernel
from export.kernels.paper.attention import attend, head_and_tile, load_queries, store_attended
from export.kernels.shared.primitives import fold


def full_kernel(tokens: int, heads: int, head_size: int, first_query: int) -> Kernel:
    """For an fp16 RotaryAttention node."""
    sizes = {"TOKENS": tokens, "CONTEXT_TOKENS": tokens, "FRAME_TOKENS": tokens}
    flags = {"FIRST_QUERY": first_query, "ROTATE": True, "PARK": False, "OVERLAP": False}
    types = ("*fp16", "*fp32", "*fp32", "*fp16")
    # Every block rotates all the keys anew, so wide query tiles pay.
    return _kernel("paper.attention.attention", types, heads, head_size, 128, **sizes, **flags)


def cached_kernel(context_tokens: int, heads: int, head_size: int, frame_tokens: int) -> Kernel:
    """For an fp16 FutureAttention node, or with no `frame_tokens` a ContextAttention node."""
    types = ("*fp16", "*fp32", "*fp32", "*fp16", "*fp16", "i32", "i32", "i32", "*fp16")
    tile = 128 if (frame_tokens or context_tokens) >= 128 else 64  # x may be a single frame
    sizes = {"CONTEXT_TOKENS": context_tokens, "FRAME_TOKENS": frame_tokens}
    return _kernel("paper.plugins.cached_attention", types, heads, head_size, tile, **sizes)


def _kernel(
    source: str, types: tuple[str, ...], heads: int, head_size: int, tile: int, **constants: Any
) -> Kernel:
    constants |= {"HEADS": heads, "HEAD_SIZE": head_size}
    constants |= {"TILE": tile, "KEY_TILE": 64 if head_size <= 64 else 32}
    return Kernel(source, types, constants, warps=tile // 16, stages=1)


@triton.jit
def cached_attention(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    trajectories: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    CONTEXT_TOKENS: tl.constexpr,
    FRAME_TOKENS: tl.constexpr,  # 0 if the queries see the cache alone
    TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * HEAD_SIZE
    if rows == 0:  # the pass that is left out, since a grid cannot be empty
        return
    head, tile = head_and_tile(tl.num_programs(0) // HEADS)
    start, row = tile * TILE, tl.program_id(1).to(tl.int64)
    trajectory = (tl.program_id(1) // (rows // trajectories)).to(tl.int64)
    qkv += row * tokens * (3 * WIDTH) + head * HEAD_SIZE
    out += row * tokens * WIDTH + head * HEAD_SIZE
    keys += (trajectory * HEADS + head) * (CONTEXT_TOKENS * HEAD_SIZE)
    values += (trajectory * HEADS + head) * (CONTEXT_TOKENS * HEAD_SIZE)

    q = load_queries(qkv, cos, sin, start, tokens, WIDTH, HEAD_SIZE, TILE, True, False)
    PADDED: tl.constexpr = q.shape[1]
    if FRAME_TOKENS:
        weighted, total = attend(
            q,
            qkv,
            None,
            cos,
            sin,
            start,
            tokens,
            0,
            FRAME_TOKENS,
            WIDTH,
            HEAD_SIZE,
            KEY_TILE,
            True,
            True,
        )
    else:
        weighted, total = tl.zeros(q.shape, tl.float32), tl.zeros((TILE, 8), tl.float32)

    # Rotation put each pair side by side. In the cached keys they are half a head apart.
    q = q.reshape(TILE, PADDED // 2, 2).permute(0, 2, 1).reshape(TILE, PADDED)
    dims = tl.arange(0, PADDED)[None, :]
    if HEAD_SIZE == PADDED:
        key_dims = dims
    else:
        pair = dims % (PADDED // 2)
        key_dims = tl.where(
            pair < HEAD_SIZE // 2, dims // (PADDED // 2) * (HEAD_SIZE // 2) + pair, HEAD_SIZE
        )
    for first in range(0, CONTEXT_TOKENS, KEY_TILE):
        places = first + tl.arange(0, KEY_TILE)
        inside = (places < CONTEXT_TOKENS)[:, None]
        offsets = places[:, None] * HEAD_SIZE
        k = tl.load(keys + offsets + key_dims, inside & (key_dims < HEAD_SIZE), 0.0)
        p = tl.exp2(tl.dot(q, k.T))
        if CONTEXT_TOKENS % KEY_TILE:
            p = tl.where(places[None, :] < CONTEXT_TOKENS, p, 0.0)
        total += fold(p, 8)
        v = tl.load(values + offsets + dims, inside & (dims < HEAD_SIZE), 0.0)
        weighted = tl.dot(p.to(tl.float16), v, weighted)
    store_attended(out, weighted, total, start, tokens, WIDTH, HEAD_SIZE)
