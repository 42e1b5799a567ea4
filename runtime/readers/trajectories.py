"""The lazy array that every command reads its data through."""

import dataclasses
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from runtime.errors import InputError
from runtime.readers.coordinates import Coordinate, Step
from runtime.readers.fields import engine_names
from runtime.readers.part import Request
from runtime.readers.roles import TIME, X, Y
from runtime.readers.sampling import Sampling, mismatches
from runtime.readers.series import Series
from runtime.spec import Spec

ALL = slice(None)
DESCRIBED = (
    "shape",
    "channels",
    "units",
    "dimensions",
    "time_step",
    "time_units",
    "spacing",
    "periodic",
    "notes",
)


@dataclass(frozen=True, eq=False, repr=False)
class Trajectories:
    """(trajectory, time, channel, x, y) in files. Indexing reads, and `view` does not.

    What is read is finite, C-ordered float32 in physical units, or else `InputError` says where
    it is not. The files close when the last view of them goes.
    """

    _series: Series
    _request: Request
    _sampling: Sampling
    _rows: range
    _frames: range
    paths: tuple[Path, ...]  # every file that is read, linked ones included
    notes: tuple[str, ...] = ()  # choices made in reading that the user may not expect

    ndim: ClassVar[int] = 5
    dtype: ClassVar[np.dtype] = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self._rows), len(self._frames), *self._series.shape[2:]

    @property
    def channels(self) -> tuple[str, ...] | None:
        """The file's names, in the order read."""
        return self._series.first.names

    @property
    def units(self) -> tuple[str, ...]:
        """For each channel; "" where the file does not say."""
        return tuple(channel.units for channel in self._series.first.channels)

    @property
    def dimensions(self) -> tuple[str, str, str]:
        """The file's names for time, x and y; or else those three words."""
        names = self._series.first.dimensions
        return names.get(TIME, TIME), names.get(X, X), names.get(Y, Y)

    @property
    def coordinates(self) -> dict[str, Coordinate]:
        """Under "time", "x" and "y", those that the file has: 1-D `values`, and `attrs`.

        If the trajectories start at different times, time counts from their first frames.
        """
        found = dict(self._series.coordinates)
        if time := found.get(TIME):
            if (time.values != time.values[0]).any():
                attrs = {"long_name": "time since the first frame"}
                attrs |= {"units": time.units} if time.units else {}
                time = Coordinate(time.values - time.values[:, :1], attrs)
            found[TIME] = time[0][np.asarray(self._frames, int)]
        return found

    @property
    def time_step(self) -> float | None:
        """In `time_units`; None if the file has no times, or uneven ones."""
        step = self._sampling.steps.get(TIME)
        return step.size * self._frames.step if step else None

    @property
    def time_units(self) -> str:
        time = self._series.coordinates.get(TIME)
        return time.units if time else ""

    @property
    def spacing(self) -> tuple[float, ...]:
        """Along x and y; empty unless both are known and even."""
        steps = self._sampling.steps
        return (steps[X].size, steps[Y].size) if X in steps and Y in steps else ()

    @property
    def periodic(self) -> tuple[bool, bool] | None:
        """Along x and y; None where the file does not say."""
        return self._series.first.periodic

    @property
    def problems(self) -> tuple[str, ...]:
        """What `ignore_coordinates` has let pass."""
        return tuple(self._sampling.problems)

    def check_against(self, spec: Spec) -> None:
        """Data that was read with no `spec`, or with another, has not been matched to this one."""
        if spec == self._request.spec:
            return
        ours, theirs = (
            [n.casefold() for n in s] for s in (self.channels or (), engine_names(spec))
        )
        chosen = self._request.fields and sorted(ours) != sorted(theirs)
        if len(ours) > 1 and theirs and ours != theirs and not chosen:
            raise InputError(
                f"the data has the fields {', '.join(self.channels or ())}, and this engine takes "
                f"{', '.join(spec.channels)}; pass engine.spec to read, which matches them"
            )
        steps = dict(self._sampling.steps)
        if step := steps.get(TIME):
            stride = self._frames.step
            steps[TIME] = Step(step.size * stride, step.slack * abs(stride), step.units)
        if not self._request.ignore_coordinates and (problems := mismatches(steps, spec)):
            raise InputError(
                f"{'; '.join(problems)}. Resample the data, or read it with ignore_coordinates=True"
            )

    def describe(self) -> dict[str, Any]:
        """How the data is read, in plain values. It reads one frame, to look for gaps."""
        series, first = self._series, self._series.first
        arrays = {channel.field.variable.name: channel.field for channel in first.channels}
        return {
            "format": series.opener(first.path).format,
            "layout": first.layout or None,
            "files": len(self.paths),
            "arrays": [
                {
                    "name": name,
                    "shape": field.variable.shape,
                    "dtype": field.variable.dtype.name,
                    "axes": field.order,
                }
                for name, field in arrays.items()
            ],
            "left_out": first.left_out,
            **{name: getattr(self, name) for name in DESCRIBED},
            "calendar": getattr(series.coordinates.get(TIME), "attrs", {}).get("calendar"),
            "problems": [*self.problems, *series.first_gaps()],
        }

    def close(self) -> None:
        """Unlock the files now, so that they can be written. A later read opens them again."""
        if self.paths:
            self._series.opener.close()

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<Trajectories {self.shape} from {self._series.first.path}>"

    def view(self, trajectories: slice = ALL, time: slice = ALL) -> Self:
        return dataclasses.replace(self, _rows=self._rows[trajectories], _frames=self._frames[time])

    def __getitem__(self, index: Any) -> np.ndarray:
        """An integer or a slice for trajectory and for time, and then any index of the frames."""
        index = index if isinstance(index, tuple) else (index,)
        spans, after = [], list[Any]()
        for span, item in zip((self._rows, self._frames), (*index, ALL, ALL), strict=False):
            if isinstance(item, slice):
                span = span[item]
                spans.append(span if span.step > 0 else span[::-1])
                after.append(ALL if span.step > 0 else slice(None, None, -1))
            else:
                at = span[operator.index(item)]
                spans.append(range(at, at + 1))
                after.append(0)
        return np.asarray(self._series.read(*spans)[(*after, *index[2:])], order="C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)
