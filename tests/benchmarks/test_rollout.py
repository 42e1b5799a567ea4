"""`python -m benchmarks.rollout`: its report, its failures and its verdicts. Never its speed."""

import json
import shlex
import sys

import pytest
import torch

from benchmarks.harness import comparison, timed_model
from benchmarks.rollout import command as rollout
from benchmarks.rollout import targets
from runtime import InputError
from tests.support.denoisers import write_bare_engine
from tests.support.models import SMALL, random_checkpoint

FAST = ["--device", "cpu", "--threads", "1", "--seconds", "0.01"]


@pytest.fixture(autouse=True)
def keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def program(name, code, *arguments):
    return ["--external", f"{name}={shlex.join([sys.executable, '-c', code, *arguments])}"]


def run(capsys, *arguments):
    rollout.main([*FAST, "--json", *map(str, arguments)])
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    return report, {row["contender"]: row for row in report["rows"]}, printed.err


def test_a_users_engine_is_timed_beside_a_rival(small_onnx, tmp_path, capsys):
    plot = tmp_path / "speed.png"
    report, rows, table = run(
        capsys,
        *("--engine", small_onnx, "--trajectories", 3, "--plot", plot),
        *("--contenders", "dit.onnx-onnxruntime", "eager"),
        *program("host", "import sys; print(10, 40, sys.argv[1], sep='\\n')", "{trajectories}0"),
        *program("crash", "import os; os.kill(os.getpid(), 9)"),
        *program("chatter", "print('ready')"),
    )
    ours, eager, host = rows["dit.onnx-onnxruntime"], rows["eager"], rows["host"]
    assert 0 < ours["error"] < 1e-5
    assert eager["error"] < 1e-5
    assert 10 < ours["memory_mb"] < eager["memory_mb"], "our process must not load PyTorch"
    assert (host["median_ms"], host["range_ms"]) == (30, [10, 40])
    assert host["frames_per_s"] == pytest.approx(3 * SMALL["future"] / 0.030)
    assert host["our_speed_up"] == pytest.approx(30 / ours["median_ms"])
    assert "memory" in rows["crash"]["failure"]
    assert "'ready" in rows["chatter"]["failure"]
    (study,) = report["studies"]
    assert 1 < study["adaptive_mean_step"] < SMALL["future"]
    assert {target["verdict"] for target in report["targets"]} == {"not measured"}
    assert "FAILED: killed" in table
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_an_engine_that_cannot_run_and_a_hang_are_rows(tmp_path, capsys):
    report, rows, _ = run(
        capsys,
        *(
            "--engine",
            write_bare_engine(tmp_path / "dit.onnx"),
            "--trajectories",
            1,
            "--timeout",
            3,
        ),
        *program("hang", "import time; time.sleep(60)"),
        *program("host", "print(5)"),
    )
    assert "failure" in rows["dit.onnx-onnxruntime"]
    assert "--timeout" in rows["hang"]["failure"]
    assert rows["host"]["median_ms"] == 5
    assert any(reason.startswith("eager") and "--model" in reason for reason in report["skipped"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--contenders", "dit.kernels"], "does not run on cpu"),
        (["--external", "host=/no/such/program"], "NAME=COMMAND"),
        (["--plot", "speed.txt"], "png"),
    ],
)
def test_mistakes_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        rollout.main([*FAST, "--shapes", "tiny", *arguments])


def test_a_model_must_be_the_engines(small_onnx, tmp_path):
    random_checkpoint(**SMALL | {"future": 2}).save(tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="was not exported from"):
        rollout.users_model(str(small_onnx), str(tmp_path / "other.safetensors"))


def test_rollouts_are_sized_to_the_budget(small, tmp_path):
    settings = comparison.Settings(
        "cpu", 1, [1, 8, 120], True, 5, 60, parallel=False, studies=False
    )
    contest, model = (
        comparison.Comparison(settings, [], tmp_path),
        timed_model.TimedModel("small", small.spec, small),
    )
    contest.rates = {"fp32": 20 * model.flops}
    assert [(c.trajectories, c.windows) for c in contest.cases(model)] == [(1, 8), (8, 1)]
    assert "120 trajectories" in contest.skipped[0]


def verdicts(gpu, **milliseconds):
    rows = [
        {"shape": "tokens-640", "trajectories": 1, "contender": name.replace("_", "-")}
        | {"ours": name.startswith("dit"), "median_ms": ms, "memory_mb": 100, "startup_s": 3}
        for name, ms in milliseconds.items()
    ]
    targets.add_speed_ups(rows)
    machine = {"device": "cuda" if gpu else "cpu", "gpu": gpu}
    found = targets.assess({"machine": machine, "rows": rows, "studies": []})
    return {t["figure"]: (t["value"], t["verdict"]) for t in found if t["value"] is not None}


def test_gpu_targets_count_only_on_an_h100():
    times = {"dit_kernels": 2, "dit_plan": 4, "compile_fp16": 5, "eager": 18}
    assert verdicts("NVIDIA H100 80GB HBM3", **times) == {
        "speed-up over torch.compile": (2.5, "met"),
        "speed-up over eager": (9, "missed"),
        "start-up, s": (3, "missed"),
    }
    assert verdicts("NVIDIA H200", **times) == {}


def test_the_cpu_target_is_against_the_faster_compiled_form():
    assert verdicts(None, dit=2, compile_fp32=9, compile_bf16=3) == {
        "speed-up over torch.compile": (1.5, "missed")
    }
    assert verdicts(None, dit=2, compile_fp32=9) == {}


def test_a_noisy_estimate_never_meets_a_target():
    target = targets.Target("H100", "% outside the network", False, 3, (1,))
    verdicts = [target.judge(*values) for values in [(2, 9), (9, -1), (9, 4), (9, None), (None, 1)]]
    assert verdicts == ["met", "inconclusive", "missed", "missed", "not measured"]
