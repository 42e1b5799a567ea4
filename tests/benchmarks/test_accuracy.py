"""The accuracy benchmark: its ablations, its statistics, its store and its command."""

import dataclasses
import json
import math

import numpy as np
import pytest
from scipy import stats

from benchmarks.accuracy import compare, derivative, markdown, rivals, shifts
from benchmarks.accuracy.methods import EngineModel, Method
from benchmarks.accuracy.results_file import ResultsFile
from benchmarks.accuracy.runner import Data, Runner
from benchmarks.accuracy.study import Entry, Study, verdict
from benchmarks.fno import Fno, Shape
from export import onnx_engine
from runtime import Calibration, Engine, InputError
from runtime.scores import scoring
from runtime.scores.scoring import Task
from tests.support import drifting_system, oracle, still_system
from tests.support.commands import refusal, succeed
from tests.support.denoisers import lenient
from tests.support.models import SMALL, random_checkpoint, random_context

COMMAND = "benchmarks.accuracy"
MACHINE = {"cpu": "test", "gpu": None, "threads": 1}


def data_of(array, given=2):
    return Data("test", lambda: Task.of(array, given))


@pytest.fixture
def model(tmp_path):
    calibration = Calibration(1, tau=0.4, short_windows=True)
    return EngineModel(
        still_system.engine(
            tmp_path, still_system.uneven, calibrations=(calibration,), causal=True
        ),
        0,
    )


def test_scores_are_computed_once_for_each_trajectory_setting_and_content(model, tmp_path):
    path, array, computed = tmp_path / "results", still_system.data(6), []

    def run(array, only=None, given=2, **changes):
        method = EngineModel(model.engine, changes.pop("seed", 0)).rollouts(**changes)

        def score(task, rows):
            computed.extend(rows)
            return method.score(task, rows)

        computed.clear()
        runner = Runner(ResultsFile(path), only, 0, MACHINE)
        return runner.scores(dataclasses.replace(method, score=score), data_of(array, given), "")

    assert run(array[:4], only="timing") is None
    run(array[:4])
    with path.open("a") as file:
        file.write('\n{"killed in mid-')
    resumed = run(array)
    assert computed == [4, 5]
    fresh = model.rollouts().score(Task.of(array, 2), range(6))
    for name, values in run(array, samples=2, short_windows=True).items():
        np.testing.assert_array_equal([values, resumed[name]], [fresh[name]] * 2, name)
    assert computed == []
    array[2, -1] += 1
    run(array)
    assert computed == [2]
    for change in ({"given": 3}, {"samples": 3}, {"seed": 1}):
        run(array, **change)
        assert len(computed) == 6


def test_a_file_that_holds_something_else_is_left_alone(tmp_path):
    (path := tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="not a results file"):
        ResultsFile(path)
    assert path.read_text() == "mine"


def test_the_derivative_rule_steps_to_the_last_frame_that_changes_little(tmp_path):
    # Each value moves by 1, 3, 1 and 4 from one frame of a window to the next.
    engine = still_system.engine(
        tmp_path, lambda *_: 0, bias=lambda lead: np.cumsum([1, 3, 1, 4])[lead - 1]
    )
    task = Task.of(np.zeros((2, 14, 1, 6, 8), np.float32) + 1, given=2)
    for threshold, step in [(47, 1), (49, 3), (48 * 16 + 1, 4)]:
        found = derivative.score(engine, task, task.rows, threshold)
        fixed = scoring.score_rollouts(engine, task, task.rows, step=step)
        for name in ("rel_l2", "windows", "advance"):
            np.testing.assert_allclose(found[name], fixed[name], rtol=1e-5)


def test_a_rival_is_tuned_on_the_validation_data_alone(model, tmp_path):
    test, validation = data_of(still_system.data(3)), data_of(still_system.data(2, seed=1))

    def entry(name, on_validation):
        def score(task, rows):
            assert task is validation.task
            return {"rel_l2": np.array(on_validation)}

        return Entry(name, Method({"name": name}, score))

    study = Study(
        Runner(ResultsFile(tmp_path / "results"), None, 0, MACHINE), model, test, validation, ()
    )
    entries = [entry("a", [2.0, 2.0]), entry("b", [1.0, 2.0]), entry("c", [0.0, math.nan])]
    assert study.tuned(entries) == [entries[1]]


def test_the_adaptive_step_is_still_measured_where_a_fixed_step_beat_it(model, tmp_path):
    def study(model):
        runner = Runner(ResultsFile(tmp_path / "results"), "scores", 0, MACHINE)
        return Study(runner, model, data_of(still_system.data(3)), None, ())

    calibration = dataclasses.replace(model.spec.calibrations[0], step=3)
    engine = still_system.engine(
        tmp_path, still_system.uneven, calibrations=(calibration,), causal=True
    )
    by_tau, by_step = study(model), study(EngineModel(engine, 0))
    adaptive, ours = by_step.table("1")["rows"][-2:]
    assert ours["mean_step"] == 3 != adaptive["mean_step"]
    assert adaptive["rel_l2"] == by_tau.table("1")["rows"][-1]["rel_l2"]
    assert len({row["rel_l2"] for row in by_step.table("3")["rows"]}) > 1
    assert by_step.table("short")["departures"] == by_tau.table("short")["departures"]


def test_differences_are_paired_and_have_students_interval(model):
    task = Task.of(still_system.data(), 2)
    one, other = (model.rollouts(step=step).score(task, task.rows) for step in (1, 4))
    found = compare.figures(one, other)["rel_l2_difference"]
    expected = stats.ttest_rel(one["rel_l2"], other["rel_l2"]).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(expected)


def test_departures_are_the_windows_that_a_short_horizon_would_change(model):
    task = Task.of(still_system.data(), 2)
    exact, short = (model.rollouts(short_windows=on).score(task, task.rows) for on in (False, True))
    changed = []
    for row in task.rows:
        windows = list(model.engine.windows(task.data[row, :2], 16, ids=row, short_windows=False))
        horizons = scoring.short_horizons([window.step for window in windows], 4)
        pairs = zip(windows, horizons, strict=True)
        changed += [oracle.step_size(w.uncertainty[:n], 0.4) != w.step for w, n in pairs]
    found = compare.departures(exact, short, 4)
    assert 0 < found["windows_departing"] == pytest.approx(np.mean(changed))
    assert found["work_saved"] == pytest.approx(1 - short["work"].sum() / exact["work"].sum())


@pytest.mark.parametrize(
    ("change", "equal"),
    [
        ({}, True),
        ({"rel_l2_difference": {"low": 0.001}}, False),
        ({"spectrum_distance_difference": {"low": None}}, False),
        ({"uncertainty_error_correlation": 0.89}, False),
        ({"diverged": 1}, False),
        ({"trajectories": 39}, False),
    ],
)
def test_a_speed_up_is_at_equal_accuracy_only_if_every_check_holds(change, equal):
    ours = {"kind": "ours", "seconds": 1, "diverged": 0, "uncertainty_error_correlation": 0.9}
    ours |= {f"{name}_difference": {"low": -0.01} for name in ("rel_l2", "spectrum_distance")}
    baseline = {"kind": "baseline", "name": "paper", "seconds": 12, "diverged": 0}
    text = markdown.verdict(verdict([ours | change, baseline], change.get("trajectories", 40)))
    assert ("Speed-up at equal accuracy" in text) == equal
    assert "12.0x against paper" in text
    assert "two models with different settings" in text


def test_the_command_builds_every_table_and_times_apart(small, small_onnx, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calibration = Calibration(1, tau=20.0, short_windows=True)
    ours = random_checkpoint(calibrations=[calibration], **SMALL, mask="causal")
    ours.spec = dataclasses.replace(ours.spec, ddim_steps=1)
    (tmp_path / "a|b.onnx").write_bytes(onnx_engine.build(ours))
    spec = small.spec
    Fno(Shape(spec.grid, spec.mean, spec.std, 2, 3, modes=4, width=4)).save(tmp_path / "fno")
    for seed, name in enumerate(["test.npy", "valid.npy"]):
        np.save(name, np.hstack([random_context(spec, 2, seed + 2 * n) for n in range(3)]))
    command = [COMMAND, "--engine=a|b.onnx", "--backend=onnxruntime", "--threads=1", "--fno=fno"]
    assert "with --input" in refusal(*command)
    assert "pass --validation" in refusal(*command, "--input=test.npy")
    assert "test trajectories" in refusal(*command, "--input=test.npy", "--validation=test.npy")
    command += ["--input=test.npy", "--validation=valid.npy", "--regression=a|b.onnx"]
    assert "not follow the paper's recipe" in refusal(*command, "--baseline=a|b.onnx")
    command += ["--baseline", small_onnx, "--ddim-steps", 1, 2, "--rivals=eager", "--json"]

    scored = json.loads(succeed(*command, "--only=scores").out)["systems"][0]["tables"]
    assert [len(table["rows"]) for table in scored.values()] == [6, 3, 4, 3, 4, 2, 8, 0]
    assert not any("seconds" in row for row in scored["speed"]["rows"])
    data = np.load("test.npy")
    frames = Engine("a|b.onnx", backend="onnxruntime").rollout(data[:, :2], 4).frames
    errors = [
        np.linalg.norm(p - t[2:]) / np.linalg.norm(t[2:]) for p, t in zip(frames, data, strict=True)
    ]
    assert scored["1"]["rows"][-1]["rel_l2"] == pytest.approx(np.mean(errors), rel=1e-5)

    monkeypatch.setattr(scoring, "score_frames", None)  # nothing may be scored again
    monkeypatch.setattr(rivals, "seconds_for_work", lambda *_: 1.0)
    run = succeed(*command, "--only=timing", "--seconds=0.001", "--plot=speed.png")
    timed = json.loads(run.out)["systems"][0]["tables"]
    assert timed["1"] == scored["1"]
    assert all(row["frames_per_s"] > 0 for row in timed["speed"]["rows"])
    assert timed["speed"]["rows"][-1]["seconds"] == 2 * 2 * 10 * 5  # windows, K, S and C + F
    assert all(row["rest_s"] > 0 for row in timed["5"]["rows"])
    assert "a\\|b.onnx" in run.err
    assert (tmp_path / "speed.png").exists()


def test_the_same_settings_benchmark_sends_a_one_step_engine_here(small, tmp_path):
    spec = dataclasses.replace(small.spec, ddim_steps=1, ddim_steps_fixed=True, calibrations=())
    dataclasses.replace(small, spec=spec).save(tmp_path / "model.safetensors")
    message = refusal("benchmarks.rollout", "--model", tmp_path / "model.safetensors")
    assert "benchmark accuracy" in message


def test_the_table_of_shifts_counts_trusted_frames_that_are_wrong(tmp_path):
    def table(engine):
        runner = Runner(ResultsFile(tmp_path / "results"), None, 0, MACHINE)
        data = data_of(drifting_system.data(4, seed=1), drifting_system.GIVEN)
        rows = Study(runner, EngineModel(engine, 0), data, None, []).table("shifts")["rows"]
        return {row["name"]: row for row in rows}

    engine = drifting_system.calibrated(tmp_path)
    rows = table(engine)
    like, reversed_ = rows[shifts.UNSHIFTED], rows["Reversed in time"]
    result = engine.rollout(drifting_system.data(4, seed=1), 44, given=drifting_system.GIVEN)
    assert 0 < like["trusted_fraction"] == pytest.approx(result.trusted.mean())
    assert like["trusted_within_tolerance"] >= 0.9
    assert (reversed_["strayed_fraction"], reversed_["trusted_fraction"]) == (1, 0)
    credulous = drifting_system.engine(tmp_path, calibrations=(lenient(1, 1e3, 0.1, 1e-9),))
    wrong = table(credulous)["Reversed in time"]
    assert (wrong["trusted_fraction"], wrong["trusted_within_tolerance"]) == (1, 0)
