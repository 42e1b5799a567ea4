"""The ways of forecasting that the tables compare: how each is scored, and how it is timed."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.accuracy import derivative
from benchmarks.common import no_network, timing
from benchmarks.harness.job import Json
from export import onnx_engine
from runtime import Engine, EngineError, InputError
from runtime.scores import scoring
from runtime.scores.scoring import Scores, Task

TIMED_WINDOWS = 2


@dataclass(frozen=True)
class Method:
    key: Json  # all that its results depend on, but the data
    score: Callable[[Task, Sequence[int]], Scores]
    batch: int = 1
    # The seconds for each unit of the scores' "work", given the seconds to spend finding out.
    clock: Callable[[Task, float], float] | None = None


PERSISTENCE = Method({"method": "persistence"}, scoring.score_persistence)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def contexts(task: Task, count: int) -> np.ndarray:
    return np.stack([task.data[row % len(task.rows), : task.given] for row in range(count)])


class EngineModel:
    """One of our engines."""

    def __init__(self, engine: Engine, seed: int) -> None:
        self.engine, self.spec, self.batch = engine, engine.spec, scoring.default_batch(engine)
        self.key = {"file": checksum(engine.path), "backend": engine.backend}
        self.seed = seed
        # Eq. 5's τ at the default S, which the default rule passes over if a fixed step beat it.
        taus = {entry.ddim_steps: entry.tau for entry in self.spec.calibrations}
        self.tau = taus.get(self.spec.ddim_steps)

    def describe(self) -> Json:
        recipe = {}
        if self.engine.kind == "onnx":
            with contextlib.suppress(EngineError):  # a graph from elsewhere has none
                recipe = onnx_engine.read_checkpoint(self.engine.path).recipe
        facts = {"name": self.engine.path.name, "training_minutes": recipe.get("minutes_taken")}
        return facts | {"backend": self.engine.backend}

    def settings(self, **changes: Any) -> Json:
        """With the defaults filled in, so that equal settings have equal keys."""
        return dataclasses.asdict(self.engine.settings(**changes)) | {"seed": self.seed}

    def rollouts(self, **changes: Any) -> Method:
        settings = self.settings(**changes)
        score = functools.partial(scoring.score_rollouts, self.engine, **settings)
        clock = functools.partial(self._clock, self.engine, settings)
        return Method(self.key | settings, score, self.batch, clock)

    def without_network(self, **changes: Any) -> Method:
        """Its clock is of all the rest: the noise, the uncertainty, the step and the copies."""
        method, engine = self.rollouts(**changes), self.engine
        # Without a network τ means nothing, so the rate is that of whole windows.
        settings = self.settings(**changes) | {"short_windows": False}

        def clock(task: Task, seconds: float) -> float:
            with tempfile.TemporaryDirectory() as folder:
                empty_engine = no_network.open_engine(
                    Path(folder), self.spec, engine.device, engine.threads
                )
                return self._clock(empty_engine, settings, task, seconds / 4)

        return Method(method.key | {"network": None}, method.score, self.batch, clock)

    def single_windows(self, **changes: Any) -> Method:
        settings = self.settings(step=self.spec.future, **changes)
        score = functools.partial(scoring.score_windows, self.engine, **settings)
        return Method(self.key | settings | {"method": "single windows"}, score, self.batch)

    def derivative(self, threshold: float) -> Method:
        settings: Json = self.settings(step=self.spec.future) | {"threshold": threshold}
        score = functools.partial(derivative.score, self.engine, **settings)
        return Method(self.key | settings | {"method": "derivative"}, score, self.batch)

    def _clock(self, engine: Engine, settings: Json, task: Task, seconds: float) -> float:
        """Windows that cannot stop short all cost the same, so a few of them will do."""
        if settings["short_windows"]:
            observed, frames = contexts(task, 2 * self.batch), task.frames
        else:
            step = settings["step"] or self.spec.future
            settings = settings | {"tau": None, "step": step}
            observed, frames = contexts(task, self.batch), TIMED_WINDOWS * step
        run = functools.partial(scoring.roll_out, engine, observed, frames, **settings)
        work = scoring.count_work(engine, run())["work"].sum()
        if not engine.withheld(settings["ddim_steps"]):  # each hindcast is a first window more
            first = scoring.roll_out(engine, observed, 1, **settings)
            work += scoring.count_work(engine, first)["work"].sum()
        return float(np.median(timing.repeat(run, seconds)) / work)


class FnoModel:
    """The FNO, on the device and threads of the engine that it is compared with."""

    def __init__(self, path: Path, beside: EngineModel) -> None:
        from benchmarks.fno import Fno  # neuralop takes seconds to import

        self.path, self.model, self.batch = path, Fno.load(path), beside.batch
        shape, engine = self.model.shape, beside.engine
        if (len(shape.mean), *shape.grid) != beside.spec.frame_shape:
            raise InputError(f"{path} has a different grid or channel count from {engine.path}")
        torch.set_num_threads(engine.threads)
        self.model.to(engine.device)
        self.key = {"file": checksum(path), "device": engine.device}

    def describe(self) -> Json:
        minutes = round(self.model.minutes, 1)
        return {"name": self.path.name, "training_minutes": minutes, "backend": "PyTorch eager"}

    def rollouts(self, step: int) -> Method:
        def score(task: Task, rows: Sequence[int]) -> Scores:
            observed, true = task.read(rows)
            predicted = self.model.rollout(observed, task.frames, step)
            windows = np.full(len(rows), math.ceil(task.frames / step))
            counts = {"windows": windows, "advance": step * windows, "work": windows}
            return scoring.score_frames(predicted, observed, true) | counts

        def clock(task: Task, seconds: float) -> float:
            observed = contexts(task, 4 * self.batch)
            run = functools.partial(self.model.rollout, observed, TIMED_WINDOWS * step, step)
            return timing.typical(run, seconds) / (TIMED_WINDOWS * len(observed))

        return Method(self.key | {"step": step}, score, self.batch, clock)
