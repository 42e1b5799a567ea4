"""Dense layers on a tile of tokens. A matrix is fp16 and (n, width), with n the axis to slice."""

import math

import triton
import triton.language as tl

from export.kernels.shared.primitives import INTERPRETED

GELU_LINEAR = tl.constexpr(math.sqrt(2 / math.pi))
GELU_CUBIC = tl.constexpr(math.sqrt(2 / math.pi) * 0.044715)


@triton.jit
def add_mlp(
    sums: tl.tensor,
    inputs: tl.tensor,
    up: tl.tensor,
    up_bias: tl.tensor,
    down: tl.tensor,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    SLICE: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Add what the hidden units from FIRST to END give, SLICE of them at a time."""
    for first in tl.range(FIRST, END, SLICE, num_stages=STAGES):
        hidden = twice_gelu(linear(inputs, up, up_bias, first, SLICE))
        sums = tl.dot(hidden.to(tl.float16), matrix_rows(down, first, SLICE, sums.shape[1]), sums)
    return sums


@triton.jit
def twice_gelu(u: tl.tensor) -> tl.tensor:
    """The half is folded into the next weights."""
    inner = u * tl.fma(u * u, GELU_CUBIC, GELU_LINEAR)
    if INTERPRETED:
        tanh = 2 / (1 + tl.exp(-2 * inner)) - 1
    else:
        # One instruction, whose error of 2^-11 is that of the rounding to fp16 that follows.
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, is_pure=True, pack=1
        )
    return tl.fma(u, tanh, u)


@triton.jit
def linear(
    inputs: tl.tensor, weight: tl.tensor, bias: tl.tensor, first: tl.tensor, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """OUTPUTS outputs of a layer, from `first` on."""
    weights = matrix_rows(weight, first, OUTPUTS, inputs.shape[1]).T
    return tl.dot(inputs, weights, bias_rows(bias + first, inputs.shape[0], OUTPUTS))


@triton.jit
def matrix_rows(
    matrix: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    offsets = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.load(matrix + first * COLUMNS + offsets)


@triton.jit
def to_half(tile: tl.tensor) -> tl.tensor:
    """Round a product's operand. Triton would else repeat what made it in every warp."""
    if INTERPRETED:
        rounded = tile.to(tl.float16)
    else:
        rounded = tl.inline_asm_elementwise(
            "cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [tile], tl.float16, is_pure=False, pack=2
        )
    return rounded


@triton.jit
def bias_rows(bias: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """What a product's sums start from."""
    return tl.load(bias + tl.arange(0, COLUMNS))[None, :].broadcast_to(ROWS, COLUMNS)
