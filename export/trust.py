"""Fits which frames to trust, on rollouts of data that the model has not learnt from."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from export.hindcast import Hindcast
from runtime import (
    Calibration,
    DivergedError,
    Engine,
    InputError,
    Spec,
    cli,
    metrics,
    scoring,
    summary,
)
from runtime.scoring import Task

DEFAULT_TOLERANCE = 0.1
# The share of trusted frames within the tolerance here, with a margin over 90% for unseen data.
PRECISION = 0.95
POWERS = (0.25, 4)
LEAST_FRAMES = 20  # since fewer may be within the tolerance by luck
LEAST_UNCERTAINTY = 1e-12
FURTHEST = 2  # trust ends by this multiple of the largest uncertainty that was seen
LATER_STARTS, LEAST_STARTS_EACH = 32, 2  # in all, and in each trajectory
# Wrong input that any data can be made into. It counts where this share of it passes the hindcast.
WRONG_INPUTS = {"at twice the frame interval": 2, "in reverse": -1}
LEAST_PASSING = 0.25


class Frames(NamedTuple):
    """Of rollouts whose hindcasts passed, as (trajectory, time) or flat."""

    uncertainty: np.ndarray  # the largest `relative_uncertainty` so far
    errors: np.ndarray  # of the worst field


@dataclass(frozen=True)
class Fitter:
    engine: Engine
    sampling: dict[str, Any]  # keywords of `Engine.rollout`
    say: Callable[[str], object]

    def fit(self, task: Task, rule: Calibration) -> Calibration:
        """`rule` with a hindcast's limits and an error estimate, or as it is if nothing is safe."""
        if self.engine.spec.context < 2:
            self.say("A hindcast needs a context of two frames or more, so no frame is trusted.")
            return rule
        hindcast = Hindcast.fit(self.engine, task, rule.ddim_steps, self.sampling["seed"])
        asked = self.roll_out(task, hindcast)
        if not np.isfinite(asked.uncertainty).any() and self.strays(task):
            raise InputError("the input lies far outside the training data; check its units")
        groups = [asked]
        gain, power = fit_error(groups, rule.tolerance)
        if gain:  # and other groups can only bring the end of trust forward
            end = (rule.tolerance / gain) ** (1 / power)
            # A host may start at any time, so the promise must hold for early and late starts.
            groups += [self.roll_out(other, hindcast, end) for other in self.other_starts(task)]
            for name, wrong in self.wrong_inputs(task):
                frames = self.roll_out(wrong, hindcast, end, LEAST_PASSING)
                if np.isfinite(frames.uncertainty).any():
                    self.say(f"Hindcasts let this data pass {name}, so trust must hold there too.")
                    groups.append(frames)
            gain, power = fit_error(groups, rule.tolerance)
        gain *= 1 + 1 / len(task.rows)  # since a few trajectories may all be easy ones
        trusted = gain * asked.uncertainty**power < rule.tolerance if gain else asked.errors < 0
        self.report(trusted, asked.errors, len(task.rows), rule.tolerance)
        if not gain:
            return rule
        return dataclasses.replace(
            rule,
            error_gain=gain,
            error_power=power,
            hindcast_limits=tuple(hindcast.limits.ravel().tolist()),
            hindcast_order=hindcast.order,
        )

    def strays(self, task: Task) -> bool:
        observed = task.read(task.rows[:1])[0]
        return bool(scoring.roll_out(self.engine, observed, 1, **self.sampling).strayed.all())

    def roll_out(
        self, task: Task, hindcast: Hindcast, end: float = math.inf, least_passing: float = 0
    ) -> Frames:
        """Frames are left out, as infinite, if the hindcast fails or they lie well past `end`."""
        shape = (len(task.rows), task.frames)
        found = Frames(np.full(shape, np.inf), np.full(shape, np.inf))
        starts = dataclasses.replace(task, frames=0)
        passed = [
            row for row in task.rows if hindcast.passes(self.engine, starts.read([row])[0][0], row)
        ]
        if len(passed) < least_passing * len(task.rows):
            return found
        for row in cli.progress_bar(len(passed), "trajectory", iterable=passed, leave=False):
            with contextlib.suppress(DivergedError), np.errstate(all="ignore"):
                self.follow(task, row, end, found.uncertainty[row], found.errors[row])
        return found

    def follow(
        self, task: Task, row: int, end: float, uncertainty: np.ndarray, errors: np.ndarray
    ) -> None:
        """Fill in one trajectory's frames, as far as the window in which it passes `end`."""
        spec, (observed, true), done = self.engine.spec, task.read([row]), 0
        for window in self.engine.windows(observed, task.frames, ids=row, **self.sampling):
            frames, times = window.frames[None], slice(done, done := done + len(window.frames))
            errors[times] = metrics.field_errors(frames, true[:, times], spec).max(axis=2)
            uncertainty[times] = relative_uncertainty(frames, window.gathered, spec)
            np.maximum.accumulate(uncertainty[:done], out=uncertainty[:done])  # trust never returns
            if not uncertainty[done - 1] < end:
                return

    def other_starts(self, task: Task) -> Iterator[Task]:
        """From the first frames, if more were given, and from all over the first half."""
        context, length = self.engine.spec.context, task.given + task.frames
        places = [task.place(row) for row in task.rows]
        if task.given > context:
            yield Task(task.data, context, task.frames, tuple(places))
        frames = math.ceil(task.frames / 2)
        count = min(math.ceil(LATER_STARTS / len(places)), frames // self.engine.spec.future)
        count = max(count, LEAST_STARTS_EACH)
        delays = np.linspace(task.given - context, length - context - frames, count + 1)[1:]
        if later := sorted({*map(round, delays)} - {task.given - context}):
            shifted = tuple((row, first + delay) for row, first in places for delay in later)
            yield Task(task.data, context, frames, shifted)

    def wrong_inputs(self, task: Task) -> Iterator[tuple[str, Task]]:
        """On a slow or noisy system, or with two frames of context, a hindcast may miss these."""
        context, length = self.engine.spec.context, task.given + task.frames
        for name, stride in WRONG_INPUTS.items():
            frames = (length - 1) // abs(stride) + 1 - context
            if frames < 1:
                continue
            places = tuple(task.place(row) for row in task.rows)
            if stride < 0:
                places = tuple((row, first + length - 1) for row, first in places)
            yield name, Task(task.data, context, frames, places, stride)

    def report(self, trusted: np.ndarray, errors: np.ndarray, count: int, tolerance: float) -> None:
        shares = [share.value for share in summary.of_trust(trusted, errors, tolerance).values()]
        self.say(f"The tolerance is a relative L2 error of {tolerance:g} in every field.")
        if shares[1] is None:
            self.say(f"In {count} unseen trajectories, no frame can be trusted to be within it.")
        else:
            self.say(
                f"In {count} unseen trajectories, {shares[0]:.0%} of the frames are trusted. "
                f"Of the trusted frames, {shares[1]:.0%} are within the tolerance."
            )


def relative_uncertainty(frames: np.ndarray, gathered: np.ndarray, spec: Spec) -> np.ndarray:
    """What `Batch::estimate_error` raises to a power, as (trajectory, time)."""
    sizes = (metrics.field_sizes(frames, spec) / spec.std)[..., spec.varying]
    return gathered / sizes.min(axis=2, initial=np.inf)


def fit_error(groups: Sequence[Frames], tolerance: float) -> tuple[float, float]:
    """The gain and power of error ≈ gain·uncertainty^power, which is `tolerance` where trust ends.

    The first group gives the power and the end, which any other brings forward if too many of its
    trusted frames would be wrong. A gain of 0 gives no estimate, and trusts no frame.
    """
    logs = [_logarithms(group, tolerance) for group in groups]
    x, y, _ = logs[0]
    if not len(x) or x[-1] <= math.log(LEAST_UNCERTAINTY):
        return 0.0, 1.0
    power = float(np.clip(np.cov(x, y, bias=True)[0, 1] / max(x.var(), 1e-12), *POWERS))
    end = x[-1] + math.log(FURTHEST)
    for index, (x, y, within) in enumerate(logs):
        if index and within[x < end].sum() >= PRECISION * (x < end).sum():
            continue
        count = count_trusted(x, within)
        # Where the data does not show the end of trust, the upper edge of its errors leads to it.
        by_edge = (np.log(tolerance) - np.quantile(y - power * x, PRECISION)) / power
        if count == 0 and x[0] <= math.log(LEAST_UNCERTAINTY):
            return 0.0, 1.0
        if count == 0:
            end = min(end, by_edge, x[0] - math.log(FURTHEST))
        elif count < len(x):
            end = min(end, (x[count - 1] + x[count]) / 2)
        else:
            end = min(end, max(by_edge, x[-1] + 1e-3))
    return float(tolerance * np.exp(-power * end)), power


def _logarithms(group: Frames, tolerance: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of the finite uncertainties in ascending order, and of their errors; and which are within."""
    uncertainty, errors = group.uncertainty.ravel(), group.errors.ravel()
    order = np.argsort(uncertainty)[: np.isfinite(uncertainty).sum()]
    x = np.log(np.maximum(uncertainty[order].astype(np.float64), LEAST_UNCERTAINTY))
    # A truth that decays to nothing has relative errors of any size, and a flat one of 0.
    y = np.log(np.clip(errors[order], tolerance / 1000, tolerance * 10))
    return x, y, errors[order] <= tolerance


def count_trusted(ascending: np.ndarray, within: np.ndarray) -> int:
    """How many of the first frames to trust: the count that judges most rightly at `PRECISION`."""
    counts = np.flatnonzero(np.diff(ascending, append=np.inf) > 0) + 1  # ties go together
    right = np.cumsum(within)[counts - 1]
    sure = (right >= PRECISION * counts) & (counts >= min(LEAST_FRAMES, len(within)))
    gain = np.where(sure, right - (counts - right), 0)
    return int(counts[gain.argmax()]) if gain.any() else 0
