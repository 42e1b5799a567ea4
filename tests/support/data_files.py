"""Random arrays, and ways in which users save them."""

import h5py
import numpy as np
import pytest

from runtime import Spec

xr = pytest.importorskip("xarray")

DIMS = ("trajectory", "time", "channel", "x", "y")
DTYPES = ["<f2", "<f4", ">f4", "<f8", ">f8"]


def spec_for(data, names=None, **known):
    count = data.shape[2]
    names = names or tuple(f"channel_{i}" for i in range(count))
    return Spec(data.shape[3:], tuple(names), 2, 3, (0.0,) * count, (1.0,) * count, **known)


def draw(rng, trajectories=None, channels=None):
    """Eighths, which every precision holds. No two axes have one length."""
    shape = (
        trajectories or 5,
        7,
        channels or rng.integers(1, 4),
        *rng.permutation([9, 10, 12])[:2],
    )
    return (rng.integers(-999, 999, shape) / 8).astype(np.float32)


def stored(array, rng):
    return np.asarray(array, rng.choice(DTYPES), order=rng.choice(["C", "F"]))


def put(group, name, array, rng):
    compression = [None, "gzip", "lzf"][rng.integers(3)]
    return group.create_dataset(name, data=stored(array, rng), compression=compression)


def dataset(data, names, step=0.1):
    """A variable for each channel."""
    coordinates = {
        "time": (3 + step * np.arange(data.shape[1])).astype(np.float32),
        "x": 0.5 * np.arange(data.shape[3]),
        "y": 0.25 * np.arange(data.shape[4]),
    }
    fields = {name: (DIMS[:2] + DIMS[3:], data[:, :, i]) for i, name in enumerate(names)}
    return xr.Dataset(fields, coordinates)


def save_well(path, data, rng):
    """Channels: a static scalar, a scalar, a vector and a tensor."""
    count, frames, _, x, y = data.shape
    last = np.moveaxis(data, 2, -1)
    with h5py.File(path, "w") as file:
        file.create_group("dimensions").attrs["spatial_dims"] = ["x", "y"]
        for name, length in {"time": frames, "x": x, "y": y}.items():
            file[f"dimensions/{name}"] = np.float32(0.1) * np.arange(length, dtype=np.float32)
        for name, kind in {"x": "periodic", "y": "OPEN"}.items():
            attrs = file.create_group(f"boundary_conditions/{name}_{kind}").attrs
            attrs.update(associated_dims=[name], bc_type=kind)
        for name, array, varies in [
            ("t0_fields/wall", last[0, 0, :, :1, 0], False),
            ("t0_fields/density", last[..., 1], True),
            ("t1_fields/velocity", last[..., 2:4], True),
            ("t2_fields/D", last[..., 4:].reshape(count, frames, x, y, 2, 2), True),
        ]:
            flags = {"sample_varying": varies, "time_varying": varies}
            put(file, name, array, rng).attrs.update(flags, dim_varying=[True, varies])
        for rank, names in enumerate([["wall", "density"], ["velocity"], ["D"]]):
            file[f"t{rank}_fields"].attrs["field_names"] = names


def labelled(start, dims=("time", "lon", "lat"), names="ab", units=("K", "m s-1"), **coordinates):
    fields = {
        name: (("run", *dims), start[:, :, channel], {"units": units[channel]})
        for channel, name in enumerate(names)
    }
    return xr.Dataset(fields, coordinates)
