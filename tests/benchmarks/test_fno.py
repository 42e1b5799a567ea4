"""The accuracy benchmark's FNO."""

import sys

import numpy as np
import torch

from benchmarks.fno import Fno, Shape
from tests.support.commands import refusal, succeed


def test_it_has_3_million_real_parameters_and_loads_no_wandb():
    model = Fno(Shape((64, 64), (0.0,), (1.0,)))
    assert round(sum(p.numel() * (1 + p.is_complex()) for p in model.parameters()), -5) == 3e6
    assert not [name for name in sys.modules if name.startswith("wandb.")]


def test_a_saved_model_rolls_out_as_before_and_each_step_feeds_the_next(tmp_path):
    torch.manual_seed(0)
    model = Fno(Shape((8, 12), (0.5, -3.0), (0.25, 2.0), modes=4, width=4))
    model.save(tmp_path / "fno.safetensors")
    observed = np.random.default_rng(0).standard_normal((2, 5, 2, 8, 12), np.float32)
    frames = Fno.load(tmp_path / "fno.safetensors").rollout(observed, 5, step=2)
    np.testing.assert_array_equal(frames, model.rollout(observed, 5, step=2))
    later = model.rollout(np.concatenate([observed, frames[:, :2]], axis=1), 2, step=2)
    np.testing.assert_allclose(later, frames[:, 2:4], atol=1e-5)


def test_the_command_spends_its_budget(tmp_path):
    data, output = tmp_path / "data.npy", tmp_path / "fno.safetensors"
    np.save(data, np.random.default_rng(0).standard_normal((2, 11, 1, 8, 8)))
    arguments = "--data", data, "--minutes", 0.001, "--output", output, "--device", "cpu"
    succeed("benchmarks.fno", *arguments)
    assert Fno.load(output).minutes >= 0.001
    assert "--overwrite" in refusal("benchmarks.fno", *arguments)
