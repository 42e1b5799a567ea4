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


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
