"""The repeats stage: a race in a kernel shows as a result that changes under load.

Every model and batch size runs at once, each on its own stream, so each is the others' load.
"""

import functools
import time

import numpy as np

from benchmarks.gpu import engines
from benchmarks.gpu.stage import Check, Stage
from export.random_models import random_context
from runtime import Result
from runtime.errors import EngineError

LEAST_REPEATS = 2


class Case:
    """An engine, and what it gives for a batch while nothing else runs."""

    def __init__(self, stage: Stage, model: str, trajectories: int) -> None:
        self.engine = engines.open_engine(engines.runnable(stage, model))
        self.start = random_context(self.engine.spec, trajectories)
        self.expected = self.roll_out()

    def roll_out(self) -> Result:
        return self.engine.rollout(self.start, **engines.short_rollout(self.engine.spec))

    def repeat(self, until: float) -> str:
        count = 0
        while count < LEAST_REPEATS or time.monotonic() < until:
            count += 1
            assert_same(
                self.roll_out(), self.expected, f"repeat {count} differs from the first run"
            )
        return f"{count} repeats gave the same bits"


def assert_same(found: Result, expected: Result, complaint: str) -> None:
    """Over the trajectories that `expected` has."""
    for name in ("frames", "uncertainty"):
        theirs = getattr(expected, name)
        ours = getattr(found, name)[: len(theirs)]
        if not np.array_equal(ours, theirs):
            raise EngineError(
                f"{complaint} in {np.count_nonzero(ours != theirs)} values of its {name}, "
                f"by up to {np.abs(ours - theirs).max():.1e}"
            )


def run(stage: Stage) -> None:
    cases: dict[str, Case] = {}

    def prepare(model: str) -> str:
        count = engines.full_batch(stage)
        alone = cases[f"{model} x 1, under load"] = Case(stage, model, 1)
        batch = cases[f"{model} x {count}, under load"] = Case(stage, model, count)
        assert_same(batch.expected, alone.expected, "in a batch, a trajectory differs")
        return f"a trajectory has the same bits alone and among {count}"

    for model in engines.build_missing(stage, engines.model_names(stage)):
        stage.check(f"{model}, alone and in a batch", functools.partial(prepare, model))
    seconds = 0 if stage.rehearsal else min(stage.share, stage.seconds_left()) / 2
    until = time.monotonic() + seconds
    checks: dict[str, Check] = {
        title: functools.partial(case.repeat, until) for title, case in cases.items()
    }
    stage.check_all(checks, len(checks))
