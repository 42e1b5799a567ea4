"""The method as the rivals run it, in operations that NumPy and PyTorch share."""

import math
from typing import Any

import numpy as np

from benchmarks.harness.job import DDIM_STEPS, SAMPLES
from runtime import Spec

LEVELS = [1 - step / DDIM_STEPS for step in range(DDIM_STEPS)]
# Under the cosine schedule every DDIM step is x ← A·x + B·v.
A, B = math.cos(math.pi / 2 / DDIM_STEPS), -math.sin(math.pi / 2 / DDIM_STEPS)


def normalisation(spec: Spec) -> np.ndarray:
    """The mean and the standard deviation, each (channel, 1, 1)."""
    return np.array([spec.mean, spec.std], np.float32)[..., None, None]


def choose_step(xp: Any, uncertainty: Any, tau: float) -> Any:
    """Eq. 5, for each row."""
    leads = xp.arange(1, uncertainty.shape[1] + 1, device=uncertainty.device)
    return xp.amax(xp.where(uncertainty < tau, leads, 1), 1)


def conclude(
    xp: Any, context: Any, x: Any, change_scale: float, tau: float = math.inf, central: Any = None
) -> tuple[Any, Any, Any, Any]:
    """The first sample, the uncertainty (Eq. 4), the step (Eq. 5) and the next context.

    `xp` is the arrays' library. `context` has a row for each trajectory and `x` for each sample.
    With an infinite τ the rule does all its work and every step is F. A `central` forecast is
    accepted in place of the first sample.
    """
    count, future = context.shape[0], x.shape[1]
    samples = x.reshape(count, SAMPLES, future, -1)
    squares = (samples - samples.mean(1)[:, None]) ** 2
    uncertainty = xp.sqrt(squares.sum((1, 3)) / (SAMPLES - 1))
    first = x[::SAMPLES] if central is None else central
    if change_scale:
        first, uncertainty = context[:, -1:] + change_scale * first, change_scale * uncertainty
    step = choose_step(xp, uncertainty, tau)
    history = xp.concatenate([context, first], 1)
    kept = step[:, None] + xp.arange(context.shape[1], device=x.device)
    return first, uncertainty, step, history[xp.arange(count, device=x.device)[:, None], kept]


def largest_divisor(number: int, limit: int) -> int:
    """A chunk size that leaves no remainder, which would need a compilation of its own."""
    return max(size for size in range(1, max(limit, 1) + 1) if number % size == 0)
