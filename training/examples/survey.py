"""What a sample of the data shows: how fast it changes, which totals it keeps, where it wraps."""

import math
from collections.abc import Iterator

import numpy as np

from runtime import Trajectories

SAMPLES, SAMPLE_VALUES = 64, 2**24  # the most stretches, and values, that are read
# The drift of a field's mean along a trajectory, as a share of the field's deviation.
KEPT_DRIFT, MOST_DRIFT = 1e-4, 2e-2


def stretches(data: Trajectories, frames: int) -> Iterator[np.ndarray]:
    """So many frames in a row, from places spread over the trajectories and their times."""
    count = min(max(SAMPLE_VALUES // (frames * math.prod(data.shape[2:])), 4), SAMPLES)
    starts = np.linspace(0, 1, count) ** 2 * (data.shape[1] - frames)  # as training draws them
    rows = np.random.default_rng(0).integers(len(data), size=count)
    for row, start in zip(rows, starts.astype(int), strict=True):
        yield data[row, start : start + frames].astype(np.float64)


def changes(data: Trajectories, future: int) -> np.ndarray:
    """(future, channel): the root-mean-square change over 1 to `future` frames."""
    squares = [
        np.square(frames[1:] - frames[0]).reshape(future, data.shape[2], -1).mean(-1)
        for frames in stretches(data, future + 1)
    ]
    return np.sqrt(np.mean(squares, axis=0))


def drifts(data: Trajectories) -> np.ndarray:
    """How far each channel's mean moves along a trajectory at most, over its deviation.

    It is NaN for a channel that does not change at all.
    """
    rows = np.unique(np.linspace(0, len(data) - 1, 8).astype(int))
    moved, deviation, changed = np.zeros((3, data.shape[2]))
    for row in rows:
        frames = data[row, :: max(data.shape[1] // 7, 1)].astype(np.float64)
        frames = frames.reshape(*frames.shape[:2], -1)
        moved = np.maximum(moved, np.ptp(frames.mean(-1), axis=0))
        deviation = np.maximum(deviation, frames.std(axis=(0, 2)))
        changed = np.maximum(changed, np.ptp(frames, axis=0).max(-1))
    return moved / np.where(changed > 0, deviation, np.nan)


def periodic_axes(data: Trajectories) -> tuple[bool, ...]:
    """Those whose last and first cells change together, just as any other neighbours do."""
    steps = np.concatenate([np.diff(frames, axis=0) for frames in stretches(data, 2)])
    fields = [field for field in steps.swapaxes(0, 1) if field.any()]
    return tuple(
        bool(fields) and all(_wraps(np.moveaxis(field, axis, 0)) for field in fields)
        for axis in range(1, steps.ndim - 1)
    )


def _wraps(rows: np.ndarray) -> bool:
    if len(rows) < 8:
        return False
    # A change that all cells share, such as uniform heating, would make opposite walls look alike.
    rows = rows - rows.mean((0, *range(2, rows.ndim)), keepdims=True)
    # For each pair of neighbours, 0 if they are equal and 1 if they are unrelated.
    before, across, after = (
        np.square(a - b).sum() / (np.square([a, b]).sum() or 1)
        for a, b in ((rows[i], rows[i + 1]) for i in (-2, -1, 0))
    )
    low, high = sorted([before, after])
    # Ends that are equal, as in a mirror image or a repeated column, are not neighbours either.
    return bool(low / 2 < across < min(2 * high, (1 + high) / 2, 0.8))
