"""A file's attributes count as they do in netCDF4 and xarray, and its Dataset reads as it does."""

import pickle
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import h5py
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
    model_of,
    refused,
    values,
    xr,
)

pytestmark = pytest.mark.usefixtures("in_tmp_path")

netCDF4 = pytest.importorskip("netCDF4")


def save_at_random(path, rng):
    """24 frames, each of one value, so that each is read or refused by itself."""
    format = rng.choice(["NETCDF4", "NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
    kinds = ["f4", "f8", "i1", "i2", "i4"] + ["u1", "u2", "i8"] * (format != "NETCDF3_CLASSIC")
    dtype = np.dtype(rng.choice(kinds))
    stored = rng.integers(0 if dtype.kind == "u" else -60, 100, 20).astype(dtype)
    low, high = np.sort(stored)[[3, -3]]
    options = {
        "missing_value": stored[1 : rng.integers(2, 4)],
        "valid_range": np.array([low, high]),
        "valid_min": rng.choice([low, low + 0.5]) if dtype.kind != "f" and rng.integers(2) else low,
        "valid_max": high,
        "scale_factor": rng.choice([np.float32, np.float64])(0.01),
        "add_offset": rng.choice([np.float32, np.float64])(280.1),
    }
    options |= {"_Unsigned": "true"} if dtype.kind == "i" and dtype.itemsize < 4 else {}
    attrs = {key: value for key, value in options.items() if rng.random() < 0.35}
    with netCDF4.Dataset(path, "w", format=format) as file:
        for dim, length in zip(TYX, (24, 2, 3), strict=True):
            file.createDimension(dim, length)
        field = file.createVariable(
            "u", dtype, TYX, fill_value=stored[0] if rng.random() < 0.3 else None
        )
        field.setncatts(attrs)
        field.set_auto_maskandscale(False)
        field[:20] = np.broadcast_to(stored[:, None, None], (20, 2, 3))


def frame_by_frame(source):
    data, found = read(source), np.full(24, np.nan, np.float32)
    for frame in range(24):
        try:
            found[frame] = data[0, frame, 0, 0, 0]
        except InputError as error:
            assert f"frame {frame}, field u" in str(error)
    return found


@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
def test_values_and_gaps_are_those_of_netcdf4_and_xarray():
    for seed in range(60):
        save_at_random(path := f"{seed}.nc", np.random.default_rng(seed))
        with netCDF4.Dataset(path) as file, warnings.catch_warnings(action="ignore"):
            masked, attrs = file["u"][:][:, 0, 0], f"{seed}: {file['u']}"
            wide = file["u"].dtype.itemsize > 2
        ours = frame_by_frame(path)
        kept = ~np.isnan(ours)
        np.testing.assert_array_equal(~kept, np.ma.getmaskarray(masked), attrs)
        np.testing.assert_allclose(ours[kept], masked.data[kept], rtol=1e-6, err_msg=attrs)
        for options in ({}, {"decode_cf": False}):
            with xr.open_dataset(path, **options) as opened:
                # xarray may round a wide type to float32 as it unpacks, which cannot be undone.
                rounded = 2e-7 * (wide and not options)
                np.testing.assert_allclose(frame_by_frame(opened), ours, rounded, err_msg=attrs)
        with xr.open_dataset(path) as opened:
            np.testing.assert_allclose(ours[kept], opened.u[kept, 0, 0], rtol=1e-6, err_msg=attrs)


SAYINGS = {
    "time": [{"axis": "T"}, {"standard_name": "time"}, {"units": "days since 2000-01-01"}],
    "lon": [{"axis": "X"}, {"units": "degree_E"}, {"standard_name": "projection_x_coordinate"}],
    "lat": [
        {"axis": "Y"},
        {"units": "degreesN"},
        {"standard_name": "latitude"},
        {"_CoordinateAxisType": "Lat"},
    ],
}


@pytest.mark.parametrize("seed", range(20))
def test_attributes_name_the_axes_whatever_they_are_called(seed):
    """On the dimension's own coordinate, or on an auxiliary one."""
    rng, field = np.random.default_rng(seed), values(6, 6, 6)
    misleading = ["a", "y", "x"] if seed % 2 else ["a", "b", "c"]
    coordinates = {}
    for dim, sayings in zip(misleading, map(SAYINGS.get, TYX), strict=True):
        own = seed % 2 or rng.integers(2)
        coordinates[dim if own else f"{dim}_values"] = (dim, np.arange(6.0), rng.choice(sayings))
    data = xr.Dataset({"u": (misleading, field)}, coordinates)
    data = data.rename(x="y", y="x") if seed % 2 else data
    data.transpose(*map(str, rng.permutation(data.u.dims))).to_netcdf(
        "a.nc", engine=rng.choice(["scipy", "netcdf4"])
    )
    assert_reads("a.nc", None, as_read(field))
    assert (read("a.nc").time_step, read("a.nc").spacing) == (1, (1, 1))


def test_attached_scales_name_the_axes_and_give_their_values():
    field = values(6, 8, 5)
    with h5py.File("a.h5", "w") as file:
        file["u"] = field
        scales = [("rows", LAT, NORTH), ("columns", LON, EAST), ("clock", *hours(5)[1:])]
        for axis, (name, stamps, attrs) in zip(file["u"].dims, scales, strict=True):
            file[f"axes/{name}"] = stamps
            file[f"axes/{name}"].attrs.update(attrs)
            file[f"axes/{name}"].make_scale()
            axis.label = f"the {name}"
            axis.attach_scale(file[f"axes/{name}"])
    assert_reads("a.h5", None, as_read(field.transpose(2, 0, 1)))
    assert (read("a.h5").time_step, read("a.h5").spacing) == (6, (45, 10))


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize("kind", ["nc", "zarr"])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_dataset_reads_as_its_file(kind, calendar):
    data = globe().assign(wind=globe(units="m/s", seed=1).rain).isel(lat=slice(None, None, -1))
    data["time"] = xr.date_range("2001-02-27", periods=6, freq="12h", calendar=calendar)
    data = data.assign_coords(height=((), 2.0, {"units": "m"})).transpose("lon", "time", "lat")
    data.to_netcdf("a.nc") if kind == "nc" else data.to_zarr("a.zarr")
    facts = ("channels", "units", "dimensions", "time_step", "time_units", "meaning", "notes")
    expected = read(f"a.{kind}")
    with xr.open_dataset(f"a.{kind}") as opened:
        for found in map(read, (data, opened, xr.DataTree(data))):
            np.testing.assert_array_equal(found, expected)
            assert [getattr(found, key) for key in facts] == [
                getattr(expected, key) for key in facts
            ]
            np.testing.assert_array_equal(found.times.values, expected.times.values)
    assert_reads(data.to_dataarray().isel(variable=[1, 0]), model_of(data), expected[:])
    assert read(data.wind).channels == ("wind",)
    assert "step is 1 days, and the model's is 12 hours" in refused(
        data.isel(time=[0, 2, 4]), model_of(data)
    )


def test_values_that_were_changed_since_opening_are_not_packed_again():
    globe().to_netcdf(
        "a.nc", encoding={"rain": {"dtype": "i2", "scale_factor": 0.125, "_FillValue": -1}}
    )
    data = xr.load_dataset("a.nc")
    data.rain.values *= 1000.3
    assert_reads(data, None, as_read(data.rain))


def test_a_lazy_dataset_stays_lazy_and_its_file_is_known():
    with netCDF4.Dataset("a.nc", "w") as file:
        for dim, length in zip(TYX, (200_000, 64, 64), strict=True):
            file.createDimension(dim, length)
        file.createVariable("u", "f4", TYX, chunksizes=(1, 64, 64))[-2:] = 7
    read(globe())  # which imports
    tracemalloc.start()
    with xr.open_dataset("a.nc") as opened:
        data = read(opened.u)
        assert (data[0, -2:] == 7).all() and data.paths == (Path("a.nc").resolve(),)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_a_valid_file_is_read_or_named_for_what_it_is():
    hdf5plugin, field = pytest.importorskip("hdf5plugin"), values(6, 6, 8)
    with h5py.File("zstd.h5", "w") as file, h5py.File("odd.h5", "w") as odd:
        file.create_dataset("u", data=field, **hdf5plugin.Zstd()).attrs["units"] = h5py.Empty("S1")
        array = odd.create_dataset(
            "u", field.shape, "f4", chunks=field.shape, compression=399, allow_unknown_filter=True
        )
        array.id.write_direct_chunk((0, 0, 0), b"packed")
    assert_reads("zstd.h5", None, as_read(field), axes="TYX")
    assert read("zstd.h5", axes="TYX").units == ("",)
    assert "HDF5 filter 399" in refused("odd.h5", axes="TYX")
    with zipfile.ZipFile("a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps([]))
    Path("a.pkl").write_bytes(pickle.dumps([]))
    Path("a.grb").write_bytes(b"GRIB\0\0\0\2")
    Path("only").mkdir()
    Path("only/a.pt").write_bytes(Path("a.pt").read_bytes())
    for name, what in {
        "a.pt": "PyTorch pickle",
        "only": "PyTorch pickle",
        "a.pkl": "pickle",
        "a.grb": "GRIB",
    }.items():
        assert what in refused(name)


def test_the_pages_of_a_classic_file_are_let_go(monkeypatch):
    monkeypatch.setattr("runtime.readers.formats.xarray_files.MOST_MAPPED_BYTES", 100_000)
    globe().to_netcdf("classic.nc", engine="scipy")
    data, mapped = read("classic.nc"), []
    for frame in range(6):
        np.testing.assert_array_equal(data[0, frame], as_read(globe().rain)[0, frame])
        mapped.append(str(Path("classic.nc").resolve()) in Path("/proc/self/maps").read_text())
    assert mapped.count(False) == 3


def test_a_variable_keeps_its_own_level_in_an_opened_file():
    data = globe().assign(tas=globe().rain, height=((), 2.0, {"units": "m"}))
    data.tas.attrs["coordinates"] = "height"
    data.to_netcdf("a.nc")
    assert read("a.nc").levels == read(xr.load_dataset("a.nc")).levels == ("", "2 m")
