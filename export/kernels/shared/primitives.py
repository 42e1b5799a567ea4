"""Small pieces of Triton that several kernels share."""

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from training.networks import dit

# The interpreter cannot run inline PTX.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
NORM_EPS = tl.constexpr(dit.NORM_EPS)
# The length of a query, such that exp2(q·k) is the softmax's numerator.
QUERY_LENGTH = tl.constexpr(dit.LOGIT_SCALE * math.log2(math.e))


def padded(size: int) -> int:
    """The smallest side of a tensor-core tile that holds `size` elements."""
    return max(16, 1 << (size - 1).bit_length())


@triton.constexpr_function
def _halvings(size: int, until: int) -> int:
    return (size // until).bit_length() - 1


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait for the launch ahead to end, then let the one behind start. It waits here in turn."""
    if OVERLAP and not INTERPRETED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def release_next(OVERLAP: tl.constexpr) -> None:
    """Let the launch behind start already, so that it can load its weights while it waits."""
    if OVERLAP and not INTERPRETED:
        gdc_launch_dependents()


@triton.jit
def fold(tile: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Add the right half of a tile to its left half, until COLUMNS columns remain."""
    for _ in tl.static_range(_halvings(tile.shape[1], COLUMNS)):
        tile = tl.sum(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2), 1)
    return tile


@triton.jit
def row_sums(tile: tl.tensor) -> tl.tensor:
    """A column of sums whose order, unlike that of `tl.sum`, no choice of tile size can change."""
    return tl.sum(fold(tile, 2), 1)[:, None]


@triton.jit
def square_sums(tile: tl.tensor) -> tl.tensor:
    even, odd = split_pairs(tile)
    return row_sums(tl.fma(even, even, odd * odd))


@triton.jit
def split_pairs(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd columns."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 2, 2).split()


@triton.jit
def join_pairs(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.join(even, odd).reshape(even.shape[0], 2 * even.shape[1])


@triton.jit
def rotate(
    u: tl.tensor, squares: tl.tensor, cos: tl.tensor, sin: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """Scale each float32 row to `length`, turn each pair of neighbours, and round to fp16.

    `squares` is each row's sum of squares. The model pairs element i with i + head_size / 2, and
    moving them side by side leaves q·k as it is.
    """
    a, b = split_pairs(u * (length * tl.rsqrt(squares + NORM_EPS)))
    first, second = tl.fma(a, cos, -1.0 * (b * sin)), tl.fma(b, cos, a * sin)
    return join_pairs(first.to(tl.float16), second.to(tl.float16))
