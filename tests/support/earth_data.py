"""Small data sets on the Earth, and models that remember them."""

import numpy as np
import pytest

from runtime import InputError, Spec, read

xr = pytest.importorskip("xarray")
pytest.importorskip("cf_xarray")
pytest.importorskip("pint")

TYX = ("time", "lat", "lon")
LON, LAT = 45.0 * np.arange(8), 10.0 * np.arange(6) - 25
EAST, NORTH = {"units": "degrees_east"}, {"units": "degrees_north"}


def values(*shape, seed=0):
    """Eighths, which every precision holds."""
    return np.random.default_rng(seed).integers(1, 999, shape) / 8


def hours(count, step=6.0, first=0.0):
    return "time", first + step * np.arange(count), {"units": "hours since 2001-01-01"}


def globe(frames=6, units="mm", name="rain", seed=0):
    coordinates = {"time": hours(frames), "lat": ("lat", LAT, NORTH), "lon": ("lon", LON, EAST)}
    return xr.Dataset({name: (TYX, values(frames, 6, 8, seed=seed), {"units": units})}, coordinates)


def as_read(*arrays):
    """(time, y, x) for each channel, as one trajectory."""
    return np.stack(arrays, 1).swapaxes(2, 3)[None].astype(np.float32)


def model_of(source, **options):
    """The spec that training on it gives."""
    data = read(source, **options)
    count = data.shape[2]
    names = data.channels or tuple(f"channel_{index}" for index in range(count))
    facts = {key: getattr(data, key) for key in ("time_step", "time_units", "spacing", "meaning")}
    return Spec(data.shape[3:], names, 2, 4, (0.0,) * count, (99.0,) * count, ddim_steps=1, **facts)


def refused(*arguments, **options):
    with pytest.raises(InputError) as caught:
        read(*arguments, **options)[:]
    return str(caught.value)


def assert_reads(source, spec, expected, **options):
    np.testing.assert_allclose(read(source, spec, **options)[:], expected, rtol=2e-7, strict=True)


def in_units(data, units, scale=1.0, offset=0.0, **attrs):
    return data.assign(rain=(data.rain * scale + offset).assign_attrs(units=units, **attrs))


def with_meshes(data, dims=("j", "i")):
    lon, lat = np.meshgrid(data.lon, data.lat)
    coordinates = {"glon": (dims, lon + lat / 9, EAST), "glat": (dims, lat, NORTH)}
    return xr.Dataset(
        {"rain": (("time", *dims), data.rain.values)}, coordinates | {"time": data.time}
    )


def winds(levels=(700, 850), units="hPa"):
    u = values(6, len(levels), 6, 8)
    fields = {"u": (("time", "plev", *TYX[1:]), u), "msl": globe().rain}
    return xr.Dataset(fields, {"plev": ("plev", list(levels), {"units": units})})


def monthly(first="2001-01-01", freq="MS", frames=6, **keywords):
    return globe(frames).assign_coords(
        time=xr.date_range(first, periods=frames, freq=freq, **keywords)
    )


def archive(lead="lead_time", start="time", starts=4):
    field = values(3, starts, 5, 6, 8)
    coordinates = {
        start: np.datetime64("2001-01-01", "ns") + np.arange(starts) * np.timedelta64(30, "h"),
        lead: np.arange(5) * np.timedelta64(6, "h").astype("m8[ns]"),
    }
    return xr.Dataset({"t2m": (("number", start, lead, *TYX[1:]), field)}, coordinates)


def wrf(minutes, xtime=True):
    count, dims = len(minutes), ("Time", "south_north", "west_east")
    lon, lat = (np.broadcast_to(a, (count, 6, 8)) for a in np.meshgrid(LON / 50, LAT / 50))
    dates = np.datetime64("2001-01-01T00:00:00") + np.array(minutes, "m8[m]")
    fields = {
        "Times": ("Time", np.char.replace(dates.astype("S19"), b"T", b"_")),
        "T2": (dims, values(count, 6, 8)),
        "T": (("Time", "bottom_top", *dims[1:]), values(count, 2, 6, 8)),
        "U": (("Time", "bottom_top", dims[1], "west_east_stag"), values(count, 2, 6, 9)),
    }
    coordinates = {
        "XLAT": (dims, lat, {"units": "degree_north"}),
        "XLONG": (dims, lon, {"units": "degree_east"}),
    }
    stamps = ("Time", np.float32(minutes), {"units": "minutes since 2001-01-01 00:00:00"})
    return xr.Dataset(fields, coordinates | ({"XTIME": stamps} if xtime else {}))
