"""Fits the error of a rollout's frames to the uncertainty gathered on the way to them."""

import numpy as np

from runtime import InputError, Spec

# The share of trusted frames within the tolerance here, with a margin over 90% for unseen data.
PRECISION = 0.95
POWERS = (0.25, 4)
LEAST_GATHERED = 1e-12


def fit_error(gathered: np.ndarray, errors: np.ndarray, tolerance: float) -> tuple[float, float]:
    """The gain and power of error ≈ gain·gathered^power, which meets `tolerance` where trust ends.

    A gain of 0 gives no estimate, and trusts no frame.
    """
    gathered, errors = gathered.ravel(), errors.ravel()
    order = np.argsort(gathered)[: np.isfinite(gathered).sum()]
    if not len(order):
        raise InputError("the input lies far outside the training data; check its units")
    gathered, errors = gathered[order].astype(np.float64), errors[order]
    if gathered[-1] < LEAST_GATHERED:
        return 0.0, 1.0
    x = np.log(np.maximum(gathered, LEAST_GATHERED))
    # A truth that decays to nothing has relative errors of any size, and a flat one of 0.
    y = np.log(np.clip(errors, tolerance / 1000, tolerance * 10))
    power = float(np.clip(np.cov(x, y, bias=True)[0, 1] / max(x.var(), 1e-12), *POWERS))

    count = count_trusted(x, errors <= tolerance)
    if count == 0 and gathered[0] < LEAST_GATHERED:
        return 0.0, 1.0
    if count == 0:
        end = x[0] - np.log(10)
    elif count < len(x):
        end = (x[count - 1] + x[count]) / 2
    else:
        # The data does not show where trust ends, so follow the upper edge of its errors on.
        edge = np.quantile(y - power * x, PRECISION)
        end = max((np.log(tolerance) - edge) / power, x[-1] + 1e-3)
    return float(tolerance * np.exp(-power * end)), power


def count_trusted(ascending: np.ndarray, within: np.ndarray) -> int:
    """How many of the first frames to trust: the count that judges most rightly at `PRECISION`."""
    counts = np.flatnonzero(np.diff(ascending, append=np.inf) > 0) + 1  # ties go together
    right = np.cumsum(within)[counts - 1]
    gain = np.where(right >= PRECISION * counts, right - (counts - right), 0)
    return int(counts[gain.argmax()]) if gain.any() else 0


def default_tolerance(spec: Spec) -> float:
    """A tenth, or less on fields with a large offset, such as kelvin, where noise would pass."""
    variation = np.linalg.norm(spec.std) / np.linalg.norm([spec.mean, spec.std])
    return float(f"{min(0.1, variation / 4):.2g}")
