"""Commands as processes: their outputs, their memory, Ctrl-C, and forked children."""

import dataclasses
import errno
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from export import calibrate
from runtime import Calibration, InputError, files, memory
from runtime.backends import ONNX_BACKENDS
from tests.support.commands import refusal, succeed
from tests.support.models import random_context
from tests.support.paths import ROOT, SCRIPT
from training.checkpoint import Checkpoint
from training.trainers.trainer import Trainer

MODEL = Path("model.safetensors")
TRAIN = "training.train", "--data=data.npy", "--preset=tiny", "--context=2", "--future=2"
TRAIN += "--steps=1", f"--output={MODEL}"
CALIBRATE = "export.calibrate", MODEL, "--input=data.npy"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch, small):
    monkeypatch.chdir(tmp_path)
    np.save("data.npy", random_context(small.spec, 4).reshape(2, 4, *small.spec.frame_shape))


def python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": f".{os.pathsep}{ROOT}"} | variables
    options = {"capture_output": True, "text": True, "timeout": 120, "env": environment}
    return subprocess.run([sys.executable, *arguments], **options)


def during_training(action):
    step = Trainer.step
    return mock.patch.object(Trainer, "step", lambda trainer: (action(), step(trainer)))


@pytest.mark.parametrize("flags", [(), ("--overwrite",), ("--resume",)])
def test_a_second_job_with_the_same_output_is_refused(flags):
    messages = []
    with during_training(lambda: messages.append(refusal(*TRAIN, *flags))):
        succeed(*TRAIN)
    assert "another run is writing" in messages[0]
    assert sorted(os.listdir()) == ["data.npy", MODEL.name]


def test_an_output_that_another_program_wrote_meanwhile_is_kept_and_so_is_the_model():
    with during_training(lambda: MODEL.write_text("theirs")):
        assert "model.new.safetensors" in refusal(*TRAIN)
    assert MODEL.read_text() == "theirs"
    assert Checkpoint.load(Path("model.new.safetensors")).recipe["steps_taken"] == 1


def test_calibrate_keeps_the_mode_and_leaves_a_changed_checkpoint_alone(small, monkeypatch):
    small.save(MODEL)
    MODEL.chmod(0o640)
    monkeypatch.setattr(calibrate, "calibrate", lambda *_: Calibration(1, 2.0))
    succeed(*CALIBRATE)
    assert MODEL.stat().st_mode & 0o777 == 0o640

    newer = dataclasses.replace(small, recipe={"newer": True})
    monkeypatch.setattr(calibrate, "calibrate", lambda *_: newer.save(MODEL) or Calibration(1, 2.0))
    assert "changed by another program" in refusal(*CALIBRATE)
    assert Checkpoint.load(MODEL).recipe == {"newer": True}


@pytest.mark.parametrize(
    "command",
    [
        (*TRAIN, "--overwrite"),
        CALIBRATE,
        ("training.simulate", "anisotropic-diffusion", "--output=out.npy", "--trajectories=2"),
    ],
)
def test_a_destination_without_room_is_found_before_the_work(small, command, monkeypatch):
    small.save(MODEL)
    for work in (
        "training.trainers.command.Trainer",
        "export.calibrate.calibrate",
        "training.simulate.stream",
    ):
        monkeypatch.setattr(work, None)

    def allocate(file, offset, size):
        if size > 100_000:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "posix_fallocate", allocate)
    assert "make room" in refusal(*command)
    assert sorted(os.listdir()) == ["data.npy", MODEL.name]


@pytest.mark.parametrize("call", ["fcntl.flock", "os.posix_fallocate", "os.chown", "os.chmod"])
def test_a_file_system_that_lacks_a_call_still_gets_the_result(call, monkeypatch):
    MODEL.write_text("old")
    monkeypatch.setattr(call, mock.Mock(side_effect=OSError(errno.ENOSYS, "not here")))
    with files.claimed(MODEL, [".safetensors"], overwrite=True) as draft:
        draft.write_text("new")
    assert MODEL.read_text() == "new"


def test_resuming_never_replaces_a_finished_model():
    MODEL.write_text("finished")
    assert "does not record which data" in refusal(*TRAIN, "--resume", "--overwrite")
    assert MODEL.read_text() == "finished"


def test_a_link_is_judged_by_where_it_leads():
    MODEL.symlink_to("missing/model.safetensors")
    with pytest.raises(InputError, match="missing does not exist"):
        files.check_output(MODEL, [MODEL.suffix], overwrite=True)


def test_a_job_that_cannot_fit_in_memory_is_not_begun(small, monkeypatch):
    assert "lower --batch" in refusal(*TRAIN, "--batch=1000000000")
    small.save(MODEL)
    monkeypatch.setattr(memory, "available", lambda: 10_000)
    assert "GB of memory" in refusal("export", MODEL, "--output=dit.onnx")
    assert sorted(os.listdir()) == ["data.npy", MODEL.name]


def test_memory_that_runs_out_all_the_same_ends_in_a_line():
    with during_training(lambda: torch.empty(2**60, dtype=torch.uint8)):
        assert refusal(*TRAIN).splitlines()[-1].startswith("error: out of memory")


def test_a_schedulers_limit_counts(tmp_path, monkeypatch):
    texts = {
        "meminfo": "MemAvailable: 8000 kB",
        "self/status": "RssAnon: 1000 kB",
        "self/cgroup": "0::/job/step",
        "job/memory.max": "3072000",
        "job/step/memory.max": "max",
    }
    for name, text in texts.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    for root in ("PROC", "CGROUPS"):
        monkeypatch.setattr(memory, root, tmp_path)
    assert memory.available() == 2000 * 1024


INTERRUPTING = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job ignores
def interrupt(event, arguments):
    if event == "import" and arguments[0] == os.environ["LIBRARY"]:
        os.kill(os.getpid(), signal.SIGINT)
sys.addaudithook(interrupt)
"""


@pytest.mark.parametrize(
    ("command", "library"),
    [
        (["-m", "runtime.rollout"], "numpy"),
        (["-m", "training.simulate"], "numpy"),
        (["-m", "training.train"], "torch"),
        (["-m", "export.calibrate"], "torch"),
        (["-m", "benchmarks.files"], "numpy"),
        ([SCRIPT, "rollout"], "numpy"),
        ([SCRIPT, "train"], "torch"),
        (["-m", "export", "gray-scott", "--output=dit.onnx"], "torch"),
    ],
)
def test_ctrl_c_during_imports_ends_in_a_word(command, library):
    Path("sitecustomize.py").write_text(INTERRUPTING)
    run = python(*command, LIBRARY=library)
    assert (run.returncode, run.stderr) == (130, "interrupted\n")


FORKING = """
import multiprocessing, os, signal, sys
import numpy as np, runtime

def opened():
    return runtime.Engine(sys.argv[1], backend=sys.argv[2], threads=4)

def run(inherited):
    signal.alarm(60)
    return (engine if inherited else opened()).rollout(start, 3, ddim_steps=1).frames

start, engine = np.load("data.npy"), opened()
expected = run(True)
opened().rollout(start[:1], 3, ddim_steps=1)  # whose threads a library may keep for the next
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert all((f == expected).all() for f in pool.map_async(run, [1, 0, 1]).get(50))
if not os.fork():  # a child that ends as any program does
    sys.exit(int((run(True) != expected).any()))
assert os.wait()[1] == 0 and (run(True) == expected).all()
"""


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_an_engine_that_has_run_on_several_threads_works_in_forked_children(small_onnx, backend):
    pytest.importorskip(f"runtime.backends.{backend}")
    run = python("-c", FORKING, small_onnx, backend)
    assert run.returncode == 0, run.stderr


RELEASING = """
import gc, signal, sys
from runtime import Engine

signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
engines = [Engine(sys.argv[1], backend=sys.argv[2], threads=1) for _ in range(2)]
while engines:
    engines.pop(0)
    gc.collect()
signal.raise_signal(signal.SIGUSR1)
"""


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_signals_are_handled_after_engines_are_released_in_any_order(small_onnx, backend):
    pytest.importorskip(f"runtime.backends.{backend}")
    run = python("-c", RELEASING, small_onnx, backend)
    assert (run.returncode, run.stdout) == (0, "handled\n"), run.stderr
