"""The table of adaLN vectors and bypass gains, which depend on the noise level alone."""

import triton
import triton.language as tl

from training.networks import dit

FREQUENCIES = tl.constexpr(dit.LEVEL_FEATURES // 2)
# Elements of the condition in one pass.
SLICE = tl.constexpr(16)


@triton.jit
def modulation(
    levels: tl.tensor,
    table: tl.tensor,
    frequencies: tl.tensor,
    level_in: tl.tensor,
    level_in_bias: tl.tensor,
    level_out: tl.tensor,
    level_out_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Fill `width` values of one level's row, in float32. Weights are (output, input)."""
    level = tl.program_id(1).to(tl.int64)
    waves = tl.arange(0, FREQUENCIES)
    columns = tl.arange(0, SHAPE.width)
    angles = tl.load(levels + level) * tl.load(frequencies + waves)
    cosine_weights = level_in + columns[:, None] * (2 * FREQUENCIES) + waves[None, :]
    terms = tl.load(cosine_weights) * tl.cos(angles)[None, :]
    terms += tl.load(cosine_weights + FREQUENCIES) * tl.sin(angles)[None, :]
    hidden = _silu(tl.sum(terms, 1) + tl.load(level_in_bias + columns))

    outputs = tl.program_id(0) * SHAPE.width + columns
    values = tl.load(bias + outputs)
    for first in range(0, SHAPE.width, SLICE):
        inputs = first + tl.arange(0, SLICE)
        terms_out = tl.load(level_out + inputs[:, None] * SHAPE.width + columns[None, :])
        condition = _silu(tl.sum(terms_out * hidden[None, :], 1) + tl.load(level_out_bias + inputs))
        weights = tl.load(weight + outputs[:, None] * SHAPE.width + inputs[None, :])
        values += tl.sum(weights * condition[None, :], 1)
    tl.store(table + level * SHAPE.table + outputs, values)


@triton.jit
def _silu(u: tl.tensor) -> tl.tensor:
    return u / (1 + tl.exp(-u))
