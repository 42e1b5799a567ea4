"""Fits an ensemble's error bars, and trust in its members, on data that is new to the model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from export.calibration import trust
from runtime import Calibration, Engine, Spec, cli
from runtime.engine import error_bars
from runtime.scores import ensembles, metrics
from runtime.scores.scoring import Task

MEMBERS = 4  # `error_bars` carries the fit over to any other number
# A little over the 80% that is promised, since too wide a band is the lesser fault.
AIMED_COVERAGE = 0.815
# The bands that are tried: their widths on either side, in the members' standard deviations.
WIDTHS = np.geomspace(1e-2, 1e4, 301)
GROWTH = 2.5  # from each frame that has a gain to the next


def fit(
    engine: Engine,
    task: Task,
    rule: Calibration,
    sampling: dict[str, Any],
    say: Callable[[str], object],
) -> Calibration:
    """`rule` with gains for an ensemble's spread, and for the error estimate of its members."""
    spec = engine.spec
    held = np.zeros((task.frames, len(spec.channels), len(WIDTHS) + 1))
    rollouts = []
    with cli.progress_bar(len(task.rows) * MEMBERS * task.frames, "frame", leave=False) as bar:
        for row in task.rows:
            result, true = ensembles.roll_out_members(
                engine, task, row, MEMBERS, progress=bar.update, **sampling
            )
            with np.errstate(all="ignore"):
                held += cells_by_width(result.frames, true)
                errors = metrics.field_errors(result.frames, true[None], spec).max(axis=2)
                sizes = trust.smallest_sizes(result.frames, spec)
            rollouts.append(trust.Rollouts(result.gathered, sizes, errors))
    if spec.central and rule.error_gain:
        by_member = trust.Rollouts(*map(np.stack, zip(*rollouts, strict=True)))
        rule = dataclasses.replace(rule, member_gain=member_gain(by_member, rule))
    return with_spread_gains(rule, held, spec, say)


def cells_by_width(members: np.ndarray, true: np.ndarray) -> np.ndarray:
    """(time, channel, width): in how many cells that is the narrowest band to hold the truth.

    The last count is of the cells that no band holds. Frames that diverged count nowhere.
    """
    counts = np.zeros((*true.shape[:2], len(WIDTHS) + 1))
    for place in np.ndindex(true.shape[:2]):
        values = members[:, place[0], place[1]].astype(np.float64)
        if np.isfinite(values).all():
            miss = error_bars.miss_of_mean(values, true[place])
            needed = np.where(miss > 0, miss / values.std(axis=0, ddof=1), 0)
            counts[place] = np.bincount(WIDTHS.searchsorted(needed.ravel()), None, len(WIDTHS) + 1)
    return counts


def with_spread_gains(
    rule: Calibration, held: np.ndarray, spec: Spec, say: Callable[[str], object]
) -> Calibration:
    """Each gain is fitted on the frames that lie nearest to its own, in log time."""
    frames = int(held.any(axis=(1, 2)).sum())
    if not frames:
        return rule
    count = round(np.log(frames) / np.log(GROWTH)) + 1
    edges = np.unique(np.geomspace(1, frames + 1, count + 1).round().astype(int))
    totals = np.add.reduceat(held[:frames], edges[:-1] - 1).cumsum(axis=2)
    narrowest = (totals >= AIMED_COVERAGE * totals[..., -1:]).argmax(axis=2)
    if (narrowest[:, spec.varying] == len(WIDTHS)).any():
        say("The members of an ensemble hardly differ, so their spread is no error bar.")
        return rule
    gains = error_bars.gains_for(WIDTHS.take(narrowest, mode="clip"), MEMBERS, spec.central)
    varying = gains[:, spec.varying or slice(None)]
    say(
        f"The errors are {varying.min():.2g} to {varying.max():.2g} times as large as the scatter "
        "of an ensemble's members. ensemble_spread will be scaled to match."
    )
    middles = np.sqrt(edges[:-1] * (edges[1:] - 1))
    return dataclasses.replace(
        rule,
        spread_frames=tuple(float(f"{middle:.3g}") for middle in middles),
        spread_gains=tuple(float(f"{gain:.3g}") for gain in gains.T.ravel()),
    )


def member_gain(rollouts: trust.Rollouts, rule: Calibration) -> float:
    """Of (trajectory, member, time). Samples err more than the central forecast, member 0.

    The gain is how much more they typically do, or what trust needs to keep its promise in them.
    """
    samples = trust.Rollouts(*(v[:, 1:].reshape(-1, v.shape[2]) for v in rollouts))
    frames = samples.frames(rule.size_power)
    central = rollouts.errors[:, :1].repeat(rollouts.errors.shape[1] - 1, axis=1)

    def trusted(gain: float) -> np.ndarray:
        return trust.trusted_by(frames, gain * rule.error_gain, rule.error_power, rule.tolerance)

    with np.errstate(all="ignore"):
        logs = np.log(frames.errors / central.reshape(frames.errors.shape))[trusted(1)]
    logs = logs[np.isfinite(logs)]
    gain = max(float(np.exp(logs.mean())), 1) if logs.size else 1.0
    within = frames.errors <= rule.tolerance
    while gain < 1e6 and within[trusted(gain)].sum() < trust.PRECISION * trusted(gain).sum():
        gain *= 1.05
    return float(f"{gain:.3g}")
