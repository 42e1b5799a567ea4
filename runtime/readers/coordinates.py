"""Coordinates, the steps that they imply, and whether those are the engine's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runtime.readers import values
from runtime.readers.store import Store, Variable

TOLERANCE = 0.01  # of a step: solvers write a little late, and some years have a leap day
# These speak of the stored numbers, or of variables that are not carried on.
NOT_CARRIED = (
    *values.PACKING,
    "bounds",
    "climatology",
    "actual_range",
    "coordinates",
    "valid_range",
    "valid_min",
    "valid_max",
    "sample_varying",
    "time_varying",
)
SECONDS = {
    name: seconds
    for seconds, names in {
        1e-9: "ns nanosecond",
        1e-6: "us microsecond",
        1e-3: "ms msec millisecond",
        1.0: "s sec second",
        60.0: "min minute",
        3600.0: "h hr hour",
        86400.0: "d day",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True, eq=False)
class Coordinate:
    values: np.ndarray
    attrs: Mapping[str, Any] = field(default_factory=dict)  # units, calendar, standard_name, ...

    @property
    def units(self) -> str:
        """Of a difference: "hours" for "hours since 1970-01-01"."""
        return str(self.attrs.get("units", "")).partition(" since ")[0].strip()

    def __getitem__(self, index: Any) -> "Coordinate":
        return Coordinate(self.values[index], self.attrs)


@dataclass(frozen=True)
class Step:
    """Between neighbouring values of a coordinate."""

    size: float
    slack: float  # how far rounding may have moved it
    units: str = ""

    def differs(self, size: float, units: str = "") -> bool:
        ours, theirs = _seconds(self.units), _seconds(units)
        if ours and theirs:
            size *= theirs / ours
        elif units and self.units and _singular(units) != _singular(self.units):
            return True
        return abs(self.size - size) > TOLERANCE * abs(size) + self.slack


def load(store: Store, variable: Variable) -> Coordinate:
    stored = np.asarray(store.read(variable.name))
    attrs = {
        key: value
        for key, value in variable.attrs.items()
        if key not in NOT_CARRIED and isinstance(value, str | int | float)
    }
    if stored.dtype.kind in "mM":
        dated = stored.dtype.kind == "M"
        elapsed = stored - np.datetime64("1970-01-01") if dated else stored
        attrs["units"] = "seconds" + " since 1970-01-01" * dated
        return Coordinate(elapsed / np.timedelta64(1, "s"), attrs)
    found = values.unpack(stored, variable.attrs)
    if (gaps := values.is_fill(stored, variable.attrs)).any():
        found = np.where(gaps, np.nan, found)
    return Coordinate(found.astype(found.dtype.newbyteorder("=")), attrs)


def in_units_of(time: Coordinate, other: Coordinate) -> Coordinate:
    """Files of one series often count time from their own first day."""
    ours, theirs = (str(c.attrs.get("units", "")) for c in (time, other))
    if ours == theirs or not (" since " in ours and " since " in theirs):
        return time
    import cftime

    calendar = str(other.attrs.get("calendar", "standard")).lower()
    dates = cftime.num2date(time.values, ours, calendar)
    return Coordinate(np.asarray(cftime.date2num(dates, theirs, calendar), float), other.attrs)


def differences(coordinate: Coordinate) -> np.ndarray:
    found = np.diff(coordinate.values.astype(np.float64))
    if coordinate.units.lower().startswith("degree"):  # a longitude may wrap round
        found = (found + 180) % 360 - 180
    return found


def step_of(coordinate: Coordinate, name: str) -> Step | str | None:
    """The step along the last axis; or why there is no one step; or None if nothing is said."""
    stamps, steps = coordinate.values, differences(coordinate)
    counts = stamps.dtype.kind in "iu" and not coordinate.units and (steps == 1).all()
    if not steps.size or counts:
        return None
    if not np.isfinite(steps).all():
        return f"{name} has missing values"
    with np.errstate(over="ignore"):
        single = stamps.dtype.kind == "f" and (stamps.astype(np.float32) == stamps).all()
    precision = np.finfo(stamps.dtype if stamps.dtype == np.float16 else "f4" if single else "f8")
    usual = float(np.median(steps))
    # However coarse the stamps are, a frame that is left out or repeated must show.
    slack = min(2 * float(precision.eps) * float(np.abs(stamps).max()), 0.4 * abs(usual))
    deviations = np.abs(steps - usual)
    if usual == 0 or deviations.max() > TOLERANCE * abs(usual) + slack:
        index = int(np.unravel_index(deviations.argmax(), steps.shape)[-1])
        return (
            f"{name} has uneven steps, from {_amount(steps.min(), '')} to "
            f"{_amount(steps.max(), coordinate.units)} (see index {index} to {index + 1})"
            if steps.any()
            else f"{name} does not advance"
        )
    mean = float(steps.mean())
    rounded = float(f"{mean:.6g}")  # 0.1, not float32's 0.10000000149
    slack /= steps.shape[-1]
    return Step(rounded if abs(rounded - mean) <= slack else mean, slack, coordinate.units)


def mismatch(name: str, step: Step, size: float, units: str, whose: str) -> list[str]:
    if not step.differs(size, units):
        return []
    return [f"{name} is {_amount(step.size, step.units)}, and {whose} is {_amount(size, units)}"]


def _amount(size: float, units: str) -> str:
    return f"{size:.6g} {units}".strip()


def _singular(units: str) -> str:
    return units.lower() if len(units) <= 2 else units.lower().removesuffix("s")


def _seconds(units: str) -> float | None:
    return SECONDS.get(_singular(units))
