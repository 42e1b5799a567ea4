"""What an output says of itself: the input's names, units and coordinates, and the run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from runtime.readers import Coordinate, Trajectories
from runtime.readers.roles import TIME, X, Y
from runtime.spec import Spec


@dataclass(frozen=True)
class Clock:
    """The predicted frames' times, which may be too many to hold."""

    last: float  # of the last given frame. This and the step are both of type int, or neither.
    step: float
    attrs: Mapping[str, Any]

    @classmethod
    def after(cls, given: Trajectories, spec: Spec) -> Self:
        """By the input's times; failing those by the model's step, or else by counting."""
        time, count = given.coordinates.get(TIME), given.shape[1]
        if time and np.isfinite(time.values).all():
            first, last = time.values[0].item(), time.values[-1].item()
            step = given.time_step or (last - first) / max(count - 1, 1)
            step = step or (spec.time_step if spec.time_units == time.units else None)
            if step and isinstance(last, int) and step == int(step):
                return cls(last, int(step), time.attrs)
            if step:
                return cls(float(last), float(step), time.attrs)
        if spec.time_step:
            attrs = {"long_name": "time since the input's first frame"}
            attrs |= {"units": spec.time_units} if spec.time_units else {}
            return cls((count - 1) * float(spec.time_step), float(spec.time_step), attrs)
        return cls(count - 1, 1, {"long_name": "frames since the input's first"})

    def at(self, frames: Any) -> np.ndarray:
        """Of predicted frames, counted from 0."""
        return self.last + self.step * (np.asarray(frames, np.int64) + 1)


@dataclass(frozen=True)
class Labels:
    channels: tuple[str, ...]
    units: tuple[str, ...]
    dimensions: Mapping[str, str]  # the input's names for time, x and y
    clock: Clock
    grid: Mapping[str, Coordinate]  # along x and y, where the input has them
    run: Mapping[str, Any]  # the engine, the seed and the settings

    @classmethod
    def of(cls, given: Trajectories, spec: Spec, run: Mapping[str, Any]) -> Self:
        return cls(
            given.channels or spec.channels,
            given.units,
            dict(zip((TIME, X, Y), given.dimensions, strict=True)),
            Clock.after(given, spec),
            {role: found for role, found in given.coordinates.items() if role != TIME},
            run,
        )

    def of_input(self) -> list[Any]:
        """In plain values, to tell whether the input has changed."""
        grid = {role: (c.values.tolist(), c.attrs) for role, c in self.grid.items()}
        return [self.channels, self.units, self.dimensions, vars(self.clock), grid]
