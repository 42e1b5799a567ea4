"""The promise of `trusted`: the hindcast, fields of any units, and fields with bounds."""

import dataclasses
import json
import warnings

import numpy as np
import pytest

from export.calibration.hindcast import limits_for
from export.calibration.trust import smallest_sizes
from runtime import Calibration, OldCalibrationWarning, State, Withheld, evaluate
from runtime.plots import figures
from runtime.scores import metrics, scoring
from runtime.scores.scoring import Task
from tests.support import denoisers, drifting_system
from tests.support.commands import succeed
from tests.support.denoisers import function_engine, lenient, toy_network, write_bare_engine
from tests.support.drifting_system import FRAMES, GIVEN, SPEC, TOLERANCE

UNSEEN = drifting_system.data(12, seed=1)
SHIFTED = {
    "5% faster": drifting_system.data(12, seed=1, rate=1.05),
    "twice the interval": UNSEEN[:, ::2],
    "reversed": UNSEEN[:, ::-1],
    "transposed": UNSEEN.swapaxes(3, 4),
    "faint": 0.01 * UNSEEN,
    "noisy": UNSEEN + np.random.default_rng(0).normal(0, 0.1, UNSEEN.shape),
    "a source": UNSEEN + np.arange(UNSEEN.shape[1], dtype="f4").reshape(-1, 1, 1, 1) / 50,
    "offset": UNSEEN + np.array([0, 1], np.float32).reshape(2, 1, 1),
    "one field stands still": np.where([[[0]], [[1]]], UNSEEN[:, :1], UNSEEN),
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return drifting_system.calibrated(tmp_path_factory.mktemp("trust"))


def judged(engine, data, frames=FRAMES):
    result = engine.rollout(data, frames, given=GIVEN)
    true = data[:, GIVEN : GIVEN + frames]
    return result, metrics.field_errors(result.frames, true, engine.spec).max(axis=2) <= TOLERANCE


@pytest.mark.parametrize("delay", [0, 8])
def test_like_data_is_trusted_while_every_field_is_within_the_tolerance(engine, delay):
    result, within = judged(engine, UNSEEN[:, delay:], 36)
    assert 0.1 < within.mean() < 0.9
    assert within[result.trusted].mean() >= 0.9
    assert result.trusted[within].mean() > 0.6
    assert set(result.withheld[:, -1]) <= {Withheld.UNCERTAIN, Withheld.HINDCAST}


@pytest.mark.parametrize("name", SHIFTED)
def test_shifted_input_fails_its_hindcast(engine, name):
    result, within = judged(engine, SHIFTED[name])
    assert within.mean() < 0.9
    assert (result.withheld == Withheld.HINDCAST).all()
    assert result.strayed.all() and not result.trusted.any()


@pytest.mark.parametrize("frames", [[0, 1, 1, 2], [0, 1, 3, 4]], ids=["repeated", "missing"])
def test_uneven_frames_fail_though_the_last_step_is_a_true_one(engine, frames):
    assert (engine.rollout(UNSEEN[:, frames], 1).withheld == Withheld.HINDCAST).all()


@pytest.mark.parametrize("tried", [(), (0.05,)])
def test_a_rate_that_passes_the_hindcast_ends_trust_early_if_tried(tried, tmp_path, monkeypatch):
    monkeypatch.setattr("export.calibration.hindcast.MARGIN", 1e3)
    monkeypatch.setattr("export.calibration.trust.WRONG_INPUTS", {})
    monkeypatch.setattr("export.calibration.trust.LEAST_PASSING", 1)
    monkeypatch.setattr("export.calibration.trust.FAINT", 1)
    monkeypatch.setattr("export.calibration.trust.RATE_ERRORS", tried)
    result, within = judged(
        drifting_system.calibrated(tmp_path), drifting_system.data(12, 1, rate=1.05), 36
    )
    assert (within[result.trusted].mean() >= 0.9) == bool(tried)


def test_the_hindcast_is_one_more_window_and_changes_no_frame(engine, tmp_path):
    calls = []

    def network(*inputs):
        calls.append(inputs[0].copy())
        return toy_network(*inputs)

    results = []
    for fit in (Calibration(1, 9.0), lenient(1, 9.0, 1, 1, hindcast_order=2)):
        spec = dataclasses.replace(SPEC, calibrations=(fit,))
        toy = function_engine(write_bare_engine(tmp_path / "dit.onnx", spec), network)
        calls.clear()
        results.append((toy.rollout(UNSEEN[:1], 9, given=GIVEN), len(calls)))
    (plain, windows), (checked, more) = results
    assert more == windows + 1 and checked.windows == plain.windows
    np.testing.assert_array_equal(checked.frames, plain.frames)
    first, second, third = UNSEEN[0, :3]
    expected = [3 * first - 3 * second + third, first, second, third]
    np.testing.assert_allclose(calls[0][0], expected, atol=1e-5)


def test_the_measures_are_those_of_a_forecast_of_the_last_frame(tmp_path):
    exact = drifting_system.engine(tmp_path, noise=(0, 0))
    *_, before, last = context = SHIFTED["twice the interval"][0, :GIVEN]
    miss, change = drifting_system.advanced(before, 1) - last, last - before
    size, norm = (lambda a: np.linalg.norm(a, axis=(1, 2))), np.linalg.norm(change, axis=(1, 2))
    ahead = (miss * change).sum(axis=(1, 2)) / norm**2
    expected = [size(miss) / size(last), size(miss) / norm, [np.inf] * 2, ahead, -ahead]
    earlier, mean = size(before - context[-3]), last.mean(axis=(1, 2))
    expected += [abs(norm - earlier) / (norm + earlier), mean, -mean]
    expected += [change.mean(axis=(1, 2)), -change.mean(axis=(1, 2))]
    np.testing.assert_allclose(exact.hindcast(context, 1).T, expected, rtol=1e-4)


def test_verdicts_do_not_depend_on_the_batch_or_on_how_the_frames_are_taken(engine):
    mixed = np.concatenate([UNSEEN[:3], SHIFTED["reversed"][:2]])[[0, 3, 1, 4, 2], :GIVEN]
    expected = engine.rollout(mixed, FRAMES, batch=1)
    assert expected.trusted[:, 0].tolist() == [True, False, True, False, True]
    pieces = denoisers.stream(engine, map(State, mixed, range(5)), FRAMES, batch=3)
    for result in (engine.rollout(mixed, FRAMES, batch=2), denoisers.joined(pieces, 5)):
        denoisers.assert_same(result, expected)
        np.testing.assert_array_equal(result.withheld, expected.withheld)
    windows = [window.withheld for window in engine.windows(mixed[1], FRAMES, ids=1)]
    np.testing.assert_array_equal(np.concatenate(windows), expected.withheld[1])


def test_a_state_under_way_with_no_verdict_is_not_trusted(engine):
    pieces = denoisers.stream(engine, [State(UNSEEN[0, :GIVEN], 0, gathered=1e-3)], 2)
    assert (denoisers.joined(pieces, 1).withheld == Withheld.OLD_RUN).all()


def test_calibration_and_the_core_estimate_the_same_error(tmp_path):
    fit = lenient(1, 1e3, 0.1, 2.0, 0.7, size_power=1.5)
    result = drifting_system.engine(tmp_path, calibrations=(fit,)).rollout(
        UNSEEN[:2], FRAMES, given=GIVEN
    )
    uncertainty = result.gathered / smallest_sizes(result.frames, SPEC) ** 1.5
    ours = fit.error_gain * uncertainty**fit.error_power
    np.testing.assert_allclose(result.error_estimate, ours, rtol=1e-5)


@pytest.mark.parametrize(
    ("mean", "std"), [((0, 0), (1e4, 1e-3)), ((1e5, 0), (500, 1)), ((0, 285), (1e-6, 10))]
)
def test_units_change_neither_the_scores_nor_trust(engine, tmp_path, mean, std):
    spec = dataclasses.replace(SPEC, mean=mean, std=std)
    pairs = (
        (engine, UNSEEN),
        (drifting_system.calibrated(tmp_path, spec), drifting_system.data(12, 1, spec=spec)),
    )
    plain, other = (scoring.score_rollouts(e, Task.of(d, GIVEN), range(12)) for e, d in pairs)
    for name in ("field_l2", "error_by_frame"):
        np.testing.assert_allclose(other[name], plain[name], rtol=1e-2)
    assert np.mean(other["trusted"] == plain["trusted"]) > 0.98


def test_evaluate_reports_each_field_beside_the_pooled_error(tmp_path):
    spec = dataclasses.replace(SPEC, mean=(1e5, 0), std=(5, 1))
    engine = drifting_system.engine(
        tmp_path, spec, calibrations=(lenient(1, 1e3, TOLERANCE, 1e-9),)
    )
    task = Task.of(drifting_system.data(4, spec=spec), GIVEN)
    found = evaluate.report(engine, evaluate.measure(engine, task, task.rows, {}), None)
    pressure, wind = found["fields"]
    assert found["rel_l2"] < 1e-5 < 0.01 < pressure["field_l2"] < wind["field_l2"] / 3
    assert (pressure["name"], pressure["trusted_within_tolerance"]) == ("p", 1)
    assert found["trusted_within_tolerance"] == wind["trusted_within_tolerance"] < 0.7


def test_a_context_of_one_frame_has_no_hindcast_and_is_never_trusted(tmp_path):
    engine = drifting_system.calibrated(tmp_path, dataclasses.replace(SPEC, context=1))
    assert (engine.rollout(UNSEEN[:1], 2, given=1).withheld == Withheld.UNCALIBRATED).all()


def test_wrong_input_that_the_hindcast_lets_pass_ends_trust_early(tmp_path, monkeypatch):
    monkeypatch.setattr("export.calibration.hindcast.MARGIN", 1e3)
    result, _ = judged(drifting_system.calibrated(tmp_path), SHIFTED["twice the interval"])
    assert not result.strayed.any() and not result.trusted.any()


def test_limits_are_wider_after_few_trajectories():
    misses = np.random.default_rng(0).uniform(0.5, 1, (200, 1, 10))
    assert (limits_for(misses, 2) > limits_for(misses, 24)).all()
    assert (limits_for(misses, 24) > misses.max(axis=0)).all()


def test_an_earlier_calibration_gives_the_same_frames_and_says_it_trusts_none(
    engine, tmp_path, monkeypatch
):
    old = dataclasses.replace(engine.spec.calibrations[0], hindcast_limits=())
    with pytest.warns(OldCalibrationWarning, match="calibrate it again"):
        earlier = drifting_system.engine(tmp_path, calibrations=(old,))
    before, now = (e.rollout(UNSEEN[:2], 9, given=GIVEN) for e in (earlier, engine))
    np.testing.assert_array_equal(before.frames, now.frames)
    assert (before.withheld == Withheld.OLD_CALIBRATION).all() and now.trusted.any()
    flags = f"--engine={earlier.path}", f"--input={tmp_path / 'in.npy'}", "--frames=1"
    np.save(tmp_path / "in.npy", UNSEEN[:1, :GIVEN])
    monkeypatch.setattr(
        "runtime.engine_flags.open_engine",
        lambda *_: drifting_system.engine(tmp_path, calibrations=(old,)),
    )
    with warnings.catch_warnings(action="error"):
        run = succeed("runtime.rollout", *flags)
    assert "--keep-rule" in run.err and "an earlier release calibrated" in run.out


def test_the_summary_and_the_plot_say_why(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("runtime.engine_flags.open_engine", lambda *_: engine)
    pages, page = [], figures.page
    monkeypatch.setattr(
        figures, "page", lambda plot_data: pages.append(page(plot_data)) or pages[-1]
    )
    np.save("in.npy", np.concatenate([SHIFTED["reversed"][:1], UNSEEN[:2]]))
    flags = "runtime.rollout", "--input=in.npy", "--given=4", "--frames=40"
    run = succeed(*flags, "--plot=plot.png", "--output=out.nc")
    assert "trust ends in 1 of 3 trajectories: the observed frames failed the hindcast" in run.out
    assert "could not forecast the last observed frame" in run.err and "outside" not in run.err
    assert "No frame is trusted: the observed" in pages[0].subfigs[1].get_suptitle()
    summary = json.loads(succeed(*flags, "--json").out)
    assert summary["withheld"] == {"uncertain": 2, "hindcast": 1}


@pytest.mark.parametrize("change_scale", [0, 0.5])
def test_bounds_hold_in_frames_and_samples(tmp_path, change_scale):
    spec = dataclasses.replace(
        denoisers.SPEC,
        mean=(0.1, 1e-5),
        std=(1, 1),
        minimum=(0, 1e-5),
        maximum=(9, 1e-5),
        change_scale=change_scale,
        calibrations=(lenient(10, 1e3, 1e9, 1),),
    )
    start = np.abs(denoisers.contexts(2))
    start[0, :, 1], start[1, :, 1] = 1e-5, 2e-5
    free, bounded = (
        function_engine(write_bare_engine(tmp_path / "dit.onnx", s), toy_network)
        for s in (spec, spec.with_bounds())
    )
    before, result = free.rollout(start, 5), bounded.rollout(start, 12)
    assert before.frames[:, :, 0].min() < 0
    np.testing.assert_array_equal(result.frames[:, :5, 0], before.frames[:, :, 0].clip(0))
    assert result.frames.min() == 0 == next(bounded.windows(start[0])).samples.min()
    assert (result.frames[:, :, 1] == start[:, :1, 1]).all()
    assert (result.uncertainty[:, :5] < before.uncertainty).all()
    assert result.withheld[:, 0].tolist() == [Withheld.NONE, Withheld.OUT_OF_RANGE]
