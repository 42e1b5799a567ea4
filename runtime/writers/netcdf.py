""".h5 and .nc files. Both are NetCDF-4, which is HDF5 with named dimensions."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import h5netcdf
import h5py
import numpy as np

from runtime.readers.formats import HDF5_SIGNATURE
from runtime.readers.formats.hdf5_files import BOOKKEEPING
from runtime.readers.layout.roles import CHANNEL, TRAJECTORY
from runtime.writers import model_change
from runtime.writers.axes import NAME, START, Axes, Series
from runtime.writers.contents import BLOCK_VALUES, OF_ENSEMBLES, Array, Contents
from runtime.writers.labels import Labels


class NetCdf:
    def create(self, path: Path, contents: Contents, labels: Labels) -> Mapping[str, int]:
        # First, since HDF5 does not fail cleanly where files may not be so large.
        os.truncate(path, sum(array.nbytes for array in contents.arrays.values()))
        with h5netcdf.File(path, "w") as file:
            file.attrs.update(_attributes(labels.run))
            axes = Axes(contents, labels)
            file.dimensions = axes.sizes
            for series in axes.coordinates:
                _add_series(file, series, [axes.sizes[dim] for dim in series.dims])
            for name, array in contents.arrays.items():
                rows = START if name in OF_ENSEMBLES else TRAJECTORY
                dims = (rows, *list(axes.names.values())[1 : len(array.shape)])
                _add_array(file, name, array, dims, labels).attrs.update(axes.links(dims))
        with h5py.File(path) as file:
            offsets = {name: file[name].id.get_offset() for name in contents.arrays}
        with path.open("r+b") as file:
            file.write(bytes(len(HDF5_SIGNATURE)))
        return offsets

    def seal(self, file: BinaryIO, contents: object, offsets: object, run: object) -> None:
        file.write(HDF5_SIGNATURE)

    def recorded_run(self, path: Path) -> Mapping[str, Any] | None:
        try:
            with h5netcdf.File(path, "r") as file:
                found = {key: np.asarray(value).tolist() for key, value in file.attrs.items()}
            return found | {"input": found["input_sha256"], "engine": found["engine_sha256"]}
        except (OSError, KeyError):
            return None

    def add_model_change(self, path: Path, change: model_change.ModelChange, output: Path) -> None:
        with h5netcdf.File(path, "r+") as file:
            file.attrs.update(_attributes(change.attributes))
            added = file.create_variable(model_change.NAME, (TRAJECTORY,), data=change.first_frames)
            added.attrs["long_name"] = model_change.MEANING


def _add_series(file: Any, series: Series, shape: list[int]) -> None:
    dtype = np.asarray(series.at(*(np.arange(1) for _ in shape))).dtype
    if dtype.kind == "O":
        texts = np.array([_value(text) for text in series.at(np.arange(shape[0]))], object)
        file.create_variable(series.name, series.dims, h5py.string_dtype(), data=texts)
        return
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):  # which NetCDF lacks
        dtype = np.dtype(np.float64)
    variable = file.create_variable(series.name, series.dims, dtype)
    variable.attrs.update(_attributes(series.attrs))
    size = max(BLOCK_VALUES // math.prod(shape[1:]), 1)
    for first in range(0, shape[0], size) if shape else ():
        end = min(first + size, shape[0])
        variable[first:end] = series.at(np.arange(first, end), *map(np.arange, shape[1:]))


def _add_array(file: Any, name: str, array: Array, dims: tuple[str, ...], labels: Labels) -> Any:
    """In one piece, with its place in the file fixed and nothing written there."""
    layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    layout.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    attrs, dtype = {"long_name": array.long_name}, array.dtype
    if dtype.kind == "b":  # NetCDF has no such type, and this is xarray's way
        attrs["dtype"], dtype = "bool", np.dtype(np.int8)
    shared, *others = set(labels.units)
    if CHANNEL in dims and shared and not others and " since " not in shared:  # or read as dates
        attrs["units"] = shared
    variable = file.create_variable(name, dims, dtype, dcpl=layout)
    variable.attrs.update(_attributes(attrs))
    return variable


def _attributes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _value(value)
        for key, value in attrs.items()
        if value is not None and NAME.fullmatch(key) and not key.startswith(BOOKKEEPING)
    }


def _value(value: Any) -> Any:
    if isinstance(value, str):  # HDF5's text is UTF-8, and ends at a zero
        return value.encode(errors="backslashreplace").decode().replace("\0", r"\x00")
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else str(value)
    return value
