"""The settings that calibration tries, which are those of the paper's Figure 5."""

import math
from collections.abc import Callable

import numpy as np

from runtime.scores.scoring import Scores

# τ is tried at these quantiles of the uncertainty that steps of F meet.
QUANTILES = (0.95, 0.85, 0.7, 0.5, 0.25)


def over_tau(run: Callable[..., Scores]) -> None:
    """Call `run(tau=...)` from steps of F, at an infinite τ, down to steps of 1, at a τ of 0."""
    uncertainty = run(tau=math.inf)["uncertainty"]
    seen = uncertainty[np.isfinite(uncertainty)]
    between = np.quantile(seen, QUANTILES).tolist() if seen.size else []
    for tau in sorted({*between, 0.0}, reverse=True):
        run(tau=tau)


def over_steps(run: Callable[..., Scores], future: int) -> None:
    """Call `run(step=...)` for the fixed steps between the two ends of `over_tau`."""
    for step in range(future - 1, 1, -1):
        run(step=step)
