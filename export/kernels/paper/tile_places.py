"""Which tile a block of threads takes, and where its tokens lie.

A row of the grid is one context and the futures of the `samples` rows that share it: a trajectory
under the causal mask, and a single row under the full one. It has `blocks` blocks for each future,
and any further ones take the context.
"""

import triton
import triton.language as tl


@triton.jit
def locate(
    blocks: tl.tensor, samples: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This block's context and row, whether it takes the future, and its index within its part."""
    index, context = tl.program_id(0), tl.program_id(1).to(tl.int64)
    future = index < blocks * samples
    row = context * samples + tl.where(future, index % samples, 0)
    return context, row, future, tl.where(future, index // samples, index - blocks * samples)


@triton.jit
def origin(context: tl.tensor, row: tl.tensor, PAST: tl.constexpr, ALL: tl.constexpr) -> tl.tensor:
    """Where a row counts its ALL tokens from, if each context's PAST precede its rows' futures."""
    return context * PAST + row * (ALL - PAST)


@triton.jit
def qkv_origins(
    qkv: tl.tensor,
    cache: tl.tensor,
    context: tl.tensor,
    row: tl.tensor,
    future: tl.tensor,
    PAST: tl.constexpr,
    ALL: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Those of this block's own tokens and of its context, if `qkv` holds the futures alone."""
    cache += context * (PAST * STRIDE)
    return tl.where(future, qkv + (row * (ALL - PAST) - PAST) * STRIDE, cache), cache
