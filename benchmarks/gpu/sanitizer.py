"""The sanitizer stage: `python -m runtime.rollout` under each tool of compute-sanitizer."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.gpu import engines
from benchmarks.gpu.stage import Check, NotRun, Stage
from benchmarks.harness.job import SAMPLES
from export.plan import isolated
from export.random_models import random_context
from runtime import Spec, _core
from runtime.errors import EngineError

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
FOUND_ERRORS = 9  # the exit status that we ask for


def run(stage: Stage) -> None:
    engines.need_kernels(stage)
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    search = os.pathsep.join([*os.get_exec_path(), str(toolkit)])
    program = None if stage.rehearsal else shutil.which("compute-sanitizer", path=search)
    if program is None and not stage.rehearsal:
        raise NotRun("compute-sanitizer, a part of the CUDA toolkit, is not on the PATH")
    checks: dict[str, Check] = {}
    for model in engines.build_missing(stage, engines.model_names(stage)):
        rollout = rollout_command(stage, model)
        for tool in TOOLS if model in engines.SHALLOW else TOOLS[:1]:  # the others are slow
            log = Path(stage.work, f"{tool}-{model}.log")
            checks[f"{tool}, {model}"] = functools.partial(
                sanitize, program, tool, rollout, log, stage
            )
    stage.check_all(checks, stage.threads)


def rollout_command(stage: Stage, model: str) -> list[str]:
    """A batch just large enough for the kernels for many rows, and then one trajectory."""
    engine = engines.runnable(stage, model)
    spec = Spec.of(_core.EngineFile(bytes(engine)))
    variants = engines.target(stage, model)["variants"]
    # A compact model's trunk has one row for each trajectory.
    batch = -(-variants[-1]["min_rows"] // (1 if spec.central else SAMPLES))
    if stage.rehearsal:
        batch = engines.full_batch(stage)
    start = Path(stage.work, f"{model}.npy")
    np.save(start, random_context(spec, batch + 1))
    flags = {"engine": engine, "input": start, "batch": batch}
    # One whole window. A second step is the first that reads a causal model's cache alone.
    flags |= engines.short_rollout(spec) | {"frames": spec.future, "step": spec.future}
    flags |= {"backend": "onnxruntime"} if stage.rehearsal else {"device": "cuda:0"}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    return [sys.executable, "-P", "-m", "runtime.rollout", *words]


def sanitize(program: str | None, tool: str, rollout: list[str], log: Path, stage: Stage) -> str:
    """With no `program`, the rollout runs by itself."""
    options = [f"--tool={tool}", f"--error-exitcode={FOUND_ERRORS}", "--print-limit=20"]
    command = [program, *options, *rollout] if program else rollout
    try:
        with log.open("w") as file:
            status = subprocess.run(
                command,
                env=isolated.environment(),
                stdout=file,
                stderr=subprocess.STDOUT,
                timeout=stage.seconds_left(),
            ).returncode
    except subprocess.TimeoutExpired:
        raise isolated.TimedOut(f"{tool} ran out of time") from None
    output = log.read_text(errors="replace")
    if program is None and status == 0:
        raise NotRun("a rehearsal runs the rollout, on the CPU, without the sanitizer")
    if "Device not supported" in output:
        raise NotRun("compute-sanitizer does not support this GPU, or this virtual machine")
    summary = re.findall(r"(?:ERROR|RACECHECK) SUMMARY: (.*)", output)
    if status == FOUND_ERRORS and summary:
        raise EngineError(f"{summary[-1]}; the log has the first of them")
    if status or not summary:
        before_summary = re.sub(r".* SUMMARY: .*", "", output)
        raise EngineError(f"the run failed ({isolated.ending(status, before_summary)})")
    return summary[-1]
