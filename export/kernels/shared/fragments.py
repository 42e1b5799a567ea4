"""Matrices stored in the order in which tensor cores hold them in registers.

Of each 16 × 8 piece, thread 4g + t of a warp has columns 2t and 2t + 1 of rows g and g + 8. Stored
side by side, those four are one 16-byte access that needs no exchange through shared memory.
"""

import torch
import triton
import triton.language as tl


def to_fragments(matrix: torch.Tensor) -> torch.Tensor:
    rows, columns = matrix.shape
    return matrix.reshape(rows // 16, 2, 8, columns // 8, 4, 2).permute(0, 3, 2, 4, 1, 5).flatten()


def to_right_operand(matrix: torch.Tensor) -> torch.Tensor:
    """An fp16 (inputs, outputs) matrix. A thread's 16 bytes are its part of a 32 × 8 piece."""
    rows, columns = matrix.shape
    pieces = matrix.reshape(rows // 32, 4, 4, 2, columns // 8, 8)
    return pieces.permute(0, 4, 5, 2, 1, 3).flatten()


@triton.jit
def load_right_operand(start: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Straight into the registers of the warps that multiply, if they share out the columns."""
    offsets = (
        tl.arange(0, ROWS // 32)[:, None] * (32 * COLUMNS) + tl.arange(0, 32 * COLUMNS)[None, :]
    )
    pieces = tl.load(start + offsets).reshape(ROWS // 32, COLUMNS // 8, 8, 4, 4, 2)
    return pieces.permute(0, 4, 3, 5, 1, 2).reshape(ROWS, COLUMNS)


@triton.jit
def load_fragments(start: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    pieces = tl.load(start + _offsets(ROWS, COLUMNS)).reshape(COLUMNS // 8, ROWS // 16, 8, 4, 2, 2)
    return pieces.permute(1, 4, 2, 0, 3, 5).reshape(ROWS, COLUMNS)


@triton.jit
def store_fragments(start: tl.tensor, tile: tl.tensor) -> None:
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    pieces = tile.reshape(ROWS // 16, 2, 8, COLUMNS // 8, 4, 2).permute(3, 0, 2, 4, 1, 5)
    tl.store(start + _offsets(ROWS, COLUMNS), pieces.reshape(COLUMNS // 8, 8 * ROWS))


@triton.jit
def load_operand(
    matrix: tl.tensor,
    first_row: tl.tensor,
    last_row: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Rows of a plain fp16 matrix, each pair of values read by the thread that multiplies it.

    After an ordinary load, every product would read its left operand from shared memory again.
    """
    pieces = tl.arange(0, COLUMNS // 4)[:, None]
    elements = tl.arange(0, 4 * ROWS)[None, :]
    rows = first_row + elements // 64 * 16 + pieces % 2 * 8 + elements // 8 % 8
    offsets = tl.minimum(rows, last_row) * STRIDE + pieces // 2 * 8 + elements % 8
    values = tl.load(matrix + tl.max_contiguous(offsets, (1, 2)))
    values = values.reshape(COLUMNS // 8, 2, ROWS // 16, 8, 8).permute(2, 1, 3, 0, 4)
    return values.reshape(ROWS, COLUMNS)


@triton.jit
def _offsets(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Threads spread over the last axis, which gives each warp the 16 rows of its products."""
    elements = tl.arange(0, 8 * ROWS)[None, :]
    down = elements // 128 * (16 * COLUMNS) + elements % 128
    return down + tl.arange(0, COLUMNS // 8)[:, None] * 128
