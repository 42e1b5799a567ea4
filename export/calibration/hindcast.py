"""Fits how far a hindcast may miss, from those on data that the model has not learnt from."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from runtime import Engine, cli
from runtime.engine.trust import HINDCAST_MEASURES
from runtime.scores import scoring
from runtime.scores.scoring import Task

CONTEXTS, LEAST_FROM_EACH = 128, 6  # in all, and from each trajectory
ORDER_STRIDE = 8  # the extrapolations are compared on one context in so many
QUANTILE = 0.99
# Sudden events, such as a droplet that vanishes, give rates a long tail that would hide any other.
RATE_QUANTILE = 0.975
# The limits lie this share beyond the misses seen, and further with fewer trajectories than this.
MARGIN, ENOUGH_TRAJECTORIES = 0.2, 24
# A field's rate is checked if its limits are within this factor of each other. Wider ones would
# refuse a few good starts, and catch nothing that the first hindcast does not.
WIDEST_RATES = 1.6
LEAST_RATE_RANGE = 0.05  # that is assumed, since an exact model's is only rounding
LARGEST = 1e30  # since JSON has no infinity
OVER_SIZE, AHEAD, BEHIND = map(HINDCAST_MEASURES.index, ("over_size", "ahead", "behind"))
# The least range that is assumed of each pair, in standard deviations, since a conserved mean may
# be the same in all the data but for rounding.
LEAST_RANGES = {("mean_above", "mean_below"): 0.1, ("mean_rise", "mean_fall"): 1e-3}


@dataclass(frozen=True)
class Hindcast:
    sampling: dict[str, Any]  # keywords of `Engine.hindcast`
    order: int
    limits: np.ndarray  # (channel, measure)
    rate_limits: np.ndarray | None  # (channel, least and most), if the rate tells anything

    @classmethod
    def fit(cls, engine: Engine, task: Task, ddim_steps: int, seed: int) -> Self:
        """On contexts from all over each trajectory, since a solver may hand over at any time."""
        sampling: dict[str, Any] = {"ddim_steps": ddim_steps, "seed": seed, "step": 1}
        context, length = engine.spec.context, task.given + task.frames
        # Contexts that are less than a window apart say much the same.
        count = min(math.ceil(CONTEXTS / len(task.rows)), length // engine.spec.future)
        count = max(count, LEAST_FROM_EACH)
        # Early frames change the fastest, so they get more of the contexts.
        ends = context + np.linspace(0, 1, count) ** 2 * (length - context)
        places = [
            (row, end) for row in task.rows for end in sorted({task.given, *map(round, ends)})
        ]

        @functools.cache
        def miss(order: int | None, row: int, end: int) -> np.ndarray:
            """With no order, the rates."""
            source, first = task.place(row)
            frames = task.data[source, first + end - context : first + end]
            keywords = sampling | {"id": scoring.window_id(row, end)}
            found = (
                engine.hindcast_rates(frames, **keywords)
                if order is None
                else engine.hindcast(frames, order, **keywords)
            )
            return np.nan_to_num(found, nan=LARGEST).clip(-LARGEST, LARGEST)

        def misses(order: int | None, chosen: list[tuple[int, int]]) -> np.ndarray:
            bar = cli.progress_bar(len(chosen), "hindcast", iterable=chosen, leave=False)
            return np.array([miss(order, *place) for place in bar])

        picks = np.random.default_rng(0).permutation(len(places))[::ORDER_STRIDE]
        few = [places[index] for index in picks]
        orders = range(min(context - 2, 2) + 1)
        order = min(orders, key=lambda n: np.log(misses(n, few)[..., OVER_SIZE] + 1e-9).mean())
        limits, rate_limits = limits_for(misses(order, places), len(task.rows)), None
        if context > 2:  # or else the first hindcast is from one frame already
            rate_limits = rate_limits_for(misses(None, places), len(task.rows))
        return cls(sampling, order, limits, rate_limits)

    def passes(self, engine: Engine, frames: np.ndarray, id: int) -> bool:
        if not (engine.hindcast(frames, self.order, id=id, **self.sampling) <= self.limits).all():
            return False
        if self.rate_limits is None:
            return True
        (least, most), rates = (
            self.rate_limits.T,
            engine.hindcast_rates(frames, id=id, **self.sampling),
        )
        return bool(((least <= rates) & (rates <= most)).all())


def limits_for(misses: np.ndarray, trajectories: int) -> np.ndarray:
    """From misses (context, channel, measure)."""
    fields = misses.shape[1]  # any one of them can fail a good start, so each gets more room
    high = np.quantile(misses, 1 - (1 - QUANTILE) / fields, axis=0, method="higher")
    width = high.copy()
    # These two bound one signed measure, so their margin is a share of half its range.
    width[:, [AHEAD, BEHIND]] = (high[:, [AHEAD]] + high[:, [BEHIND]]) / 2
    # A mean often lasts all through a trajectory, so there are few of them and the margin is wider.
    for names, least in LEAST_RANGES.items():
        pair = list(map(HINDCAST_MEASURES.index, names))
        width[:, pair] = np.maximum(high[:, pair].sum(axis=1, keepdims=True), least)
    limits = high + width * margin(fields, trajectories)
    return rounded(limits)


def rate_limits_for(rates: np.ndarray, trajectories: int) -> np.ndarray | None:
    """From rates (context, channel). None if no field's is steady enough to be worth checking."""
    fields = rates.shape[1]
    tail = (1 - RATE_QUANTILE) / fields
    least = np.quantile(rates, tail, axis=0, method="lower")
    most = np.quantile(rates, 1 - tail, axis=0, method="higher")
    room = np.maximum(most - least, LEAST_RATE_RANGE) / 2 * margin(fields, trajectories)
    limits = np.stack([least - room, most + room], axis=1)
    steady = (limits[:, 0] > 0) & (limits[:, 1] < WIDEST_RATES * limits[:, 0])
    limits[~steady] = -LARGEST, LARGEST
    return rounded(limits) if (steady & (most > least)).any() else None


def margin(fields: int, trajectories: int) -> float:
    return MARGIN * math.sqrt(fields * max(ENOUGH_TRAJECTORIES / trajectories, 1))


def rounded(limits: np.ndarray) -> np.ndarray:
    """Four digits keep an engine's metadata short."""
    return np.vectorize(lambda limit: float(f"{limit:.4g}"))(limits)
