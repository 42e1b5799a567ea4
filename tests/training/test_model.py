"""The model, its loss, its data and its checkpoint."""

import dataclasses

import numpy as np
import pytest
import torch

from export.parity import random_model
from runtime import EngineError
from tests.support.models import SMALL, random_checkpoint
from training.checkpoint import Checkpoint
from training.examples.windows import Examples, channel_statistics
from training.losses import diffusion
from training.networks.dit import Config, DiT
from training.presets import PRESETS


@pytest.mark.parametrize("tokens", [640, 2560])
def test_the_reference_presets(tokens):
    model = DiT(Config(**PRESETS[f"tokens-{tokens}"]))
    assert (model.config.tokens, model.config.head_size) == (tokens, 64)
    assert 2.9e6 < sum(p.numel() for p in model.parameters()) < 3.2e6


def inputs(config):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, n, config.channels, *config.grid) for n in (config.context, config.future)]
    return *(torch.randn(s, generator=generator) for s in shapes), torch.rand(
        2, config.future, generator=generator
    )


@pytest.mark.parametrize("mask", ["full", "causal"])
def test_only_the_causal_mask_hides_later_frames(mask):
    model = random_checkpoint(mask=mask, **SMALL).model
    context, x, level = inputs(model.config)
    changed = x.clone()
    changed[:, 1] += 1
    moved = (model(context, changed, level) != model(context, x, level)).flatten(2).any(2)
    assert moved.tolist() == [[mask == "full", True, True]] * 2


@pytest.mark.parametrize("mask", ["full", "causal"])
def test_training_and_inference_attend_alike(mask):
    model = random_checkpoint(mask=mask, **SMALL).model
    with torch.no_grad():
        expected = model(*inputs(model.config))
    torch.testing.assert_close(model(*inputs(model.config)), expected)


@pytest.mark.parametrize("axis", [-2, -1])
def test_a_shift_by_a_patch_commutes_with_the_model_on_periodic_axes_only(axis):
    model = random_checkpoint(periodic=(False, True), **SMALL).model
    context, x, level = inputs(model.config)
    shifted = model(context.roll(4, axis), x.roll(4, axis), level)
    assert torch.allclose(shifted, model(context, x, level).roll(4, axis), atol=1e-5) == (
        axis == -1
    )


def test_the_loss_is_zero_for_a_model_that_knows_the_answer():
    context, future, levels = inputs(Config(**SMALL))

    def knowing(context, x, levels):
        angle = levels[..., None, None, None] * torch.pi / 2
        return (angle.cos() * x - future) / angle.sin()

    noise = torch.randn(future.shape, generator=torch.Generator().manual_seed(2))
    assert diffusion.loss(knowing, context, future, levels, noise) < 1e-10
    assert diffusion.loss(lambda c, x, levels: x, context, future, levels, noise) > 0.5


def test_statistics_are_per_channel_and_survive_an_offset_or_a_constant():
    data = np.random.default_rng(0).standard_normal((3, 4, 3, 5, 6))
    data = (data * np.reshape([0.1, 50, 0], (3, 1, 1)) + np.reshape([1e4, 0, 7], (3, 1, 1))).astype(
        np.float32
    )
    mean, std, minimum, maximum = channel_statistics(data)
    np.testing.assert_array_equal(
        [minimum, maximum], [f(data, (0, 1, 3, 4)) for f in (np.min, np.max)]
    )
    np.testing.assert_allclose(mean, data.mean((0, 1, 3, 4), np.float64))
    np.testing.assert_allclose(std, [*data.std((0, 1, 3, 4), np.float64)[:2], 1])


def test_windows_are_not_augmented_unless_asked():
    config = Config(periodic=(True, True), **SMALL)
    data = np.random.default_rng(0).standard_normal((1, 5, 2, 12, 20))
    sets = (Examples(data, config, (0, 0), (1, 1), symmetries) for symmetries in ((), ("shift",)))
    plain, shifted = (examples.batch(range(6))[0] for examples in sets)
    assert len(plain.unique(dim=0)) == 1
    assert len(shifted.unique(dim=0)) == 6


def test_a_checkpoint_comes_back_whole_or_not_at_all(small, tmp_path):
    path = tmp_path / "model.safetensors"
    small.save(path)
    loaded = Checkpoint.load(path)
    assert (loaded.spec, loaded.model.config) == (small.spec, small.model.config)
    torch.testing.assert_close(loaded.model.state_dict(), small.model.state_dict(), rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(EngineError, match="not a usable checkpoint"):
        Checkpoint.load(path)
    torch.save(small.model.state_dict(), path)
    with pytest.raises(EngineError, match="not a usable checkpoint"):
        Checkpoint.load(path)


@pytest.mark.parametrize("mask", ["full", "causal"])
def test_samples_may_share_their_context(mask):
    model = random_model(Config(grid=(8, 12), patch=4, width=16, depth=2, mask=mask))
    context, x = torch.randn(2, 4, 1, 8, 12), torch.randn(6, 6, 1, 8, 12)
    level = torch.rand(6, 6)
    apart = model(context.repeat_interleave(3, dim=0), x, level)
    torch.testing.assert_close(model(context, x, level), apart)


@pytest.mark.parametrize("frames", [1, 2, 6])
def test_the_cached_context_gives_what_one_masked_pass_does(frames):
    config = Config(grid=(8, 12), patch=4, width=16, depth=3, mask="causal")
    model, one_pass = random_model(config), random_model(dataclasses.replace(config, mask="full"))
    one_pass.mask = model.mask
    context, x, level = torch.randn(2, 4, 1, 8, 12), torch.randn(2, 6, 1, 8, 12), torch.rand(2, 6)
    short = model.denoise(model.encode(context), x[:, :frames], level[:, :frames])
    torch.testing.assert_close(short, one_pass(context, x, level)[:, :frames])
