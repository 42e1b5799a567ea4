"""The central forecast: a row with no noise, which member 0 accepts."""

import dataclasses

import numpy as np
import pytest

from runtime import InputError, State
from tests.support import oracle
from tests.support.denoisers import (
    CAUSAL,
    assert_same,
    causal_engine,
    contexts,
    function_engine,
    joined,
    lenient,
    stream,
    toy_network,
    write_bare_engine,
)

CENTRAL = dataclasses.replace(CAUSAL, central=True, ddim_steps=2)


@pytest.mark.parametrize("open_engine", [causal_engine, function_engine])
@pytest.mark.parametrize("noise_values", [0, 37, 602])
def test_members_match_the_oracle(tmp_path, open_engine, noise_values):
    spec = dataclasses.replace(CENTRAL, noise_values=noise_values)
    engine = open_engine(write_bare_engine(tmp_path / "dit.onnx", spec), toy_network)
    start, members = contexts(3), [0, 1, 7]
    tau = float(np.median(engine.rollout(start, 5, samples=3).uncertainty)) + 1e-3
    result = engine.rollout(start, 9, tau=tau, samples=3, members=members, batch=2)
    for row, member in enumerate(members):
        frames, spread, step = oracle.rollout(
            toy_network, spec, start[row], 9, tau, 3, 2, 0, row, member
        )
        np.testing.assert_array_equal(result.step[row], step)
        np.testing.assert_allclose(result.frames[row], frames, atol=1e-4)
        np.testing.assert_allclose(result.uncertainty[row], spread, rtol=1e-4, atol=1e-5)


def test_member_0_ignores_the_seed_and_the_others_do_not(tmp_path):
    engine = causal_engine(write_bare_engine(tmp_path / "dit.onnx", CENTRAL), toy_network)
    start = contexts(1).repeat(2, axis=0)
    one, other = (engine.rollout(start, 7, members=[0, 1], seed=seed).frames for seed in (1, 2))
    np.testing.assert_array_equal(one[0], other[0])
    assert np.abs(one[1] - other[1]).mean() > 0.01
    window = next(engine.windows(start[0], samples=4, members=1, seed=1, ids=1))
    assert len(window.samples) == 4
    np.testing.assert_array_equal(window.samples[0], window.frames)


def test_a_stream_restarted_at_any_window_keeps_its_member(tmp_path):
    engine = causal_engine(write_bare_engine(tmp_path / "dit.onnx", CENTRAL), toy_network)
    start = contexts(2)
    states = [State(start[row], row, member=row) for row in range(2)]
    pieces = stream(engine, states, 9, step=2)
    assert_same(joined(pieces, 2), engine.rollout(start, 9, step=2, members=[0, 1]))
    resumed = stream(engine, [piece.state for piece in pieces if piece.time == 2], 9, step=2)
    np.testing.assert_array_equal(joined(resumed, 2).frames, joined(pieces, 2).frames[:, 4:])


def test_a_hindcast_judges_the_central_forecast_and_samples_have_their_own_gain(tmp_path):
    def scattered(context, x, level):
        return -context[:, -1:] + x

    calibration = lenient(1, tau=1e9, tolerance=1e9, error_gain=1, member_gain=3, size_power=0)
    limits = (1e-3, *calibration.hindcast_limits[1:])  # on the miss, over the field's size
    calibration = dataclasses.replace(calibration, hindcast_limits=limits)
    spec = dataclasses.replace(CENTRAL, ddim_steps=1, calibrations=(calibration,))
    engine = causal_engine(write_bare_engine(tmp_path / "dit.onnx", spec), scattered)
    unchanging = contexts(1)[:, :1].repeat(2, axis=0).repeat(2, axis=1)
    result = engine.rollout(unchanging, 3, members=[0, 1])
    assert result.trusted.all()
    np.testing.assert_allclose(result.error_estimate, result.gathered * [[1], [3]], rtol=1e-6)


def test_uncertainty_is_gathered_in_squares(tmp_path):
    engine = causal_engine(write_bare_engine(tmp_path / "dit.onnx", CENTRAL), toy_network)
    result = engine.rollout(contexts(1), 6, step=1)
    np.testing.assert_allclose(result.gathered**2, np.cumsum(result.uncertainty**2)[None], 1e-5)


def test_the_central_row_counts_against_an_engines_limit(tmp_path):
    engine = causal_engine(write_bare_engine(tmp_path / "d.onnx", CENTRAL, max_rows=5), toy_network)
    engine.rollout(contexts(1), 2, samples=4)
    with pytest.raises(InputError, match="samples must be from 2 to 4"):
        engine.rollout(contexts(1), 2, samples=5)
    with pytest.raises(InputError, match="batch must be from 1 to 1"):
        engine.rollout(contexts(2), 2, batch=2)
