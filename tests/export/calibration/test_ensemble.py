"""Error bars and trust for ensembles, on a random walk whose true scatter is known."""

import dataclasses
import json

import numpy as np
import pytest

from export.calibrate import fit_trust
from export.calibration import ensemble
from runtime import Calibration, EngineError, Spec
from runtime.scores import ensembles, metrics
from runtime.scores.scoring import Task
from tests.support import still_system
from tests.support.commands import refusal, succeed
from tests.support.denoisers import function_engine, write_bare_engine

SPEC = Spec((16, 16), ("u", "v"), 2, 4, (0.0, 0.0), (1.0, 1.0), ddim_steps=1)
PACES = np.reshape([0.03, 0.01], (2, 1, 1))  # of each field's walk, for one frame
RULE = Calibration(1, tau=1e3)


def walk(seed, count=8):
    rng = np.random.default_rng(seed)
    shape = (count, 26, *SPEC.frame_shape)
    start = rng.standard_normal((count, 1, *SPEC.frame_shape))
    return Task.of((start + (PACES * rng.standard_normal(shape)).cumsum(axis=1)).astype("f4"), 2)


def open_engine(folder, pace, **fields):
    def network(context, x, level):
        return -(context[:, -1:] + pace * x.cumsum(axis=1))

    spec = dataclasses.replace(SPEC, **fields)
    return function_engine(write_bare_engine(folder / "walk.onnx", spec), network)


def calibrated(folder, pace, rule=RULE, **fields):
    found = ensemble.fit(open_engine(folder, pace, **fields), walk(0), rule, {}, lambda _: None)
    return open_engine(folder, pace, calibrations=(found,), **fields)


def report(engine, members):
    task = walk(1)
    return ensembles.report(engine, ensembles.score_ensembles(engine, task, task.rows, members), 1)


@pytest.mark.parametrize("central", [False, True])
def test_error_bars_hold_the_truth_in_each_field_with_any_number_of_members(tmp_path, central):
    engine = calibrated(tmp_path, 0.01, central=central)
    gains = np.reshape(engine.spec.calibrations[0].spread_gains, (2, -1))
    np.testing.assert_allclose(gains / gains.mean(axis=1, keepdims=True), 1, atol=0.15)
    np.testing.assert_allclose(gains.mean(axis=1), [3, 1], rtol=0.15)
    for members in (2, 5, 16):
        found = report(engine, members)
        shares = [found["coverage_early"], found["coverage_late"]]
        assert all(0.78 < s < 0.85 for s in [*shares, *(f["coverage"] for f in found["fields"])])
        assert found["calibrated"] and found["raw_coverage"] < 0.65
    assert 1 < found["spread_over_error"] < 1.2


def test_members_that_are_draws_of_the_truth_score_as_theory_says(tmp_path):
    found = report(open_engine(tmp_path, PACES), 6)
    np.testing.assert_allclose(found["rank_histogram"], [1 / 7] * 7, atol=0.01)
    deviations = PACES.ravel() * np.sqrt(np.arange(1, 25)).mean()
    crps = [field["crps"] for field in found["fields"]]
    np.testing.assert_allclose(crps, deviations / np.sqrt(np.pi), rtol=0.03)
    assert found["spread_over_error"] == pytest.approx(np.sqrt(6 / 7), rel=0.03)
    assert not found["calibrated"] and found["coverage"] == found["raw_coverage"]


def test_a_tie_is_shared_among_its_ranks():
    members = np.array([[0.0, 1], [0, 2], [3, 3]])
    assert ensembles.rank_counts(members, np.array([0, 2.5])) == pytest.approx(
        [1 / 3, 1 / 3, 4 / 3, 0]
    )


def test_members_that_do_not_differ_get_no_gains(tmp_path):
    assert not calibrated(tmp_path, 0).spec.calibrations[0].spread_frames


def test_samples_lose_trust_before_the_central_forecast_does(tmp_path):
    rule = fit_trust(open_engine(tmp_path, PACES, central=True), walk(0), RULE, 0.1, 0, print)
    engine = calibrated(tmp_path, PACES, rule, central=True)
    assert engine.spec.calibrations[0].member_gain >= 1.35  # √2 in theory
    observed, true = walk(1).read(range(8))
    counts = []
    for member in (0, 1):
        result = engine.rollout(observed, 24, members=[member] * 8)
        errors = metrics.field_errors(result.frames, true, SPEC).max(axis=2)
        assert np.mean(errors[result.trusted] <= 0.1) >= 0.9
        counts.append(result.trusted.sum())
    assert counts[0] > counts[1] > 0


def test_the_commands_write_and_score_the_same_error_bars(tmp_path, monkeypatch):
    engine, data = calibrated(tmp_path, 0.01), np.asarray(walk(1, 2).data)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("runtime.engine_flags.open_engine", lambda *_: engine)
    monkeypatch.setattr("runtime.writers.contents.BLOCK_VALUES", 5 * 512)
    np.save("in.npy", data)
    flags = "--input=in.npy", "--given=2", "--frames=24", "--ensemble=3"
    assert "error bar" not in succeed("runtime.rollout", *flags, "--output=out.npz").err
    saved = np.load("out.npz")
    held = np.abs(saved["ensemble_mean"] - data[:, 2:]) <= 1.28155 * saved["ensemble_spread"]
    found = json.loads(succeed("runtime.evaluate", *flags, "--json").out)["ensemble"]
    np.testing.assert_allclose(found["coverage_by_frame"], held.mean(axis=(0, 2, 3, 4)), atol=2e-3)
    assert "rank_histogram" in succeed("runtime.evaluate", *flags).out
    assert "2 members or more" in refusal("runtime.evaluate", "--input=in.npy", "--ensemble=1")
    engine = open_engine(tmp_path, 0.01)
    assert "not an error bar" in succeed("runtime.rollout", *flags, "--output=raw.npz").err


def test_an_ensemble_with_a_member_that_diverges_is_named_and_left_out(tmp_path):
    engine = still_system.engine(
        tmp_path, lambda lead, level, context: np.where(context[:, -1:] > 50, np.nan, 0.01)
    )
    data = still_system.data(3)
    data[1] += 100
    scores = ensembles.score_ensembles(engine, Task.of(data, 2), range(3), 3)
    found = ensembles.report(engine, scores, 1)
    assert found["diverged"] == [1] and sum(found["rank_histogram"]) == pytest.approx(1)
    json.dumps(found, allow_nan=False)


def test_gains_that_do_not_fit_the_channels_are_refused(tmp_path):
    wrong = dataclasses.replace(RULE, spread_frames=(1, 4), spread_gains=(1, 2, 3))
    with pytest.raises(EngineError, match="spread_gains"):
        open_engine(tmp_path, 0.01, calibrations=(wrong,))


def test_round_off_in_a_static_field_is_no_miss():
    true = np.random.default_rng(0).uniform(1, 2, (1, 8, 8))
    members = np.stack([true * (1 + 1e-7)] * 4)
    factors = np.ones((1, 1, 1))
    assert ensembles.score_members(members, true, factors)["coverage"] == 1
    assert ensembles.score_members(members + 1e-3, true, factors)["coverage"] == 0
    with np.errstate(all="ignore"):
        assert ensemble.cells_by_width(members[:, None], true[None])[0, 0, 0] == true.size
