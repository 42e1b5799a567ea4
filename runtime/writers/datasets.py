"""A result as an xarray Dataset: what a NetCDF output holds, with a variable for each field."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from runtime.readers.layout.roles import CHANNEL
from runtime.writers.axes import DATES, LEVELS, Axes
from runtime.writers.contents import Contents
from runtime.writers.labels import Labels


def to_dataset(arrays: Mapping[str, np.ndarray], labels: Labels) -> xr.Dataset:
    """`arrays` are those of an output, by their names in it. The frames are not copied."""
    frames = arrays["frames"]
    contents = Contents(len(frames), 1, frames.shape[1], frames.shape[2:])
    axes, coordinates = Axes(contents, labels), {}
    for name, dims, at, attrs in axes.coordinates:
        if CHANNEL not in dims:
            stored = xr.Variable(dims, at(*(np.arange(axes.sizes[dim]) for dim in dims)), attrs)
            coordinates[name] = _dated(name, stored) if name == DATES or dims == (name,) else stored
    dims = tuple(dim for dim in axes.names.values() if dim != CHANNEL)
    variables = {
        name: (dims[:2], arrays[name], {"long_name": array.long_name})
        for name, array in contents.arrays.items()
        if name != "frames"
    }
    fields: dict[str, xr.Variable] = {}
    for index, name in enumerate(labels.channels):
        attrs = {"units": labels.units[index], LEVELS: labels.levels[index]}
        attrs["grid_mapping"] = axes.links(dims).get("grid_mapping", "")
        while name in {*variables, *fields, *coordinates, *dims}:
            name, attrs["long_name"] = f"{name}_field", labels.channels[index]
        fields[name] = xr.Variable(dims, frames[:, :, index], {k: v for k, v in attrs.items() if v})
    run = {key: value for key, value in labels.run.items() if value is not None}
    run |= {key: int(value) for key, value in run.items() if isinstance(value, bool)}  # as NetCDF
    return xr.Dataset(fields | variables, coordinates, run)


def _dated(name: str, stored: xr.Variable) -> xr.Variable:
    try:
        return xr.coders.CFDatetimeCoder().decode(stored, name).load()
    except ValueError:  # such as "months since", which xarray opens only as numbers
        return stored
