"""The compact model's arithmetic, on grids of every kind."""

import dataclasses
import itertools

import pytest
import torch

from training.losses.compact import cosine_basis, gaussian_crps, spread_loss
from training.networks import lattice
from training.networks.compact import CompactDiT, window_tokens
from training.networks.dit import Config

GRIDS = [
    ((40, 24), (True, False)),
    ((13, 38), (True, True)),
    ((7, 3), (False, True)),
    ((50,), (False,)),
    ((6, 8, 5), (True, False, True)),
]


def compact_model(grid=(40, 24), periodic=(True, False), **changes):
    """With no weight left at zero."""
    sizes = {"channels": 2, "context": 3, "future": 2, "patch": 4, "width": 16, "depth": 2}
    sizes |= {"attention_every": 1, "attention_window": 4, "tail_width": 8, "noise": 2} | changes
    torch.manual_seed(0)
    model = CompactDiT(Config(grid, periodic=periodic, compact=True, mask="causal", **sizes))
    for weight in model.requires_grad_(False).parameters():
        weight += 0.1 * torch.randn_like(weight)
    return model


def inputs(config, samples=1):
    context = torch.randn(2, config.context, config.channels + config.inputs, *config.grid)
    return context, torch.randn(2 * samples, config.future, config.channels, *config.grid), None


@pytest.mark.parametrize(("grid", "periodic"), GRIDS)
def test_only_the_conserved_totals_stay_as_they_are(grid, periodic):
    model = compact_model(grid, periodic, conserved=(1,), inputs=1)
    context, x, level = inputs(model.config)
    v = model(context, x, level)
    means = v.flatten(3).mean(-1).abs().amax((0, 1))
    assert v.shape == x.shape
    assert means[1] < 1e-6 < 1e-3 < means[0]


@pytest.mark.parametrize(("grid", "periodic"), GRIDS)
def test_patches_and_windows_hold_every_value_once(grid, periodic):
    config = compact_model(grid, periodic).config
    fields, tokens = torch.randn(2, 3, *grid), torch.randn(2, *config.corners, 3)
    assert lattice.to_cells(lattice.to_patches(fields, 4, periodic), 4, grid).equal(fields)
    for shift in (0, 2):
        windows, table = (
            lattice.to_windows(tokens, 4, shift, periodic),
            window_tokens(config, shift),
        )
        assert sorted(table[table >= 0].tolist()) == list(range(config.tokens))
        assert windows[:, table >= 0].equal(tokens.flatten(1, -2)[:, table[table >= 0]])
        assert lattice.from_windows(windows, 4, shift, periodic, config.corners).equal(tokens)


def test_attention_does_not_see_empty_slots():
    model = compact_model((8, 12), (False, False), depth=1)
    wider = compact_model((8, 12), (False, False), depth=1, attention_window=6)
    slots = [6 * i + j for i, j in itertools.product(range(4), repeat=2)]
    wider.cos[slots], wider.sin[slots] = model.cos, model.sin
    given = inputs(model.config)
    torch.testing.assert_close(wider(*given), model(*given))


def test_samples_lie_around_the_central_forecast_and_use_only_the_first_noise():
    model = compact_model()
    context, x, level = inputs(model.config, samples=3)
    cache, used = model.encode(context), model.config.noise * model.config.frame_tokens
    v, central = model.denoise(cache, x, level), cache.central.repeat_interleave(3, dim=0)
    assert (v + central).std() > 0.01
    torch.testing.assert_close((v + model.denoise(cache, -x, level)) / 2, -central)
    x.flatten(1)[:, used:] = torch.nan
    assert model.denoise(cache, x[:, :1], level).equal(v[:, :1])


@pytest.mark.parametrize(("dim", "commutes"), [(-2, True), (-1, False)])
def test_a_shift_commutes_with_the_model_on_periodic_axes_only(dim, commutes):
    model = compact_model((32, 32))
    context = inputs(model.config)[0]
    shifted = model.encode(context.roll(16, dim)).central
    assert shifted.allclose(model.encode(context).central.roll(16, dim), atol=1e-4) == commutes


def test_a_periodic_domain_that_is_repeated_gets_the_forecast_repeated():
    model = compact_model((16, 24), conserved=(0,))
    context = inputs(model.config)[0]
    larger = model.on_grid((48, 24)).encode(context.tile(3, 1)).central
    torch.testing.assert_close(larger, model.encode(context).central.tile(3, 1), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="multiple of its patch size"):
        model.on_grid((18, 24))


@pytest.mark.parametrize("change", [{"mask": "full"}, {"conserved": (2,)}, {"noise": 33}])
def test_an_impossible_model_is_refused(change):
    with pytest.raises(ValueError):
        dataclasses.replace(compact_model().config, **change)


def test_the_crps_is_that_of_a_gaussian():
    torch.manual_seed(0)
    deviation, error = torch.randn(2, 10**5)
    assert gaussian_crps(deviation, error).mean() == pytest.approx(torch.pi**-0.5, rel=0.01)


def test_the_spread_loss_is_lowest_for_the_errors_own_size_and_smoothness():
    torch.manual_seed(0)
    bases = [cosine_basis(16), cosine_basis(8)]

    def smooth():
        rough = torch.randn(256, 1, 1, 16, 8)
        return (rough + rough.roll(1, -1) + rough.roll(2, -1) + rough.roll(3, -1)).div(2)

    error, like, white = smooth(), smooth(), torch.randn(256, 1, 1, 16, 8)
    assert spread_loss(like, error, bases) < 0.98 * spread_loss(white, error, bases)
    for factor, sign in ((0.8, -1), (1.25, 1)):
        size = torch.tensor(factor, requires_grad=True)
        spread_loss(size * like, error, bases).backward()
        assert size.grad.sign() == sign
