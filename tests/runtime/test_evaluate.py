"""Scoring in groups, and the `runtime.evaluate` command."""

import json
import sys
import tracemalloc

import numpy as np
import pytest

from runtime import DivergedError, evaluate
from runtime.scores import metrics, scoring
from runtime.scores.scoring import Task
from tests.support import still_system
from tests.support.commands import refusal, succeed
from tests.support.denoisers import lenient
from tests.support.models import random_context

CALIBRATION = lenient(1, tau=0.4, tolerance=0.1, error_gain=0.35, channels=1)


@pytest.fixture
def engine(tmp_path):
    return still_system.engine(
        tmp_path, still_system.uneven, calibrations=(CALIBRATION,), causal=True
    )


def report(engine, data, **sampling):
    task = Task.of(data, given=2)
    return evaluate.report(engine, evaluate.measure(engine, task, task.rows, sampling), None)


def test_groups_give_the_results_of_a_single_call(engine):
    data = still_system.data()
    found, result = report(engine, data, batch=1), engine.rollout(data[:, :2], 16)
    errors = metrics.frame_errors(result.frames, data[:, 2:])
    assert found["rel_l2"] == pytest.approx(metrics.relative_l2(result.frames, data[:, 2:]).mean())
    assert 1 < found["mean_step"] == pytest.approx(result.mean_step)
    assert 0 < found["trusted_fraction"] == pytest.approx(result.trusted.mean())
    assert found["trusted_within_tolerance"] == np.mean(errors[result.trusted] <= 0.1)
    assert found["well_within_tolerance_trusted"] == np.mean(result.trusted[errors < 0.05])
    assert found["uncertainty_error_correlation"] > 0.9
    assert found["persistence_rel_l2"] == 0
    assert found == report(engine, data, batch=12)


def test_any_share_of_the_rows_scores_as_it_does_among_all(engine):
    task = Task.of(still_system.data(6), given=3, frames=9)
    whole, share = (evaluate.measure(engine, task, rows, {}) for rows in (range(6), range(1, 6, 2)))
    for name, values in share.items():
        np.testing.assert_array_equal(values, whole[name][1::2], name)


@pytest.mark.parametrize("sampling", [{"short_windows": True}, {}, {"step": 3, "samples": 3}])
def test_the_work_counted_is_what_the_core_predicted(engine, sampling):
    task = Task.of(still_system.data(4), given=2)
    scores = scoring.score_rollouts(engine, task, task.rows, **sampling)
    for row in task.rows:
        windows = list(engine.windows(task.data[row, :2], task.frames, ids=row, **sampling))
        assert scores["windows"][row] == len(windows)
        assert scores["work"][row] == sum(2 + np.prod(w.samples.shape[:2]) for w in windows)


def test_a_trajectory_that_diverges_is_named_and_costs_no_other(tmp_path):
    engine = still_system.engine(
        tmp_path, lambda lead, level, context: np.where(context[:, -1:] > 50, np.nan, 0.01 * lead)
    )
    data = still_system.data(4)
    expected = report(engine, data[:3])
    data[3] += 100
    found = report(engine, data)
    assert (found["diverged"], found["trajectories"]) == ([3], 4)
    for name in ("rel_l2", "correlation_by_frame", "uncertainty_error_correlation", "mean_step"):
        assert found[name] == expected[name]
    json.dumps(found, allow_nan=False)
    with pytest.raises(DivergedError, match="every forecast"):
        report(engine, data[3:])


def test_frames_are_held_a_group_at_a_time(tmp_path):
    engine = still_system.engine(tmp_path, still_system.uneven, grid=(48, 48))
    data = np.random.default_rng(0).standard_normal((1, 6, 1, 48, 48), np.float32)

    def peak(count):
        many = np.broadcast_to(data, (count, *data.shape[1:]))
        tracemalloc.start()
        report(engine, many, batch=1)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(8) * 1.3 > peak(80)


def test_the_plot_is_checked_before_any_work_and_then_drawn(
    small, small_onnx, tmp_path, monkeypatch
):
    data, plot = tmp_path / "test.npy", tmp_path / "figures.svg"
    np.save(data, random_context(small.spec, 2).repeat(4, axis=1))
    named = tmp_path / "$\\oops{$.onnx"
    named.symlink_to(small_onnx)
    command = "runtime.evaluate", "--engine", named, "--input", data, "--ddim-steps=1", "--json"
    assert "must end in .png" in refusal(*command, "--plot", tmp_path / "figures.txt")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        patch.delitem(sys.modules, "runtime.plots.paper_figures", raising=False)
        patch.delattr("runtime.plots.paper_figures", raising=False)
        assert "pip install matplotlib" in refusal(*command, "--plot", plot)
    assert json.loads(succeed(*command, "--plot", plot).out)["frames"] == 6
    assert all(f"Figure {number}:" in plot.read_text() for number in (2, 3, 5, 6))
    assert "--overwrite" in refusal(*command, "--plot", plot)
