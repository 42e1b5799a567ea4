"""Distillation to few steps, regression training, and the systems' presets."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

from runtime import Engine, InputError
from runtime.scores import metrics
from tests.support import oracle
from tests.support.commands import refusal, succeed
from training.checkpoint import Checkpoint
from training.examples.windows import Examples
from training.losses import diffusion, distillation
from training.networks.dit import Config

SHARED = ["--data=data.npy", "--device=cpu", "--steps=3"]
TINY = ["--preset=tiny", "--context=2", "--future=3"]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).standard_normal((4, 10, 2, 8, 8), np.float32)
    np.save("data.npy", values)
    return values


@pytest.mark.parametrize("steps", [1, 2])
def test_training_samples_as_the_oracle_does(steps):
    def network(context, x, level):
        return 0.3 * x * level + context[:, :1]

    context, noise = torch.randn(2, 2, 1, 4, 4), torch.randn(2, 3, 1, 4, 4)
    expected = oracle.ddim(network, context.numpy(), noise.numpy(), steps)
    np.testing.assert_allclose(
        diffusion.sample(network, context, noise, steps), expected, atol=1e-5
    )


def test_the_loss_is_lowest_at_the_stated_share_of_the_error():
    torch.manual_seed(0)
    truth, noise = torch.randn(2, 8, 2, 3, 1, 32, 32)
    context, steps = torch.zeros(8, 2, 1, 32, 32), torch.ones(8)

    def loss(spread):
        return distillation.loss(lambda c, x, level: spread * x, 1, 0, context, truth, steps, noise)

    best = min(np.linspace(0, 1, 51), key=loss)
    expected = distillation.REPULSION / math.sqrt(2 - distillation.REPULSION**2)
    assert best == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("grid", [(8, 8), (7, 18), (12, 5)])
def test_the_spectrum_gap_is_the_scored_distance_and_ignores_shifts(grid):
    torch.manual_seed(0)
    a, b = torch.randn(2, 2, 3, 2, *grid).cumsum(-1) * 100  # far above both floors
    scored = metrics.spectrum_distance(a.numpy(), b.numpy(), b.numpy()).mean()
    assert distillation.spectrum_gap(a, b) == pytest.approx(scored * math.log(10), rel=1e-3)
    assert distillation.spectrum_gap(a, a.roll((3, 2), (-2, -1)) + 50) < 1e-3


def test_only_values_past_their_own_fields_extremes_count_as_excess():
    torch.manual_seed(0)
    truth = torch.randn(2, 3, 2, 5, 7)
    truth = truth - truth.mean((-2, -1), keepdim=True)
    assert distillation.excess(0.9 * truth.flip(-1), truth) == 0
    for shift in (0.5, -0.5):
        moved = truth + torch.tensor([shift, 0]).view(2, 1, 1)
        assert distillation.excess(moved, truth) == pytest.approx(0.25)


def test_the_spectrum_gap_of_flat_frames_has_a_gradient():
    flat = torch.zeros(1, 1, 1, 8, 8, requires_grad=True)
    distillation.spectrum_gap(flat, torch.zeros_like(flat)).backward()
    assert flat.grad.isfinite().all()


@pytest.mark.parametrize("scale", [0, 0.1])
def test_the_spectrums_weight_keeps_the_energy_of_what_cannot_be_forecast(scale):
    torch.manual_seed(0)
    truth, noise = torch.randn(2, 4, 2, 3, 1, 16, 16)
    context, steps = torch.zeros(4, 2, 1, 16, 16), torch.zeros(4)

    def best_size(weight):
        def loss(size):
            def network(context, x, level):
                return size * x / (scale or 1)

            return distillation.loss(
                network, 1, scale, context, truth, steps, noise, spectrum=weight
            )

        return min(np.linspace(0, 1.2, 25), key=loss)

    assert best_size(0) < 0.4 < best_size(0.2) < 0.8 < best_size(1) <= 1


@pytest.mark.parametrize("scale", [0, 0.5])
@pytest.mark.parametrize("frames", [5, 6, 20])
def test_the_second_window_goes_on_from_the_first_ones_sample(frames, scale):
    """The data counts time, and the network is right but for a lag of 0.25."""
    config = Config(grid=(2, 2), context=2, future=3)
    times = np.arange(frames, dtype=np.float32).reshape(1, -1, 1, 1, 1) + np.zeros((2, 2))
    context, truth, steps, noise = Examples(times, config, (0,), (1,)).pairs(range(12))
    assert steps.max() == min(3, frames - 5)
    seen = []

    def network(context, x, level):
        seen.append(context[:12, -1, 0, 0, 0])
        future = context[:, -1:] + torch.arange(1, 4).view(3, 1, 1, 1) - 0.25
        return -diffusion.to_target(context, future, scale)

    distillation.loss(network, 1, scale, context, truth, steps, noise)
    last_true = truth[:, 1, 0, 0, 0, 0] - 1
    torch.testing.assert_close(seen[1], last_true - 0.25 * (steps > 0))


@pytest.mark.parametrize(("mask", "steps"), [("causal", 1), ("full", 2)])
def test_a_distilled_engine_runs_its_own_steps_alone(data, mask, steps):
    succeed("training.train", *SHARED, *TINY, f"--mask={mask}", "--output=a.safetensors")
    before = Path("a.safetensors").read_bytes()
    np.save("data.npy", 2 * data)
    command = ["training.distill", "a.safetensors", *SHARED, f"--ddim-steps={steps}"]
    assert "also an input" in refusal(*command, "--output=a.safetensors", "--overwrite")
    succeed(*command, "--output=b.safetensors")
    assert Path("a.safetensors").read_bytes() == before
    parent, child = (Checkpoint.load(Path(f"{name}.safetensors")) for name in "ab")
    assert (child.spec.std, child.recipe["parent"]) == (parent.spec.std, parent.recipe)
    assert 0 < (child.model.embed.weight - parent.model.embed.weight).abs().max() < 0.01

    succeed("export", "b.safetensors", "--output=dit.onnx")
    engine = Engine("dit.onnx")
    assert engine.rollout(data, 3).ddim_steps == steps
    with pytest.raises(InputError, match="DDIM step"):
        engine.rollout(data, 3, ddim_steps=10)


@pytest.mark.parametrize("term", ["spectrum", "overshoot"])
def test_each_terms_weight_reaches_the_model_and_is_checked(data, term):
    np.save("data.npy", data[..., :1, :1] + np.zeros_like(data))  # flat, so any sample overshoots
    succeed("training.train", *SHARED, *TINY, "--output=a.safetensors")
    command = ["training.distill", "a.safetensors", *SHARED]
    succeed(*command, "--output=b.safetensors")
    succeed(*command, "--output=c.safetensors", f"--{term}=0.5")
    plain, kept = (Checkpoint.load(Path(f"{name}.safetensors")) for name in "bc")
    assert (plain.recipe[term], kept.recipe[term]) == (0, 0.5)
    assert not torch.equal(plain.model.head.weight, kept.model.head.weight)
    for weight in ("-1", "nan", "inf"):
        assert "0 or more" in refusal(*command, "--output=d.safetensors", f"--{term}={weight}")


def test_a_single_row_of_cells_has_no_spectrum_to_keep(data):
    np.save("data.npy", data[..., :1])
    succeed("training.train", *SHARED, *TINY, "--output=a.safetensors")
    command = ["training.distill", "a.safetensors", *SHARED, "--output=b.safetensors"]
    assert "two cells" in refusal(*command, "--spectrum=0.5")


def test_distillation_refuses_data_of_another_shape(data):
    succeed("training.train", *SHARED, *TINY, "--output=a.safetensors")
    np.save("data.npy", data[..., :7])
    assert "8" in refusal("training.distill", "a.safetensors", *SHARED, "--output=b.safetensors")


def test_a_systems_preset_states_its_symmetries_and_flags_override_it(data):
    command = ["training.train", *SHARED, "--preset=gray-scott", "--steps=1", "--validation=0"]
    succeed(*command, "--output=a.safetensors")
    succeed(*command, "--output=b.safetensors", "--mask=full", "--symmetries", "--periodic")
    preset, plain = (Checkpoint.load(Path(f"{name}.safetensors")) for name in "ab")
    assert (preset.model.config.mask, preset.model.config.periodic) == ("causal", (True, True))
    assert (preset.spec.system, len(preset.recipe["symmetries"])) == ("gray-scott", 3)
    assert (plain.model.config.mask, plain.model.config.periodic) == ("full", (False, False))
    assert plain.recipe["symmetries"] == []


def test_the_turbulent_preset_trains_from_a_folder_of_the_wells_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    from tests.support.data_files import save_well  # which skips without xarray

    rng = np.random.default_rng(0)
    Path("train").mkdir()
    for cooling in ("0.03", "3.16"):
        values = rng.standard_normal((2, 10, 8, 8, 24), np.float32)
        save_well(f"train/layer_tcool_{cooling}.hdf5", values, rng)
    flags = ["--preset=turbulent-layer", "--steps=1", "--validation=0", "--device=cpu"]
    succeed("training.train", "--data=train", "--output=a.safetensors", *flags)
    found = Checkpoint.load(Path("a.safetensors"))
    assert found.spec.channels[1:4] == ("density", "velocity_x", "velocity_y")
    assert (found.spec.grid, found.model.config.periodic) == ((8, 24), (True, False))
    assert (found.spec.time_step, *found.spec.spacing) == pytest.approx([0.1] * 3)
