"""Our engines as contenders, through the public API."""

from typing import Any

import numpy as np

from benchmarks.harness.job import DDIM_STEPS, SAMPLES, Job, Started
from runtime import Engine, Result


def open_engine(job: Job, backend: Any = None) -> Engine:
    return Engine(job.file, job.device, backend=backend, threads=job.threads)


def roll_out(engine: Engine, contexts: np.ndarray, windows: int, **settings: Any) -> Result:
    """As many frames as `windows` fixed steps give, in fixed steps unless `settings` has a τ."""
    future = engine.spec.future
    rule = {"short_windows": False} if "tau" in settings else {"step": future}
    steps = 1 if engine.spec.central else DDIM_STEPS
    defaults: dict[str, Any] = {"samples": SAMPLES, "ddim_steps": steps, **rule}
    return engine.rollout(contexts, windows * future, **defaults | settings)


def start(job: Job, backend: str | None = None) -> Started:
    engine = open_engine(job, backend)

    def rollout(contexts: np.ndarray, windows: int, noise: np.ndarray | None) -> np.ndarray:
        return roll_out(engine, contexts, windows).frames  # given noise is the core's own

    if engine.kind != "onnx":
        return Started(rollout, "fp16", engine.backend)
    return Started(rollout, "bf16" if "bf16" in engine.backend else "fp32", engine.backend)
