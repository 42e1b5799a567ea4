"""Input that means what the model's data did reads the same. Any other is converted or refused."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from runtime import InputError, read
from tests.support.earth_data import (
    EAST,
    LAT,
    LON,
    NORTH,
    TYX,
    as_read,
    assert_reads,
    globe,
    hours,
    in_units,
    model_of,
    monthly,
    refused,
    values,
    winds,
    with_meshes,
    xr,
)

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def folder(*datasets):
    Path("set").mkdir(exist_ok=True)
    for name, dataset in zip("abc", datasets, strict=False):
        dataset.to_netcdf(f"set/{name}.nc")
    return "set"


@pytest.mark.parametrize(
    ("learnt", "given", "scale", "offset"),
    [
        ("mm", "m", 1e-3, 0),
        ("m/s", "m s-1", 1, 0),
        ("m/s", "m s**-1", 1, 0),
        ("m/s", "ms-1", 1, 0),
        ("m s-1", "km/h", 3.6, 0),
        ("K", "degC", 1, -273.15),
        ("K", "degrees Celsius", 1, -273.15),
        ("Deg C", "degF", 1.8, 32),
        ("C", "kelvin", 1, 273.15),
        ("Pa", "mb", 0.01, 0),
        ("kg kg-1", "g/kg", 1e3, 0),
        ("(0 - 1)", "%", 100, 0),
        ("psu", "PSU", 1, 0),
        ("m.s-1", "Meters per second", 1, 0),
        ("kg m-2 s-1", "kg/m^2/day", 86400, 0),
        ("W/m²", "kW m**-2", 1e-3, 0),
        ("K/day", "degC d-1", 1, 0),
        ("1/s", "10^-5 s-1", 1e5, 0),
        ("1e-3", "g/kg", 1, 0),
        ("ppmv", "mol mol-1", 1e-6, 0),
        ("gpm", "dam", 0.1, 0),
        ("mm", "", 1, 0),
    ],
)
def test_units_are_converted_for_a_model_and_within_a_folder(learnt, given, scale, offset):
    data = globe(units=learnt)
    other, expected = in_units(data, given, scale, offset), as_read(data.rain)
    assert_reads(other, model_of(data), expected)
    assert read(other, model_of(data)).units == (learnt,)
    assert_reads(folder(data, other), None, expected[[0, 0]])
    assert any("converted" in note for note in read("set").notes) == ((scale, offset) != (1, 0))


@pytest.mark.parametrize(
    ("learnt", "given"),
    [
        ("mm", "kg m-2 s-1"),
        ("s", "Hz"),
        ("mm/day", "mm/month"),
        ("1", "degrees"),
        ("dBZ", "mm6 m-3"),
        ("psu", "g/kg"),
        ("K", "cubits"),
        ("kg/kg", "mol mol-1"),
        ("kg kg-1", "ppm"),
        ("m3 m-3", "g/kg"),
        ("s-1", "rad/s"),
        ("months", "pa"),
        ("m", "0 m"),
        ("m", "m/("),
    ],
)
def test_units_with_no_exact_conversion_are_refused_with_both_named(learnt, given, capfd):
    data, other = globe(units=learnt), globe(units=given)
    assert f"is in {given}, and the model's is in {learnt}" in refused(other, model_of(data))
    assert f"is in {given}, and that of set/a.nc is in {learnt}" in refused(folder(data, other))
    assert capfd.readouterr().err == ""


def test_converting_leaves_the_callers_units_alone():
    pint = pytest.importorskip("pint")
    before = pint.get_application_registry().get()
    read(globe(units="furlong"), model_of(globe()))
    assert pint.get_application_registry().get() is before


def test_a_difference_of_temperatures_gets_no_offset():
    data = globe(units="K")
    anomaly = in_units(data, "degC", long_name="Sea surface temperature anomaly")
    assert_reads(anomaly, model_of(data), as_read(data.rain))


@pytest.mark.parametrize("key", ["Units", "unit"])
def test_units_count_under_their_other_names(key):
    other = in_units(globe(), "m", 1e-3)
    other.rain.attrs = {key: "m"}
    assert_reads(folder(other), model_of(globe()), as_read(globe().rain))


def test_a_range_that_rules_out_most_cells_is_doubted():
    for low, doubted in ((20.0, False), (120.0, True)):
        data = in_units(globe(), "mm", valid_min=low)
        assert ("remove that attribute" in refused(data)) == doubted


def test_a_quantity_keeps_its_units():
    data = globe(units="K")
    celsius = pytest.importorskip("pint").UnitRegistry().Quantity(data.rain.values - 273.15, "degC")
    other = xr.DataArray(celsius, data.coords, TYX, "rain")
    assert_reads(other, model_of(data), as_read(data.rain))


def test_a_field_of_another_name_and_a_file_that_is_passed_over_are_mentioned():
    model = model_of(globe())
    assert read(globe(), model).notes == ()
    assert "snow is used as this engine's rain" in read(globe(name="snow"), model).notes[0]
    assert "are not read: b.nc" in read(folder(globe(), globe(name="snow")), model).notes[0]


def test_a_file_with_no_units_does_not_hide_those_of_the_others():
    data = globe()
    found = read(folder(in_units(data, ""), data, in_units(data, "cm", 0.1)))
    assert found.units == ("mm",)
    np.testing.assert_allclose(found, as_read(data.rain)[[0, 0, 0]], rtol=2e-7)


def test_data_that_was_read_without_the_spec_is_matched_later():
    data = globe()
    other = in_units(data, "m", 1e-3).roll(lon=3, roll_coords=True)
    later = read(other).view(time=slice(1, 4)).matched_to(model_of(data))
    np.testing.assert_allclose(later, as_read(data.rain)[:, 1:4], rtol=2e-7)
    with pytest.raises(InputError, match="lies elsewhere"):
        read(data.assign_coords(lat=data.lat + 20)).matched_to(model_of(data))


@pytest.mark.parametrize("seed", range(12))
def test_any_way_to_store_a_whole_circle_reads_as_the_models(seed):
    rng, data = np.random.default_rng(seed), globe()
    other = data.roll(lon=rng.integers(8), roll_coords=True)
    first = other.lon.values[0] - 360 * rng.integers(2)
    other["lon"] = ("lon", (first + LON).astype(rng.choice(["f4", "f8"])), EAST)
    other = other.isel(
        lat=slice(None, None, rng.choice([1, -1])), lon=slice(None, None, rng.choice([1, -1]))
    )
    expected = as_read(data.rain)
    if seed % 2:
        data, other = with_meshes(data), with_meshes(other)
    other = other.transpose(*map(str, rng.permutation(other.rain.dims)))
    assert_reads(other, model_of(data), expected)
    assert_reads(folder(data, other), None, expected[[0, 0]])
    found = read(other, model_of(data))
    longitudes = found.grid_coordinates()["glon"] if seed % 2 else found.coordinates["x"]
    np.testing.assert_allclose(
        longitudes.values % 360, (data.glon.T if seed % 2 else LON) % 360, atol=1e-4
    )


@pytest.mark.parametrize("form", [lambda data: data, with_meshes])
def test_another_region_of_the_earth_is_refused(form):
    region = globe().assign_coords(lon=("lon", 275 + LON / 45, EAST))
    model, expected = model_of(form(region)), as_read(region.rain)
    assert_reads(form(region.assign_coords(lon=region.lon - 360)), model, expected)
    north = form(region.assign_coords(lat=region.lat + 50))
    assert "latitude runs from 25 through 45 to 75, and the model's runs from -25" in refused(
        north, model
    )
    assert "set/b.nc lies elsewhere" in refused(folder(form(region), north))
    assert "lies elsewhere" in refused(form(region.assign_coords(lon=region.lon + 0.5)), model)
    assert_reads(north, model, expected, ignore_coordinates=True)
    assert read("set", ignore_coordinates=True).meaning.place == ()


def test_a_circle_whose_cells_lie_between_the_models_is_refused():
    data = globe()
    assert "longitude runs from" in refused(data.assign_coords(lon=data.lon + 22.5), model_of(data))


def test_bare_axes_are_compared_with_the_models_longitudes_and_latitudes():
    def bare(x=LON, y=LAT):
        return globe().rename(lon="x", lat="y").assign_coords(x=x, y=y)

    model = model_of(globe())
    assert_reads(bare(), model, as_read(globe().rain))
    assert "x runs from -180" in refused(bare(x=LON - 180), model)
    assert "y runs from -5" in refused(bare(y=LAT + 20), model)


def test_numbered_rows_say_nothing_of_the_spacing_when_they_are_reversed():
    data = globe()
    other = with_meshes(data.isel(lat=slice(None, None, -1)), ("y", "x"))
    other = other.assign_coords(x=np.arange(8), y=np.arange(6))
    model = dataclasses.replace(model_of(with_meshes(data)), spacing=(45.0, 10.0))
    assert_reads(other, model, as_read(data.rain))


def box(x=LON, units="m", **attrs):
    axes = {"x": ("x", x, {"units": units, **attrs}), "y": ("y", LAT, {"units": "m"})}
    return xr.Dataset({"u": (("time", "y", "x"), values(6, 6, 8))}, axes)


def test_a_box_may_sit_anywhere_in_any_units_but_keeps_its_size():
    model, expected = model_of(box()), as_read(box().u)
    assert_reads(box(LON - 100), model, expected)
    assert_reads(box(LON / 1000 + 7, "km"), model, expected)
    assert_reads(folder(box(), box(LON / 1000 + 7, "km")), None, expected[[0, 0]])
    assert "along x is 45 km, and the model's is 45 m" in refused(box(units="km"), model)


def test_the_case_of_a_prefix_counts():
    assert_reads(box(LON / 1e6, "Mm"), model_of(box()), as_read(box().u))
    assert_reads(box(LON / 1e3, "KM"), model_of(box()), as_read(box().u))
    assert "is 45 Mm, and the model's is 45 mm" in refused(
        box(units="Mm"), model_of(box(units="mm"))
    )


@pytest.mark.parametrize(
    "names", ["x_caa y_aca", "grid_xt grid_yt", "lon0 lat0", "g0_lon_2 g0_lat_1"]
)
def test_a_square_grid_is_not_transposed_under_other_programs_names(names):
    data = xr.Dataset({"u": (("time", "y", "x"), values(6, 8, 8))})
    assert_reads(data.rename(dict(zip("xy", names.split(), strict=True))), None, as_read(data.u))


def test_a_stretched_grid_is_remembered():
    model = model_of(box(LON**2), ignore_coordinates=True)
    assert_reads(box(LON**2 + 5), model, as_read(box().u))
    assert "x runs from" in refused(box(LON * LON[-1]), model)
    gaussian = globe().assign_coords(lat=("lat", [-70, -40, -13, 13, 40, 70], NORTH))
    assert_reads(gaussian, model_of(gaussian), as_read(gaussian.rain))


def test_a_map_fixes_a_box_on_the_earth():
    def mapped(x=LON, meridian=10.0):
        data = box(x, standard_name="projection_x_coordinate")
        data.u.attrs["grid_mapping"] = "crs"
        attrs = {"grid_mapping_name": "lambert_conformal_conic", "standard_parallel": [30.0, 60.0]}
        return data.assign(crs=((), 0, attrs | {"longitude_of_central_meridian": meridian}))

    model = model_of(mapped())
    assert_reads(mapped(), model, as_read(box().u))
    for shifted in (mapped(LON + 90), box(LON + 90)):
        assert "x runs from 90" in refused(shifted, model)
    assert_reads(mapped(LON + 90), model_of(box()), as_read(box().u))
    assert "meridian is -95, and the model's is 10" in refused(mapped(meridian=-95.0), model)


def test_levels_are_channels_that_are_matched_by_name():
    data = winds()
    model, expected = model_of(data), as_read(data.u[:, 0], data.u[:, 1], data.msl)
    assert (model.channels, model.meaning.levels) == (
        ("u_700", "u_850", "msl"),
        ("700 hPa", "850 hPa", ""),
    )
    pascals = data.assign_coords(plev=("plev", [70000.0, 85000.0], {"units": "Pa"}))
    for other in (
        data.isel(plev=[1, 0]),
        pascals,
        data.reindex(plev=[500, 850, 700], fill_value=0),
    ):
        assert_reads(other, model, expected)
    assert_reads(folder(data, pascals.isel(plev=[1, 0])), None, expected[[0, 0]])
    assert "(u_700, u_850, msl), but the file has 3 (u_500, u_850" in refused(
        winds((500, 850)), model
    )
    assert "u_500" in refused(folder(data, winds((500, 850))))
    assert "level 700 m, and the model's is at 700 hPa" in refused(winds(units="m"), model)


@pytest.mark.parametrize(
    ("name", "units", "scale"), [("p", "Pa", 100), ("pfull", "mbar", 1), ("k", "", 1)]
)
def test_levels_are_known_whatever_their_axis_is_called(name, units, scale):
    data = winds()[["u"]]
    other = data.isel(plev=[1, 0]).rename(plev=name)
    other[name] = name, scale * other[name].values, {"units": units}
    assert_reads(other, model_of(data), as_read(data.u[:, 0], data.u[:, 1]))
    if units:
        assert read(other).channels == ("u_850", "u_700")


def test_a_pressure_that_is_noted_for_each_frame_is_no_level():
    data = globe().drop_vars("time").rename(time="record")
    data = data.assign_coords(inlet=("record", 7.0 * np.arange(6), {"units": "Pa"}))
    assert_reads(data, None, as_read(data.rain))


@pytest.mark.parametrize("pick", [lambda level: level, lambda level: [level]])
def test_a_single_level_is_remembered(pick):
    data = winds()[["u"]]
    low, high = (data.sel(plev=pick(level)) for level in (850, 700))
    expected = as_read(data.u[:, 1])
    for model in (model_of(low), model_of(data, fields="u_850")):
        assert_reads(low, model, expected)
        assert_reads(data, model, expected)
        assert "level 700 hPa, and the model's is at 850 hPa" in refused(high, model)
    assert "level 700 hPa, and that of set/a.nc is at 850 hPa" in refused(folder(low, high))


def test_a_depth_is_not_the_height_of_the_same_size():
    def at(name, value, units, positive):
        return globe().assign_coords({name: ((), value, {"units": units, "positive": positive})})

    model = model_of(at("depth", 5.0, "m", "down"))
    assert_reads(at("z", 500.0, "cm", "down"), model, as_read(globe().rain))
    assert "level 5 m, and the model's is at 5 m deep" in refused(at("z", 5.0, "m", "up"), model)


def test_months_are_a_kind_of_time_step():
    model, expected = model_of(monthly()), as_read(globe().rain)
    assert model.meaning.months == 1
    counted = globe().assign_coords(
        time=("time", np.arange(6) + 0.5, {"units": "months since 1960-01-01"})
    )
    for other in (monthly("1999-07-31", "ME"), monthly(calendar="360_day"), counted):
        assert_reads(other, model, expected)
    assert_reads(monthly("2001-02-01", frames=2), model, as_read(globe(2).rain))
    for other, step in [
        (globe(), "6 hours"),
        (monthly(freq="30D"), "30 days"),
        (monthly(freq="QS"), "3 calendar months"),
    ]:
        assert f"step is {step}, and the model's is 1 calendar month" in refused(other, model)
    assert "step is 1 calendar month, and the model's is 6 hours" in refused(
        monthly(), model_of(globe())
    )


def test_files_join_by_their_own_times_in_any_units():
    data = globe(9)
    late = data.isel(time=slice(5, None)).assign_coords(
        time=("time", 0.25 * np.arange(1, 5), {"units": "days since 2001-01-02"})
    )
    assert_reads(folder(late, data.isel(time=slice(5))), None, as_read(data.rain))
    seconds = [
        data.assign_coords(time=("time", t * np.arange(9), {"units": u}))
        for t, u in ((60, "s"), (1, "min"))
    ]
    assert read(folder(*seconds)).time_step == 60


def test_a_file_for_each_lead_time_is_dated_by_its_valid_time():
    data, start = globe(3), np.datetime64("2001-01-01", "s")
    frames = [
        data.isel(time=i).assign_coords(
            time=((), start, {}), valid_time=start + np.timedelta64(6 * i, "h")
        )
        for i in (2, 0, 1)
    ]
    assert_reads(folder(*frames), model_of(data), as_read(data.rain))


def test_what_only_xarray_holds_is_read_as_its_file_would_be():
    pd, data = pytest.importorskip("pandas"), globe()
    model, expected = model_of(data), as_read(data.rain)
    dates = pd.date_range("2001-01-01", periods=6, freq="6h")
    for time in (dates.tz_localize("UTC"), dates.to_period("h"), ("time", dates, {"units": "h"})):
        other = data.assign_coords(time=time)
        assert_reads(other, model, expected)
        assert read(other).time_step == 6
    assert other.time.attrs == {"units": "h"}
    stacked = data.expand_dims(a=[1, 2], b=["c", "d"]).stack(sample=("a", "b"))
    assert_reads(stacked, model, expected[[0] * 4])
    wet = data.assign(wet=data.rain > 50)
    assert_reads(wet, None, read(folder(wet))[:])


def test_a_file_that_says_less_does_not_excuse_the_others():
    data, model = globe(), model_of(globe())
    undated, hourly = data.drop_vars("time"), data.assign_coords(time=hours(6, 1.0))
    assert_reads(folder(undated, data), model, as_read(data.rain)[[0, 0]])
    assert "b.nc is 1 hours, and the model's is 6" in refused(folder(undated, hourly), model)
    shifted = data.assign_coords(lon=data.lon + 20)
    assert "lies elsewhere" in refused(folder(data.drop_vars("lon"), shifted), model)
    assert "c.nc is 1 hours, and that in set/b.nc is 6" in refused(folder(undated, data, hourly))


def test_a_folder_has_one_calendar():
    mixed = folder(monthly(freq="D"), monthly(freq="D", calendar="360_day"))
    assert "a.nc has the standard calendar and set/b.nc has the 360_day" in refused(mixed)


def earlier(spec, **changes):
    """As release 0.3 would have stored it."""
    return dataclasses.replace(spec, meaning=None, spacing=(), **changes)


def test_a_model_of_an_earlier_release_gets_its_axes_as_it_learnt_them():
    square = with_meshes(globe().isel(lon=slice(6), lat=slice(None, None, -1)), ("nlat", "nlon"))
    stored = square.rain.values[None, :, None].astype(np.float32)
    model = earlier(model_of(square))
    assert_reads(square, model, stored)
    assert "release 0.3" in read(square, model).notes[0]
    np.testing.assert_array_equal(read(square).matched_to(model), stored)
    assert_reads(square, model_of(square), as_read(square.rain[:, ::-1]))


def test_a_model_of_an_earlier_release_gets_its_channels_as_it_learnt_them():
    data = winds((1, 0))[["u"]]
    expected = as_read(data.u[:, 0], data.u[:, 1])
    for names in (("u_0", "u_1"), ("channel_0", "channel_1"), ("low", "high")):
        assert_reads(data, earlier(model_of(data), channels=names), expected, axes="TCYX")
    single = earlier(model_of(data, fields="u_1"), channels=("channel_0",))
    assert_reads(data, single, expected[:, :, :1], fields="u_1")  # the level, as info names it
    assert_reads(data, single, expected[:, :, 1:], fields="u_1", axes="TCYX")
    lead = ("lead_time", [6, 12], {"units": "hours"})
    archive = xr.Dataset(
        {"u": (("run", "time", "lead_time", *TYX[1:]), data.u.values[None].repeat(3, 0))},
        {"time": hours(6), "lead_time": lead},
    )
    assert_reads(
        archive, earlier(model_of(data), channels=("channel_0", "channel_1")), expected[[0, 0, 0]]
    )
