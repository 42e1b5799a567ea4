"""Fits which frames to trust, on rollouts of data that the model has not learnt from."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline

from export.calibration.hindcast import Hindcast
from runtime import Calibration, DivergedError, Engine, InputError, Spec, cli
from runtime.scores import metrics, scoring, summary
from runtime.scores.scoring import Task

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
# Fainter fields can pass the hindcast and still drift, so the data is also tried at this amplitude.
FAINT, SIZE_POWERS = 0.25, (1.0, 2.0, 3.0, 4.0)
# So can another rate. The data is tried so much faster and slower, for as long as it passes.
RATE_ERRORS = (0.05, 0.1, 0.2)


class Frames(NamedTuple):
    """Of rollouts whose hindcasts passed, as (trajectory, time) or flat."""

    uncertainty: np.ndarray  # gathered, over a power of the size; the largest so far
    errors: np.ndarray  # of the worst field


class Rollouts(NamedTuple):
    """(trajectory, time). Frames that were left out have gathered an infinite uncertainty."""

    gathered: np.ndarray
    sizes: np.ndarray  # from `smallest_sizes`
    errors: np.ndarray

    def frames(self, size_power: float) -> Frames:
        """As in `Batch::estimate_error`. Trust never returns, so the largest so far counts."""
        with np.errstate(all="ignore"):
            uncertainty = self.gathered / self.sizes**size_power
        return Frames(np.maximum.accumulate(uncertainty, axis=1), self.errors)


@dataclass(frozen=True)
class Fitter:
    engine: Engine
    sampling: dict[str, Any]  # keywords of `Engine.rollout`
    say: Callable[[str], object]

    def fit(self, task: Task, rule: Calibration) -> Calibration:
        """`rule` with a hindcast's limits and an error estimate, or as it is if nothing is safe."""
        if self.engine.spec.context < 2:
            self.say(
                "No frame will be trusted. The input is checked by forecasting its last frame from "
                "those before, which needs a model trained with --context 2 or more."
            )
            return rule
        hindcast = Hindcast.fit(self.engine, task, rule.ddim_steps, self.sampling["seed"])
        tolerance, asked = rule.tolerance, self.roll_out(task, hindcast)
        if not np.isfinite(asked.gathered).any() and self.strays(task):
            raise InputError("the input lies far outside the training data; check its units")
        faint = self.roll_out(task, hindcast, least_passing=LEAST_PASSING, amplitude=FAINT)

        def trusted_at(size_power: float) -> int:
            pair = [asked.frames(size_power), faint.frames(size_power)]
            return int(trusted_by(pair[0], *fit_error(pair, tolerance), tolerance).sum())

        size_power = max(SIZE_POWERS, key=trusted_at) if np.isfinite(faint.gathered).any() else 1.0
        groups = [asked.frames(size_power), faint.frames(size_power)]
        gain, power = fit_error(groups, tolerance)
        if gain:  # and other groups can only bring the end of trust forward
            stop = size_power, (tolerance / gain) ** (1 / power)
            # A host may start at any time, so the promise must hold for early and late starts.
            others = [self.roll_out(other, hindcast, stop) for other in self.other_starts(task)]
            for name, wrong in self.wrong_inputs(task):
                others.append(self.roll_out(wrong, hindcast, stop, LEAST_PASSING))
                if np.isfinite(others[-1].gathered).any():
                    self.say(
                        f"The model cannot tell this data from the same data {name}, so it will "
                        "trust frames only as far ahead as is safe for both."
                    )
            others += self.other_rates(task, hindcast, stop)
            gain, power = fit_error([*groups, *(o.frames(size_power) for o in others)], tolerance)
        gain *= 1 + 1 / len(task.rows)  # since a few trajectories may all be easy ones
        trusted = trusted_by(groups[0], gain, power, tolerance)
        self.report(trusted, asked.errors, len(task.rows), rule.tolerance)
        if not gain:
            return rule
        rates = hindcast.rate_limits
        return dataclasses.replace(
            rule,
            error_gain=gain,
            error_power=power,
            size_power=size_power,
            hindcast_limits=tuple(hindcast.limits.ravel().tolist()),
            hindcast_order=hindcast.order,
            rate_limits=() if rates is None else tuple(rates.ravel().tolist()),
        )

    def strays(self, task: Task) -> bool:
        observed = task.read(task.rows[:1])[0]
        return bool(scoring.roll_out(self.engine, observed, 1, **self.sampling).strayed.all())

    def roll_out(
        self,
        task: Task,
        hindcast: Hindcast,
        stop: tuple[float, float] = (1.0, math.inf),
        least_passing: float = 0,
        amplitude: float = 1,
        rate: float = 1,
    ) -> Rollouts:
        """Those that pass the hindcast, until at a size power they reach an uncertainty: `stop`."""
        spec = self.engine.spec
        count = min(task.frames, int((task.given + task.frames - 1) / rate) + 1 - task.given)
        shape, mean = (len(task.rows), max(count, 1)), np.reshape(spec.mean, (-1, 1, 1))
        found = Rollouts(np.full(shape, np.inf), np.ones(shape), np.full(shape, np.inf))

        def read(row: int, frames: int) -> list[np.ndarray]:
            if rate == 1:
                parts = dataclasses.replace(task, frames=frames).read([row])
                return [p if amplitude == 1 else mean + amplitude * (p - mean) for p in parts]
            times = rate * np.arange(task.given + frames)
            # A spline hardly depends on frames further away than this.
            needed = min(math.ceil(times[-1]) + 8 - task.given, task.frames)
            whole = np.concatenate(dataclasses.replace(task, frames=needed).read([row]), axis=1)
            spline = CubicSpline(range(whole.shape[1]), whole, axis=1)
            return np.split(spline(times), [task.given], axis=1)

        rows = task.rows if count > 0 else ()
        passed = [row for row in rows if hindcast.passes(self.engine, read(row, 0)[0], row)]
        if len(passed) < least_passing * len(task.rows):
            return found
        for row in cli.progress_bar(len(passed), "trajectory", iterable=passed, leave=False):
            (observed, true), done = read(row, count), 0
            with contextlib.suppress(DivergedError), np.errstate(all="ignore"):
                for window in self.engine.windows(observed, count, ids=row, **self.sampling):
                    frames, times = window.frames[None], slice(done, done + len(window.frames))
                    done = times.stop
                    found.gathered[row, times] = window.gathered
                    found.sizes[row, times] = smallest_sizes(frames, spec)[0]
                    errors = metrics.field_errors(frames, true[:, times], spec)
                    found.errors[row, times] = errors[0].max(axis=1)
                    if not window.gathered[-1] / found.sizes[row, done - 1] ** stop[0] < stop[1]:
                        break
        return found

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

    def other_rates(
        self, task: Task, hindcast: Hindcast, stop: tuple[float, float]
    ) -> Iterator[Rollouts]:
        """The data interpolated in time, as if its constants or its frame interval were off."""
        for sign in (1, -1):
            for error in RATE_ERRORS:
                found = self.roll_out(task, hindcast, stop, LEAST_PASSING, rate=1 + sign * error)
                if not np.isfinite(found.gathered).any():
                    break
                yield found

    def report(self, trusted: np.ndarray, errors: np.ndarray, count: int, tolerance: float) -> None:
        shares = [
            share.value for share in summary.trust_shares(trusted, errors, tolerance).values()
        ]
        self.say(f"The tolerance is a relative L2 error of {tolerance:g} in every field.")
        tested = f"On {count} {'trajectory' if count == 1 else 'trajectories'} new to the model"
        if shares[1] is None:
            self.say(
                f"{tested}, no frame can be trusted. Train the model further, or raise --tolerance."
            )
        else:
            self.say(
                f"{tested}, {shares[0]:.0%} of the frames are trusted. "
                f"Of the trusted frames, {shares[1]:.0%} are within the tolerance."
            )


def smallest_sizes(frames: np.ndarray, spec: Spec) -> np.ndarray:
    """(trajectory, time): the size of the smallest field that varies, in normalised units."""
    sizes = (metrics.field_sizes(frames, spec) / spec.std)[..., spec.varying]
    return sizes.min(axis=2, initial=np.inf)


def trusted_by(group: Frames, gain: float, power: float, tolerance: float) -> np.ndarray:
    return gain * group.uncertainty**power < tolerance if gain else group.errors < 0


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
