"""From simulation to forecast through the command lines, and the bundled model's accuracy."""

import json

import numpy as np
import pytest

from runtime import Engine
from tests.support.commands import refusal, succeed
from training.checkpoint import Checkpoint


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_simulate_train_calibrate_export_evaluate(tmp_path):
    for name, seed in [("train.npz", 0), ("test.npy", 1)]:
        succeed(
            "training.simulate",
            "cahn-hilliard",
            "--output",
            name,
            "--seed",
            seed,
            *["--trajectories=8", "--frames=14", "--grid", 16, 24],
        )
    shape = ["--preset=tiny", "--mask=causal", "--context=2", "--future=3", "--periodic", "x", "y"]
    succeed(
        "training.train",
        "--data=train.npz",
        "--output=model.safetensors",
        *shape,
        "--steps=200",
        "--symmetries",
        "shift",
        "flip",
        "--channels=c",
        "--device=cpu",
    )
    succeed("export.calibrate", "model.safetensors", "--input=train.npz", "--ddim-steps=2")
    succeed("export", "model.safetensors", "--output=dit.onnx")

    checkpoint, spec = Checkpoint.load(tmp_path / "model.safetensors"), Engine("dit.onnx").spec
    assert (checkpoint.model.config.mask, checkpoint.recipe["steps"]) == ("causal", 200)
    assert (spec.channels, spec.grid) == (("c",), (16, 24))
    assert [entry.ddim_steps for entry in spec.calibrations] == [2]
    assert spec.calibrations == checkpoint.spec.calibrations

    scores = json.loads(
        succeed(
            "runtime.evaluate", "--engine=dit.onnx", "--input=test.npy", "--ddim-steps=2", "--json"
        ).out
    )
    data = np.load("test.npy")
    frames = Engine("dit.onnx").rollout(data[:, :2], 12, ddim_steps=2).frames
    expected = [
        np.linalg.norm(p - t) / np.linalg.norm(t) for p, t in zip(frames, data[:, 2:], strict=True)
    ]
    assert scores["rel_l2"] == pytest.approx(np.mean(expected), rel=1e-5)
    assert scores["rel_l2"] < 0.5  # an untrained model's noise scores about 0.8


def test_mistakes_are_named_before_any_work(small, tmp_path):
    small.save(tmp_path / "model.safetensors")
    np.save("short.npy", np.ones((1, 3, 1, 8, 8)))
    np.save("nan.npy", np.full((1, 10, 1, 8, 8), np.nan))
    train = ["training.train", "--output=new.safetensors"]
    assert "needs 10 frames" in refusal(*train, "--data=short.npy")
    assert "not finite" in refusal(*train, "--data=nan.npy", "--validation=0")
    assert "--periodic" in refusal(*train, "--data=nan.npy", "--symmetries=shift", "--preset=tiny")
    assert "no device" in refusal(*train, "--data=nan.npy", "--device=cuda:99")
    assert "cahn-hilliard" in refusal("export", "nothing", "--output=dit.onnx")
    assert ".kernels or .plan" in refusal("export", "model.safetensors", "--output=dit.bin")
    assert "--arch is for" in refusal(
        "export", "model.safetensors", "--output=dit.onnx", "--arch=sm_90"
    )
    assert "sm_70" in refusal("export", "model.safetensors", "--output=dit.kernels", "--arch=sm_70")
    assert "this engine takes" in refusal(
        "export.calibrate", "model.safetensors", "--input=short.npy"
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "model.safetensors",
        "nan.npy",
        "short.npy",
    ]


def test_kernels_are_checked_as_they_are_built_and_need_a_gpu(small, tmp_path):
    small.save(tmp_path / "model.safetensors")
    assert (
        "relative error"
        in succeed("export", "model.safetensors", "--output=dit.kernels", "--arch=sm_80").out
    )
    assert "GPU only" in refusal("runtime.rollout", "--engine=dit.kernels", "--device=cpu")
