"""Loading and storing the residual stream, (token, width), as tensor cores hold their sums.

A thread's four neighbouring values in memory are two pairs of columns of a product, half the width
apart. So the layers that write to the stream have their outputs in another order, and no value
passes through shared memory.
"""

import torch
import triton
import triton.language as tl


def to_stream_order(outputs: torch.Tensor) -> torch.Tensor:
    """Reorder the last axis, for a product that `store_stream` stores."""
    return outputs.unflatten(-1, (-1, 2, 2)).transpose(-3, -2).flatten(-3)


@triton.jit
def stream_places(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row and the column of each value of a tile, in the order in which threads take them."""
    pieces = tl.arange(0, WIDTH // 8)[:, None]
    elements = tl.arange(0, 8 * ROWS)[None, :]
    rows = elements // 128 * 16 + pieces // (WIDTH // 16) * 8 + elements // 16 % 8
    return rows, tl.max_contiguous(pieces % (WIDTH // 16) * 16 + elements % 16, (1, 4))


@triton.jit
def load_stream(values: tl.tensor) -> tl.tensor:
    """(token, width), from pointers in the order of `stream_places`."""
    ROWS: tl.constexpr = values.shape[1] // 8
    WIDTH: tl.constexpr = values.shape[0] * 8
    pieces = tl.load(values).reshape(2, WIDTH // 16, ROWS // 16, 8, 4, 2, 2)
    return pieces.permute(2, 0, 3, 5, 1, 4, 6).reshape(ROWS, WIDTH)


@triton.jit
def store_stream(targets: tl.tensor, tile: tl.tensor, exists: tl.tensor) -> None:
    pieces = tile.reshape(tile.shape[0] // 16, 2, 8, 2, tile.shape[1] // 16, 4, 2)
    tl.store(targets, pieces.permute(1, 4, 0, 2, 5, 3, 6).reshape(targets.shape), exists)
