"""What a file's coordinates say of an array's axes: their roles, their times and their levels."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from runtime.readers.formats.store import Store, Variable, texts
from runtime.readers.layout.conventions import Layout
from runtime.readers.layout.fields import size
from runtime.readers.layout.roles import (
    CHANNEL,
    EARTH,
    LEAD,
    SPACE,
    TIME,
    TRAJECTORY,
    VERTICAL,
    Order,
    on_earth,
    role_of,
    stated_role,
    usual_role,
)
from runtime.readers.meaning import calendars, coordinates, place, units
from runtime.readers.meaning.coordinates import Coordinate

LEVEL_NAMES = re.compile(r"lev|pres|isobar|bottom_top|soil|s_rho|s_w", re.IGNORECASE)
START = "forecast_reference_time"


def fit_to_axis(found: Coordinate, role: str, length: int, count: int) -> Coordinate | None:
    """A coordinate in a part's form, unless its shape shows it to be something else."""
    rows = np.atleast_2d(np.squeeze(found.values))
    if length == 1:
        rows = rows.reshape(-1, 1)
    if rows.ndim > 2 or len(rows) not in (1, count) or rows.shape[1] - length not in (0, 1):
        return None
    if role == TIME:
        return found.with_values(rows[:, :length])
    if len(rows) > 1 and not np.ptp(rows[0]):  # a mesh, along its other axis
        return None
    edges = rows.shape[1] > length
    return found.with_values((rows[0, 1:] + rows[0, :-1]) / 2 if edges else rows[0])


class Dimensions:
    """Those of `main`. With `as_release_0_3`, only the usual names and attributes are heeded."""

    def __init__(self, store: Store, layout: Layout, main: Variable, as_release_0_3: bool) -> None:
        self.store, self.layout, self.main, self.as_release_0_3 = (
            store,
            layout,
            main,
            as_release_0_3,
        )
        # Those of its own group come first.
        self.variables = sorted(
            layout.variables, key=lambda v: -len(os.path.commonpath([main.group, v.group]))
        )
        self.named = {variable.base: variable for variable in reversed(self.variables)}
        self.lengths = dict(zip(main.dims, main.shape, strict=False))
        self.used: set[str] = set()  # the arrays that have been read as coordinates
        self._roles: dict[str, str] = {}

    def listed(self, variable: Variable, key: str = "coordinates") -> list[Variable]:
        names = (name.rpartition("/")[2].rstrip(":") for name in variable.text(key).split())
        return [
            self.named[name] for name in names if name in self.named and not self.as_release_0_3
        ]

    def coordinate_arrays(self, dim: str) -> list[Variable]:
        """The array of a dimension's name, and those that are attached to it."""
        attached = dict(zip(self.main.dims, self.main.scales, strict=False)).get(dim, ())
        scales = [v for name in attached for v in self.variables if v.name == name]
        scales = [replace(v, dims=(dim,)) for v in scales if len(v.shape) == 1 and v.base != dim]
        scales.sort(key=lambda scale: not role_of(scale.base, scale.attrs))
        found = [variable for variable in self.variables if variable.base == dim]
        return found + scales * (not self.as_release_0_3) if dim else []

    def role(self, dim: str) -> str:
        if dim not in self._roles:
            self._roles[dim] = self._role(dim)
        return self._roles[dim]

    def _role(self, dim: str) -> str:
        own = self.coordinate_arrays(dim)
        attrs = own[0].attrs if own else {}
        if self.as_release_0_3 or dim in self.layout.roles:
            return self.layout.roles.get(dim) or usual_role(dim, attrs)
        role = role_of(dim, attrs) or (role_of(own[0].base) if own else "")
        role = role or VERTICAL * units.is_pressure(attrs.get("units"))
        others = [v for v in self.variables if v.dims == (dim,) and v not in own]
        dated = [
            v for v in self.variables if v.base in self.lengths and calendars.is_dated(v.attrs)
        ]
        if (not role or (role == TIME and dated)) and _is_duration(attrs):
            return LEAD
        if dim == "step" and not role and dated:
            return LEAD
        if not dim or (role and (own or dim not in ("c", "n"))):  # those two are weak guesses
            return role
        taken = {role_of(other) for other in self.lengths}
        said = [role_of(v.base, v.attrs) for v in others if v in self.listed(self.main)]
        said += [stated_role(v.attrs) or TIME * calendars.is_dated(v.attrs) for v in others]
        return next((role for role in said if role and role not in taken), role)

    @functools.cached_property
    def known(self) -> Order:
        """For each axis, what the file says that it is."""
        roles = {dim: self.role(dim) for dim in self.lengths}
        if not self.as_release_0_3:
            times = [dim for dim, role in roles.items() if role in (TIME, LEAD)]
            # A lead time is time, and the forecasts' starts are then trajectories.
            times.sort(key=lambda d: (self.lengths[d] == 1, roles[d] != LEAD, self._is_start(d)))
            if times and (LEAD in roles.values() or any(map(self._is_start, times))):
                others = {dim: TRAJECTORY if roles[dim] == TIME else "" for dim in times}
                roles |= others | {times[0]: TIME}
            roles |= self._by_meshes(roles)
            long = [dim for dim in roles if self.lengths[dim] > 1]
            if len([dim for dim in long if roles[dim] in ("", VERTICAL, *SPACE)]) > len(SPACE):
                roles |= {dim: CHANNEL for dim in long if self.layers(dim)}
            elif any(roles[dim] == VERTICAL for dim in long):  # an upright section
                roles |= {dim: "" for dim in roles if dim not in long and roles[dim] in SPACE}
        return tuple(roles[dim] for dim in self.main.dims) or ("",) * len(self.main.shape)

    def _is_start(self, dim: str) -> bool:
        return any(
            START in (v.base, v.attrs.get("standard_name")) for v in self.coordinate_arrays(dim)
        )

    @functools.cached_property
    def grid_coordinates(self) -> list[Variable]:
        """Those that the array lists, and any other longitude and latitude on its axes."""
        listed = self.listed(self.main)
        near = [v for v in self.variables if v.dims and set(v.dims) < set(self.lengths) | {""}]
        found = [
            v
            for v in near
            if v in listed or (not self.as_release_0_3 and on_earth(v.base, v.attrs))
        ]
        found = [v for v in found if v.dtype.kind in "fiu" and v is not self.main]
        return sorted(found, key=lambda variable: variable not in listed)

    def _by_meshes(self, roles: Mapping[str, str]) -> dict[str, str]:
        """x runs along longitude, unless the axes have coordinates of their own that say more."""
        kinds = {on_earth(v.base, v.attrs): v for v in reversed(self.grid_coordinates)}
        if not set(EARTH) <= set(kinds):
            return {}
        spanned = {dim for kind in EARTH for dim in kinds[kind].dims}
        dims = [dim for dim, role in roles.items() if dim in spanned and role in ("", *SPACE)]
        stated = [
            v
            for dim in dims
            for v in self.coordinate_arrays(dim)
            if stated_role(v.attrs) or v.text("units")
        ]
        if len(dims) != 2 or (stated and all(roles[dim] for dim in dims)):
            return {}
        meshes = (place.mesh(self.store, kinds[kind], dims, {}).values for kind in EARTH)
        east, north = (np.abs(place.slopes(mesh)[0]) for mesh in meshes)
        turned = sum((s[1] - s[0]) / (s.sum() or 1) for s in (east, north[::-1])) / 2
        if abs(turned) < (0.8 if all(roles[dim] for dim in dims) else 1e-6):
            return {}
        return dict(zip(dims[::-1] if turned > 0 else dims, SPACE, strict=True))

    def layers(self, dim: str) -> bool:
        """Whether it holds levels, each a channel, and is not the third axis of a box."""
        if self.as_release_0_3 or self.role(dim) != VERTICAL:
            return False
        if LEVEL_NAMES.search(dim) or any(on_earth(d, {}) for d in self.lengths):
            return True
        pressure = any(units.is_pressure(v.text("units")) for v in self.coordinate_arrays(dim)[:1])
        return pressure or any(on_earth(v.base, v.attrs) for v in self.grid_coordinates)

    def levels(self, variable: Variable, dim: str = "", expected: bool = False) -> list[str]:
        """Along a dimension; or else the one level that a variable is at, if it has one.

        Where levels are `expected`, any coordinate that does more than count is taken for them.
        """
        single = [d for d, n in zip(variable.dims, variable.shape, strict=False) if n == 1]
        found = [v for d in ([dim] if dim else single) for v in self.coordinate_arrays(d)]
        found += [v for v in self.listed(variable) if (v.dims == (dim,) if dim else v.size == 1)]
        for v in () if self.as_release_0_3 else found:
            vertical = self.role(dim) == VERTICAL or role_of(v.base, v.attrs) == VERTICAL
            vertical |= not dim and units.is_pressure(v.text("units"))
            if (vertical or expected) and v.dtype.kind in "fiu" and len(v.shape) < 2:
                stored = coordinates.load(self.store, v)
                if vertical or not stored.is_index:
                    self.used.add(v.name)
                    down = v.text("positive").casefold() == "down" or "depth" in v.base.casefold()
                    return [units.level(at, v.text("units"), down) for at in stored.values.flat]
        return []

    def texts(self, *names: str) -> list[str]:
        """The strings of the nearest array with one of these names."""
        pickled = self.store.format in (".npz", "MATLAB", "MATLAB 7.3")
        for variable in self.variables:
            if variable.base in names and variable.dtype.kind in "SUT" + "O" * (not pickled):
                self.used.add(variable.name)
                return texts(self.store.read(variable.name))
        return []

    def candidates(self, role: str, dim: str) -> list[Variable]:
        """The arrays that may be an axis's coordinate, the likeliest first."""
        usual = [
            v
            for v in self.variables
            if usual_role(v.base) == role
            and not re.match("n[txyz]$", v.base, re.IGNORECASE)  # a count
            and (not v.dims or dim in v.dims)
            and (self.as_release_0_3 or role == TIME or len(v.dims) < 2)
        ]
        beside = [v for v in self.variables if dim and dim in v.dims and not self.as_release_0_3]
        beside += [v for v in self.listed(self.main) if role == TIME and not v.shape and not dim]
        stated = [
            v
            for v in beside
            if role_of(v.base, v.attrs) == role and (role == TIME or len(v.dims) < 2)
        ]
        rank = min(len(self.main.shape), 3)
        found = [
            v
            for v in (*self.coordinate_arrays(dim), *usual, *stated)
            if len(v.shape) < rank and v.size
        ]
        numbers = [v for v in found if v.dtype.kind in "fiumM"]
        if role != TIME or self.as_release_0_3:
            return numbers
        # Dates beat counts. WRF has its dates as text too.
        dated = [v for v in numbers if calendars.is_dated(v.attrs) or v.dtype.kind == "M"]
        dated = [v for v in dated if v.base == dim or v.attrs.get("standard_name") != START]
        dated.sort(key=lambda v: v.base != "valid_time")  # beside which `time` is the start
        return dated + [v for v in found if v.dtype.kind in "SUO" and v.dims] + numbers

    def named_for(self, role: str, order: Order) -> list[str]:
        return [dim for dim, found in zip(self.main.dims, order, strict=False) if found == role]

    def coordinate(self, role: str, order: Order) -> Coordinate | None:
        dim, runs = "".join(self.named_for(role, order)), self.named_for(TRAJECTORY, order)
        length, count = size(self.main, order, role), size(self.main, order, TRAJECTORY)
        for variable in self.candidates(role, dim):
            try:
                stored = self._per_trajectory(variable, [*runs, dim])
            except ValueError:  # text that is no date
                continue
            if found := fit_to_axis(stored, role, length, count):
                self.used.add(variable.name)
                return (
                    found
                    if role != TIME or self.as_release_0_3
                    else self._dated(found, [*runs, dim])
                )
        return None

    def _per_trajectory(self, variable: Variable, dims: Sequence[str]) -> Coordinate:
        """With a row for each trajectory if it varies among them, by the names of its axes."""
        found = coordinates.load(self.store, variable)
        own = variable.dims[: found.values.ndim]
        if not all(dims[:-1]) or not set(own) & set(dims[:-1]):
            return found
        array = coordinates.along(found.values, own, dims)
        shape = [*(self.lengths[dim] for dim in dims[:-1]), array.shape[-1]]
        return found.with_values(np.broadcast_to(array, shape).reshape(-1, shape[-1]))

    def _dated(self, time: Coordinate, dims: Sequence[str]) -> Coordinate:
        """A forecast's date is its start and its lead time together."""
        if self.layout.name == "Dedalus" and "timestep" in self.named:
            longest = coordinates.load(self.store, self.named["timestep"]).values.max(initial=0)
            return replace(time, jitter=float(longest))
        others = [v for dim in self.lengths for v in self.coordinate_arrays(dim)] + self.listed(
            self.main
        )
        others = [v for v in others if dims[-1] not in v.dims and v.dtype.kind in "fiu"]
        others = [v for v in others if v.size == 1 or set(v.dims) <= set(dims)]
        if _is_duration(time.attrs):
            others = [v for v in others if calendars.is_dated(v.attrs)]
        else:  # a start, which is all the dimension itself can be if a lead time is beside it
            is_start = calendars.is_dated(time.attrs) and time.name.rpartition("/")[2] == dims[-1]
            leads = [v for v in others if LEAD in (role_of(v.base, v.attrs), self.role(v.base))]
            leads = [v for v in leads if v.dims or self._is_start(dims[-1])]
            others = [v for v in leads if is_start and _is_duration(v.attrs)]
        if not others:
            return time
        other = self._per_trajectory(others[0], dims)
        other = other.with_values(other.values.reshape(-1, 1))
        start, lead = (other, time) if _is_duration(time.attrs) else (time, other)
        if not (scale := units.factor(start.units, lead.units)):
            return time
        self.used.add(other.name)
        since = start.attrs["units"].partition(" since ")[2]
        attrs = {
            "units": f"{lead.units} since {since}",
            "calendar": calendars.calendar_of(start.attrs),
        }
        return Coordinate(start.values.astype(np.float64) * scale + lead.values, attrs, time.name)


def _is_duration(attrs: Mapping[str, object]) -> bool:
    text = str(attrs.get("units", "")).lower()
    lengths = (units.factor(text, unit) for unit in ("seconds", "months"))
    return bool(text) and " since " not in text and any(lengths)
