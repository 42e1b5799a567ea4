""".h5 and .nc files. Both are NetCDF-4, which is HDF5 with named dimensions."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import h5netcdf
import h5py
import numpy as np

from runtime.readers.formats import HDF5_SIGNATURE
from runtime.readers.hdf5_files import BOOKKEEPING
from runtime.readers.roles import CHANNEL, ROLES, TIME, TRAJECTORY, X, Y, role_of
from runtime.writers.contents import BLOCK_VALUES, OF_ENSEMBLES, OF_ROLLOUTS, Array, Contents
from runtime.writers.labels import Labels

START, START_INDEX, MEMBER, UNITS = "start", "start_index", "member", "channel_units"
OURS = {*ROLES, *OF_ROLLOUTS, *OF_ENSEMBLES, START, START_INDEX, MEMBER, UNITS}
AXES = {TIME: "T", X: "X", Y: "Y"}
NAME = re.compile(r"[^\W_][^/\x00-\x1f\x7f\ud800-\udfff]{0,60}(?<! )")  # NetCDF takes these


class NetCdf:
    needs_checksums = False

    def create(self, path: Path, contents: Contents, labels: Labels) -> Mapping[str, int]:
        # First, since HDF5 does not fail cleanly where files may not be so large.
        os.truncate(path, sum(array.nbytes for array in contents.arrays.values()))
        with h5netcdf.File(path, "w") as file:
            file.attrs.update(_attributes(labels.run))
            dims = _add_coordinates(file, contents, labels)
            for name, array in contents.arrays.items():
                rows = START if name in OF_ENSEMBLES else TRAJECTORY
                _add_array(file, name, array, (rows, *dims)[: len(array.shape)], labels)
        with h5py.File(path) as file:
            offsets = {name: file[name].id.get_offset() for name in contents.arrays}
        with path.open("r+b") as file:
            file.write(bytes(len(HDF5_SIGNATURE)))
        return offsets

    def seal(self, file: BinaryIO, contents: object, offsets: object, checksums: object) -> None:
        file.write(HDF5_SIGNATURE)


def _add_coordinates(file: Any, contents: Contents, labels: Labels) -> list[str]:
    """Returns the dimensions that follow the trajectory."""
    file.dimensions[TRAJECTORY] = contents.rows
    _add_series(file, TRAJECTORY, TRAJECTORY, lambda rows: rows)
    if (members := contents.members) > 1:
        file.dimensions[START] = contents.starts
        _add_series(file, START, START, lambda starts: starts)
        _add_series(file, START_INDEX, TRAJECTORY, lambda rows: rows // members)
        _add_series(file, MEMBER, TRAJECTORY, lambda rows: rows % members)

    series: dict[str, Any] = {TIME: (labels.clock.at, labels.clock.attrs)}
    series |= {role: (found.values.take, found.attrs) for role, found in labels.grid.items()}
    dims: list[str] = []
    for role, length in zip(ROLES[1:], (contents.frames, *contents.frame_shape), strict=True):
        values, attrs = series.get(role, (None, {}))
        name = labels.dimensions.get(role, role)
        # The input's name stays, unless it would be taken for another axis or array.
        taken = name in dims or name in OURS - {role} or role_of(name, attrs) not in (role, "")
        if taken or not NAME.fullmatch(name):
            name, attrs = role, {"long_name": name, **attrs}
        dims.append(name)
        file.dimensions[name] = length
        if values:
            _add_series(file, name, name, values, {**attrs, "axis": AXES[role]})

    for name, texts in {CHANNEL: labels.channels, UNITS: labels.units}.items():
        if any(texts):
            stored = np.array([_value(text) for text in texts], object)
            file.create_variable(name, (CHANNEL,), h5py.string_dtype(), data=stored)
    return dims


def _add_series(
    file: Any,
    name: str,
    dim: str,
    values: Callable[[np.ndarray], np.ndarray],
    attrs: Mapping[str, Any] | None = None,
) -> None:
    """A coordinate, from its values at given indices."""
    dtype, length = values(np.arange(1)).dtype, file.dimensions[dim].size
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):  # which NetCDF lacks
        dtype = np.dtype(np.float64)
    variable = file.create_variable(name, (dim,), dtype)
    variable.attrs.update(_attributes(attrs or {}))
    for first in range(0, length, BLOCK_VALUES):
        end = min(first + BLOCK_VALUES, length)
        variable[first:end] = values(np.arange(first, end))


def _add_array(file: Any, name: str, array: Array, dims: tuple[str, ...], labels: Labels) -> None:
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
    beside = {START_INDEX: TRAJECTORY, MEMBER: TRAJECTORY, UNITS: CHANNEL}
    if names := [other for other, dim in beside.items() if other in file.variables and dim in dims]:
        attrs["coordinates"] = " ".join(names)
    file.create_variable(name, dims, dtype, dcpl=layout).attrs.update(_attributes(attrs))


def _attributes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _value(value)
        for key, value in attrs.items()
        if value is not None and NAME.fullmatch(key) and not key.startswith(BOOKKEEPING)
    }


def _value(value: str | float) -> Any:
    if isinstance(value, str):  # HDF5's text is UTF-8, and ends at a zero
        return value.encode(errors="backslashreplace").decode().replace("\0", r"\x00")
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else str(value)
    return value
