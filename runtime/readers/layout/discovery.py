"""Works out a file's parts: their axes, their fields and their coordinates."""

import re
from dataclasses import replace
from pathlib import Path

from runtime.engine.spec import Spec
from runtime.errors import InputError
from runtime.readers.formats.store import Store, Variable, natural_key
from runtime.readers.layout import conventions, fields, inference
from runtime.readers.layout.candidates import Candidates
from runtime.readers.layout.dimensions import Dimensions, fit_to_axis
from runtime.readers.layout.fields import size
from runtime.readers.layout.file_part import Part
from runtime.readers.layout.request import Request
from runtime.readers.layout.roles import (
    CHANNEL,
    EARTH,
    LEAD,
    SPACE,
    TIME,
    TRAJECTORY,
    VERTICAL,
    Order,
    X,
)
from runtime.readers.meaning import coordinates, place
from runtime.readers.meaning.coordinates import Interval
from runtime.readers.meaning.matching import model_time_step


def describe(store: Store, path: Path, request: Request) -> list[Part]:
    """One part for the file, or one for each of its numbered groups."""
    members = store.members()
    groups = _numbered_groups(store, members, request)
    if not groups:
        return [GroupArrays(store, store.names(), "", request).describe(path)]
    others = sorted(set(members) - set(groups))
    shared = [n for m in others for n in (store.names(m) if store.is_group(m) else [m])]
    first = GroupArrays(store, store.names(groups[0]) + shared, groups[0], request).describe(path)
    return [first, *(_part_like_first(store, first, group) for group in groups[1:])]


def _numbered_groups(store: Store, members: list[str], request: Request) -> list[str]:
    """Such as 0000, 0001, ... or run_1, run_2, ...: each a trajectory, or each a frame."""
    numbered = [m for m in members if re.search(r"\d", m) and m not in conventions.WELL_GROUPS]
    patterns = {re.sub(r"\d+", "0", member) for member in numbered}
    chosen = {word.strip("/").partition("/")[0] for word in request.fields}
    if len(patterns) != 1 or chosen & set(numbered) or not store.is_group(numbered[0]):
        return []
    return sorted(numbered, key=natural_key)


def _part_like_first(store: Store, first: Part, group: str) -> Part:
    """There may be thousands, so only their fields and times are looked at."""

    def counterpart(name: str) -> Variable:
        own = name.startswith(f"{first.group}/")
        try:
            return store.variable(group + name.removeprefix(first.group) if own else name)
        except KeyError:
            raise InputError(
                f"the group {group} has no array to match {name}; numbered groups must hold the "
                "same arrays"
            ) from None

    moved, time = [], first.time
    for field in first.fields:
        ours, theirs = counterpart(field.variable.name), field.variable
        if ours.shape != theirs.shape:
            raise InputError(
                f"{ours.name} has shape {ours.shape}, but {theirs.name} has {theirs.shape}"
            )
        stated = (ours.text("units"),) * len(field.units) if ours.text("units") else field.units
        moved.append(replace(field, variable=ours, units=stated))
    if time:
        time = fit_to_axis(
            coordinates.load(store, counterpart(time.name)), TIME, *first.lengths[::-1]
        )
    return replace(first, group=group, fields=moved, time=time)


class GroupArrays:
    """The arrays of a file, or of one of its numbered groups."""

    def __init__(self, store: Store, names: list[str], group: str, request: Request) -> None:
        self.store, self.group, self.request = store, group, request
        variables = [store.variable(name) for name in names]
        self.layout = conventions.recognise(store, variables, group, request.as_release_0_3)
        self.arrays = Candidates(store, self.layout, group, request)
        self.main, self.axes = self.arrays.main, self.arrays.axes
        self.usual = Dimensions(store, self.layout, self.main, as_release_0_3=True)

    def describe(self, path: Path) -> Part:
        main, axes, arrays = self.main, self.axes, self.arrays
        order, note = self._order()
        dims = {role: dim for role, dim in zip(order, main.dims, strict=False) if role and dim}
        time, grid, held = axes.coordinate(TIME, order), self._grid(order), arrays.fields(order)
        used = axes.used | {v.name for v in (*grid.others, *(field.variable for field in held))}
        reasons = {v.name: "it does not lie on the grid" for v in self.layout.variables}
        periodic = self.layout.periodic
        return Part(
            path,
            self.group,
            arrays.name,
            main,
            () if {*SPACE} & {*axes.known} and not self.request.axes else order,
            (size(main, order, TRAJECTORY), size(main, order, TIME)),
            held,
            dims,
            time,
            grid,
            {name: why for name, why in (reasons | arrays.left_out).items() if name not in used},
            frozenset(v.name for v in arrays.pool if len(v.shape) > 1 and not arrays.predicted),
            tuple(periodic[dim] for dim in grid.dims) if periodic else None,
            (note,) * bool(note),
            arrays.predicted,
            TIME in dims and axes.role(dims[TIME]) == LEAD,
        )

    def _grid(self, order: Order) -> place.Grid:
        axes = self.axes
        dims = tuple("".join(axes.named_for(role, order)) for role in SPACE)
        own = {role: found for role in SPACE if (found := axes.coordinate(role, order))}
        layers = {dim for dim in axes.named_for(CHANNEL, order) if axes.lengths[dim] > 1}
        others = [v for v in axes.grid_coordinates if set(v.dims) & set(dims) - {""}]
        others = [v for v in others if v.name not in axes.used and not layers & set(v.dims)]
        others += axes.listed(self.main, "grid_mapping")[:1]
        may_flip = [*SPACE, *EARTH]
        if self.request.keeps_axes:
            may_flip = [role for role in own if self.usual.coordinate(role, order)]
        stored = place.Grid(tuple(size(self.main, order, r) for r in SPACE), dims, own, others)
        return place.orient_and_locate(self.store, stored, may_flip, self.request.origin)

    def _order(self) -> tuple[Order, str]:
        """Which axis is which, and a note if the user may have meant another order."""
        main, request, known = self.main, self.request, self.axes.known
        if request.axes and self.layout.frames:
            raise InputError("The Well's files name their own axes; leave out --axes")
        if request.axes:
            return inference.order_from_flag(main, request.axes), ""
        if request.spec and request.keeps_axes and self.usual.known != known:
            learnt = self._as_learnt(request.spec)
            if any(a and b and a != b for a, b in zip(known, learnt, strict=False)):
                return learnt, (
                    "The model does not record the axes of its training data, so "
                    f"({', '.join(main.dims)}) "
                    f"are read as release 0.3 trained on them: as ({', '.join(learnt)})."
                )
        order = inference.infer(main, evidence := self._evidence(self.axes))
        return order, "" if self.arrays.name else inference.explain(main, order, evidence)

    def _as_learnt(self, spec: Spec) -> Order:
        """The order that usual names give, if the model may have been trained on it."""
        try:
            order = inference.infer(self.main, self._evidence(self.usual))
        except InputError:
            return ()
        channels, *grid = (size(self.main, order, role) for role in (CHANNEL, *SPACE))
        if LEAD not in map(self.axes.role, self.main.dims):
            fits = True
        elif channels > 1:  # its lead times were channels
            fits = len(spec.channels) % channels == 0
        else:  # its starts were frames
            time = self.usual.coordinate(TIME, order)
            step = time and coordinates.interval_of(time, TIME)
            fits = isinstance(step, Interval) and not step.differs(
                model_time_step(spec) or Interval(0)
            )
        return order if fits and tuple(grid) == spec.grid else ()

    def _evidence(self, axes: Dimensions) -> inference.Evidence:
        lengths, convention, request = dict[str, int](), self.arrays.convention, self.request
        for role in () if X in axes.known else (TIME, *SPACE, VERTICAL):
            for variable in axes.candidates(role, ""):
                if variable.size == max(variable.shape, default=0) > 1:
                    lengths.setdefault(role, variable.size)
        if len(convention) == len(self.main.shape) + 1:  # only the scalars are wanted
            convention = tuple(role for role in convention if role != CHANNEL)

        def check(order: Order) -> None:
            fields.choose(self.arrays.fields(order), request.fields, request.spec, {})

        return inference.Evidence(axes.known, lengths, convention, request.spec, check)
