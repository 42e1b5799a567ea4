"""Statistics over trajectories, with standard errors. Rows that are not finite are left out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# From totals over trajectories, (column, ...), to the statistic.
Statistic = Callable[[np.ndarray], np.ndarray]


class Estimate(NamedTuple):
    value: float | None  # None where the data does not define it
    standard_error: float | None
    trajectories: int


def pooled(statistic: Statistic, sums: np.ndarray) -> Estimate:
    """A function of the totals of `sums` (trajectory, column), and its jackknife error.

    The trajectory is the unit, since the frames of one are far from independent.
    """
    sums = sums[np.isfinite(sums).all(axis=1)].astype(np.float64)
    total, count = sums.sum(axis=0), len(sums)
    with np.errstate(all="ignore"):
        value = statistic(total)
        error = np.sqrt(count - 1) * statistic((total - sums).T).std() if count > 1 else np.nan
    if not np.isfinite(value):
        return Estimate(None, None, count)
    return Estimate(float(value), float(error) if np.isfinite(error) else None, count)


def ratio(above: np.ndarray, below: np.ndarray) -> Estimate:
    """Of the totals of two values that each trajectory has."""
    return pooled(lambda totals: totals[0] / totals[1], np.stack([above, below], axis=1))


def mean(values: np.ndarray) -> Estimate:
    return ratio(values, np.ones(len(values)))


def moments(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The sums for `pearson`, from pairs (trajectory, pair)."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.stack([np.ones_like(a), a, b, a * a, b * b, a * b], axis=1).sum(axis=2)


def pearson(totals: np.ndarray) -> np.ndarray:
    """It is 0 where either side is flat."""
    a, b, aa, bb, ab = totals[1:] / totals[0]
    flat = (aa - a * a <= 1e-12 * aa) | (bb - b * b <= 1e-12 * bb)
    return np.where(flat, 0, (ab - a * b) / np.sqrt((aa - a * a) * (bb - b * b)))
