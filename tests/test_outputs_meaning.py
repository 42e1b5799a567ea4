"""Outputs carry on the input's dates and hold its grid, and `to_xarray` gives what they hold."""

import os
from pathlib import Path

import numpy as np
import pytest

import runtime
from tests import toy_rollout
from tests.commands import succeed
from tests.denoisers import write_bare_engine
from tests.earth import EAST, LON, NORTH, globe, model_of, values, xr
from tests.test_readers_meaning import in_units, monthly, winds
from tests.test_readers_sources import archive, wrf

pytest.importorskip("h5netcdf")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def engine_of(data):
    engine = toy_rollout.open_engine(write_bare_engine(Path("toy.onnx"), spec := model_of(data)))
    engine.spec = spec
    return engine


def forecast(data, frames=14, learnt=None, **keywords):
    """The output, once it is seen to agree with `to_xarray` and to read back."""
    engine = engine_of(data if learnt is None else learnt)
    runtime.forecast(engine, runtime.read(data), "out.nc", frames, overwrite=True, **keywords)
    saved = xr.load_dataset("out.nc", decode_coords="all")
    np.testing.assert_array_equal(runtime.read("out.nc", engine.spec), saved.frames)
    return saved


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
@pytest.mark.parametrize("freq", ["MS", "ME", "QS", "YS"])
def test_months_go_on_by_the_calendar(freq, calendar):
    dates = xr.date_range("2003-01-01", periods=20, freq=freq, calendar=calendar)
    saved = forecast(monthly("2003-01-01", freq, calendar=calendar))
    assert list(saved.indexes["time"]) == list(dates[6:])


def test_months_that_are_stamped_in_the_middle_or_on_a_day_stay_so():
    edges = xr.date_range("2003-01-01", periods=21, freq="MS")
    for dates in (edges[:-1] + (edges[1:] - edges[:-1]) / 2, edges[:-1] + np.timedelta64(14, "D")):
        saved = forecast(globe().assign_coords(time=dates[:6]), given=2, frames=18)
        np.testing.assert_array_equal(saved.time, dates[2:])


def test_wrf_keeps_its_dates_and_its_mesh():
    data = wrf(180 * np.arange(6))
    saved = forecast(data, 2)
    np.testing.assert_array_equal(saved.Time, np.array(["2001-01-01T18", "2001-01-01T21"], "M8[h]"))
    for name in ("XLAT", "XLONG"):
        np.testing.assert_array_equal(saved.frames[name], data[name][0].T)
        assert saved[name].units == data[name].units


def test_each_start_of_an_archive_has_its_own_dates():
    data = archive()
    saved = forecast(data, 3, ensemble=2)
    leads = np.timedelta64(6, "h") * np.arange(5, 8)
    np.testing.assert_array_equal(
        saved.valid_time, np.tile(data.time.values, 3).repeat(2)[:, None] + leads
    )
    np.testing.assert_array_equal(
        forecast(data.isel(time=[1]), 3).time, data.time.values[1] + leads
    )


def test_a_seasonal_archive_goes_on_by_months():
    Path("set").mkdir()
    for start in ("2001-01-01", "2003-08-01"):
        monthly(start).to_netcdf(f"set/{start}.nc")
    dates = forecast("set", 2).valid_time.values.astype("M8[D]").astype(str)
    assert dates.tolist() == [["2001-07-01", "2001-08-01"], ["2004-02-01", "2004-03-01"]]


def test_a_map_and_its_coordinates_are_kept():
    lon, lat = np.meshgrid(LON / 9, np.arange(6.0))
    attrs = {"grid_mapping_name": "lambert_conformal_conic", "standard_parallel": [30.0, 60.0]}
    coordinates = {
        "x": LON,
        "y": -np.arange(6.0),
        "lon": (("y", "x"), lon, EAST),
        "lat": (("y", "x"), lat, NORTH),
    }
    data = xr.Dataset(
        {
            "u": (("time", "y", "x"), values(6, 6, 8), {"grid_mapping": "crs"}),
            "crs": ((), 0, attrs),
        },
        coordinates,
    )
    saved = forecast(data).frames
    np.testing.assert_array_equal(saved.lat, lat[::-1].T)
    np.testing.assert_array_equal(saved.crs.standard_parallel, [30, 60])


def test_input_that_means_the_same_gives_the_same_output():
    data = globe()
    other = in_units(data, "cm", 0.1).roll(lon=4).assign_coords(lon=("lon", LON - 180, EAST))
    xr.testing.assert_allclose(forecast(other, learnt=data), forecast(data))
    assert forecast(other, learnt=data).frames.units == "mm"
    assert forecast(winds()).channel_level.values.tolist() == ["700 hPa", "850 hPa", ""]


@pytest.mark.parametrize("suffix", [".nc", ".npz"])
def test_an_earlier_output_among_the_inputs_is_left_out(toy, suffix):
    os.mkdir("set")
    os.rename("start.npy", "set/start.npy")
    flags = ["runtime.rollout", *toy.flags, "--input=set", f"--output=set/out{suffix}"]
    succeed(*flags)
    assert f"out{suffix} is not read: it is an earlier output" in succeed(*flags, "--overwrite").err
    np.testing.assert_array_equal(runtime.read("set"), toy.start)
    os.remove("set/start.npy")
    assert runtime.read("set").shape[:2] == (3, 23)
