"""Two questions about an engine of ours: the time outside its network, and adaptive steps."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import no_network, timing
from benchmarks.harness import ours
from benchmarks.harness.contenders import CONTENDERS
from benchmarks.harness.job import DDIM_STEPS, Job, Json
from benchmarks.rivals import window
from runtime import Engine


def run(job: Job) -> Json:
    engine = ours.open_engine(job, *CONTENDERS[job.contender].arguments)
    contexts = job.contexts()

    def window_seconds(engine: Engine, **settings: Any) -> float:
        def work() -> None:
            ours.roll_out(engine, contexts, job.windows, **settings)

        if job.on_gpu:
            work()  # captures the graph
        return statistics.median(timing.repeat(work, job.seconds / 4)) / job.windows

    empty_engine = no_network.open_engine(Path(job.folder), engine.spec, job.device, job.threads)
    found: Json = {"no_network_ms": 1000 * window_seconds(empty_engine)}
    del empty_engine
    if job.on_gpu and not engine.spec.central:
        # With no network, nothing hides the copies. What does not grow with S is what shows.
        once, twice = window_seconds(engine), window_seconds(engine, ddim_steps=2 * DDIM_STEPS)
        found["exposed_share"] = (2 * once - twice) / once
    return found | (adaptive(job, engine, contexts) if job.adaptive else {})


def adaptive(job: Job, engine: Engine, contexts: np.ndarray) -> Json:
    """The rate per window with adaptive steps, as a share of that with fixed steps."""
    mean = window.normalisation(engine.spec)[0]
    amplitudes = np.geomspace(0.1, 10, len(contexts), dtype=np.float32)[:, None, None, None, None]
    uneven, length = (contexts - mean) * amplitudes + mean, max(job.windows, 2)

    def timed(**settings: Any) -> tuple[Any, float]:
        results = []

        def work() -> None:
            results.append(ours.roll_out(engine, uneven, length, **settings))

        if job.on_gpu:
            work()  # captures a graph for each size that the batch shrinks to
        seconds = timing.seconds_for(work)
        return results[-1], results[-1].windows / seconds

    ours.roll_out(engine, uneven, 1)  # so that neither side pays for the buffers or for compiling
    fixed, fixed_rate = timed()
    # About half of all windows then have no frame under τ, and take a step of 1.
    tau = np.median(fixed.uncertainty.reshape(-1, engine.spec.future).min(axis=1))
    result, rate = timed(tau=float(tau))
    windows = np.ceil((1 / result.step).sum(axis=1) - 1e-6)  # a step of s shows on s frames
    return {
        "adaptive_share": rate / fixed_rate,
        "adaptive_frames": result.step.shape[1],
        "adaptive_mean_step": result.mean_step,
        "adaptive_windows": [int(windows.min()), int(windows.max())],
    }
