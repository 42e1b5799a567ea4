"""One array, saved in all the ways that users save it, reads the same."""

import h5py
import numpy as np
import pytest
import scipy.io

from runtime import read
from tests.support.data_files import DIMS, dataset, draw, put, save_well, spec_for, stored

xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

FLOW = ("density", "pressure", "Vx", "Vy")


def recase(name, rng):
    return [str.upper, str.lower, str][rng.integers(3)](name)


def save_npy(path, array):
    with open(path, "wb") as file:
        np.save(file, array)


def save_matlab73(path, **arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file[name] = np.asarray(array).T
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def save_dataset(labelled, folder, rng, kinds=5):
    kind, path = rng.integers(kinds), folder / recase("data.nc", rng)
    if kind < 3:
        labelled.to_netcdf(path, engine=["scipy", "netcdf4", "h5netcdf"][kind])
    else:
        labelled.to_zarr(path := folder / "data.zarr", zarr_format=int(kind) - 1)
    return path


# Each of these saves a new array in a folder, and returns the path, the array and its names.


def npy(folder, rng):
    data = draw(rng)
    array = np.moveaxis(data, 2, rng.choice([1, 2, 4]))
    save_npy(path := folder / recase("data.npy", rng), stored(array, rng))
    return path, data, None


def npy_with_axes_missing(folder, rng):
    data = draw(rng, *[(1, 1), (1, 3), (5, 1)][rng.integers(3)])
    save_npy(path := folder / "data.npy", np.moveaxis(data, 2, rng.choice([2, 4])).squeeze())
    return path, data, None


def npz(folder, rng):
    data = draw(rng)
    save = [np.savez, np.savez_compressed][rng.integers(2)]
    save(path := folder / "data.npz", t=np.arange(7.0), notes=np.array([{}]), u=stored(data, rng))
    return path, data, None


def npz_of_fields(folder, rng):
    data = draw(rng, channels=2)
    fields = {recase("v", rng): stored(data[:, :, 1], rng), "u": stored(data[:, :, 0], rng)}
    np.savez(path := folder / "data.npz", **fields, mask=np.ones(data.shape[3:]))
    return path, data, ("u", "v")


def hdf5(folder, rng):
    data = draw(rng, channels=3)
    with h5py.File(path := folder / recase("data.h5", rng), "w") as file:
        put(file, "out/flow", np.moveaxis(data[:, :, 1:], 2, -1), rng)
        put(file, f"out/{recase('p', rng)}", data[:, :, 0], rng)
        file["out/again"] = file["out"]
    return path, data, ("p", "flow_0", "flow_1")


def hdf5_with_labels(folder, rng):
    data, order = draw(rng), rng.permutation(5)
    with h5py.File(path := folder / "data.hdf5", "w") as file:
        for dim, axis in zip(put(file, "u", data.transpose(order), rng).dims, order, strict=True):
            dim.label = recase(DIMS[axis], rng)
    return path, data, None


def hdf5_with_links(folder, rng):
    data = draw(rng)
    with h5py.File(folder / "real.h5", "w") as real, h5py.File(folder / "data.h5", "w") as file:
        source = put(real, "u", data, rng)
        if rng.integers(2):
            file["u"] = h5py.ExternalLink("real.h5", "u")
        else:
            layout = h5py.VirtualLayout(data.shape, source.dtype)
            layout[:] = h5py.VirtualSource("real.h5", "u", data.shape)
            file.create_virtual_dataset("u", layout)
    assert folder / "real.h5" in read(folder / "data.h5").paths
    return folder / "data.h5", data, None


def the_well(folder, rng):
    data = draw(rng, channels=8)
    data[:, :, 0] = data[0, 0, 0, :, :1]
    save_well(folder / "part_2.hdf5", data[:2], rng)
    save_well(folder / "part_10.hdf5", data[2:], rng)
    names = ("wall", "density", "velocity_x", "velocity_y", "D_xx", "D_xy", "D_yx", "D_yy")
    found = read(folder)
    assert (found.channels, found.periodic) == (names, (True, False))
    assert (found.time_step, found.spacing) == (0.1, (0.1, 0.1))
    return folder, data, names


def pdebench_groups(folder, rng):
    data = draw(rng)
    with h5py.File(path := folder / "data.h5", "w") as file:
        for number, trajectory in enumerate(data):
            put(file, f"{number:04}/data", np.moveaxis(trajectory, 1, -1), rng)
            for name, axis in {"t": 1, "x": 3, "y": 4}.items():
                file[f"{number:04}/grid/{name}"] = np.linspace(0, 3, data.shape[axis])
    assert read(path).time_step == 0.5
    return path, data, None


def pdebench_flow(folder, rng):
    data = draw(rng, channels=4)
    with h5py.File(path := folder / "data.hdf5", "w") as file:
        for i, name in enumerate(FLOW):
            put(file, recase(name, rng), data[:, :, i], rng)
        file["t-coordinate"] = 0.05 * np.arange(data.shape[1] + 1)
    assert read(path).time_step == 0.05
    return path, data, FLOW


def pdebench_velocity(folder, rng):
    data = draw(rng, channels=2)
    with h5py.File(path := folder / "data.h5", "w") as file:
        put(file, "velocity", np.moveaxis(data, 2, -1), rng)
        put(file, "force", np.moveaxis(data[:, 0], 1, -1), rng)
        file["t"] = np.tile(np.arange(7.0), (5, 1))
    assert read(path).channels == ("velocity_x", "velocity_y")
    return path, data, ("velocity_x", "velocity_y")


def pdearena(folder, rng):
    data, names = draw(rng, channels=3), ("u", "vx", "vy")
    with h5py.File(path := folder / "data.h5", "w") as file:
        group = file.create_group(rng.choice(["train", "valid", "test"]))
        for i, name in enumerate(names):
            put(group, name, data[:, :, i], rng)
        for name, axis in {"t": 1, "x": 3, "y": 4}.items():
            group[name] = np.tile(1.5 * np.arange(data.shape[axis]), (5, 1))
        group["dt"] = group["buo_y"] = np.ones(5)
    assert (read(path).time_step, read(path).spacing) == (1.5, (1.5, 1.5))
    return path, data, names


def fno(folder, rng):
    data, path = draw(rng, channels=1), folder / recase("data.mat", rng)
    arrays = {"a": data[:, 0, 0], "u": np.moveaxis(data[:, :, 0], 1, -1), "t": [np.arange(7.0)]}
    if rng.integers(2):
        save_matlab73(path, **arrays)
    else:
        scipy.io.savemat(path, arrays, appendmat=False, do_compression=bool(rng.integers(2)))
    return path, data, ("vorticity",)


def labelled(folder, rng):
    data, names = draw(rng, rng.choice([1, 5]), 2), ("u", "v")
    found = dataset(data, [recase(name, rng) for name in names])
    found = found.squeeze() if rng.integers(2) else found.expand_dims(height=[2.0])
    found = found.isel(y=slice(None, None, rng.choice([1, -1])))
    if rng.integers(2):
        found = found.rename(x=recase("lon", rng), y=recase("latitude", rng), time="Time")
    for name in found.data_vars:
        found[name] = found[name].transpose(*map(str, rng.permutation(list(found[name].dims))))
        if rng.integers(2):
            packing = {"scale_factor": 0.125, "add_offset": 3.0, "_FillValue": -32767}
            found[name].encoding = {"dtype": "int16", **packing}
    path = save_dataset(found, folder, rng)
    assert (read(path).time_step, read(path).spacing) == (0.1, (0.5, 0.25))
    return path, data, names


def our_output(folder, rng):
    data, names = draw(rng, channels=2), ("u", "θ")
    per_frame = (DIMS[:2], np.ones(data.shape[:2], np.int32))
    arrays = {"frames": (DIMS, data), "spread": (DIMS, -data), "step": per_frame}
    path = save_dataset(xr.Dataset(arrays, {"channel": list(names)}), folder, rng, kinds=4)
    assert read(path).channels == names
    return path, data, names


def plain_zarr(folder, rng):
    data = draw(rng)
    zarr.save_array(path := folder / "data.zarr", data, zarr_format=int(rng.choice([2, 3])))
    return path, data, None


def folder_of_trajectories(folder, rng):
    data = draw(rng)
    for number, name in zip([1, 2, 9, 10, 11], ["run", "Run"] * 3, strict=False):
        row = [1, 2, 9, 10, 11].index(number)
        save_npy(folder / f"{name}{number}.{recase('npy', rng)}", stored(data[row], rng))
    (folder / "README.txt").write_text("notes")
    (folder / "._run1.npy").write_text("macOS")
    return folder, data, None


def folder_of_frames(folder, rng):
    data = draw(rng, 1)
    for time, frame in enumerate(data[0]):
        save_npy(folder / f"step_{50 * time}.npy", frame.squeeze())
    return folder, data, None


def folder_of_periods(folder, rng):
    data, names = draw(rng, 1, 2), ("u", "v")
    for month, span in {1: slice(4), 2: slice(4, 7)}.items():
        piece = dataset(data[:, span], names).squeeze()[list(names[:: 3 - 2 * month])]
        attrs = {"units": f"days since 2000-0{month}-01", "calendar": "360_day"}
        piece["time"] = ("time", 7.5 * np.arange(piece.sizes["time"]), attrs)
        piece.to_netcdf(folder / f"month{month}.nc")
    found = read(folder)
    assert (found.time_step, found.time_units) == (7.5, "days")
    assert found.coordinates["time"].values.tolist() == [7.5 * i for i in range(7)]
    return folder, data, names


# True for those that say enough to be read with no engine to go by.
FORMS = {
    npy: False,
    npy_with_axes_missing: False,
    npz: True,
    npz_of_fields: False,
    hdf5: False,
    hdf5_with_labels: True,
    hdf5_with_links: True,
    the_well: True,
    pdebench_groups: True,
    pdebench_flow: True,
    pdebench_velocity: True,
    pdearena: True,
    fno: True,
    labelled: True,
    our_output: True,
    plain_zarr: True,
    folder_of_trajectories: True,
    folder_of_frames: False,
    folder_of_periods: True,
}


def random_index(length, rng):
    if rng.integers(3) == 0:
        return int(rng.integers(-length, length))
    return slice(*rng.integers(-length - 1, length + 2, 2), rng.choice([1, 1, 2, 3, -1, -2]))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_array_that_was_saved(form, tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.readers.joining.data_set.PIECE_VALUES", 1500)
    for seed in range(10 if form in (labelled, npy, npy_with_axes_missing) else 4):
        rng = np.random.default_rng([seed, len(form.__name__)])
        (folder := tmp_path / str(seed)).mkdir()
        path, data, names = form(folder, rng)
        if FORMS[form]:
            np.testing.assert_array_equal(read(path)[:], data, strict=True)
        if names:  # an engine may have them in any order
            order = rng.permutation(len(names))
            data, names = data[:, :, order], [names[i] for i in order]
        found = read(path, spec_for(data, names))
        assert (found.shape, len(found)) == (data.shape, len(data))
        np.testing.assert_array_equal(found[:], data, strict=True)
        for _ in range(4):
            index = tuple(random_index(length, rng) for length in data.shape[:2])
            assert found[index].flags.c_contiguous
            np.testing.assert_array_equal(found[index], data[index], strict=True)
        view = found.view(slice(-2, None), slice(1, None, 2)).view(time=slice(1, 3))
        np.testing.assert_array_equal(view, data[-2:, 1::2][:, 1:3], strict=True)
