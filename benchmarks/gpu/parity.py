"""The parity stage: each kind of engine against the PyTorch model."""

import functools
from pathlib import Path

from benchmarks.gpu import engines
from benchmarks.gpu.results import NOT_RUN
from benchmarks.gpu.stage import Check, NotRun, Stage
from benchmarks.harness.contenders import is_installed
from export import onnx_engine, parity
from export.plan import choice
from runtime import Engine
from runtime.backends import tensorrt
from runtime.errors import RolloutError

# TensorRT builds for minutes on a deep model.
PLAN_MODEL, PLAN_ROWS = "ragged-causal", 16


def run(stage: Stage) -> None:
    checks: dict[str, Check] = {
        f"dit.kernels, {model}": functools.partial(engines.check_kernels, stage, model)
        for model in engines.model_names(stage)
    }
    checks["dit.onnx on ONNX Runtime's CUDA provider"] = functools.partial(check_onnx, stage)
    stage.check_all(checks | plan_checks(stage), stage.threads)


def check_onnx(stage: Stage) -> str:
    if stage.rehearsal:
        raise NotRun("a rehearsal uses no GPU")
    if not is_installed("onnxruntime-gpu"):
        raise NotRun("onnxruntime-gpu is not installed")
    model = engines.model_names(stage)[0]
    return stage.call("the check", compare_onnx, model, str(Path(stage.work, "cuda.onnx")), "cuda")


def compare_onnx(model: str, file: str, device: str) -> str:
    checkpoint = engines.load(model)
    Path(file).write_bytes(onnx_engine.build(checkpoint))
    engine = Engine(file, device, backend="onnxruntime")
    return f"{model}: {parity.check(checkpoint.model, engine.denoise, half=False)}"


def plan_checks(stage: Stage) -> dict[str, Check]:
    """One for each kind of plan that the exporter would try."""
    gpu = None if stage.rehearsal else choice.gpu_arch()
    try:
        library, arch = choice.choose_library(gpu, gpu)
        if gpu:
            tensorrt.check_driver(library)
    except RolloutError as reason:
        stage.record("dit.plan", NOT_RUN, str(reason))
        return {}
    model = engines.REHEARSAL_MODEL if stage.rehearsal else PLAN_MODEL
    source = Path(stage.work, "plan.safetensors")
    job = choice.Job(engines.load(model), source, library, arch, PLAN_ROWS)
    job.checkpoint.save(source)

    def check(candidate: choice.Candidate) -> str:
        if gpu is None:
            job.build(candidate, stage.seconds_left())
            raise NotRun("it was built, but a rehearsal has no GPU to run it on")
        return f"{model}: {job.build_and_try(candidate, stage.seconds_left()).parity}"

    # A rehearsal builds only what the exporter would, with no GPU.
    candidates = job.candidates() if gpu else [choice.PLAIN]
    return {f"dit.plan, {each.title}": functools.partial(check, each) for each in candidates}
