"""Times the baseline's model under PyTorch, with the contenders of `benchmarks.rollout`."""

import tempfile
from pathlib import Path

from benchmarks.accuracy.methods import EngineModel
from benchmarks.harness.comparison import Comparison, Settings
from benchmarks.harness.contenders import CONTENDERS
from benchmarks.harness.job import DDIM_STEPS, SAMPLES
from benchmarks.harness.timed_model import TimedModel
from benchmarks.rollout.targets import COMPILED
from runtime import EngineError

NAMES = ("eager", *COMPILED)
TIMEOUT = 1800


def kind_of(device: str) -> str:
    return "cpu" if device == "cpu" else "cuda"


def seconds_for_work(
    name: str, baseline: EngineModel, rivals_model: TimedModel, seconds: float
) -> float:
    """For each frame through the network, which is how the baseline's own work is counted."""
    engine, spec = baseline.engine, baseline.spec
    settings = Settings(
        device=kind_of(engine.device),
        threads=engine.threads,
        counts=[baseline.batch],
        skip_slow=False,
        seconds=seconds,
        timeout=TIMEOUT,
        parallel=False,
        studies=False,
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (row,) = Comparison(settings, [CONTENDERS[name]], Path(folder)).run([rivals_model])["rows"]
    if "failure" in row:
        raise EngineError(f"{name} failed: {row['failure']}")
    work = baseline.batch * SAMPLES * DDIM_STEPS * (spec.context + spec.future)
    return row["median_ms"] / 1000 / work
