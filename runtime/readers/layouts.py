"""Finds the fields and coordinates among a file's arrays."""

import dataclasses
import itertools
import os
import re
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.readers import coordinates, fields, inference, well
from runtime.readers.coordinates import Coordinate
from runtime.readers.fields import Channel, Field
from runtime.readers.part import Part, Request
from runtime.readers.roles import (
    CHANNEL,
    ROLES,
    TIME,
    TRAJECTORY,
    VERTICAL,
    Order,
    X,
    Y,
    role_of,
    spell,
)
from runtime.readers.store import Store, Variable, natural, plain

PDEBENCH_FLOW = ("density", "pressure", "vx", "vy")


def describe(store: Store, path: Path, request: Request) -> list[Part]:
    """One part for the file, or one for each of its numbered groups."""
    members = store.members()
    if well.recognises(members):
        return [well.describe(store, path, request)]
    groups = _numbered_groups(store, members, request)
    if not groups:
        return [Contents(store, store.names(), "").describe(path, request)]
    others = sorted(set(members) - set(groups))
    shared = [name for member in others for name in _arrays(store, member)]
    first = Contents(store, store.names(groups[0]) + shared, groups[0]).describe(path, request)
    return [first, *(_sibling(store, first, group) for group in groups[1:])]


def _arrays(store: Store, member: str) -> list[str]:
    return store.names(member) if store.is_group(member) else [member]


def _numbered_groups(store: Store, members: list[str], request: Request) -> list[str]:
    """Such as 0000, 0001, ... or run_1, run_2, ...: each a trajectory, or each a frame."""
    numbered = [member for member in members if re.search(r"\d", member)]
    patterns = {re.sub(r"\d+", "0", member) for member in numbered}
    chosen = {word.strip("/").partition("/")[0] for word in request.fields}
    if len(patterns) != 1 or chosen & set(numbered) or not store.is_group(numbered[0]):
        return []
    return sorted(numbered, key=natural)


def _sibling(store: Store, first: Part, group: str) -> Part:
    """There may be thousands, so only their fields and times are looked at."""

    def counterpart(name: str) -> Variable:
        own = name.startswith(f"{first.group}/")
        try:
            return store.variable(group + name.removeprefix(first.group) if own else name)
        except KeyError:
            raise InputError(f"the group {group} has nothing like {name}") from None

    moved = {}
    for field in (channel.field for channel in first.channels):
        if field.variable.name in moved:
            continue
        ours, theirs = counterpart(field.variable.name), field.variable
        if ours.shape != theirs.shape:
            raise InputError(
                f"{ours.name} has shape {ours.shape}, and {theirs.name} has {theirs.shape}"
            )
        moved[theirs.name] = dataclasses.replace(field, variable=ours)
    found = dict(first.coordinates)
    if first.time_name:
        found.pop(TIME)
        if time := _fitted(
            coordinates.load(store, counterpart(first.time_name)), TIME, first.shape
        ):
            found[TIME] = time
    channels = [Channel(moved[c.field.variable.name], c.component) for c in first.channels]
    return dataclasses.replace(first, group=group, channels=channels, coordinates=found)


def _fitted(coordinate: Coordinate, role: str, shape: tuple[int, ...]) -> Coordinate | None:
    """The coordinate in a part's form, unless its shape shows it to be something else."""
    length = shape[ROLES.index(role)]
    rows = np.atleast_2d(np.squeeze(coordinate.values))
    if length == 1:
        rows = rows.reshape(-1, 1)
    if rows.ndim > 2 or len(rows) not in (1, shape[0]) or rows.shape[1] - length not in (0, 1):
        return None
    if role == TIME:
        return Coordinate(rows[:, :length], coordinate.attrs)
    if len(rows) > 1 and not np.ptp(rows[0]):  # a mesh, along its other axis
        return None
    row = rows[0] if rows.shape[1] == length else (rows[0, 1:] + rows[0, :-1]) / 2  # from edges
    return Coordinate(row, coordinate.attrs)


class Contents:
    """The arrays of a file, or of one of its numbered groups."""

    def __init__(self, store: Store, names: list[str], group: str) -> None:
        self.store, self.group = store, group
        self.variables = [store.variable(name) for name in names]

    def describe(self, path: Path, request: Request) -> Part:
        gridded = self._gridded(request)
        layout, convention = self._convention(gridded)
        if layout == "PDEBench":
            places = {name: place for place, name in enumerate(PDEBENCH_FLOW)}
            gridded.sort(key=lambda variable: places.get(variable.base.casefold(), len(places)))
        pool, named = fields.narrow(gridded, request.fields, request.spec)
        main = max(pool, key=lambda variable: (variable.size, len(variable.shape)))
        if not main.size:
            raise InputError(f"{main.name or 'the array'} is empty, with shape {main.shape}")

        def choose(order: Order) -> list[Channel]:
            held = [f for v in pool if (f := self._field(v, main, order, named, layout))]
            return fields.choose(held, request.fields, request.spec)

        if request.axes:
            order, inferred = inference.stated(main, request.axes), ""
        else:
            known = tuple(self._role(main, dim) for dim in main.dims) or ("",) * len(main.shape)
            lengths = {} if X in known else self._lengths(main)
            if len(convention) == len(main.shape) + 1:  # only the scalars are wanted
                convention = tuple(role for role in convention if role != CHANNEL)
            evidence = inference.Evidence(known, lengths, convention, request.spec, choose)
            order = inference.infer(main, evidence)
            inferred = "" if layout else inference.explain(main, order, evidence)
        count, frames, _, x, y = (fields.size(main, order, role) for role in ROLES)
        if request.spec and (x, y) != request.spec.grid:
            raise inference.wrong_grid(main, [order], request.spec)
        channels = choose(order)
        shape = (count, frames, len(channels), x, y)

        dims = {role: dim for role, dim in zip(order, main.dims, strict=False) if role and dim}
        found, sources = {}, {}
        for role in (TIME, X, Y):
            for variable in self._coordinates(main, role, dims.get(role, "")):
                if fitted := _fitted(coordinates.load(self.store, variable), role, shape):
                    found[role], sources[role] = fitted, variable.name
                    break
        used = [channel.field.variable.name for channel in channels]
        unnamed = len(set(used)) == 1 and all(fields.is_placeholder(c.name) for c in channels)
        names = [fields.label(c, number, len(set(used))) for number, c in enumerate(channels)]
        if len(set(names)) < len(names):  # the same name in two groups
            names = [f"{c.field.variable.group}/{n}" for c, n in zip(channels, names, strict=True)]
        return Part(
            path,
            self.group,
            layout,
            shape,
            channels,
            None if unnamed or all(map(fields.is_placeholder, names)) else tuple(names),
            dims,
            found,
            sources.get(TIME, ""),
            left_out=tuple(v.name for v in gridded if v.name not in used and len(v.shape) > 2),
            inferred=inferred,
            predicted=self._is_output(),
        )

    def _is_output(self) -> bool:
        return {"frames", "uncertainty", "trusted"} <= {v.name for v in self.variables}

    def _gridded(self, request: Request) -> list[Variable]:
        """The arrays that could be fields."""
        helpers = {
            name
            for variable in self.variables
            for key in ("bounds", "climatology", "coordinates")
            for name in str(variable.attrs.get(key, "")).split()
        }
        arrays = [v for v in self.variables if len(v.shape) > 1 and v.base not in helpers]
        frames = [v for v in arrays if v.name.casefold() == "frames"]
        others = {v.name.casefold() for v in arrays} - {"frames"}
        if frames and not others & {word.casefold() for word in request.fields}:
            arrays = frames
        numeric = [variable for variable in arrays if variable.dtype.kind in "fiu"]
        largest = max(arrays or self.variables, key=lambda v: v.size, default=None)
        if largest is None:
            raise InputError("it holds no arrays")
        complex_field = largest.dtype.kind in "cV" and not (request.fields and numeric)
        if complex_field or not (numeric or largest.dtype.kind in "fiu"):
            raise InputError(
                f"{largest.name or 'it'} holds {largest.dtype} values, "
                "and frames must be real numbers"
            )
        return numeric or [largest]

    def _convention(self, gridded: list[Variable]) -> tuple[str, Order]:
        """The public data set whose names and ranks these are, and the order of its axes."""
        ranks = {variable.base.casefold(): len(variable.shape) for variable in gridded}
        groups = {variable.group.casefold() for variable in gridded}
        if self.store.format.startswith("MATLAB"):
            return ("FNO", spell("nxyt")) if ranks.get("u") == 4 else ("", ())
        if self.store.format in (".npy", ".npz") and set(ranks.values()) == {5}:
            # Ours, unless there would be many channels on a grid of a few rows.
            *sides, last = gridded[0].shape[2:]
            return "", () if last <= inference.FEW and min(sides) > 2 * inference.FEW else ROLES
        if self.store.format != "HDF5":
            return "", ()
        if self.group.isdecimal() and ranks.get("data") == 4:
            return "PDEBench", spell("txyc")
        if all(ranks.get(name) == 4 for name in PDEBENCH_FLOW):
            return "PDEBench", spell("ntxy")
        if any(v.name.casefold() == "velocity" and v.shape[4:] == (2,) for v in gridded):
            return "PDEBench", spell("ntxyc")
        if groups <= fields.SPLITS and any(ranks.get(name) == 4 for name in ("u", "vx", "vy")):
            return "PDEArena", spell("ntxy")
        return "", ()

    def _nearest(self, main: Variable) -> list[Variable]:
        """All the arrays, those of the field's own group first."""
        return sorted(self.variables, key=lambda v: -len(os.path.commonpath([main.group, v.group])))

    def _role(self, main: Variable, dim: str) -> str:
        attrs = next((v.attrs for v in self._nearest(main) if v.base == dim), None)
        return role_of(dim, attrs) if dim else ""

    def _coordinates(self, main: Variable, role: str, dim: str) -> list[Variable]:
        """The arrays that may be an axis's coordinate, the likeliest first."""
        small = [
            v
            for v in self._nearest(main)
            if v.dtype.kind in "fiumM" and len(v.shape) < min(len(main.shape), 3) and v.size
        ]
        return [v for v in small if dim and v.base == dim] + [
            v
            for v in small
            if role_of(v.base) == role
            and not re.match("n[txyz]$", v.base, re.IGNORECASE)  # a count
            and (not v.dims or dim in v.dims)
        ]

    def _lengths(self, main: Variable) -> dict[str, int]:
        lengths: dict[str, int] = {}
        for role in (TIME, X, Y, VERTICAL):
            for variable in self._coordinates(main, role, ""):
                if variable.size == max(variable.shape, default=0) > 1:
                    lengths.setdefault(role, variable.size)
        return lengths

    def _field(
        self, variable: Variable, main: Variable, order: Order, named: bool, layout: str
    ) -> Field | None:
        """An array as a field, if it lies on the main one's axes. Static ones must be `named`."""
        own = order if variable is main else self._order_beside(variable, main, order)
        if own is None or (TIME in order and TIME not in own and not named):
            return None
        if variable is not main and len(variable.shape) < 3 and role_of(variable.base) in (X, Y):
            return None  # a mesh
        count = fields.size(variable, own, CHANNEL)
        dim = variable.dims[own.index(CHANNEL)] if variable.dims and CHANNEL in own else ""
        labels = self._texts(main, [dim] if dim else ["channel", "channels"] * (CHANNEL in own))
        if layout == "PDEBench" and variable.base.casefold() == "velocity" and count == 2:
            labels = [f"{variable.base}_x", f"{variable.base}_y"]
        elif (
            labels
            and dim
            and variable.dims
            and sum(dim in v.dims for v in self._fields_like(main)) > 1
        ):
            labels = [f"{variable.base}_{label}" for label in labels]
        return fields.make_field(
            variable, own, labels, self._texts(main, ["units", "channel_units"])
        )

    def _fields_like(self, main: Variable) -> list[Variable]:
        """Ours hold `frames` and its companions. Others may hold several vectors."""
        same = [v for v in self.variables if v.dims == main.dims]
        return [main] if main.base.casefold() == "frames" or self._is_output() else same

    def _order_beside(self, variable: Variable, main: Variable, order: Order) -> Order | None:
        options: list[Order]
        if variable.dims and main.dims:
            roles = dict(zip(main.dims, order, strict=True))
            is_channel = {dim: CHANNEL * (role_of(dim) == CHANNEL) for dim in variable.dims}
            options = [tuple(roles.get(dim) or is_channel[dim] for dim in variable.dims)]
        else:
            drops = itertools.product(*[((), (role,)) for role in (TRAJECTORY, TIME, CHANNEL, "")])
            options = [tuple(r for r in order if (r,) not in drop) for drop in drops]
        for own in options:
            if len(own) == len(variable.shape) and {X, Y} <= set(own):
                lengths = zip(own, variable.shape, strict=True)
                if all(
                    r == CHANNEL or n == (fields.size(main, order, r) if r else 1)
                    for r, n in lengths
                ):
                    return own
        return None

    def _texts(self, main: Variable, names: list[str]) -> list[str]:
        """The strings of the nearest array with one of these names."""
        pickled = self.store.format in (".npz", "MATLAB", "MATLAB 7.3")
        for variable in self._nearest(main):
            if variable.base in names and variable.dtype.kind in "SUT" + "O" * (not pickled):
                stored = np.atleast_1d(self.store.read(variable.name))
                if stored.ndim == 2:  # NetCDF-3 has only arrays of characters
                    return [plain(b"".join(row)).strip() for row in stored.tolist()]
                return [str(plain(text)) for text in stored.tolist()]
        return []
