"""Scores forecasts a group of trajectories at a time, and keeps a few numbers of each."""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from runtime import DivergedError, Engine, InputError, Result, Spec, cli, readers
from runtime.engine.controller import GPU_ROWS
from runtime.engine.results import window_steps
from runtime.runs.ranks import Ranks
from runtime.scores import metrics

# Arrays whose first axis is the trajectory. Those of any share of the rows can be concatenated.
Scores = dict[str, np.ndarray]
Progress = Callable[[int], object] | None

GROUP_VALUES = 2**26  # in a group's true frames, unless one trajectory has more
WINDOWS_PER_TRAJECTORY = 4
LARGEST_FIELD_ERROR = 100


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that name the trajectories to score, and say where to split them."""
    add = parser.add_argument
    add(
        "--input",
        "--data",
        type=Path,
        required=True,
        metavar="FILE",
        help=f"the true trajectories: {readers.HELP}",
    )
    add(
        "--given",
        type=cli.positive,
        metavar="N",
        help="forecast from the first N frames; default: as many as the model reads",
    )
    add(
        "--frames",
        type=cli.positive,
        metavar="N",
        help="how many frames to score; default: all the rest",
    )
    readers.add_arguments(parser)


@dataclass(frozen=True)
class Task:
    """To forecast `frames` frames of each trajectory from its first `given`."""

    data: readers.Trajectories
    given: int
    frames: int
    # If given, each trajectory is a stretch of the data: that of a row, from a frame on.
    places: tuple[tuple[int, int], ...] = ()
    stride: int = 1  # from one of its frames to the next, in the data

    @classmethod
    def of(
        cls, data: readers.Trajectories | np.ndarray, given: int, frames: int | None = None
    ) -> Self:
        if data.shape[1] < given + (frames or 1):
            raise InputError(
                f"the input holds {data.shape[1]} frames, "
                f"too few for {given} given and {frames or 1} more"
            )
        return cls(readers.wrap(data), given, frames or data.shape[1] - given)

    @property
    def rows(self) -> range:
        return range(len(self.places or self.data))

    def place(self, row: int) -> tuple[int, int]:
        return self.places[row] if self.places else (row, 0)

    def read(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The given frames, and the true ones that follow."""
        length = self.given + self.frames
        data = np.stack(
            [
                self.data.view(time=slice(first, None, self.stride))[row, :length]
                for row, first in map(self.place, rows)
            ]
        )
        return data[:, : self.given], data[:, self.given :]

    def groups(self, rows: Sequence[int], batch: int) -> Iterator[Sequence[int]]:
        """A few batches each, so that a finished trajectory's slot is mostly refilled."""
        values = (self.given + self.frames) * math.prod(self.data.shape[2:])
        size = max(min(4 * batch, GROUP_VALUES // values), 1)
        return (rows[first : first + size] for first in range(0, len(rows), size))


def default_batch(engine: Engine) -> int:
    return engine.threads if engine.device == "cpu" else GPU_ROWS // 2


def concatenate(parts: Sequence[Scores]) -> Scores:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def score_on_ranks(ranks: Ranks, task: Task, score: Callable[[Sequence[int]], Scores]) -> Scores:
    """Each rank scores a run of the trajectories, and all get the scores of all."""
    first, end = (math.ceil(len(task.rows) * (ranks.rank + n) / ranks.size) for n in (0, 1))
    parts = ranks.gather(score(task.rows[first:end]) if first < end else None)
    return concatenate([part for part in parts if part])


def score_frames(predicted: np.ndarray, observed: np.ndarray, true: np.ndarray) -> Scores:
    """Of any method. A trajectory that diverged scores NaN."""
    diverged = ~np.isfinite(predicted).all(axis=(1, 2, 3, 4))
    with np.errstate(all="ignore"):
        r = metrics.correlations(predicted, true)
        scores = {
            "rel_l2": metrics.relative_l2(predicted, true),
            "vrmse": metrics.vrmse(predicted, true),
            "t_above_0_9": metrics.time_above(r),
            "spectrum_distance": metrics.spectrum_distance(predicted, true, observed),
            "correlation_by_frame": r,
        }
    for values in scores.values():
        values[diverged] = np.nan
    return scores | {"diverged": diverged}


def score_fields(predicted: np.ndarray, true: np.ndarray, spec: Spec) -> Scores:
    """Those in which every field counts alike, whatever its units."""
    by_frame, whole = (f(predicted, true, spec) for f in (metrics.field_errors, metrics.field_l2))
    # A field that is zero throughout has a relative error of any size.
    counted = np.minimum(whole, LARGEST_FIELD_ERROR)[:, spec.varying or slice(None)]
    return {
        "error_by_frame_and_field": by_frame,
        "error_by_frame": by_frame.max(axis=2),
        "l2_by_field": whole,
        "field_l2": counted.mean(axis=1),
    }


def score_persistence(task: Task, rows: Sequence[int]) -> Scores:
    """Of repeating the last given frame."""
    groups = (task.read(group) for group in task.groups(rows, 1))
    return concatenate([score_frames(np.broadcast_to(o[:, -1:], t.shape), o, t) for o, t in groups])


def roll_out(engine: Engine, observed: np.ndarray, frames: int, **keywords: Any) -> Result:
    """`Engine.rollout`, with NaN in place of an error where a trajectory diverges."""
    try:
        return engine.rollout(observed, frames, **keywords)
    except DivergedError as error:
        assert error.result is not None
        return error.result


def score_rollouts(
    engine: Engine, task: Task, rows: Sequence[int], progress: Progress = None, **sampling: Any
) -> Scores:
    """`sampling` holds keywords of `Engine.rollout`. A trajectory's id is its row."""

    def score(group: Sequence[int]) -> Scores:
        observed, true = task.read(group)
        result = roll_out(engine, observed, task.frames, ids=group, progress=progress, **sampling)
        with np.errstate(all="ignore"):
            errors = score_fields(result.frames, true, engine.spec)
        names = ("step", "uncertainty", "gathered", "trusted", "withheld")
        reports = {name: getattr(result, name) for name in names}
        scores = score_frames(result.frames, observed, true) | reports
        return scores | errors | count_work(engine, result)

    batch = sampling.get("batch") or default_batch(engine)
    return concatenate([score(group) for group in task.groups(rows, batch)])


def short_horizons(steps: Sequence[int], future: int) -> list[int]:
    """How many frames each window predicts when they stop short, as in `Batch::accept`."""
    horizons = [future]
    for step in steps:
        horizons.append(min(future, 2 * step if step >= horizons[-1] else step + 1))
    return horizons[:-1]


def count_work(engine: Engine, result: Result) -> Scores:
    """Each trajectory's windows, the sum of their steps, and its frames through the network."""
    spec, passes = engine.spec, result.samples * result.ddim_steps
    counts = []
    for steps in map(window_steps, result.step):
        if spec.central:  # the trunk is nearly all of it, whatever the samples and their frames
            work = len(steps) * (spec.context + spec.future)
        elif not spec.causal:
            work = len(steps) * passes * (spec.context + spec.future)
        else:
            horizons = steps if result.tau is None else [spec.future] * len(steps)
            if result.short_windows:
                horizons = short_horizons(steps, spec.future)
            work = len(steps) * spec.context + passes * sum(horizons)
        counts.append((len(steps), sum(steps), work))
    return dict(zip(("windows", "advance", "work"), np.transpose(counts), strict=True))


def score_windows(
    engine: Engine, task: Task, rows: Sequence[int], progress: Progress = None, **sampling: Any
) -> Scores:
    """Each frame's uncertainty and error, in single windows from true context at even intervals."""
    spec = engine.spec
    future, starts = window_starts(engine, task)
    sampling |= {"tau": None, "step": future, "progress": progress}

    def score(group: Sequence[int]) -> Scores:
        data = np.concatenate(task.read(group), axis=1)
        uncertainty, errors = [], []
        for start in starts:
            first = task.given + start
            ids = [window_id(row, start) for row in group]
            result = roll_out(engine, data[:, :first], future, ids=ids, **sampling)
            error = result.frames - data[:, first : first + future]
            uncertainty.append(result.uncertainty)
            errors.append(metrics.frame_norms(error / np.reshape(spec.std, (-1, 1, 1))))
        return {"window_uncertainty": np.hstack(uncertainty), "window_error": np.hstack(errors)}

    batch = sampling.get("batch") or default_batch(engine)
    return concatenate([score(group) for group in task.groups(rows, batch)])


def window_id(row: int, start: int) -> int:
    """For a window that is rolled out on its own, so that it has its own noise."""
    return row + (start << 32)


def window_starts(engine: Engine, task: Task) -> tuple[int, list[int]]:
    """The frames in each of `score_windows`' windows, and their starts after the given frames."""
    future = min(engine.spec.future, task.frames)
    starts = np.linspace(0, task.frames - future, WINDOWS_PER_TRAJECTORY).astype(int)
    return future, np.unique(starts).tolist()
