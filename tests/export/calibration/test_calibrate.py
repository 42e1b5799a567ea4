"""The choice of S, τ and short windows, and the trust fit."""

import dataclasses
import math

import numpy as np
import pytest

from export.calibrate import choose_rule, fit_trust
from export.calibration import trust
from export.calibration.search import Search, Trial, choose
from export.calibration.trust import PRECISION
from runtime.scores import scoring
from runtime.scores.scoring import Task
from tests.support import still_system
from tests.support.commands import refusal, succeed
from tests.support.models import random_context
from training.checkpoint import Checkpoint

TASK = Task.of(still_system.data(16, 14), given=2)


def calibrated(engine, ddim_steps=1):
    lines = []
    found = choose_rule(engine, TASK, ddim_steps, seed=0, say=lines.append)
    settings = {name: getattr(found, name) for name in ("tau", "ddim_steps", "short_windows")}
    return found, engine.rollout(TASK.data[:, :2], TASK.frames, **settings), "\n".join(lines)


def fit_error(uncertainty, errors, tolerance):
    return trust.fit_error([trust.Frames(uncertainty, errors)], tolerance)


def trial(work, errors):
    return Trial({}, {"work": np.array([work]), "field_l2": np.array(errors)})


def test_the_cheapest_setting_wins_unless_the_data_can_tell():
    best = trial(90, [0.10, 0.20, 0.30, 0.40])
    alike = trial(50, [0.13, 0.18, 0.33, 0.37])
    worse = trial(20, [0.11, 0.21, 0.31, 0.41])
    assert choose([worse, alike, best]) is alike
    assert choose([worse, best]) is best
    assert choose([trial(1, [0.01, 0.01, 0.01, np.nan]), worse]) is worse


@pytest.mark.parametrize(("power", "step"), [(0, 4), (3, 1)])
def test_either_extreme_is_found_where_it_is_best(tmp_path, power, step):
    found, result, _ = calibrated(
        still_system.engine(tmp_path, lambda lead, *_: 0.01 * lead**power)
    )
    assert (result.step == step).all()
    assert math.isfinite(found.tau)


def test_both_extremes_are_tried_and_a_dear_setting_that_trails_is_given_up(tmp_path):
    lines = []
    search = Search(still_system.engine(tmp_path, lambda *_: 0.01), TASK, 0, lines.append)
    search.run(1)
    assert "τ = inf" in lines[0]
    assert "less accurate on the first 8" in next(line for line in lines if "τ = 0 " in line)
    assert all(len(trial.errors) == 16 for trial in search.trials)


def test_a_tau_between_the_extremes_is_no_worse_than_any_fixed_step_on_unseen_data(tmp_path):
    engine = still_system.engine(tmp_path, lambda lead, *_: 0.01 * np.where(lead > 2, lead**2, 1))
    found, _, _ = calibrated(engine)
    unseen = still_system.data(seed=1)

    def error(**rule):
        return np.linalg.norm(engine.rollout(unseen[:, :2], 16, **rule).frames - unseen[:, 2:])

    assert error(tau=found.tau) < 1.1 * min(error(step=step) for step in range(1, 5))


def test_a_fixed_step_that_no_tau_can_match_becomes_the_default(tmp_path):
    engine = still_system.engine(tmp_path, lambda *_: 0.001, bias=lambda lead: 0.05 * (lead != 3))
    found = calibrated(engine)[0]
    stored = still_system.engine(tmp_path, lambda *_: 0.001, calibrations=(found,))
    assert (stored.settings().step, stored.settings(tau=1).step) == (3, None)
    assert calibrated(stored)[0].step == 0


def test_a_fixed_step_is_stored_with_the_s_at_which_it_won(tmp_path, monkeypatch):
    # At steps of F, S = 1 cannot be told from S = 2. A τ then leaves S = 1 behind, but not S = 2.
    noise = np.resize([0.1, -0.1], 16)

    def score(engine, task, rows, progress, ddim_steps, tau=None, step=None, **_):
        errors, work = (1.01 + noise, 1) if ddim_steps == 1 else (1 - 4 * noise, 2)
        if tau != math.inf:
            errors, work = (0.1 if step == 3 else 0.95) + noise, 9
        counts = dict.fromkeys(("uncertainty", "windows", "advance"), np.ones(len(rows)))
        return counts | {"field_l2": errors[rows], "work": np.full(len(rows), work)}

    monkeypatch.setattr(scoring, "score_rollouts", score)
    monkeypatch.setattr(Search, "sound_ddim_steps", lambda _: [1, 2])
    adaptive, fixed = Search(still_system.engine(tmp_path, lambda *_: 0), TASK, 0, print).run(None)
    assert fixed.sampling["step"] == 3
    assert adaptive.sampling["ddim_steps"] == fixed.sampling["ddim_steps"] == 1


@pytest.mark.parametrize(
    ("one_step", "least"),
    [(lambda lead: 1e-5 * lead, 2), (lambda lead: 0.2 / lead, 2), (lambda lead: 0.04 * lead, 1)],
    ids=["collapsed", "not tracking", "sound"],
)
def test_the_fewest_ddim_steps_that_keep_the_uncertainty_are_chosen(tmp_path, one_step, least):
    def noise(lead, level, context):
        return one_step(lead) if level == 1 else 0.06 * lead

    engine = still_system.engine(tmp_path, noise, bias=lambda lead: 0.1 * lead)
    found, _, log = calibrated(engine, ddim_steps=None)
    assert (found.ddim_steps > 1) == ("left out" in log.splitlines()[0]) == (least > 1)


def test_short_windows_are_kept_where_they_cost_no_accuracy(tmp_path):
    steep = {"noise": lambda lead, *_: 0.01 * lead**3}
    assert calibrated(still_system.engine(tmp_path, **steep, causal=True))[0].short_windows
    assert not calibrated(still_system.engine(tmp_path, **steep))[0].short_windows


@pytest.mark.parametrize(("quantile", "short"), [(0.1, True), (0.98, False)])
def test_short_windows_must_save_enough_work(tmp_path, quantile, short):
    engine = still_system.engine(tmp_path, lambda lead, *_: 0.01 * lead, causal=True)
    search = Search(engine, TASK, 0, lambda _: None)
    tau = float(np.quantile(search.attempt(1, tau=math.inf).scores["uncertainty"], quantile))
    search.attempt(1, short=True, patient=True, tau=tau)
    sampling = search.against_whole_windows(search.trials[-1]).sampling
    assert (sampling["tau"], sampling["short_windows"]) == (tau, short)


def test_a_model_with_no_spread_gets_a_tau_and_trusts_nothing(tmp_path):
    engine = still_system.engine(tmp_path, lambda *_: 0, ddim_steps_fixed=True)
    found, result, _ = calibrated(engine, ddim_steps=None)
    found = fit_trust(engine, TASK, found, 0.1, 0, print)
    assert (found.ddim_steps, found.error_gain) == (1, 0)
    assert (result.step == 4).all()


def test_the_command_stores_the_s_that_it_chose_and_not_one_that_it_was_given(small, tmp_path):
    model, data = tmp_path / "model.safetensors", tmp_path / "valid.npy"
    np.save(data, random_context(small.spec, 2).repeat(3, axis=1)[:, :5])
    dataclasses.replace(small, spec=dataclasses.replace(small.spec, ddim_steps=7)).save(model)
    assert (
        "still takes 7 DDIM steps"
        in succeed("export.calibrate", model, "--input", data, "--ddim-steps=4").out
    )
    assert [entry.ddim_steps for entry in Checkpoint.load(model).spec.calibrations] == [3, 4]
    succeed("export.calibrate", model, "--input", data)
    spec = Checkpoint.load(model).spec
    assert spec.ddim_steps == spec.calibrations[-1].ddim_steps != 7
    assert "needs a checkpoint" in refusal("export.calibrate", "dit.onnx", "--input", data)


@pytest.mark.parametrize("seed", range(3))
def test_trusted_frames_are_within_the_tolerance_on_unseen_data(seed):
    rng = np.random.default_rng(seed)

    def draw():
        gathered = rng.uniform(0.1, 30, 4000)
        return gathered, 0.004 * gathered**1.3 * rng.lognormal(0, 0.4, gathered.size)

    gain, power = fit_error(*draw(), tolerance=0.1)
    gathered, errors = draw()
    trusted = gain * gathered**power < 0.1
    assert power == pytest.approx(1.3, abs=0.05)
    assert np.mean(errors[trusted] <= 0.1) == pytest.approx(PRECISION, abs=0.03)
    assert np.mean(trusted[errors < 0.05]) > 0.9


def test_nothing_is_trusted_if_nothing_was_within_the_tolerance():
    gathered = np.linspace(1, 5, 50)
    gain, power = fit_error(gathered, np.full(50, 0.11), tolerance=0.1)
    assert gain * 0.51**power > 0.1
    assert fit_error(gathered - 1, np.full(50, 0.11), tolerance=0.1)[0] == 0


def test_if_every_frame_was_good_the_estimate_follows_their_errors_a_little_past_the_data():
    gathered = np.linspace(1, 5, 50)
    assert fit_error(gathered, 0.015 * gathered, tolerance=0.1) == pytest.approx((0.015, 1))
    assert fit_error(gathered, 0.002 * gathered, tolerance=0.1) == pytest.approx((0.1 / 10, 1))


def test_trust_ends_where_it_first_does_in_any_group_of_starts():
    x = np.linspace(0.1, 20, 200)
    easy, hard = trust.Frames(x, 0.01 * x), trust.Frames(x, 0.04 * x)
    gain, power = trust.fit_error([easy, hard], tolerance=0.1)
    assert gain * 2.4**power < 0.1 < gain * 2.7**power


def test_truths_that_decay_or_go_flat_and_forecasts_that_diverge_do_not_move_the_end_of_trust():
    gathered = np.tile(np.linspace(0, 10, 101), (20, 1))
    errors = 0.01 * gathered
    errors[:, gathered[0] > 7.05] = 1e70  # the truth is 0 from there on
    errors[0], gathered[1, 50:], gathered[2, 90:] = 0, np.nan, np.inf
    gain, power = fit_error(gathered, errors, tolerance=0.1)
    assert gain * 7**power < 0.1 < gain * 7.1**power
