"""What weather services, ocean models and solvers write needs no flags."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

from runtime import read
from tests.support.earth_data import (
    EAST,
    LAT,
    LON,
    NORTH,
    archive,
    as_read,
    assert_reads,
    globe,
    hours,
    model_of,
    refused,
    values,
    wrf,
    xr,
)


@pytest.fixture(autouse=True)
def empty_folder(in_tmp_path):
    Path("set").mkdir()


def test_each_variable_may_have_files_of_its_own():
    rain, wind, heat = globe(), globe(name="wind", units="m/s", seed=1), globe(name="heat", seed=2)
    rain.isel(time=slice(2)).to_netcdf("set/rain_1.nc")
    rain.isel(time=slice(2, None)).to_netcdf("set/rain_2.nc")
    wind.roll(lon=4, roll_coords=True).isel(lat=slice(None, None, -1)).to_netcdf("set/wind.nc")
    heat.to_netcdf("set/heat.nc")
    globe(name="height").isel(time=0, drop=True).to_netcdf("set/orography.nc")
    assert_reads("set", None, as_read(heat.heat, rain.rain, wind.wind))
    assert "orography.nc is not read: it has no time axis." in read("set").notes
    model = model_of(xr.merge([wind, rain]))
    heat.isel(lon=slice(5)).to_netcdf("set/heat.nc")
    assert_reads("set", model, as_read(wind.wind, rain.rain))
    assert "heat.nc" in read("set", model).left_out
    assert "has a grid of" in refused("set")
    wind.assign_coords(time=hours(6, first=6)).to_netcdf("set/wind.nc")
    assert (
        "from 6 to 36 hours since 2001-01-01, but set/rain_1.nc has 1 × 6 frames from 0"
        in refused("set", model)
    )
    wind.assign_coords(lat=wind.lat + 10).to_netcdf("set/wind.nc")
    assert "lies elsewhere" in refused("set", model)


@pytest.mark.parametrize(
    ("lead", "start"),
    [
        ("lead_time", "time"),
        ("step", "time"),
        ("time", "init"),
        ("prediction_timedelta", "init_time"),
    ],
)
def test_lead_time_is_time_and_starts_and_members_are_trajectories(lead, start):
    data = archive(lead, start)
    expected = data.t2m.values.reshape(12, 5, 1, 6, 8).swapaxes(3, 4).astype(np.float32)
    data.assign(copy=data.t2m.transpose(lead, start, ...)).to_netcdf("a.nc")
    assert_reads("a.nc", None, expected[:, :, [0, 0]])
    found = read(data)
    np.testing.assert_array_equal(found[1:11:3, 2:], expected[1:11:3, 2:])
    dates = xr.decode_cf(xr.Dataset({"t": (("a", "b"), found.times.values, found.times.attrs)})).t
    np.testing.assert_array_equal(dates, np.tile(data[start] + data[lead], (3, 1)))
    assert (found.time_step, found.time_units) == (6, "hours")


def test_forecasts_in_files_of_their_own_do_not_carry_each_other_on():
    data = archive("step").isel(number=0)
    for index in range(4):  # each starts where the last ends
        data.isel(time=index).to_netcdf(f"set/{index}.nc")
    np.testing.assert_array_equal(read("set"), read(data))
    np.testing.assert_array_equal(read("set").times.values, read(data).times.values)


@pytest.mark.parametrize("xtime", [True, False])
def test_wrf(xtime):
    (data := wrf(180 * np.arange(6), xtime)).to_netcdf("a.nc")
    assert_reads("a.nc", None, as_read(data.T2, data["T"][:, 0], data["T"][:, 1]))
    model = model_of("a.nc")
    assert model.channels == ("T2", "T_0", "T_1")
    assert "the time step is" in refused(wrf(10 * np.arange(6), xtime), model)
    assert "and the model's time step is" in refused(wrf([0, 10, 20, 900], xtime), model)
    assert "U cannot be read: it lies on another grid" in refused("a.nc", fields="T2,T,U")
    for frame in range(6):
        data.isel(Time=[frame]).to_netcdf(f"set/wrfout_{frame}.nc")
    assert_reads("set", model, read("a.nc")[:])
    moving = data.assign_coords(XLAT=data.XLAT + xr.DataArray(np.arange(6), dims="Time"))
    assert "the grid moves" in refused(moving, model)
    assert read(moving).meaning.place == ()


@pytest.mark.parametrize("dims", [("nlat", "nlon"), ("eta_rho", "xi_rho"), ("j", "i"), ("x", "y")])
def test_x_runs_along_longitude_on_an_ocean_grid(dims):
    lon, lat = np.meshgrid(LON / 9, LAT / 9)
    field, depth = values(6, 2, 6, 8), ("deptht", [0.5, 10], {"units": "m", "positive": "down"})
    coordinates = {
        "glon": (dims, lon + lat / 30, EAST),
        "glat": (dims, lat, NORTH),
        "deptht": depth,
    }
    data = xr.Dataset({"thetao": (("time", "deptht", *dims), field)}, coordinates)
    for stored in (data, data.transpose(..., *dims[::-1])):
        assert_reads(stored, None, as_read(field[:, 0], field[:, 1]))
    assert read(data).channels == ("thetao_0.5", "thetao_10")


def save_dedalus(path, times, buoyancy, velocity):
    """As Dedalus 3.0 does, on a Fourier and a Chebyshev basis."""
    with h5py.File(path, "w") as file:
        z = (1 - np.cos(np.pi * (np.arange(6) + 0.5) / 6)) / 2
        of_time = {"wall_time": times**2, "sim_time": times, "timestep": 0 * times + 0.04}
        for name, stamps in {**of_time, "x_hash_1": LON, "z_hash_2": z}.items():
            file[f"scales/{name}"] = stamps
            file[f"scales/{name}"].make_scale(name.partition("_hash")[0])
        for name, array in {"b": buoyancy, "u": velocity, "b_modes": buoyancy}.items():
            task = file.create_dataset(f"tasks/{name}", data=array)
            task.attrs["grid_space"] = [name != "b_modes"] * 2
            for axis, label, scales in [
                (0, "t", of_time),
                (array.ndim - 2, "x", ["x_hash_1"]),
                (array.ndim - 1, "z", ["z_hash_2"]),
            ]:
                task.dims[axis].label = label
                for scale in scales:
                    task.dims[axis].attach_scale(file[f"scales/{scale}"])


@pytest.mark.parametrize("sets", [(4, 4), (4, 4, 2), (4, 4, 1)])
def test_dedalus(sets):
    count = sum(sets)
    b, u = values(count, 8, 6), values(count, 2, 8, 6, seed=1)
    times = 0.25 * np.arange(count) + np.random.default_rng(0).uniform(-0.02, 0.02, count)
    for number, frames in enumerate(np.split(np.arange(count), np.cumsum(sets)[:-1]), 1):
        save_dedalus(f"set/snapshots_s{number}.h5", times[frames], b[frames], u[frames])
    found = read("set")
    np.testing.assert_array_equal(found, np.concatenate([b[:, None], u], 1)[None])
    assert (found.channels, found.time_step) == (("b", "u_x", "u_z"), pytest.approx(0.25, 0.02))
    assert "spectral coefficients" in found.left_out["tasks/b_modes"]
    assert_reads("set", model_of("set", fields="u_z,b"), found[:][:, :, [2, 0]])
    save_dedalus("gap.h5", np.delete(times, 3), b[1:], u[1:])
    assert "uneven steps" in refused("gap.h5")


def py_pde_field(kind, label):
    grid = {
        "bounds": [[0, 4], [-3, 3]],
        "shape": [8, 6],
        "periodic": [True, False],
        "class": "CartesianGrid",
    }
    return {
        key: json.dumps(value)
        for key, value in {"class": kind, "grid": grid, "label": label}.items()
    }


def test_py_pde():
    """As py-pde 0.59 writes a storage with room to spare, and single states."""
    frames, members = (
        values(6, 3, 8, 6),
        [py_pde_field("ScalarField", "c"), py_pde_field("VectorField", "v")],
    )
    with h5py.File("a.h5", "w") as file:
        file["data"], file["times"] = (
            np.concatenate([frames, 0 * frames]),
            np.r_[0.5 * np.arange(6), [0] * 6],
        )
        collection = {"class": '"FieldCollection"', "fields": json.dumps(members)}
        file.attrs.update(data_length="6", field_attributes=json.dumps(collection))
    for time, frame in enumerate(frames):
        with h5py.File(f"set/{time}.h5", "w") as file:
            for number, array in enumerate([frame[0], frame[1:]]):
                file.create_dataset(f"field_{number}", data=array).attrs.update(members[number])
    for found in map(read, ("a.h5", "set")):
        np.testing.assert_array_equal(found, frames[None])
        assert (found.channels, found.periodic) == (("c", "v_x", "v_y"), (True, False))
        assert found.spacing == (0.5, 1) and found.coordinates["y"].values[0] == -2.5
    assert read("a.h5").time_step == 0.5


def test_a_grid_round_a_pole_has_a_place_and_is_not_turned():
    x, y = np.meshgrid(np.linspace(-1, 1, 8), np.linspace(-1, 1, 8))
    meshes = {"TLON": (np.degrees(np.arctan2(y, x)), EAST), "TLAT": (90 - np.hypot(x, y), NORTH)}
    coordinates = {name: (("nj", "ni"), *mesh) for name, mesh in meshes.items()}
    north = xr.Dataset({"ice": (("time", "nj", "ni"), values(6, 8, 8))}, coordinates)
    assert_reads(north.transpose(), model_of(north), as_read(north.ice))
    assert "lies elsewhere" in refused(north.assign_coords(TLAT=-north.TLAT), model_of(north))


def test_an_upright_section_keeps_its_levels_as_an_axis():
    field = values(6, 5, 8)
    box = xr.DataArray(field[:, :, None], dims=("time", "zC", "yC", "xC"))
    assert_reads(box, None, as_read(field))
    zonal = xr.DataArray(field, dims=("time", "level", "lat"))
    assert_reads(zonal, None, as_read(field).swapaxes(3, 4))
