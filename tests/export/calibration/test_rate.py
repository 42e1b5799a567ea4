"""The second hindcast, for a model that reads the rate of change off its context."""

import dataclasses

import numpy as np
import pytest

from export.calibrate import fit_trust
from export.calibration.hindcast import LARGEST, rate_limits_for
from runtime import Calibration, EngineError, State, Withheld
from runtime.scores.scoring import Task
from tests.support import denoisers, drifting_system
from tests.support.denoisers import causal_engine, lenient, write_bare_engine
from tests.support.drifting_system import GIVEN, advanced

SPEC = dataclasses.replace(drifting_system.SPEC, causal=True)
RATES = np.linspace(0.5, 1.5, 21)


def adaptable(context, x, level):
    """It goes on at whichever rate its context shows, and at the learnt one if that shows none."""
    before, last = context[0, -2:]
    rate = min(RATES, key=lambda rate: np.linalg.norm(advanced(before, rate) - last))
    rate = 1 if (before == last).all() else rate
    clean = np.stack([advanced(last, rate * lead) for lead in range(1, x.shape[1] + 1)])
    return -(clean + 0.004 * x)


def open_engine(folder, *calibrations, **fields):
    spec = dataclasses.replace(SPEC, calibrations=calibrations, **fields)
    return causal_engine(write_bare_engine(folder / "dit.onnx", spec), adaptable)


@pytest.mark.parametrize(("future", "hidden"), [(4, 3), (2, 2)])
def test_the_rate_is_the_change_along_a_forecast_from_one_frame(tmp_path, future, hidden):
    context = drifting_system.data(1, rate=1.2)[0, :GIVEN]
    first = context[-1 - hidden]
    change, forecast = context[-1] - first, advanced(first, hidden) - first
    expected = (forecast * change).sum(axis=(1, 2)) / np.square(forecast).sum(axis=(1, 2))
    rates = open_engine(tmp_path, future=future).hindcast_rates(context, step=1)
    np.testing.assert_allclose(rates, expected, atol=2e-3)


def test_another_rate_fails_the_second_hindcast_in_any_batch_and_no_frame_changes(tmp_path):
    one = lenient(1, 1e3, 0.1, 1e-3, step=2)
    both = dataclasses.replace(one, rate_limits=(0.95, 1.05, -LARGEST, LARGEST))
    start = np.concatenate(
        [drifting_system.data(1, rate=rate)[:, :GIVEN] for rate in (1, 1.2, 0.8, 1)]
    )
    unchecked, engine = open_engine(tmp_path, one).rollout(start, 5), open_engine(tmp_path, both)
    assert unchecked.trusted.all()
    pieces = denoisers.stream(engine, map(State, start, range(4)), 5, batch=3)
    expected = [Withheld.NONE, Withheld.HINDCAST, Withheld.HINDCAST, Withheld.NONE]
    for result in (engine.rollout(start, 5, batch=2), denoisers.joined(pieces, 4)):
        np.testing.assert_array_equal(result.frames, unchecked.frames)
        assert result.withheld[:, -1].tolist() == expected
    for row in (0, 1):
        window = next(engine.windows(start[row], ids=row))
        assert window.withheld[0] == expected[row]
        np.testing.assert_array_equal(window.frames, unchecked.frames[row, :2])


def test_calibration_finds_limits_that_pass_its_own_rate_alone(tmp_path):
    task = Task.of(drifting_system.data(6)[:, :16], GIVEN)
    fit = fit_trust(open_engine(tmp_path), task, Calibration(1, 1e3), 0.1, 0, lambda _: None)
    engine = open_engine(tmp_path, dataclasses.replace(fit, hindcast_limits=(LARGEST,) * 20))
    for rate in (1, 1.1, 0.9):
        trusted = engine.rollout(drifting_system.data(3, 1, rate)[:, :GIVEN], 1).trusted
        assert (trusted == (rate == 1)).all()


def test_a_field_whose_rate_is_not_steady_is_not_checked():
    rates = np.random.default_rng(0).normal(0.6, [0.01, 0.2, 0], (200, 3))
    steady, erratic, _ = rate_limits_for(rates, 24)
    assert 0.55 < steady[0] < 0.58 and 0.62 < steady[1] < 0.65 and erratic[1] == LARGEST
    assert rate_limits_for(rates[:, 1:], 24) is None


def test_limits_that_do_not_fit_the_channels_are_refused(tmp_path):
    with pytest.raises(EngineError, match="two 'rate_limits' for each channel"):
        open_engine(tmp_path, lenient(1, 1e3, 0.1, 1, rate_limits=(0, 1)))
