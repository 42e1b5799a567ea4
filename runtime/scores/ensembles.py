"""Scores of ensembles: whether the members, and the error bars made of them, are honest."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime import Engine, Result
from runtime.engine import error_bars
from runtime.scores import estimates, scoring, summary
from runtime.scores.scoring import Progress, Scores, Task

PARTS = 4  # of a rollout, whose first is early and whose last is late


def roll_out_members(
    engine: Engine, task: Task, row: int, members: int, **keywords: Any
) -> tuple[Result, np.ndarray]:
    """One trajectory's members, as `rollout --ensemble` makes them, and its true frames."""
    observed, true = task.read([row])
    starts = observed[:, -engine.spec.context :].repeat(members, axis=0)
    names = {"ids": [row] * members, "members": range(members)}
    return scoring.roll_out(engine, starts, task.frames, **names, **keywords), true[0]


def crps(members: np.ndarray, true: np.ndarray) -> np.ndarray:
    """In each cell, in its fair form: an ensemble's size does not change the expected value."""
    count, misses = len(members), members - true
    weights = np.arange(1 - count, count, 2) / (count * (count - 1))
    return np.abs(misses).mean(axis=0) - np.tensordot(weights, np.sort(misses, axis=0), 1)


def rank_counts(members: np.ndarray, true: np.ndarray) -> np.ndarray:
    """How many cells have 0 to M members under the truth. A tie is shared among its ranks."""
    below, tied = (members < true).sum(axis=0).ravel(), (members == true).sum(axis=0).ravel()
    share, size = 1 / (tied + 1), len(members) + 2
    return np.cumsum(np.bincount(below, share, size) - np.bincount(below + tied + 1, share, size))[
        :-1
    ]


def score_members(members: np.ndarray, true: np.ndarray, factors: np.ndarray) -> Scores:
    """One frame: members (member, channel, x, y) in normalised units, and `spread_factors`."""
    miss, spread = error_bars.miss_of_mean(members, true), members.std(axis=0, ddof=1)
    cells = tuple(range(1, true.ndim))
    return {
        "crps": crps(members, true).mean(cells),
        "squared_error": np.square(miss).mean(cells),
        "squared_spread": np.square(factors * spread).mean(cells),
        "coverage": (miss <= error_bars.BAND_WIDTH * factors * spread).mean(cells),
        "raw_coverage": (miss <= error_bars.BAND_WIDTH * spread).mean(cells),
        "ranks": rank_counts(members, true) / true.size,
    }


def score_ensembles(
    engine: Engine,
    task: Task,
    rows: Sequence[int],
    members: int,
    progress: Progress = None,
    **sampling: Any,
) -> Scores:
    """(trajectory, time, varying channel or rank). They are NaN if any member diverged."""
    spec = engine.spec
    fields = spec.varying or list(range(len(spec.channels)))
    std = np.reshape(spec.std, (-1, 1, 1))[fields]

    def score(row: int) -> Scores:
        result, true = roll_out_members(engine, task, row, members, progress=progress, **sampling)
        factors = error_bars.spread_factors(spec, result.ddim_steps, members, range(task.frames))
        with np.errstate(all="ignore"):
            frames = [
                score_members(
                    result.frames[:, t, fields] / std, true[t, fields] / std, factors[t, fields]
                )
                for t in range(task.frames)
            ]
        valid = 1 if np.isfinite(result.frames).all() else np.nan
        return {name: valid * np.array([[f[name] for f in frames]]) for name in frames[0]}

    return scoring.concatenate([score(row) for row in rows])


def report(engine: Engine, scores: Scores, ddim_steps: int) -> dict[str, Any]:
    """Of `score_ensembles` on every trajectory. Every varying field counts alike."""
    coverage, spec = scores["coverage"], engine.spec
    part = max(coverage.shape[1] // PARTS, 1)

    def mean(values: np.ndarray) -> estimates.Estimate:
        return estimates.mean(values.reshape(len(values), -1).mean(axis=1))

    squares = [scores[name].mean(axis=(1, 2)) for name in ("squared_spread", "squared_error")]
    found = {
        "crps": mean(scores["crps"]),
        "spread_over_error": estimates.pooled(
            lambda totals: np.sqrt(totals[0] / totals[1]), np.stack(squares, axis=1)
        ),
        "coverage": mean(coverage),
        "coverage_early": mean(coverage[:, :part]),
        "coverage_late": mean(coverage[:, -part:]),
        "raw_coverage": mean(scores["raw_coverage"]),
    }
    names = [spec.channels[index] for index in spec.varying] or spec.channels
    return {
        "members": scores["ranks"].shape[2] - 1,
        "diverged": np.flatnonzero(np.isnan(coverage[:, 0, 0])).tolist(),
        "calibrated": error_bars.is_calibrated(spec, ddim_steps),
        **summary.flattened(found),
        "coverage_by_frame": [mean(values).value for values in coverage.swapaxes(0, 1)],
        "rank_histogram": [mean(values).value for values in np.moveaxis(scores["ranks"], 2, 0)],
        "fields": [
            {"name": name}
            | summary.flattened({key: mean(scores[key][..., i]) for key in ("crps", "coverage")})
            for i, name in enumerate(names)
        ],
    }
