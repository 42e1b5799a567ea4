"""Where a grid lies, and how it is turned so that every file of one place reads the same."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from runtime.engine.meaning import Landmarks
from runtime.readers.formats.store import Store, Variable, as_list
from runtime.readers.layout.roles import EARTH, LONGITUDE, SPACE, X, on_earth
from runtime.readers.meaning import coordinates, units
from runtime.readers.meaning.coordinates import TOLERANCE, Coordinate, wrapped

CELL_SHARE = 0.1  # by which two grids on the Earth may be apart
MAP = "map "  # before the name of an axis that a projection or a rotated pole fixes on the Earth
MAP_NUMBERS = re.compile(r".*(longitude|latitude|parallel|central_meridian|false_).*")


@dataclass(frozen=True, eq=False)
class Grid:
    shape: tuple[int, ...]
    dims: tuple[str, ...]
    axes: dict[str, Coordinate]  # by role, as they are read
    others: Sequence[Variable] = ()  # its further coordinates, and its map
    flipped: list[str] = field(default_factory=list)
    shift: int = 0  # the cell along x that comes first, after any flip
    place: tuple[Landmarks, ...] = ()
    slack: Mapping[str, float] = field(default_factory=dict)  # for each of `place`
    moves: bool = False  # from frame to frame, or from one trajectory to the next

    @property
    def on_earth(self) -> bool:
        return any(marks.name not in SPACE for marks in self.place)

    def orient(self, array: np.ndarray) -> np.ndarray:
        """An array that ends in the grid's axes, from its stored order."""
        array = np.flip(array, tuple(SPACE.index(role) - len(SPACE) for role in self.flipped))
        return np.roll(array, -self.shift, -len(SPACE)) if self.shift else array


def mesh(
    store: Store, variable: Variable, dims: Sequence[str], at: Mapping[str, int]
) -> Coordinate:
    """A coordinate on the grid's axes. Along any other it is taken `at` an index, or at 0."""
    starts = (range(n)[at.get(d, 0)] for d, n in zip(variable.dims, variable.shape, strict=True))
    index = [
        slice(None) if d in dims else slice(i, i + 1)
        for d, i in zip(variable.dims, starts, strict=True)
    ]
    found = coordinates.load(store, variable, tuple(index))
    return found.with_values(coordinates.along(found.values, variable.dims, dims))


def slopes(values: np.ndarray, circular: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Along each axis, the usual change from cell to cell, with its sign and without."""
    strides = [max(length // 32, 1) for length in values.shape]
    sample, found = values[tuple(slice(None, None, n) for n in strides)].astype(np.float64), []
    for axis, stride in enumerate(strides):
        steps = np.diff(sample, axis=axis)
        steps = (wrapped(steps) if circular else steps)[np.isfinite(steps)] / stride
        found.append(np.median([steps, np.abs(steps)], axis=1) if steps.size else (0.0, 0.0))
    signed, sizes = np.array(found).T
    return np.where(np.abs(signed) > sizes / 2, signed, 0), sizes  # round a pole there is no sign


def orient_and_locate(
    store: Store, stored: Grid, may_flip: Sequence[str], origin: float | None
) -> Grid:
    """Turn a grid so that its axes ascend and a whole circle begins at `origin`, and mark it."""
    axes, dims, meshes, moves = dict(stored.axes), stored.dims, {}, False
    maps = [other.attrs for other in stored.others if "grid_mapping_name" in other.attrs]
    for role, axis in axes.items():
        mapped = maps or re.search("projection_|grid_l|rl(on|at)", f"{axis.name} {axis.attrs}")
        name = on_earth(axis.name.rpartition("/")[2], axis.attrs) or MAP * bool(mapped) + role
        if not axis.is_index or name in EARTH:
            meshes[name] = axis.with_values(coordinates.along(axis.values, [role], SPACE))
    for other in stored.others:
        if (name := on_earth(other.base, other.attrs)) and name not in meshes:
            last = first = mesh(store, other, dims, {})
            if set(other.dims) - set(dims):
                last = mesh(store, other, dims, dict.fromkeys(other.dims, -1))
            if slopes(first.values)[1].any():  # an idealised WRF run has zeros
                meshes[name] = first
                moves |= not np.allclose(first.values, last.values, equal_nan=True)

    flipped = []
    for index, (role, name) in enumerate(zip(SPACE, EARTH, strict=True)):
        own = axes.get(role)
        if name in meshes and (not own or own.is_index) and name in may_flip:
            descends = bool(slopes(meshes[name].values)[0][index] < 0)
        else:
            steps = coordinates.differences(own) if own else np.empty(0)
            descends = role in may_flip and steps.size > 0 and bool((steps < 0).all())
        flipped += [role] * descends
    axes = {role: axis[::-1] if role in flipped else axis for role, axis in axes.items()}
    grid = replace(stored, axes=axes, flipped=flipped)
    if origin is not None and LONGITUDE in meshes:
        ring = grid.orient(meshes[LONGITUDE].values).reshape(len(meshes[LONGITUDE].values), -1)[
            :, 0
        ]
        steps = wrapped(np.roll(ring, -1) - ring)
        if steps.min() > 0 and steps.max() < 1.5 * steps.min():  # a whole circle
            shift = int(np.abs(wrapped(ring - origin)).argmin())
            grid = replace(grid, shift=shift)
            if shift and X in axes and axes[X].name == meshes[LONGITUDE].name:
                ring = np.roll(ring, -shift)
                turns = np.round((origin + np.linspace(0, 360, len(ring), False) - ring) / 360)
                axes[X] = axes[X].with_values(ring + (360 * turns).astype(ring.dtype))

    place, slack = [], {}
    for name, found in meshes.items():
        turned = np.broadcast_to(grid.orient(found.values), stored.shape)
        if name == LONGITUDE and X in axes and axes[X].name == found.name:
            turned = np.broadcast_to(coordinates.along(axes[X].values, [X], SPACE), stored.shape)
        marks = [
            float(f"{v:.7g}") if np.isfinite(v) else None for v in turned[landmark_cells(turned)]
        ]
        place.append(Landmarks(name, "" if name in EARTH else found.units, tuple(marks)))
        cell = slopes(found.values, name == LONGITUDE)[1].max()
        share = TOLERANCE * stored.shape[SPACE.index(name)] if name in SPACE else CELL_SHARE
        slack[name] = share * cell + 2e-6 * max(abs(mark or 0) for mark in marks)
    for key, value in maps[0].items() if maps and LONGITUDE not in meshes else ():
        if MAP_NUMBERS.fullmatch(key) and not isinstance(value, str):
            place.append(Landmarks(key, "", tuple(float(f"{v:.7g}") for v in as_list(value))))
    return replace(grid, axes=axes, place=(*place,), slack=slack, moves=moves)


def landmark_cells(array: np.ndarray) -> tuple[np.ndarray, ...]:
    """The first cell, the far end of each axis, and four cells along the diagonal."""
    shares = [
        np.zeros(array.ndim),
        *np.eye(array.ndim),
        *np.outer([1, 2, 3, 4], np.ones(array.ndim)) / 4,
    ]
    return tuple(np.round(np.array(shares) * (np.array(array.shape) - 1)).astype(int).T)


def origin_of(place: Sequence[Landmarks]) -> float | None:
    return next((marks.values[0] for marks in place if marks.name == LONGITUDE), None)


def differences_from(grid: Grid, place: Sequence[Landmarks], whose: str) -> dict[str, str]:
    """By coordinate, how a grid differs from a place. A box may sit anywhere, and a region not."""
    found, theirs = {}, {marks.name.removeprefix(MAP): marks for marks in place}
    unplaced = LONGITUDE not in (marks.name for marks in grid.place)
    if unplaced and all(_keeps_to_axis(theirs.get(name)) for name in EARTH):
        # A bare x and y can only be the longitudes and latitudes of such a grid.
        theirs = {role: theirs[name] for role, name in zip(SPACE, EARTH, strict=True)} | theirs
    for ours in grid.place:
        if not (other := theirs.get(name := ours.name.removeprefix(MAP))):
            continue
        a, b = (np.array(marks.values, float) for marks in (ours, other))
        scale = units.factor(other.units, ours.units)
        if scale and a.shape == b.shape:
            apart = wrapped(a - b) if "longitude" in other.name else a - scale * b
            apart -= apart[0] if other.name in SPACE else 0
            if not (np.abs(apart) > grid.slack.get(ours.name, 1e-3)).any():
                continue
        found[name] = f"{name} {describe_extent(ours)}, and {whose} {describe_extent(other)}"
    return found


def _keeps_to_axis(marks: Landmarks | None) -> bool:
    """Whether a longitude is the same all along y, or a latitude all along x."""
    return bool(marks and marks.values[0] == marks.values[2 - EARTH.index(marks.name)])


def describe_extent(marks: Landmarks) -> str:
    shown = [f"{value:g}" for value in marks.values if value is not None]
    if len(marks.values) <= 2 or len(shown) < 3:
        return f"is {' and '.join(shown)}"
    return f"runs from {shown[0]} through {shown[-3]} to {shown[-1]} {marks.units}".strip()
