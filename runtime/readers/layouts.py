"""Finds the fields and coordinates among a file's arrays, and says why the rest are neither."""

import itertools
import math
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from runtime.errors import InputError
from runtime.readers import conventions, coordinates, fields, inference, place
from runtime.readers.coordinates import Step
from runtime.readers.dimensions import Dimensions, fitted
from runtime.readers.fields import Field, size
from runtime.readers.matching import learnt_step
from runtime.readers.part import Part, Request
from runtime.readers.roles import (
    CHANNEL,
    EARTH,
    LEAD,
    SPACE,
    TIME,
    TRAJECTORY,
    VERTICAL,
    Order,
    X,
    on_earth,
    usual_role,
)
from runtime.readers.store import Store, Variable, natural

HELPERS = {
    "bounds": "it holds the bounds of {}",
    "climatology": "it holds the bounds of {}",
    "coordinates": "it is a coordinate of {} that is not needed",
}


def describe(store: Store, path: Path, request: Request) -> list[Part]:
    """One part for the file, or one for each of its numbered groups."""
    members = store.members()
    groups = _numbered_groups(store, members, request)
    if not groups:
        return [Contents(store, store.names(), "", request).describe(path)]
    others = sorted(set(members) - set(groups))
    shared = [n for m in others for n in (store.names(m) if store.is_group(m) else [m])]
    first = Contents(store, store.names(groups[0]) + shared, groups[0], request).describe(path)
    return [first, *(_sibling(store, first, group) for group in groups[1:])]


def is_output(store: Store) -> bool:
    return {"uncertainty", "step", "trusted"} <= set(store.members())


def _numbered_groups(store: Store, members: list[str], request: Request) -> list[str]:
    """Such as 0000, 0001, ... or run_1, run_2, ...: each a trajectory, or each a frame."""
    numbered = [m for m in members if re.search(r"\d", m) and m not in conventions.WELL_GROUPS]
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

    moved, time = [], first.time
    for field in first.fields:
        ours, theirs = counterpart(field.variable.name), field.variable
        if ours.shape != theirs.shape:
            raise InputError(
                f"{ours.name} has shape {ours.shape}, and {theirs.name} has {theirs.shape}"
            )
        stated = (ours.text("units"),) * len(field.units) if ours.text("units") else field.units
        moved.append(replace(field, variable=ours, units=stated))
    if time:
        time = fitted(coordinates.load(store, counterpart(time.name)), TIME, *first.lengths[::-1])
    return replace(first, group=group, fields=moved, time=time)


class Contents:
    """The arrays of a file, or of one of its numbered groups."""

    def __init__(self, store: Store, names: list[str], group: str, request: Request) -> None:
        self.store, self.group, self.request = store, group, request
        variables = [store.variable(name) for name in names]
        self.layout = conventions.recognise(store, variables, group, request.by_names)
        self.variables, self.left_out = self.layout.variables, dict(self.layout.skipped)
        self.predicted = is_output(store)
        words = request.fields or fields.engine_names(request.spec)
        self.asked = [hit for word in words for hit in fields.mentioned(self.variables, word)]

        gridded = self._gridded()
        self.name, self.convention = self.layout.name, Order()
        if not self.name:
            self.name, self.convention = conventions.by_shapes(store.format, group, gridded)
        if self.name == "PDEBench":
            places = {name: index for index, name in enumerate(conventions.PDEBENCH_FLOW)}
            gridded.sort(key=lambda variable: places.get(variable.base.casefold(), len(places)))
        self.pool = fields.narrow(gridded, words)
        unasked = f"{'--fields' if request.fields else 'the engine'} does not name it"
        self.left_out |= {v.name: unasked for v in gridded if v not in self.pool}
        # Of several grids, as where winds are staggered, that with the most values.
        weights = Counter[tuple[str, ...]]()
        for variable in () if request.by_names else self.pool:
            weights[variable.dims[-2:]] += variable.size * bool(variable.dims)
        self.main = self.layout.frames or max(
            self.pool, key=lambda v: (max(weights[v.dims[-2:]], v.size), v.size, len(v.shape))
        )
        if not self.main.size:
            name = self.main.name or "the array"
            raise InputError(f"{name} is empty, with shape {self.main.shape}")
        self.axes = Dimensions(store, self.layout, self.main, request.by_names)
        self.usual = Dimensions(store, self.layout, self.main, by_names=True)

    def describe(self, path: Path) -> Part:
        main, axes, request = self.main, self.axes, self.request
        order, note = self._order()
        count, frames, *shape = (size(main, order, role) for role in (TRAJECTORY, TIME, *SPACE))
        dims = {role: dim for role, dim in zip(order, main.dims, strict=False) if role and dim}
        found = {
            role: axes.coordinate(role, order, count, size(main, order, role))
            for role in (TIME, *SPACE)
        }
        time = found.pop(TIME)
        space = tuple(dims.get(role, "") for role in SPACE)
        own = {role: axis for role, axis in found.items() if axis}
        others = [v for v in axes.grid_coordinates if set(v.dims) & set(space) - {""}]
        others = [v for v in others if v.name not in axes.used] + axes.listed(main, "grid_mapping")[
            :1
        ]
        may_flip = [*SPACE, *EARTH]
        if request.keeps_axes:
            may_flip = [
                r for r in own if self.usual.coordinate(r, order, count, len(own[r].values))
            ]
        grid = place.Grid(tuple(shape), space, own, others)
        grid = place.survey(self.store, grid, may_flip, request.origin)

        held = self._fields(order)
        used = axes.used | {v.name for v in (*others, *(field.variable for field in held))}
        reasons = dict.fromkeys((v.name for v in self.variables), "it does not lie on the grid")
        reasons |= self.left_out
        periodic = self.layout.periodic and tuple(self.layout.periodic[dim] for dim in space)
        return Part(
            path,
            self.group,
            self.name,
            main,
            () if {*SPACE} & {*axes.known} and not request.axes else order,
            (count, frames),
            held,
            dims,
            time,
            grid,
            {name: reason for name, reason in reasons.items() if name not in used},
            frozenset(v.name for v in self.pool if len(v.shape) > 1 and not self.predicted),
            periodic or None,
            (note,) * bool(note),
            self.predicted,
            TIME in dims and axes.role(dims[TIME]) == LEAD,
        )

    def _order(self) -> tuple[Order, str]:
        """Which axis is which, and a note if the user may have meant another order."""
        main, request = self.main, self.request
        if request.axes and self.layout.frames:
            raise InputError("The Well's files name their own axes; leave out --axes")
        if request.axes:
            return inference.stated(main, request.axes), ""
        evidence = self._evidence(self.axes)
        if request.spec and request.keeps_axes and self.usual.known != evidence.known:
            learnt = self._as_learnt()
            if learnt and any(
                k and k != r for k, r in zip(evidence.known, learnt, strict=True) if r
            ):
                return learnt, (
                    f"The model does not record what its data meant, so ({', '.join(main.dims)}) "
                    f"are read as release 0.3 trained on them: as ({', '.join(learnt)})."
                )
        order = inference.infer(main, evidence)
        return order, "" if self.name else inference.explain(main, order, evidence)

    def _as_learnt(self) -> Order:
        """The order that usual names give, if the model may have been trained on it."""
        main, spec = self.main, self.request.spec
        assert spec is not None
        try:
            order = inference.infer(main, self._evidence(self.usual))
        except InputError:
            return ()
        count, frames, channels, *grid = (
            size(main, order, r) for r in (TRAJECTORY, TIME, CHANNEL, *SPACE)
        )
        if LEAD in map(self.axes.role, main.dims) and channels == 1:  # its starts were the frames
            time = self.usual.coordinate(TIME, order, count, frames)
            step = time and coordinates.step_of(time, TIME)
            if not isinstance(step, Step) or step.differs(learnt_step(spec) or Step(0)):
                return ()
        return order if tuple(grid) == spec.grid and len(spec.channels) % channels == 0 else ()

    def _evidence(self, axes: Dimensions) -> inference.Evidence:
        known, lengths, convention = axes.known, dict[str, int](), self.convention
        for role in () if X in known else (TIME, *SPACE, VERTICAL):
            for variable in axes.candidates(role, ""):
                if variable.size == max(variable.shape, default=0) > 1:
                    lengths.setdefault(role, variable.size)
        if len(convention) == len(self.main.shape) + 1:  # only the scalars are wanted
            convention = tuple(role for role in convention if role != CHANNEL)

        def check(order: Order) -> None:
            fields.choose(self._fields(order), self.request.fields, self.request.spec, {})

        return inference.Evidence(known, lengths, convention, self.request.spec, check)

    def _gridded(self) -> list[Variable]:
        """The arrays that could be fields."""
        helpers = {
            name: reason.format(variable.name)
            for variable in reversed(self.variables)
            for key, reason in HELPERS.items()
            for name in variable.text(key).split()
        }
        scales = {
            name for variable in self.variables for names in variable.scales for name in names
        }
        for v in (v for v in self.variables if v.name not in self.left_out):
            mesh = v.dims and v not in self.asked and on_earth(v.base, v.attrs)
            if v.base in helpers or v.name in scales or (mesh and not self.request.by_names):
                self.left_out[v.name] = helpers.get(v.base, "it is a coordinate that is not needed")
        arrays = [v for v in self.variables if len(v.shape) > 1 and v.name not in self.left_out]
        frames = [v for v in arrays if v.name.casefold() == "frames"]
        others = {v.name.casefold() for v in arrays} - {"frames"}
        if frames and not others & {word.casefold() for word in self.request.fields}:
            self.left_out |= {
                v.name: "only frames is read, unless --fields names another" for v in arrays
            }
            arrays = frames
        numeric = [variable for variable in arrays if variable.dtype.kind in "fiu"]
        self.left_out |= {
            v.name: f"it holds {'text' if v.dtype.kind in 'SUOT' else v.dtype.name}"
            for v in arrays
            if v not in numeric
        }
        largest = max(arrays or self.variables, key=lambda v: v.size, default=None)
        if largest is None:
            raise InputError("it holds no arrays")
        complex_field = largest.dtype.kind in "cV" and not (self.request.fields and numeric)
        if complex_field or not (numeric or largest.dtype.kind in "fiu"):
            raise InputError(
                f"{largest.name or 'it'} holds {largest.dtype} values, "
                "and frames must be real numbers"
            )
        return numeric or [largest]

    def _fields(self, order: Order) -> list[Field]:
        """The arrays that lie on the main one's axes. A static one must have been asked for."""
        main, found = self.main, []
        for variable in self.pool:
            own = order if variable is main else self._order_beside(variable, order)
            mesh = (
                variable is not main
                and len(variable.shape) < 3
                and usual_role(variable.base) in SPACE
            )
            if own is None or mesh:
                ours, theirs = (", ".join(map(str, v.dims or v.shape)) for v in (variable, main))
                what = "another grid" if len(variable.shape) > 2 else "other axes"
                reason = f"it lies on {what}, ({ours}), and {main.name} on ({theirs})"
                self.left_out[variable.name] = reason
            elif (
                TIME in order
                and TIME not in own
                and not (variable in self.asked or self.layout.frames)
            ):
                self.left_out[variable.name] = (
                    "it has no time axis, and is read only if it is named"
                )
            else:
                found.append(self._field(variable, own, order))
        return found

    def _field(self, variable: Variable, own: Order, order: Order) -> Field:
        axes, count = self.axes, size(variable, own, CHANNEL)
        if count > fields.MOST_CHANNELS:
            limit = fields.MOST_CHANNELS
            raise InputError(f"it has {count} channels, and the limit is {limit}; check --axes")
        base = "" if fields.is_placeholder(variable.base) else variable.base
        names, levels = [base], axes.levels(variable) or [variable.text("channel_level")]
        for index in (index for index, role in enumerate(own) if role == CHANNEL):
            dim, length = (variable.dims or ("",) * len(own))[index], variable.shape[index]
            labels = axes.texts(*([dim] if dim else ["channel", "channels"]))
            stacked = axes.levels(variable, dim) if dim else []
            if (
                len(labels) == length
            ):  # ours hold frames and its companions; others, several vectors
                vectors = (
                    sum(v.dims == variable.dims for v in self.pool if dim) > 1
                    and not self.predicted
                )
                stems = names if vectors or len(names) > 1 else [""]
                names = [f"{stem}_{label}" if stem else label for stem in stems for label in labels]
            elif length > 1 and len(set(stacked)) == length:
                names = [
                    name and fields.at_level(name, level) for name in names for level in stacked
                ]
            elif length > 1:
                numbered = axes.layers(dim) or len(names) > 1
                names = [
                    f"{name}_{i}" if name and numbered else ""
                    for name in names
                    for i in range(length)
                ]
            stacked = stacked if len(stacked) == length else [""] * length
            levels = [ours or level for level in levels for ours in stacked]
        if self.name == "PDEBench" and variable.base.casefold() == "velocity" and count == 2:
            names = [f"{variable.base}_x", f"{variable.base}_y"]

        def each(*options: list[str]) -> tuple[str, ...]:
            return next(tuple(option) for option in options if len(option) == count)

        runs = [dim for dim, role in zip(self.main.dims, order, strict=False) if role == TRAJECTORY]
        strides = {
            dim: math.prod(map(axes.lengths.__getitem__, runs[i + 1 :]))
            for i, dim in enumerate(runs)
        }
        return Field(
            variable,
            own,
            each(list(variable.labels), names),
            each(axes.texts("units", "channel_units"), [variable.text("units")] * count),
            each(axes.texts("channel_level"), levels),
            tuple(strides.get(dim, 0) for dim in variable.dims) if len(runs) > 1 else (),
            len(self.pool) == 1
            and (self.name == "py-pde" or bool(self.request.axes and any(levels))),
        )

    def _order_beside(self, variable: Variable, order: Order) -> Order | None:
        main, options = self.main, list[Order]()
        if variable.dims and main.dims:
            roles = dict(zip(main.dims, order, strict=True))
            stacked = {
                d for d in variable.dims if self.axes.role(d) == CHANNEL or self.axes.layers(d)
            }
            options = [tuple(roles.get(dim) or CHANNEL * (dim in stacked) for dim in variable.dims)]
            lengths = [self.axes.lengths.get(dim, 1) for dim in variable.dims]
        else:
            drops = itertools.product(*[((), (role,)) for role in (TRAJECTORY, TIME, CHANNEL, "")])
            options = [tuple(r for r in order if (r,) not in drop) for drop in drops]
        for own in options:
            if not (variable.dims and main.dims):
                lengths = [size(main, order, role) if role else 1 for role in own]
            if len(own) == len(variable.shape) and set(SPACE) <= set(own):
                sizes = zip(own, variable.shape, lengths, strict=True)
                if self.layout.frames or all(
                    r == CHANNEL or n == (m if r else 1) for r, n, m in sizes
                ):
                    return own
        return None
