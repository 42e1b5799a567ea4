"""What an output says of itself: the input's names, units and coordinates, and the run."""

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from runtime.engine.meaning import Meaning
from runtime.engine.spec import Spec
from runtime.readers import Coordinate, Trajectories
from runtime.readers.layout.roles import SPACE, TIME
from runtime.readers.meaning import calendars
from runtime.readers.meaning.calendars import Months


@dataclass(frozen=True)
class Clock:
    """The predicted frames' times, which may be too many to hold."""

    last: Any  # the last given frame's time, or each start's; of type int if the step is
    step: float
    attrs: Mapping[str, Any]
    months: Months | None = None  # in place of the step

    @classmethod
    def after(cls, given: Trajectories, spec: Spec) -> tuple[Self, Self | None]:
        """The time that the starts share; and where they have different dates, those too."""
        time, dates, count = given.coordinates.get(TIME), given.times, given.shape[1]
        if not (time and dates and np.isfinite(time.values).all()):
            return cls.by_model(spec, count), None
        first, last = time.values[0].item(), time.values[-1].item()
        step = given.time_step or (last - first) / max(count - 1, 1)
        step = step or (spec.time_step if spec.time_units == time.units else None)
        meaning, months = spec.meaning, given.months
        if meaning and spec.time_step and not meaning.months and given.time_step == spec.time_step:
            months = None  # a few even steps may fall on one day of the month by chance
        if not (step or months):
            return cls.by_model(spec, count), None
        whole = isinstance(last, int) and step and step == int(step)
        last, step = (last, int(step or 0)) if whole else (float(last), float(step or 0))
        if calendars.is_dated(time.attrs) or not calendars.is_dated(dates.attrs):
            return cls(last, step, time.attrs, months), None
        each = cls(
            dates.values[:, -1:].astype(np.int64 if whole else float), step, dates.attrs, months
        )
        if months:
            attrs = {**time.attrs, "units": "months"}
            return cls((count - 1) * months.count, months.count, attrs), each
        return cls(last, step, time.attrs), each

    @classmethod
    def by_model(cls, spec: Spec, given: int) -> Self:
        """For an input with no times: by the model's step, or else by counting."""
        if spec.time_step:
            attrs = {"long_name": "time since the input's first frame"}
            attrs |= {"units": spec.time_units} if spec.time_units else {}
            return cls((given - 1) * float(spec.time_step), float(spec.time_step), attrs)
        return cls(given - 1, 1, {"long_name": "frames since the input's first"})

    def at(self, frames: Any, starts: Any = None) -> np.ndarray:
        """Of predicted frames, counted from 0; with a row for each of `starts`, if they differ."""
        last = self.last if starts is None else self.last[starts]
        steps = np.asarray(frames, np.int64) + 1
        return self.months.after(last, steps) if self.months else last + self.step * steps


@dataclass(frozen=True)
class Labels:
    channels: tuple[str, ...]
    units: tuple[str, ...]
    levels: tuple[str, ...]
    clock: Clock
    run: Mapping[str, Any]  # the engine, the seed and the settings
    dimensions: Mapping[str, str] = field(default_factory=dict)  # the input's names, by role
    grid: Mapping[str, Coordinate] = field(default_factory=dict)  # along x and y
    others: Mapping[str, Coordinate] = field(default_factory=dict)  # 2-D ones, and the grid's map
    dates: Clock | None = None  # of each start, where they differ

    @classmethod
    def of(cls, given: Trajectories, spec: Spec, run: Mapping[str, Any]) -> Self:
        bare, (clock, dates) = cls.of_array(spec, given.shape[1], run), Clock.after(given, spec)
        return cls(
            given.channels or spec.channels,
            given.units if any(given.units) else bare.units,
            given.levels if any(given.levels) else bare.levels,
            clock,
            run,
            dict(zip((TIME, *SPACE), given.dimensions, strict=True)),
            {role: found for role, found in given.coordinates.items() if role != TIME},
            given.grid_coordinates(),
            dates,
        )

    @classmethod
    def of_array(cls, spec: Spec, given: int, run: Mapping[str, Any]) -> Self:
        """A bare array is taken to mean what the model's data did."""
        meaning, none = spec.meaning or Meaning(), ("",) * len(spec.channels)
        clock = Clock.by_model(spec, given)
        return cls(spec.channels, meaning.units or none, meaning.levels or none, clock, run)

    def of_input(self, version: int) -> list[Any]:
        """In plain values, to tell whether the input of an unfinished run has changed."""
        grid = {role: (c.values.tolist(), c.attrs) for role, c in self.grid.items()}
        clock = {"last": self.clock.last, "step": self.clock.step, "attrs": self.clock.attrs}
        found = [self.channels, self.units, self.dimensions, clock, grid]
        if version == 1:
            return found
        months = self.clock.months and dataclasses.astuple(self.clock.months)
        others = {
            name: hashlib.sha256(c.values.tobytes()).hexdigest() for name, c in self.others.items()
        }
        return [*found, self.levels, months, others, self.dates and self.dates.last.tolist()]
