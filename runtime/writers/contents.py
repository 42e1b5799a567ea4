"""The arrays of an output."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

# Each array's type, and what it says.
OF_ROLLOUTS = {
    "frames": ("<f4", "predicted frames"),
    "uncertainty": ("<f4", "L2 norm of the samples' standard deviation, in normalised units"),
    "step": ("<i4", "size of the step that accepted the frame"),
    "trusted": ("?", "whether the hindcast passed, and every field is likely within the tolerance"),
}
OF_ENSEMBLES = {
    "ensemble_mean": ("<f4", "mean over the members"),
    "ensemble_spread": ("<f4", "standard deviation over the members, with divisor M - 1"),
}
ERROR_BAR = "error bar: the truth lies within 1.28 of these from the mean in about 80% of cells"
BLOCK_VALUES = 2**19  # that are handled at once, unless one frame has more


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]  # rows, times, and then a frame's shape or nothing
    dtype: np.dtype
    long_name: str

    @property
    def nbytes(self) -> int:
        return self.place(self.shape[0], 0)

    def place(self, row: int, time: int) -> int:
        """In bytes from the array's start."""
        return (row * self.shape[1] + time) * math.prod(self.shape[2:]) * self.dtype.itemsize


@dataclass(frozen=True)
class Contents:
    """Member m of start i is the trajectory in row i·M + m."""

    starts: int
    members: int
    frames: int
    frame_shape: tuple[int, ...]
    spread_is_calibrated: bool = False

    @property
    def rows(self) -> int:
        return self.starts * self.members

    @functools.cached_property
    def arrays(self) -> dict[str, Array]:
        arrays = {}
        for name, (dtype, text) in (
            OF_ROLLOUTS | (OF_ENSEMBLES if self.members > 1 else {})
        ).items():
            shape = (self.starts if name in OF_ENSEMBLES else self.rows, self.frames)
            field = name == "frames" or name in OF_ENSEMBLES
            is_error_bar = name == "ensemble_spread" and self.spread_is_calibrated
            long_name = ERROR_BAR if is_error_bar else text
            arrays[name] = Array(shape + self.frame_shape * field, np.dtype(dtype), long_name)
        return arrays

    def blocks(self, first: int = 0) -> Iterator[range]:
        """The times from `first` on, in runs of a bounded size."""
        size = max(BLOCK_VALUES // math.prod(self.frame_shape), 1)
        return (range(self.frames)[time : time + size] for time in range(first, self.frames, size))
