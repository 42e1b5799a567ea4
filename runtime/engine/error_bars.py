"""Turns the scatter of an ensemble's members into an error bar (docs/reference/calibration.md).

A band of `BAND_WIDTH` error bars on either side of the members' mean should hold the truth in
`COVERAGE` of the cells. Members seldom scatter as widely as the model errs, and a few of them give
only a rough standard deviation. Calibration measures the first, and Student's t gives the second.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from runtime.engine.spec import Spec

COVERAGE, BAND_WIDTH = 0.8, 1.2815515655446004  # as for a normal distribution
ROUND_OFF = 1e-6  # of a field's largest value: a few of float32's last places


@dataclass(frozen=True)
class MemberStatistics:
    """Of M members whose samples have a variance of 1."""

    variance: float  # the expected value of the one that they give
    variance_of_mean: float
    band_width: float  # in their own standard deviations, for an error with that same variance

    @classmethod
    def of(cls, members: int, central: bool) -> Self:
        from scipy.special import stdtrit  # which takes a while to import

        sampled = (members - central) / members  # a central forecast does not scatter
        return cls(sampled, sampled / members, float(stdtrit(members - 1, (1 + COVERAGE) / 2)))


def miss_of_mean(members: np.ndarray, true: np.ndarray) -> np.ndarray:
    """In each cell of (..., x, y). Round-off, all that a static field has, counts as no miss."""
    miss = np.abs(members.mean(axis=0) - true)
    return np.where(miss <= ROUND_OFF * np.abs(true).max(axis=(-2, -1), keepdims=True), 0, miss)


def is_calibrated(spec: Spec, ddim_steps: int) -> bool:
    calibration = spec.calibration(ddim_steps)
    return bool(calibration and calibration.spread_frames)


def spread_factors(spec: Spec, ddim_steps: int, members: int, times: range) -> np.ndarray:
    """(time, channel, 1, 1): what multiplies the members' standard deviation. 1 if uncalibrated."""
    calibration = spec.calibration(ddim_steps)
    shape = (len(times), len(spec.channels), *[1] * len(spec.grid))
    if not calibration or not calibration.spread_frames:
        return np.ones(shape, np.float32)
    known, ahead = np.log(calibration.spread_frames), np.log1p(times)
    by_channel = np.log(calibration.spread_gains).reshape(-1, len(known))
    gains = np.exp([np.interp(ahead, known, values) for values in by_channel]).T
    few = MemberStatistics.of(members, spec.central)
    factors = np.sqrt((gains**2 + few.variance_of_mean) / few.variance) * few.band_width
    return (factors / BAND_WIDTH).astype(np.float32).reshape(shape)


def gains_for(widths: np.ndarray, members: int, central: bool) -> np.ndarray:
    """The inverse of `spread_factors`, from the bands' widths in members' standard deviations."""
    few = MemberStatistics.of(members, central)
    squares = (widths / few.band_width) ** 2 * few.variance
    # Where members scatter far too widely, the error of their mean can hide all of the model's.
    return np.sqrt(np.maximum(squares - few.variance_of_mean, squares / 4))
