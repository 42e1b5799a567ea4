"""Outputs carry on the input's dates and hold its grid, and `to_xarray` gives what they hold."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import runtime
from tests.support import toy_rollout
from tests.support.commands import succeed
from tests.support.denoisers import write_bare_engine
from tests.support.earth_data import (
    EAST,
    LON,
    NORTH,
    archive,
    globe,
    in_units,
    model_of,
    monthly,
    values,
    winds,
    wrf,
    xr,
)

pytestmark = pytest.mark.usefixtures("in_tmp_path")

pytest.importorskip("h5netcdf")


def engine_of(data):
    return toy_rollout.open_engine(write_bare_engine(Path("toy.onnx"), model_of(data)))


def forecast(data, frames=14, learnt=None, **keywords):
    """The output, once it is seen to agree with `to_xarray` and to read back."""
    engine = engine_of(data if learnt is None else learnt)
    runtime.forecast(engine, runtime.read(data), "out.nc", frames, overwrite=True, **keywords)
    saved = xr.load_dataset("out.nc", decode_coords="all")
    np.testing.assert_array_equal(runtime.read("out.nc", engine.spec), saved.frames)
    if "ensemble" not in keywords:
        source = runtime.read(data) if isinstance(data, str) else data
        found = engine.rollout(source, frames, **keywords).to_xarray()
        assert_same(found, saved)
        np.testing.assert_array_equal(runtime.read(found, engine.spec), saved.frames)
    return saved


def assert_same(found, saved):
    labels = [name for name in saved.coords if name.startswith("channel")]
    names = saved.channel.values.tolist()
    fields = {name: saved.frames.sel(channel=name) for name in names}
    fields = {name: field.drop_vars(labels) for name, field in fields.items()}
    xr.testing.assert_equal(found, saved.drop_vars(["frames", *labels]).assign(fields))
    assert found.attrs == {key: v for key, v in saved.attrs.items() if key != "input_sha256"}
    units = saved.channel_units.values.tolist() if "channel_units" in saved else [""] * len(names)
    assert [found[name].attrs.get("units", "") for name in names] == units
    assert all(found[name].attrs == saved[name].attrs for name in found.coords if name != "crs")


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


def test_a_data_array_is_read_by_the_names_of_its_dimensions():
    values_, dims = values(2, 3, 1, 6, 6), ("trajectory", "time", "channel", "x", "y")
    array = xr.DataArray(values_, {"time": [0.0, 0.5, 1.0]}, dims)
    engine, turned = engine_of(array), array.transpose(..., "y", "x")
    expected = engine.rollout(values_, 5)
    np.testing.assert_array_equal(engine.rollout(turned, 5).frames, expected.frames)
    np.testing.assert_array_equal(next(engine.windows(turned[0], 5)).frames, expected.frames[0, :4])
    runtime.forecast(engine, turned, "out.npy", 5)
    np.testing.assert_array_equal(np.load("out.npy"), expected.frames)
    with pytest.raises(runtime.InputError, match=r"time step is 1, and the model's is 0\.5"):
        engine.rollout(array.assign_coords(time=2 * array.time))
    bare = pickle.loads(pickle.dumps(expected)).to_xarray()  # as from a pool's worker
    np.testing.assert_array_equal(bare.channel_0, expected.frames[:, :, 0])
    assert bare.time.values.tolist() == [1.5, 2, 2.5, 3, 3.5]


def test_a_field_may_have_the_name_of_one_of_our_arrays():
    data = globe(name="step")
    found = (result := engine_of(data).rollout(data, 3)).to_xarray()
    np.testing.assert_array_equal(found.step, result.step)
    np.testing.assert_array_equal(found.step_field, result.frames[:, :, 0])
