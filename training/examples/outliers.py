"""Finds values that stand for missing data, such as -9999, in a file that does not declare them.

They lie beyond a wide gap. A heavy tail, such as that of rain, thins out with no such gap.
"""

import numpy as np

from runtime import InputError, Trajectories
from training.examples.windows import pieces

KEPT = 16  # distinct values at each end of a channel's range
# The widest gap that is let pass, as a multiple of the range of the values before it.
WIDEST_GAP, WIDEST_GAP_TO_CODE = 20, 1
CODES = np.array(
    [99.9, 99.99, 99, 999, 999.9, 999.99, 9999, 9999.9, 99999, 999999, 32767, 32768, 65535], "f4"
)


class Extremes:
    """The lowest and highest distinct values of each channel, gathered a piece at a time."""

    def __init__(self, channels: int) -> None:
        self.values = [np.empty(0, np.float32) for _ in range(channels)]

    def add(self, frames: np.ndarray) -> None:
        for channel, known in enumerate(self.values):
            field = frames[:, channel]
            field = field[field != 0]  # which solvers write inside obstacles
            if len(known) == 2 * KEPT:
                field = field[(field < known[KEPT - 1]) | (field > known[KEPT])]
            both = np.union1d(known, field)
            self.values[channel] = np.delete(both, slice(KEPT, max(len(both) - KEPT, KEPT)))

    def check(self, data: Trajectories) -> None:
        for channel, values in enumerate(self.values):
            if not len(values):
                continue
            low, high = connected_range(values)
            if values[0] < low or values[-1] > high:
                raise InputError(_describe(data, channel, low, high))


def connected_range(values: np.ndarray) -> tuple[float, float]:
    """From the middle of the sorted extremes, outwards to the first wide gap on each side."""
    is_code, wide = np.isin(np.abs(values), CODES), values.astype(np.float64)
    if len(values) < 2 * KEPT:  # a mask or a parameter, whose few values may lie anywhere
        plain = wide[~is_code & (np.abs(wide) < 1e19)]
        if not plain.size:
            return wide[0], wide[-1]
        low, high = np.searchsorted(wide, [plain[0], plain[-1]])
    else:
        low, high = KEPT - 1, KEPT

    def joins(index: int, neighbour: int) -> bool:
        widest = WIDEST_GAP_TO_CODE if is_code[index] else WIDEST_GAP
        return abs(wide[index] - wide[neighbour]) <= widest * (wide[high] - wide[low])

    while True:
        if low > 0 and joins(low - 1, low):
            low -= 1
        elif high + 1 < len(wide) and joins(high + 1, high):
            high += 1
        else:
            return wide[low], wide[high]


def _describe(data: Trajectories, channel: int, low: float, high: float) -> str:
    for row, first, frames in pieces(data):
        field = frames[:, channel]
        if (far := ((field < low) | (field > high)) & (field != 0)).any():
            time, x, y = np.unravel_index(far.argmax(), far.shape)
            name = data.channels[channel] if data.channels else f"channel {channel}"
            return (
                f"{name} holds {field[time, x, y]:g} in trajectory {row}, frame {first + time}, at "
                f"x={x}, y={y}, far from its other values ({low:.4g} to {high:.4g}). If that marks "
                "missing data, fill it in; if it is real, pass --keep-outliers"
            )
    return "the data changed while it was being read"
