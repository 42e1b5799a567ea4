"""python -m runtime.rollout --plot."""

import sys
from pathlib import Path

import numpy as np
import pytest

import runtime
from runtime.plots import PlotData, figures
from runtime.runs.run import Run
from runtime.scores import metrics
from tests.support import toy_rollout
from tests.support.commands import refusal, succeed
from tests.support.data_files import labelled
from tests.support.interruptions import interrupted

Image = pytest.importorskip("PIL.Image")

ROLLOUT = "runtime.rollout"


def filled(engine, data, frames, **keywords):
    run = Run(engine, data, frames, **keywords)
    plot_data = PlotData(run)
    run.roll_out(watch=plot_data.add)
    return plot_data


def test_a_page_shows_the_forecast_the_truth_and_their_difference(toy):
    _, data = toy_rollout.prepare(Path(), frames=9)
    result = toy.engine.rollout(data, 6, given=3)
    panels = figures.page(filled(toy.engine, data, 6, given=3)).axes
    shown = np.array([p.images[0].get_array().T for p in panels if p.images]).reshape(2, 3, 6, 5, 7)
    forecast, truth = result.frames[0].swapaxes(0, 1), data[0, 3:].swapaxes(0, 1)
    np.testing.assert_array_equal(shown, np.stack([forecast, truth, abs(forecast - truth)], 1))
    curves = {panel.get_title(): panel for panel in panels}
    for name, title in (("uncertainty", "uncertainty"), ("step", "step (frames accepted)")):
        drawn = curves[title].patches[0].get_data().values
        np.testing.assert_array_equal(drawn, getattr(result, name)[0])
    errors = metrics.field_errors(result.frames, data[:, 3:], toy.engine.spec)[0].max(axis=1)
    np.testing.assert_allclose(
        curves["relative L2 error, worst field"].lines[0].get_ydata(), errors
    )


def test_long_names_keep_to_their_rows(toy):
    labelled(toy.start, names=["air_temperature", "eastward_wind_at_10m"]).to_netcdf("in.nc")
    plot_data = filled(toy.engine, runtime.read("in.nc", fields="0,1"), 1)
    plot_data.aspect = 0.75
    (figure := figures.page(plot_data)).draw_without_rendering()
    upper, lower = (p.yaxis.label.get_window_extent() for p in figure.axes if p.get_ylabel())
    assert lower.y1 < upper.y0


def test_a_long_run_is_thinned(toy):
    plot_data = filled(toy.engine, toy.start[0], 2002, step=4)
    result = toy.engine.rollout(toy.start[0], 2002, step=4)
    assert (len(plot_data.times), plot_data.times[-1], len(plot_data.curve("step"))) == (
        100,
        2001,
        668,
    )
    np.testing.assert_array_equal(plot_data.forecast, result.frames[0, plot_data.times])
    means = result.uncertainty[0, :-1].reshape(-1, 3).mean(axis=1)
    np.testing.assert_allclose(plot_data.curve("uncertainty")[:-1], means, rtol=1e-6)


def test_the_picture_is_the_same_with_no_output_and_after_resuming(toy):
    succeed(ROLLOUT, *toy.flags, "--plot=alone.png")
    flags = ["--plot=resumed.PNG", "--output=out.npy", "--ensemble=2"]
    interrupted(toy, 4, *flags)
    succeed(ROLLOUT, *toy.flags, *flags, "--resume")
    assert Path("alone.png").read_bytes() == Path("resumed.PNG").read_bytes()


def test_an_animation_bears_odd_names_gaps_in_the_truth_and_a_divergence(toy):
    _, data = toy_rollout.prepare(Path(), frames=7)
    data[0, 2, 0, 0, 0], data[0, 4] = toy_rollout.POISON, np.nan
    labelled(data, units=["$\\nosuch{$", "a\nb"]).to_netcdf("in.nc")
    flags = ["--input=in.nc", "--given=3", "--frames=12", "--plot=out.gif"]
    assert "trajectory 0" in refusal(ROLLOUT, *toy.flags, *flags)
    with Image.open("out.gif") as animation:
        assert animation.n_frames == 12


def test_a_plot_that_cannot_be_made_is_refused_before_the_work(toy, monkeypatch):
    toy.before_window = lambda: pytest.fail("it has started")
    Path("mine.png").write_text("mine")
    assert "--overwrite" in refusal(ROLLOUT, *toy.flags, "--plot=mine.png")
    assert ".png or .gif" in refusal(ROLLOUT, *toy.flags, "--plot=out.mp4")
    monkeypatch.delitem(sys.modules, "runtime.plots.figures")
    monkeypatch.delattr(runtime.plots, "figures")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal(ROLLOUT, *toy.flags, "--plot=out.png")
