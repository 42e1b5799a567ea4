"""An array (trajectory, time, 1, x, y) in each form that the reader takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import scipy.io
import xarray
import zarr

DIMS = ("trajectory", "time", "channel", "x", "y")
Shape = tuple[int, ...]


@contextmanager
def empty_npy(path: Path, shape: Shape) -> Iterator[Any]:
    array = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    yield array
    array.flush()


@contextmanager
def empty_hdf5(path: Path, shape: Shape, **options: Any) -> Iterator[Any]:
    with h5py.File(path, "w") as file:
        yield file.create_dataset("u", shape, np.float32, **options)


@contextmanager
def empty_netcdf4(path: Path, shape: Shape) -> Iterator[Any]:
    """With a chunk for each frame, as when time is unlimited."""
    with h5netcdf.File(path, "w") as file:
        file.dimensions = dict(zip(DIMS, shape, strict=True))
        yield file.create_variable("u", DIMS, np.float32, chunks=(1, 1, *shape[2:]))


# What is not written to these takes no room.
SPARSE = {".npy": empty_npy, "HDF5": empty_hdf5, "NetCDF-4": empty_netcdf4}


def _filled(empty: Callable[..., Any], **options: Any) -> Callable[[Path, np.ndarray], None]:
    def save(path: Path, data: np.ndarray) -> None:
        with empty(path, data.shape, **options) as array:
            array[:] = data

    return save


def _netcdf3(path: Path, data: np.ndarray) -> None:
    with scipy.io.netcdf_file(path, "w", version=2) as file:
        for name, length in zip(DIMS, data.shape, strict=True):
            file.createDimension(name, length)
        file.createVariable("u", "f", DIMS)[:] = data


def _climate(path: Path, data: np.ndarray) -> None:
    """With units, dates and a place on the Earth."""
    dims, units = (
        ("time", "lon", "lat"),
        ("hours since 2000-01-01", "degrees_east", "degrees_north"),
    )
    axes = zip(dims, units, (data.shape[1], *data.shape[3:]), strict=True)
    coordinates = {dim: (dim, np.arange(float(n)), {"units": unit}) for dim, unit, n in axes}
    field = ("run", *dims), data[:, :, 0], {"units": "K"}
    xarray.Dataset({"u": field}, coordinates).to_netcdf(path, engine="h5netcdf")


def _matlab73(path: Path, data: np.ndarray) -> None:
    with h5py.File(path, "w", userblock_size=512) as file:
        file["data"] = data.T
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def _zarr(path: Path, data: np.ndarray) -> None:
    chunks = (1, 16, *data.shape[2:])
    zarr.open_group(path, mode="w").create_array(
        "u", data=data, chunks=chunks, dimension_names=DIMS
    )


def _well(path: Path, data: np.ndarray) -> None:
    with h5py.File(path, "w") as file:
        file.create_group("dimensions").attrs["spatial_dims"] = ["x", "y"]
        for name in ("time", "x", "y"):
            file[f"dimensions/{name}"] = np.arange(data.shape[DIMS.index(name)], dtype=np.float32)
        for rank, names in enumerate([["u"], [], []]):
            file.create_group(f"t{rank}_fields").attrs["field_names"] = names
        file["t0_fields/u"] = data[:, :, 0]


def _pdebench(path: Path, data: np.ndarray) -> None:
    with h5py.File(path, "w") as file:
        for row, trajectory in enumerate(data):
            file[f"{row:04}/data"] = np.moveaxis(trajectory, 1, -1)


def _folder(path: Path, data: np.ndarray) -> None:
    path.mkdir()
    for row in range(len(data)):
        np.save(path / f"run_{row}.npy", data[row : row + 1])


# A suffix, and how to save.
FORMS: dict[str, tuple[str, Callable[[Path, np.ndarray], object]]] = {
    ".npy": (".npy", np.save),
    ".npz": (".npz", np.savez),
    ".npz, compressed": (".npz", np.savez_compressed),
    "HDF5": (".h5", _filled(empty_hdf5)),
    "HDF5, compressed": (".h5", _filled(empty_hdf5, compression="gzip", compression_opts=1)),
    "NetCDF-4": (".nc", _filled(empty_netcdf4)),
    "NetCDF-3": (".nc", _netcdf3),
    "NetCDF-4 with coordinates": (".nc", _climate),
    "MATLAB 5": (".mat", lambda path, data: scipy.io.savemat(path, {"data": data})),
    "MATLAB 7.3": (".mat", _matlab73),
    "Zarr": (".zarr", _zarr),
    "The Well": (".hdf5", _well),
    "PDEBench": (".h5", _pdebench),
    "folder of .npy": ("", _folder),
}
