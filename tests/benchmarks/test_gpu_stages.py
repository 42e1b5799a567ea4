"""What the stages of `python -m benchmarks.gpu` do on a GPU and a rehearsal cannot show.

Each check meets a planted fault. Every time here is made up.
"""

import dataclasses
import itertools
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.gpu import engines, parity, repeats, report, results, sanitizer, speed
from benchmarks.gpu.stage import NotRun, Stage
from benchmarks.gpu.stage_order import STAGES
from benchmarks.harness import comparison
from export import onnx_engine
from export.plan import choice, isolated
from runtime import EngineError
from runtime.backends import tensorrt
from tests.support.models import SMALL, random_checkpoint

MACHINE = {"gpu": "a test GPU", "cpu": "a CPU", "threads": 2, "versions": {"torch": "2"}}


@pytest.fixture
def stage(tmp_path):
    """A stage that takes itself to be on a GPU."""
    record = {"status": "passed", "detail": "", "seconds": 1, "limit": 2, "machine": MACHINE}
    results.save(tmp_path, {"rehearsal": False, "gpu": MACHINE["gpu"], "stages": {"race": record}})
    folders = str(tmp_path), str(tmp_path)
    return Stage("race", *folders, False, "sm_90", ["tokens-640"], 2, 0, time.monotonic() + 600)


@pytest.fixture
def found(tmp_path):
    def checks():
        saved = results.load(tmp_path)["stages"]["race"]["checks"]
        return {title: f"{check['status']}: {check['detail']}" for title, check in saved.items()}

    return checks


@pytest.fixture
def on_the_cpu(small_onnx, monkeypatch):
    """One model, whose engine is a small dit.onnx."""
    monkeypatch.setattr(engines, "model_names", lambda stage: ["shallow"])
    monkeypatch.setattr(engines, "TRAJECTORIES", 3)
    monkeypatch.setattr(engines, "build_missing", lambda stage, names: names)
    monkeypatch.setattr(engines, "runnable", lambda stage, model, tuned=False: small_onnx)
    kernels = {"embed": {"constants": {"TILE": 64}, "threads": 128}}
    target = {"variants": [{"min_rows": 1}, {"min_rows": 11}], "kernels": kernels}
    monkeypatch.setattr(engines, "target", lambda *_: target)


@pytest.mark.parametrize("name", list(STAGES)[1:])
def test_a_gpu_with_no_kernels_is_told_so(name, stage):
    with pytest.raises(NotRun, match="sm_80 or later"):
        STAGES[name].run(dataclasses.replace(stage, arch=None))


def test_a_stage_alone_builds_its_engines_and_goes_on_without_one(stage, found, monkeypatch):
    def call(what, seconds, function, model, file, *arguments):
        if model == "bad":
            raise EngineError("it does not fit")
        assert model != "built already"
        Path(file).touch()

    monkeypatch.setattr(isolated, "call", call)
    earlier = engines.kernels_path(stage, "built already")
    earlier.parent.mkdir()
    earlier.touch()
    names = ["bad", "built already", "good"]
    assert engines.build_missing(stage, names) == names[1:]
    assert found() == {"building bad": "failed: it does not fit"}


@pytest.mark.parametrize("fault", [None, "denoise", "rollout"])
def test_parity_finds_a_wrong_network_and_a_wrong_batch(
    fault, small, small_onnx, monkeypatch, tmp_path
):
    (tmp_path / "other.onnx").write_bytes(onnx_engine.build(random_checkpoint(1, **SMALL)))
    right, wrong = map(engines.open_engine, (small_onnx, tmp_path / "other.onnx"))
    gpu = SimpleNamespace(spec=right.spec, denoise=right.denoise, rollout=right.rollout)
    monkeypatch.setattr(engines, "build", lambda *_: None)
    monkeypatch.setattr(engines, "load", lambda model: small)
    monkeypatch.setattr(engines, "open_engine", lambda p: right if p.suffix == ".onnx" else gpu)
    arguments = ("small", "dit.kernels", "sm_90", None, False, 5)
    if fault is None:
        assert "in a rollout of 5 trajectories" in engines.build_and_compare(*arguments)
        return
    setattr(gpu, fault, getattr(wrong, fault))
    with pytest.raises(EngineError, match="does not match" if fault == "denoise" else "the CPU"):
        engines.build_and_compare(*arguments)


def test_parity_reports_each_kind_of_plan_and_survives_a_crash(stage, found, monkeypatch, capsys):
    def call(what, seconds, function, *arguments):
        if arguments[1].endswith("cached.plan"):
            raise isolated.TimedOut("it hung")
        if arguments[1].endswith("sm_90.plan"):
            raise isolated.Crashed("it crashed", "a whole traceback")
        return ("small error", 1) if function is choice.try_plan else "fine"

    monkeypatch.setattr(isolated, "call", call)
    monkeypatch.setattr(choice, "gpu_arch", lambda: "sm_90")
    monkeypatch.setattr(choice, "installed", lambda name: True)
    monkeypatch.setattr(tensorrt, "driver_cuda_version", lambda: 13)
    monkeypatch.setattr(parity, "is_installed", lambda name: False)
    parity.run(stage)
    plans = [text for title, text in found().items() if title.startswith("dit.plan")]
    passed = "passed: ragged-causal: small error"
    assert plans == [passed, "did not finish: it hung", "failed: it crashed", passed]
    assert found()["dit.kernels, cahn-hilliard"] == "passed: fine"
    assert "a whole traceback" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("libraries", "reason"), [((), "needs TensorRT"), (("tensorrt_rtx",), "not for sm_90")]
)
def test_a_plan_that_cannot_be_built_is_not_run(libraries, reason, stage, found, monkeypatch):
    monkeypatch.setattr(choice, "gpu_arch", lambda: "sm_90")
    monkeypatch.setattr(choice, "installed", lambda name: name in libraries)
    assert parity.plan_checks(stage) == {}
    assert found()["dit.plan"].startswith("not run") and reason in found()["dit.plan"]


def test_the_onnx_check_runs_on_the_cpu_too(tmp_path):
    assert "relative error" in parity.compare_onnx("tiny", str(tmp_path / "dit.onnx"), "cpu")


@pytest.mark.parametrize(
    ("wrong_call", "failing"),
    [(2, "shallow x 3, under load"), (0, "shallow, alone and in a batch")],
)
def test_repeats_find_one_changed_bit(wrong_call, failing, stage, found, on_the_cpu, monkeypatch):
    roll_out, calls = repeats.Case.roll_out, itertools.count()

    def unsteady(case):
        result = roll_out(case)
        if len(case.start) > 1 and next(calls) == wrong_call:
            result.frames.view("u4").flat[7] ^= 1
        return result

    monkeypatch.setattr(repeats.Case, "roll_out", unsteady)
    repeats.run(stage)
    assert found()[failing].startswith("failed") and "in 1 values" in found()[failing]
    assert found()["shallow x 1, under load"] == "passed: 2 repeats gave the same bits"


# Each tool ends in its own way. Only memcheck runs the rollout, and on the CPU.
SANITIZER = """
import subprocess, sys
tool, status = sys.argv[1].removeprefix("--tool="), int(sys.argv[2].partition("=")[2])
if tool == "memcheck":
    subprocess.run([word.replace("cuda:0", "cpu") for word in sys.argv[4:]], check=True)
    print("========= ERROR SUMMARY: 0 errors")
elif tool == "racecheck":
    print("========= RACECHECK SUMMARY: 2 hazards displayed (2 errors, 0 warnings)")
    sys.exit(status)
elif tool == "synccheck":
    print("========= Error: Device not supported.", "========= ERROR SUMMARY: 1 error", sep="\\n")
    sys.exit(status)
"""


def test_the_sanitizers_verdicts(stage, found, on_the_cpu, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(NotRun, match="not on the PATH"):
        sanitizer.run(stage)
    program = tmp_path / "bin" / "compute-sanitizer"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable}{SANITIZER}")
    program.chmod(0o755)
    sanitizer.run(stage)
    assert found()["memcheck, shallow"] == "passed: 0 errors"
    # 12 rows, and 2
    assert "7 trajectories × 3 frames" in (tmp_path / "memcheck-shallow.log").read_text()
    assert found()["racecheck, shallow"].startswith("failed: 2 hazards")
    assert found()["synccheck, shallow"].startswith("not run")
    assert found()["initcheck, shallow"].startswith("failed"), "silence is no verdict"


def test_a_race_saves_as_it_goes_and_reports_only_right_results(
    stage, found, on_the_cpu, small, monkeypatch, tmp_path
):
    outcomes = {
        ("dit.kernels", 1): {"window_ms": [2, 2], "error": 1e-3},
        ("compile-fp16", 1): {"window_ms": [5, 5], "error": 1e-3},
        ("eager", 1): {"failure": "stopped after 9 s; raise --timeout"},
        ("dit.kernels", 3): {"window_ms": [1, 1], "error": 0.5},
        ("compile-fp16", 3): {"window_ms": [7, 7], "error": 1e-3},
    }

    def launch(contender, job, timeout):
        assert job.device == "cuda" and timeout < stage.deadline - time.monotonic() - 30

        def finish():
            return outcomes[contender.name, job.trajectories] | {"precision": "fp16"}

        return SimpleNamespace(wait_until_ready=lambda: None, finish=finish, close=lambda: None)

    write_inputs = comparison.TimedModel.write_inputs
    monkeypatch.setattr(
        comparison.TimedModel, "write_inputs", lambda *a: write_inputs(*a[:-1], "cpu")
    )
    monkeypatch.setattr(comparison.process, "launch", launch)
    monkeypatch.setattr(comparison.machine, "matrix_rate", lambda device, precision: 1e14)
    monkeypatch.setattr(comparison.torch, "set_num_threads", lambda threads: None)
    monkeypatch.setattr(comparison.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(engines, "load", lambda model: small)
    with pytest.raises(KeyError):  # the last contender takes the stage down
        speed.race(stage)
    assert found()["all timings"].startswith("did not finish")
    lines = report.render(results.load(tmp_path), STAGES, None).splitlines()
    rows = [line.split(" | ") for line in lines if line.startswith("| tokens-640")]
    assert [(row[3], row[5]) for row in rows] == [
        *(("2", "1.00x"), ("5", "2.50x"), ("-", "-")),
        *(("-", "-"), ("7", "-")),
    ]
    assert "raise --minutes" in rows[2][-1] and "not those of fp32 PyTorch" in rows[3][-1]


def test_the_second_race_needs_tiles_and_shows_when_they_have_changed(
    stage, found, monkeypatch, tmp_path
):
    def wrong(stage, shape, table):
        raise EngineError(f"wrong with {table.name}")

    monkeypatch.setattr(speed.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(engines, "check_kernels", wrong)
    with pytest.raises(NotRun, match="the tune stage writes it"):
        speed.race_again(stage)
    (tmp_path / "tiles.json").write_text("{}")
    speed.race_again(stage)
    assert found() == {"tuned dit.kernels, tokens-640": "failed: wrong with tiles.json"}
    for table, stale in [({}, False), ({"sm_90": {}}, True)]:
        (tmp_path / "tiles.json").write_text(json.dumps(table))
        text = report.render(results.load(tmp_path), STAGES, results.tiles_checksum(tmp_path))
        assert ("has changed" in text) == stale
