"""Whole training runs: validation, budgets, resuming and several ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from runtime import InputError
from tests.support.commands import refusal, succeed
from tests.support.paths import ROOT, STORED
from training.checkpoint import Checkpoint
from training.examples import windows as training_data
from training.networks.dit import Config
from training.presets import Recipe
from training.trainers.compact_trainer import CompactTrainer
from training.trainers.torchrun import Ranks
from training.trainers.trainer import Trainer

TRAIN = [
    "training.train",
    "--data=data.npy",
    "--preset=tiny",
    "--context=2",
    "--future=2",
    "--device=cpu",
]
COMPACT = [word for word in TRAIN if "preset" not in word] + [
    "--width=32",
    "--depth=3",
    "--batch=8",
]
CONFIG = Config(grid=(9, 12), channels=2, context=2, future=2, width=32, depth=1)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).standard_normal((5, 9, 2, 9, 12), np.float32)
    np.save("data.npy", values)
    return values


def weights(name):
    return Checkpoint.load(Path(name)).model.state_dict()


def train_until_signalled(name, arguments):
    """In a process of its own. SIGKILL runs no handler, so there the last periodic save counts."""
    program = f"""
import signal, sys
from training import train
from training.trainers import command
kind = command.Trainer if "--preset=tiny" in sys.argv else command.CompactTrainer
step = kind.step
def counted(trainer):
    step(trainer)
    if trainer.steps == 4:
        signal.raise_signal(signal.{name})
kind.step = counted
command.SAVE_SECONDS = {0 if name == "SIGKILL" else 10**6}
train.main()
"""
    command = [sys.executable, "-c", program, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_validation_takes_whole_trajectories_or_the_end_of_one():
    times = np.broadcast_to(np.arange(50).reshape(1, 50, 1, 1, 1), (21, 50, 1, 2, 2))
    assert [part.shape[:2] for part in training_data.hold_out(times, 0.05, 10)] == [
        (19, 50),
        (2, 50),
    ]
    seen, unseen = training_data.hold_out(times[:1], 0.05, 10)
    assert (seen[:].max(), unseen[:].min(), unseen[:].max()) == (39, 40, 49)
    assert training_data.hold_out(times, 0, 10)[1] is None
    with pytest.raises(InputError, match="--validation 0"):
        training_data.hold_out(times[:1, :19], 0.05, 10)


def test_held_out_data_never_reaches_the_weights(data):
    turned = data.copy()
    turned[-1] = data[-1, ::-1]  # the same statistics
    runs = [Trainer(d, CONFIG, Recipe(steps=9), Ranks(torch.device("cpu"))) for d in (data, turned)]
    for trainer in runs:
        while trainer.progress < 1:
            trainer.step()
    torch.testing.assert_close(
        *(trainer.average.state_dict() for trainer in runs), rtol=0, atol=1e-6
    )
    assert runs[0].validate() != runs[1].validate()


def test_statistics_do_not_depend_on_the_size_of_the_pieces(data, monkeypatch):
    drifting = data + np.arange(9, dtype=np.float32).reshape(9, 1, 1, 1)
    whole = training_data.channel_statistics(drifting)
    monkeypatch.setattr(training_data, "PIECE_VALUES", 4 * data[0, 0].size)
    np.testing.assert_allclose(training_data.channel_statistics(drifting), whole)


@pytest.mark.parametrize("ema", [0, 0.5])
def test_the_kept_weights_are_the_moving_average(data, ema):
    trainer = Trainer(data, CONFIG, Recipe(steps=30, ema=ema), Ranks(torch.device("cpu")))
    for _ in range(10):
        trainer.step()
    before = trainer.average.head.weight.clone()
    trainer.step()
    kept = trainer.checkpoint(("a", "b")).model.head.weight
    torch.testing.assert_close(
        kept, ema * before + (1 - ema) * trainer.model.head.weight, rtol=1e-5, atol=1e-9
    )


def test_a_budget_in_minutes_ends_the_run(data, monkeypatch):
    ticks = iter(range(0, 10**6, 10))
    monkeypatch.setattr(
        "training.trainers.command.time", type("Clock", (), {"monotonic": ticks.__next__})
    )
    succeed(*TRAIN, "--output=model.safetensors", "--minutes=1.5")
    recipe = Checkpoint.load(Path("model.safetensors")).recipe
    assert (recipe["steps"], recipe["steps_taken"], recipe["minutes_taken"]) == (None, 9, 1.5)
    assert recipe["validation_loss"] > 0
    assert sorted(os.listdir()) == ["data.npy", "model.safetensors"]


@pytest.mark.parametrize(
    ("how", "kind"),
    [("SIGINT", Trainer), ("SIGTERM", Trainer), ("SIGKILL", Trainer), ("SIGKILL", CompactTrainer)],
)
def test_a_resumed_run_ends_as_an_unbroken_one(data, how, kind):
    train = TRAIN if kind is Trainer else COMPACT
    command = [*train, "--steps=8", "--output=broken.safetensors"]
    fresh = succeed(*train, "--steps=8", "--output=whole.safetensors", "--resume")
    assert "starts from the beginning" in fresh.err
    run = train_until_signalled(how, command[1:])
    assert run.returncode == (-9 if how == "SIGKILL" else 1), run.stderr
    assert how == "SIGKILL" or "stopped after 4 steps" in run.stderr
    assert not Path("broken.safetensors").exists()

    assert "unfinished run" in refusal(*command)
    assert "--seed 0" in refusal(*command, "--resume", "--seed=1", "--batch=4")
    np.save("other.npy", data + 1)
    assert "other data" in refusal(*command, "--resume", "--data=other.npy")
    with mock.patch.object(kind, "step", autospec=True, side_effect=kind.step) as step:
        succeed(*command, "--resume")
    assert step.call_count == (5 if how == "SIGKILL" else 4)
    torch.testing.assert_close(
        weights("broken.safetensors"), weights("whole.safetensors"), rtol=0, atol=0
    )

    finished = Path("broken.safetensors").read_bytes()
    assert "already complete" in succeed(*command, "--resume").out
    for flag, cause in {"--steps=9": "with --steps 8.", "--data=other.npy": "other data"}.items():
        message = refusal(*command, "--resume", flag)
        assert cause in message and "--overwrite" not in message
    assert Path("broken.safetensors").read_bytes() == finished


def test_a_state_saved_before_objectives_were_recorded_resumes():
    """The loss is that of the release that saved it, after its own third step."""
    data = np.arange(3 * 5 * 4 * 6.0).reshape(3, 5, 1, 4, 6) % 7
    config = Config(grid=(4, 6), context=2, future=2, patch=2, width=16, depth=1, heads=1)
    trainer = Trainer(data, config, Recipe(steps=3), Ranks(torch.device("cpu")))
    trainer.load_state(STORED / "format_1.unfinished")
    trainer.step()
    assert (trainer.steps, trainer.loss) == (3, pytest.approx(0.969, abs=5e-3))
    assert trainer.optimizers[1].state[trainer.model.head.weight]["step"] == 3


def test_a_state_of_a_later_format_is_refused_by_its_number(data):
    state, facts = Path("model.safetensors.unfinished"), {"settings": {"format": 99}}
    save_file({}, state, {"diffusion_rollout_training": json.dumps(facts)})
    message = refusal(*TRAIN, "--output=model.safetensors", "--resume")
    assert "in format 99" in message and "upgrade" in message
    assert state.exists()


@pytest.mark.parametrize("train", [TRAIN, COMPACT], ids=["paper", "compact"])
def test_two_ranks_train_as_one_does(data, train):
    succeed(*train, "--steps=6", "--output=one.safetensors")
    succeed(*train, "--steps=6", "--output=half.safetensors", "--batch=4")
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    command = [*launcher, "-m", *train, "--steps=6", "--output=two.safetensors"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("wrote") == 1
    one, two, half = (
        weights(f"{name}.safetensors")["head.weight"] for name in ("one", "two", "half")
    )
    assert (two - one).norm() < 0.1 * (half - one).norm()
