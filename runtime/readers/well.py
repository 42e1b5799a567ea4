"""The Well's HDF5 layout, which says in attributes what every axis is."""

import itertools
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.readers import coordinates, fields, inference
from runtime.readers.part import Part, Request
from runtime.readers.roles import CHANNEL, ROLES, TIME, TRAJECTORY, Order, X, Y, role_of
from runtime.readers.store import Store, listed

GROUPS = ("t0_fields", "t1_fields", "t2_fields")  # scalars, vectors and tensors


def recognises(members: list[str]) -> bool:
    return "dimensions" in members and any(group in members for group in GROUPS)


def describe(store: Store, path: Path, request: Request) -> Part:
    if request.axes:
        raise InputError("The Well's files name their own axes; leave out --axes")
    dims = listed(store.attrs("dimensions")["spatial_dims"])
    if len(dims) != 2:
        raise InputError(f"its grid has the axes {', '.join(dims)}, and must be 2-D")
    space = (Y, X) if [role_of(dim) for dim in dims] == [Y, X] else (X, Y)
    dimensions = {TIME: "time", **dict(zip(space, dims, strict=True))}
    found = {}
    for role, dim in dimensions.items():
        coordinate = coordinates.load(store, store.variable(f"dimensions/{dim}"))
        rows = coordinates.Coordinate(np.atleast_2d(coordinate.values), coordinate.attrs)
        found[role] = rows if role == TIME else rows[0]

    held = _fields(store, dims, space)
    channels = fields.choose(held, request.fields, request.spec)
    sizes = {role: coordinate.values.shape[-1] for role, coordinate in found.items()}
    sizes[TRAJECTORY] = max(field.size(TRAJECTORY) for field in held)
    for field, (role, length) in itertools.product(held, sizes.items()):
        if field.size(role) not in (1, length):
            raise InputError(
                f"{field.variable.name} has shape {field.variable.shape}, and {role} has {length}"
            )
    count, frames, _, x, y = (sizes.get(role, 0) for role in ROLES)
    if request.spec and (x, y) != request.spec.grid:
        raise inference.wrong_grid(channels[0].field.variable, [], request.spec)
    used = {channel.field.variable.name for channel in channels}
    return Part(
        path,
        "",
        "The Well",
        (count, frames, len(channels), x, y),
        channels,
        tuple(channel.name for channel in channels),
        dimensions,
        found,
        periodic=_periodic(store, dimensions[X], dimensions[Y]),
        left_out=tuple(f.variable.name for f in held if f.variable.name not in used),
    )


def _fields(store: Store, dims: list[str], space: Order) -> list[fields.Field]:
    found = []
    for rank, group in enumerate(GROUPS):
        if group not in store.members():
            continue
        for name in listed(store.attrs(group).get("field_names", store.members(group))):
            variable = store.variable(f"{group}/{name}")
            flags = {TRAJECTORY: "sample_varying", TIME: "time_varying"}
            leading = [role for role, flag in flags.items() if variable.attrs.get(flag, True)]
            order = (*leading, *space, *[CHANNEL] * rank)
            if (
                len(order) != len(variable.shape)
                or variable.shape[len(order) - rank :] != (2,) * rank
            ):
                raise InputError(
                    f"{variable.name} has shape {variable.shape}, and its attributes say "
                    f"({', '.join(order)})"
                )
            suffixes = ("".join(axes) for axes in itertools.product(dims, repeat=rank))
            names = [f"{name}_{suffix}" if suffix else name for suffix in suffixes]
            found.append(fields.make_field(variable, order, names))
    if not found:
        raise InputError("it holds no fields")
    return found


def _periodic(store: Store, x: str, y: str) -> tuple[bool, bool] | None:
    group = "boundary_conditions"
    if group not in store.members():
        return None
    conditions = [store.attrs(f"{group}/{name}") for name in store.members(group)]
    periodic = [
        dim
        for attrs in conditions
        if str(attrs.get("bc_type")).upper() == "PERIODIC"
        for dim in listed(attrs.get("associated_dims", []))
    ]
    return (x in periodic, y in periodic) if conditions else None
