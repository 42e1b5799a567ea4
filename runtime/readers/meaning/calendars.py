"""Dates in any CF calendar, and time steps of whole months."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from runtime.readers.meaning import units

ANCHORS = (0.0, 1.0, 0.5)  # a month's start, end and middle
SHORTEST_MONTH, LOOSEST_STAMP = 27.9, 3.0  # in days


def is_dated(attrs: Mapping[str, Any]) -> bool:
    return bool(re.search(r" since +-?\d", str(attrs.get("units", ""))))


def calendar_of(attrs: Mapping[str, Any]) -> str:
    return str(attrs.get("calendar") or "standard").lower()


def calendar_kind(attrs: Mapping[str, Any]) -> str:
    """One name for calendars whose years are alike."""
    name = calendar_of(attrs)
    aliases = {"365_day": "noleap", "366_day": "all_leap"}
    return "standard" if "gregorian" in name else aliases.get(name, name)


def convert_dates(
    stamps: np.ndarray, source: Mapping[str, Any], target: Mapping[str, Any]
) -> np.ndarray:
    """The same dates, counted in the target's units from its first day."""
    import cftime

    dates = cftime.num2date(stamps, source["units"], calendar_of(source))
    return np.asarray(cftime.date2num(dates, target["units"], calendar_of(source)), float)


@dataclass(frozen=True)
class Months:
    """A step of `count` months. Each stamp lies `offset` after its month's start, end or middle."""

    count: int
    anchor: float
    offset: float
    units: str
    calendar: str
    day: float  # in those units

    @classmethod
    def of(cls, stamps: np.ndarray, attrs: Mapping[str, Any], expected: int = 0) -> Self | None:
        """`stamps` is (trajectory, time). Where they are too few to tell, `expected` holds."""
        steps = np.diff(stamps.astype(np.float64))
        if not (is_dated(attrs) and (steps.size or expected) and np.isfinite(stamps).all()):
            return None
        day = units.factor("days", attrs["units"].partition(" since ")[0].lower())
        if not day or steps.min(initial=np.inf) < SHORTEST_MONTH * day:
            return None
        plain = cls(0, 0.0, 0.0, attrs["units"], calendar_of(attrs), day)
        try:
            months = plain._month_of(stamps)
        except (ValueError, OverflowError):  # a calendar that cftime lacks, such as "none"
            return None
        offsets = {anchor: (stamps - plain._within(months, anchor)).round(6) for anchor in ANCHORS}
        anchor = min(offsets, key=lambda a: (np.ptp(offsets[a]), offsets[a].any()))
        # Even steps, as of 30 days, are months only if they keep to the calendar exactly.
        loosest = LOOSEST_STAMP * day if (expected and steps.size < 2) or np.ptp(steps) else 0
        counts = np.unique(np.diff(months)).tolist() or [expected]
        if len(counts) > 1 or not counts[0] or np.ptp(offsets[anchor]) > loosest:
            return None
        offset = float(np.quantile(offsets[anchor], 0.5, method="higher"))
        return replace(plain, count=counts[0], anchor=anchor, offset=offset)

    def after(self, last: Any, steps: np.ndarray) -> np.ndarray:
        """The stamps so many steps after `last`."""
        months = self._month_of(np.asarray(last)) + self.count * steps
        start, end = (self._within(months, anchor) for anchor in (0.0, 1.0))
        stamps = start + self.anchor * (end - start) + self.offset
        return stamps - self.day * np.maximum((stamps - end) // self.day + 1, 0)  # no February 30

    def _month_of(self, stamps: np.ndarray) -> np.ndarray:
        import cftime

        dates = np.ravel(cftime.num2date(stamps, self.units, self.calendar))
        return np.reshape([12 * date.year + date.month - 1 for date in dates], stamps.shape)

    def _within(self, months: np.ndarray, share: float) -> np.ndarray:
        import cftime

        edges = np.union1d(months, months + 1)
        dates = [cftime.datetime(m // 12, m % 12 + 1, 1, calendar=self.calendar) for m in edges]
        stamps = np.asarray(cftime.date2num(dates, self.units, self.calendar), float)
        start, end = (stamps[np.searchsorted(edges, months + n)] for n in (0, 1))
        return start + share * (end - start)
