"""An output's dimensions and coordinates, as both a NetCDF file and `to_xarray` hold them."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from runtime.readers.layout.roles import (
    CHANNEL,
    ROLES,
    SPACE,
    TIME,
    TRAJECTORY,
    VERTICAL,
    role_of,
    usual_role,
)
from runtime.writers.contents import OF_ENSEMBLES, OF_ROLLOUTS, Contents
from runtime.writers.labels import Labels

START, START_INDEX, MEMBER, DATES = "start", "start_index", "member", "valid_time"
UNITS, LEVELS = "channel_units", "channel_level"
OURS = {*ROLES, *OF_ROLLOUTS, *OF_ENSEMBLES, START, START_INDEX, MEMBER, UNITS, LEVELS}
NAME = re.compile(r"[^\W_][^/\x00-\x1f\x7f\ud800-\udfff]{0,60}(?<! )")  # NetCDF takes these


class Series(NamedTuple):
    """A coordinate. It may be long, so `at` gives its values from indices along each axis."""

    name: str
    dims: tuple[str, ...]
    at: Callable[..., np.ndarray]
    attrs: Mapping[str, Any] = {}


class Axes:
    def __init__(self, contents: Contents, labels: Labels) -> None:
        self._contents, self._labels = contents, labels
        self.names = {TRAJECTORY: TRAJECTORY}  # by role
        self._own: dict[str, Series] = {}
        series: dict[str, Any] = {TIME: (labels.clock.at, labels.clock.attrs)}
        series |= {role: (found.values.take, found.attrs) for role, found in labels.grid.items()}
        for role in ROLES[1:]:
            at, attrs = series.get(role, (None, {}))
            name = labels.dimensions.get(role, role)
            # The input's name stays, unless it would be taken for another axis or array.
            fits = (role_of(name) or usual_role(name, attrs)) in (role, "", *[VERTICAL] * bool(at))
            taken = name in self.names.values() or name in OURS - {role}
            if taken or not fits or not NAME.fullmatch(name) or (labels.dates and name == DATES):
                name, attrs = role, {"long_name": name, **attrs}
            self.names[role] = name
            if at:
                self._own[role] = Series(name, (name,), at, {**attrs, "axis": role[0].upper()})
        lengths = (contents.rows, contents.frames, *contents.frame_shape)
        self.sizes = dict(zip(self.names.values(), lengths, strict=True))
        self.sizes |= {START: contents.starts} if contents.members > 1 else {}
        self.coordinates = [*self._of_rows(), *self._own.values(), *self._of_grid()]
        for name, texts in {
            CHANNEL: labels.channels,
            UNITS: labels.units,
            LEVELS: labels.levels,
        }.items():
            if any(texts):
                self.coordinates.append(Series(name, (CHANNEL,), np.array(texts, object).take))

    def links(self, dims: tuple[str, ...]) -> dict[str, str]:
        """The attributes that tie an array to its further coordinates."""
        beside = [
            s for s in self.coordinates if s.name not in self.sizes and set(s.dims) <= set(dims)
        ]
        links = {"coordinates": " ".join(s.name for s in beside if s.dims)}
        if self.names[SPACE[0]] in dims:
            links["grid_mapping"] = " ".join(s.name for s in beside if not s.dims)
        return {key: names for key, names in links.items() if names}

    def _of_rows(self) -> Iterator[Series]:
        members, dates = self._contents.members, self._labels.dates
        yield Series(TRAJECTORY, (TRAJECTORY,), lambda rows: rows)
        if members > 1:
            yield Series(START, (START,), lambda starts: starts)
            yield Series(START_INDEX, (TRAJECTORY,), lambda rows: rows // members)
            yield Series(MEMBER, (TRAJECTORY,), lambda rows: rows % members)
        if dates:
            attrs = {key: dates.attrs[key] for key in ("units", "calendar") if key in dates.attrs}
            dims = TRAJECTORY, self.names[TIME]
            yield Series(DATES, dims, lambda rows, frames: dates.at(frames, rows // members), attrs)

    def _of_grid(self) -> Iterator[Series]:
        for number, (name, found) in enumerate(self._labels.others.items()):
            attrs = {
                key: value
                for key, value in found.attrs.items()
                if key not in ("axis", "grid_mapping")
            }
            if name in {*OURS, DATES, *self.sizes} or " " in name or not NAME.fullmatch(name):
                name, attrs = f"coordinate_{number}", {"long_name": name, **attrs}
            lengths = zip(SPACE, found.values.shape, strict=False)
            dims = tuple(self.names[role] for role, length in lengths if length > 1)
            values = found.values.squeeze()
            if dims or not found.values.ndim:
                yield Series(name, dims, lambda *at, values=values: values[np.ix_(*at)], attrs)
