"""Models that sample the change from the last context frame."""

import dataclasses

import numpy as np
import pytest

from runtime import Engine, EngineError
from tests.support import oracle
from tests.support.commands import succeed
from tests.support.denoisers import SPEC, contexts, function_engine, toy_network, write_bare_engine

SCALE = 0.25


@pytest.fixture
def toy(tmp_path):
    return function_engine(write_bare_engine(tmp_path / "e.onnx", change_scale=SCALE), toy_network)


@pytest.mark.parametrize("seed", range(3))
def test_rollouts_match_the_oracle(toy, seed):
    start, spec = contexts(3, seed=seed), dataclasses.replace(SPEC, change_scale=SCALE)
    tau = float(np.quantile(toy.rollout(start, 5, ddim_steps=3).uncertainty, 0.4)) * 1.001
    result = toy.rollout(start, 12, tau=tau, ddim_steps=3, seed=seed, batch=2)
    for row in range(3):
        frames, spread, step = oracle.rollout(
            toy_network, spec, start[row], 12, tau, 2, 3, seed, row
        )
        np.testing.assert_array_equal(result.step[row], step)
        np.testing.assert_allclose(result.frames[row], frames, atol=1e-4)
        np.testing.assert_allclose(result.uncertainty[row], spread, rtol=1e-4)


def test_a_windows_samples_are_frames_and_not_changes(toy):
    for window in toy.windows(contexts(1), 6, step=2, samples=3):
        np.testing.assert_array_equal(window.samples[0, :2], window.frames)
        spread = oracle.uncertainty(window.samples / np.reshape(SPEC.std, (-1, 1, 1)))
        np.testing.assert_allclose(window.uncertainty, spread, rtol=1e-4)


def test_a_negative_scale_is_refused(tmp_path):
    with pytest.raises(EngineError, match="change_scale"):
        function_engine(write_bare_engine(tmp_path / "e.onnx", change_scale=-1.0), toy_network)


def test_a_trained_model_carries_detail_that_its_tokens_cannot(tmp_path, monkeypatch):
    """Still white noise that brightens, with 128 values to a patch and 64 to a token."""
    monkeypatch.chdir(tmp_path)
    still = np.random.default_rng(0).standard_normal((6, 1, 2, 8, 8), np.float32)
    data = still + 0.1 * np.arange(8, dtype=np.float32).reshape(8, 1, 1, 1)
    np.save("data.npy", data[:5])
    flags = ["--preset=tiny", "--context=2", "--future=2", "--steps=60", "--device=cpu"]
    flags += ["--predict=change", "--loss=regression"]
    succeed("training.train", "--data=data.npy", "--output=m.safetensors", *flags)
    succeed("export", "m.safetensors", "--output=dit.onnx")
    forecast = Engine("dit.onnx").rollout(data[5:, :2], 6).frames
    assert np.abs(forecast - data[5:, 2:]).mean() < 0.1  # 0.35 if the last frame is repeated
