"""The layouts of solvers and public data sets, each turned into arrays with named axes."""

import itertools
import json
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from runtime.errors import InputError
from runtime.readers.formats.store import Store, Variable, as_list
from runtime.readers.layout import fields, inference
from runtime.readers.layout.roles import (
    CHANNEL,
    ROLES,
    SPACE,
    TIME,
    TRAJECTORY,
    Order,
    order_from_letters,
    usual_role,
)

WELL_GROUPS = ("t0_fields", "t1_fields", "t2_fields")  # scalars, vectors and tensors
PDEBENCH_FLOW = ("density", "pressure", "vx", "vy")
COMPONENTS = ("component", "components")  # names for the axes of a vector, and a tensor's second
PY_PDE_RANKS = {"ScalarField": 0, "VectorField": 1, "Tensor2Field": 2}


@dataclass(frozen=True)
class Layout:
    variables: list[Variable]
    name: str = ""
    roles: dict[str, str] = field(default_factory=dict)  # by dimension
    periodic: dict[str, bool] | None = None  # by dimension
    frames: Variable | None = None  # the axes along which every field is repeated, if it lacks one
    skipped: dict[str, str] = field(default_factory=dict)  # arrays that are no fields, and why


def recognise(store: Store, variables: list[Variable], group: str, as_release_0_3: bool) -> Layout:
    groups = {variable.name.partition("/")[0] for variable in variables}
    if "dimensions" in groups and groups & set(WELL_GROUPS):
        return _well(store, {variable.name: variable for variable in variables})
    if not as_release_0_3 and {"tasks", "scales"} <= groups:
        return _dedalus(variables)
    saved = [v for v in variables if {"class", "grid"} <= v.attrs.keys()]
    if not as_release_0_3 and (saved or "field_attributes" in store.attrs(group)):
        return _py_pde(store, variables, saved, store.attrs(group))
    return Layout(variables)


def _components(name: str, axes: list[str], rank: int) -> tuple[str, ...]:
    suffixes = map("".join, itertools.product(axes, repeat=rank))
    return tuple(f"{name}_{suffix}" if suffix else name for suffix in suffixes)


def _well(store: Store, variables: dict[str, Variable]) -> Layout:
    dims = as_list(store.attrs("dimensions")["spatial_dims"])
    if len(dims) != len(SPACE):
        raise InputError(f"its grid has the axes {', '.join(dims)}, but must be 2-D")
    space = SPACE[::-1] if (*map(usual_role, dims),) == SPACE[::-1] else SPACE
    sizes, found = {}, []
    for dim in (TIME, *dims):
        stored = variables.pop(f"dimensions/{dim}")
        sizes[dim] = stored.shape[-1]
        found.append(replace(stored, dims=(TRAJECTORY, dim)[-len(stored.shape) :]))
    for rank, group in enumerate(WELL_GROUPS):
        members = store.members(group) if store.is_group(group) else []
        for name in as_list(store.attrs(group).get("field_names", members)) if members else ():
            stored = variables.pop(f"{group}/{name}")
            flags = {TRAJECTORY: "sample_varying", TIME: "time_varying"}
            own = [role for role, flag in flags.items() if stored.attrs.get(flag, True)]
            own += [*dims, *COMPONENTS[:rank]]
            lengths = dict(zip(own, stored.shape, strict=False))
            sizes[TRAJECTORY] = max(sizes.get(TRAJECTORY, 1), lengths.get(TRAJECTORY, 1))
            fits = all(n in (1, sizes.get(dim, len(dims))) for dim, n in lengths.items())
            if len(own) != len(stored.shape) or not fits:
                raise InputError(
                    f"{stored.name} has shape {stored.shape}, but its attributes say "
                    f"({', '.join(f'{sizes.get(dim, len(dims))} of {dim}' for dim in own)})"
                )
            found.append(replace(stored, dims=(*own,), labels=_components(name, dims, rank)))
    if TRAJECTORY not in sizes:
        raise InputError("it holds no fields")
    group = "boundary_conditions"
    names = store.members(group) if store.is_group(group) else []
    conditions = [store.attrs(f"{group}/{name}") for name in names]
    wraps = [c for c in conditions if str(c.get("bc_type")).upper() == "PERIODIC"]
    periodic = {dim: any(dim in as_list(c.get("associated_dims")) for c in wraps) for dim in dims}
    axes = (TRAJECTORY, TIME, *dims)
    frames = Variable(found[-1].name, (*map(sizes.__getitem__, axes),), found[-1].dtype, axes)
    skipped = dict.fromkeys(variables, "it is not one of the fields that the file lists")
    roles = dict(zip(dims, space, strict=True)) | dict.fromkeys(COMPONENTS, CHANNEL)
    return Layout(found, "The Well", roles, periodic if conditions else None, frames, skipped)


def _dedalus(variables: list[Variable]) -> Layout:
    """A task's axes are time, then any components, which have no label, and then space."""
    found, skipped = [], {}
    for task in variables:
        if task.group == "scales" and task.base.startswith("k") and len(task.shape) > 1:
            skipped[task.name] = "it holds wavenumbers"
        elif not all(as_list(task.attrs.get("grid_space", True))):
            skipped[task.name] = "it holds spectral coefficients"
        elif task.group == "tasks" and 0 < (rank := task.dims.count("")) <= len(COMPONENTS):
            axes = list(task.dims[1 + rank :])
            if task.shape[1] != len(axes) or "constant" in axes:
                axes = list(map(str, range(task.shape[1])))
            dims = (task.dims[0], *COMPONENTS[:rank], *task.dims[1 + rank :])
            found.append(replace(task, dims=dims, labels=_components(task.base, axes, rank)))
        else:
            found.append(task)
    return Layout(found, "Dedalus", dict.fromkeys(COMPONENTS, CHANNEL), skipped=skipped)


def _py_pde(store: Store, variables: list[Variable], saved: list[Variable], attrs: Any) -> Layout:
    """A storage has one array for all frames and fields, and `to_file` one for each field.

    JSON within JSON gives their kinds, their labels and the grid.
    """
    arrays = {array: [array.attrs] for array in saved}
    found = [variable for variable in variables if variable not in saved]
    if not saved:
        data, times = (next(v for v in found if v.base == name) for name in ("data", "times"))
        count = int(attrs.get("data_length", data.shape[0]))  # any further frames are spare room
        stamps, stored = store.read(times.name)[:count], json.loads(attrs["field_attributes"])
        found = [variable for variable in found if variable not in (data, times)]
        found.append(replace(times, shape=stamps.shape, dims=(TIME,), values=stamps))
        data = replace(data, shape=(len(stamps), *data.shape[1:]), dims=(TIME,))
        arrays = {data: json.loads(stored["fields"]) if "fields" in stored else [stored]}
    grid = json.loads(next(iter(arrays.values()))[0]["grid"])
    if len(shape := grid["shape"]) != len(SPACE):
        raise InputError(f"its grid has shape {tuple(shape)}, but must be 2-D")
    dims, axes, bounds = [*SPACE], [*SPACE], grid.get("bounds", [(0, n) for n in shape])
    if "radius" in grid:  # a cylinder
        dims, axes = ["r", "z"], ["r", "z", "phi"]
        bounds = [[0, *as_list(grid["radius"])][-2:], grid["bounds_z"]]
    numbers = itertools.count()
    for array, members in arrays.items():
        labels = []
        for member in members:
            label, rank = json.loads(member["label"]), PY_PDE_RANKS[json.loads(member["class"])]
            names = zip(_components(label, axes, rank), numbers, strict=False)
            labels += [name if label else f"channel_{number}" for name, number in names]
        own = (*array.dims, *COMPONENTS[: len(array.shape) - len(array.dims) - len(dims)], *dims)
        found.append(replace(array, dims=own, labels=tuple(labels)))
    for dim, length, (low, high) in zip(dims, shape, bounds, strict=True):
        centres = low + (np.arange(length) + 0.5) * (high - low) / length
        found.append(Variable(dim, (length,), centres.dtype, (dim,), values=centres))
    periodic = dict(zip(dims, grid.get("periodic", [False, grid.get("periodic_z")]), strict=True))
    roles = dict(zip(dims, SPACE, strict=True)) | dict.fromkeys(COMPONENTS, CHANNEL)
    return Layout(found, "py-pde", roles, periodic)


def by_shapes(format: str, group: str, gridded: list[Variable]) -> tuple[str, Order]:
    """The public data set whose names and ranks these are, and the order of its unnamed axes."""
    ranks = {variable.base.casefold(): len(variable.shape) for variable in gridded}
    groups = {variable.group.casefold() for variable in gridded}
    if format.startswith("MATLAB"):
        return ("FNO", order_from_letters("nxyt")) if ranks.get("u") == 4 else ("", ())
    if format in (".npy", ".npz") and set(ranks.values()) == {5}:
        # Ours, unless there would be many channels on a grid of a few rows.
        *sides, last = gridded[0].shape[2:]
        return "", () if last <= inference.FEW and min(sides) > 2 * inference.FEW else ROLES
    if format != "HDF5":
        return "", ()
    if group.isdecimal() and ranks.get("data") == 4:
        return "PDEBench", order_from_letters("txyc")
    if all(ranks.get(name) == 4 for name in PDEBENCH_FLOW):
        return "PDEBench", order_from_letters("ntxy")
    if any(v.name.casefold() == "velocity" and v.shape[4:] == (2,) for v in gridded):
        return "PDEBench", order_from_letters("ntxyc")
    if groups <= fields.SPLITS and any(ranks.get(name) == 4 for name in ("u", "vx", "vy")):
        return "PDEArena", order_from_letters("ntxy")
    return "", ()
