"""Coordinates, and the steps that they imply."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runtime.readers import values
from runtime.readers.formats.store import EMPTY_UNITS, Index, Store, Variable, texts
from runtime.readers.layout.roles import on_earth
from runtime.readers.meaning import calendars, units
from runtime.readers.meaning.calendars import Months

TOLERANCE = 0.01  # of a step: solvers write a little late, and some years have a leap day
MEAN_MONTH = 365.2425 / 12  # days
# These speak of the stored numbers, or of variables that are not carried on.
NOT_CARRIED = {*values.PACKING, "bounds", "climatology", "actual_range", "coordinates"}
NOT_CARRIED |= {"sample_varying", "time_varying", EMPTY_UNITS}


@dataclass(frozen=True, eq=False)
class Coordinate:
    values: np.ndarray
    attrs: Mapping[str, Any] = field(default_factory=dict)  # units, calendar, standard_name, ...
    name: str = ""  # of the array that it came from
    jitter: float = 0.0  # how early or late a solver may have written a frame

    @property
    def units(self) -> str:
        """Of a difference: "hours" for "hours since 1970-01-01"."""
        return str(self.attrs.get("units", "")).partition(" since ")[0].strip()

    @property
    def is_index(self) -> bool:
        """Whether it only numbers the cells or frames, and so says nothing of their steps."""
        whole = self.values.dtype.kind in "iu" and not self.units
        return self.values.shape[-1] < 2 or (whole and bool((np.diff(self.values) == 1).all()))

    def with_values(self, values: np.ndarray) -> "Coordinate":
        return dataclasses.replace(self, values=values)

    def __getitem__(self, index: Any) -> "Coordinate":
        return self.with_values(self.values[index])


@dataclass(frozen=True)
class Interval:
    """Between neighbouring values of a coordinate."""

    size: float
    slack: float = 0.0  # how far rounding may have moved it
    units: str = ""
    months: int = 0  # if it follows the calendar, and `size` is its mean

    def __mul__(self, count: int) -> "Interval":
        return Interval(self.size * count, self.slack * abs(count), self.units, self.months * count)

    def __str__(self) -> str:
        months = f"{self.months} calendar month{'s' * (self.months != 1)}"
        return months if self.months else f"{self.size:.6g} {self.units}".strip()

    def differs(self, other: "Interval") -> bool:
        if self.months and other.months:
            return self.months != other.months
        scale = units.factor(other.units, self.units)
        size = other.size * (scale or 0)
        return not scale or abs(self.size - size) > TOLERANCE * abs(size) + self.slack


def load(store: Store, variable: Variable, index: Index = ()) -> Coordinate:
    stored = store.read(variable.name, index) if variable.values is None else variable.values
    kinds = (str, int, float, list) if "grid_mapping_name" in variable.attrs else (str, int, float)
    attrs = {
        k: v for k, v in variable.attrs.items() if k not in NOT_CARRIED and isinstance(v, kinds)
    }
    if stored.dtype.kind in "SUO":  # dates as text, which in WRF have a _ before the hour
        stored = np.array([text.replace("_", "T").rstrip("Z") for text in texts(stored)], "M8[s]")
    if stored.dtype.kind in "mM":
        dated = stored.dtype.kind == "M"
        elapsed = stored - np.datetime64("1970-01-01") if dated else stored
        attrs["units"] = "seconds" + " since 1970-01-01" * dated
        return Coordinate(elapsed / np.timedelta64(1, "s"), attrs, variable.name)
    found = values.unpack(stored, variable.attrs)
    if (gaps := values.is_fill(stored, variable.attrs)).any():
        found = np.where(gaps, np.nan, found)
    return Coordinate(found.astype(found.dtype.newbyteorder("=")), attrs, variable.name)


def along(array: np.ndarray, dims: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    """With the wanted axes in their order, of length 1 where it lacks one. Others are dropped."""
    kept = [dim for dim in dims if dim in wanted]
    array = array[(*(slice(None) if dim in wanted else 0 for dim in dims), ...)]
    array = array.transpose([kept.index(dim) for dim in wanted if dim in kept])
    return array[tuple(slice(None) if dim in kept else None for dim in wanted)]


def in_units_of(time: Coordinate, other: Coordinate) -> Coordinate | None:
    """Files of one series often count time from their own first day. None if there is no way."""
    if all(calendars.is_dated(c.attrs) for c in (time, other)):
        same = time.attrs["units"] == other.attrs["units"]
        stamps = (
            time.values if same else calendars.convert_dates(time.values, time.attrs, other.attrs)
        )
    elif scale := units.factor(time.units, other.units):
        stamps = time.values if scale == 1 else time.values * scale
    else:
        return None
    return dataclasses.replace(time, values=stamps, attrs=other.attrs)


def wrapped(degrees: np.ndarray) -> np.ndarray:
    return (degrees + 180) % 360 - 180


def differences(coordinate: Coordinate) -> np.ndarray:
    found = np.diff(coordinate.values.astype(np.float64))
    angle = coordinate.units.lower().startswith("degree") or on_earth(
        coordinate.name, coordinate.attrs
    )
    return wrapped(found) if angle else found


def interval_of(
    coordinate: Coordinate, name: str, months: Months | None = None
) -> Interval | str | None:
    """The step along the last axis; or why there is no one step; or None if nothing is said."""
    stamps, steps, unit = coordinate.values, differences(coordinate), coordinate.units
    if coordinate.is_index:
        return None
    if not np.isfinite(steps).all():
        return f"{name} has missing values"
    with np.errstate(over="ignore"):
        single = stamps.dtype.kind == "f" and (stamps.astype(np.float32) == stamps).all()
    precision = np.finfo(stamps.dtype if stamps.dtype == np.float16 else "f4" if single else "f8")
    usual, mean = float(np.median(steps)), float(steps.mean())
    # However coarse the stamps are, a frame that is left out or repeated must show.
    slack = min(2 * float(precision.eps) * float(np.abs(stamps).max()), 0.4 * abs(usual))
    deviations = np.abs(steps - usual)
    if usual == 0 or deviations.max() > TOLERANCE * abs(usual) + slack:
        if months:
            return Interval(months.count * MEAN_MONTH * months.day, 0, unit, months.count)
        drift = float(np.ptp(stamps - mean * np.arange(stamps.shape[-1]), axis=-1).max())
        if drift > min(2 * coordinate.jitter, 0.7 * mean) or not steps.all():
            index = int(np.unravel_index(deviations.argmax(), steps.shape)[-1])
            return (
                f"{name} has uneven steps, from {steps.min():.6g} to "
                f"{Interval(steps.max(), 0, unit)} (see index {index} to {index + 1})"
                if steps.any()
                else f"{name} does not advance"
            )
        slack = drift
    slack /= steps.shape[-1]
    rounded = float(f"{mean:.6g}")  # 0.1, not float32's 0.10000000149
    size = rounded if abs(rounded - mean) <= slack else mean
    counted = size * {"month": 1, "year": 12}.get(unit.lower().removesuffix("s"), 0)
    return Interval(
        size, slack, unit, months.count if months else int(counted) * (counted % 1 == 0)
    )
