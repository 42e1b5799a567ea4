"""The lazy array that every command reads its data through."""

import dataclasses
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from runtime.engine.meaning import Meaning
from runtime.engine.spec import Spec
from runtime.errors import InputError
from runtime.readers import sources
from runtime.readers.joining import grouping
from runtime.readers.joining.data_set import DataSet
from runtime.readers.layout.fields import UNASKED, engine_names, names_of, short_list
from runtime.readers.layout.request import Request
from runtime.readers.layout.roles import SPACE, TIME
from runtime.readers.meaning import matching, place
from runtime.readers.meaning.calendars import Months
from runtime.readers.meaning.coordinates import Coordinate, Interval, load

ALL = slice(None)
DESCRIBED = "shape channels units levels dimensions time_step time_units spacing periodic left_out"


@dataclass(frozen=True, eq=False, repr=False)
class Trajectories:
    """(trajectory, time, channel, x, y) in files. Indexing reads, and `view` does not.

    What is read is finite, C-ordered float32 in physical units, or else `InputError` says where
    it is not. The files close when the last view of them goes.
    """

    _source: sources.Source
    _data: DataSet
    _rows: range
    _frames: range
    paths: tuple[Path, ...]  # every file that is read, linked ones included

    ndim: ClassVar[int] = 5
    dtype: ClassVar[np.dtype] = np.dtype(np.float32)

    @classmethod
    def open(cls, source: sources.Source, request: Request) -> Self:
        data, paths = sources.open_data(source, request)
        return cls(source, data, range(data.shape[0]), range(data.shape[1]), paths)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self._rows), len(self._frames), *self._data.shape[2:]

    @property
    def channels(self) -> tuple[str, ...] | None:
        """The file's names, in the order read."""
        return names_of(self._data.channels)

    @property
    def units(self) -> tuple[str, ...]:
        """Of each channel as it is read; "" where neither the file nor the engine says."""
        return tuple(self._data.matched.units)

    @property
    def levels(self) -> tuple[str, ...]:
        """Of each channel, such as "850 hPa"; "" where neither says."""
        pairs = zip(self._data.channels, self._data.matched.levels, strict=True)
        return tuple(channel.level or level for channel, level in pairs)

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The file's names for time, x and y; or else those three words."""
        return tuple(self._data.first.dimensions.get(role, role) for role in (TIME, *SPACE))

    @property
    def times(self) -> Coordinate | None:
        """(trajectory, time), as the file counts it."""
        if not (time := self._data.time):
            return None
        whole = np.broadcast_to(time.values, self._data.shape[:2])
        return time.with_values(whole[_slice(self._rows), _slice(self._frames)])

    @property
    def coordinates(self) -> dict[str, Coordinate]:
        """Under "time", "x" and "y", those that the file has: 1-D `values`, and `attrs`.

        If the trajectories start at different times, time counts from their first frames.
        """
        found = dict(self._data.first.grid.axes)
        if time := self._data.time:
            if (time.values != time.values[0]).any():
                attrs = {"long_name": "time since the first frame"}
                attrs |= {"units": time.units} if time.units else {}
                time = Coordinate(time.values - time.values[:, :1], attrs)
            found[TIME] = time[0][_slice(self._frames)]
        return found

    def grid_coordinates(self) -> dict[str, Coordinate]:
        """By name, the grid's other coordinates at the last frame, and its map.

        Each is (x, y), of length 1 along an axis that it does not vary on.
        """
        last = range(self._frames[-1], self._frames[-1] + 1)
        part, _, (_, frames) = next(self._data.series[0].parts_spanned(range(1), last))
        store, grid, found = self._data.opener(part.path), part.grid, {}
        for other in grid.others:
            if "grid_mapping_name" in other.attrs or not other.dims:
                attrs = load(store, dataclasses.replace(other, values=np.zeros(()))).attrs
                found[other.base] = Coordinate(np.zeros((), np.int32), attrs)
            else:
                mesh = place.mesh(
                    store, other, grid.dims, {part.dimensions.get(TIME, ""): frames[0]}
                )
                found[other.base] = mesh.with_values(grid.orient(mesh.values))
        return found

    @property
    def _time_interval(self) -> Interval | None:
        return self._data.time_interval and self._data.time_interval * self._frames.step

    @property
    def time_step(self) -> float | None:
        """In `time_units`, and of months their mean; None if there are no times, or uneven ones."""
        return self._time_interval.size if self._time_interval else None

    @property
    def time_units(self) -> str:
        return self._data.time.units if self._data.time else ""

    @property
    def months(self) -> Months | None:
        """How the dates go on, if they are whole calendar months apart."""
        months = self._data.months
        return months and dataclasses.replace(months, count=months.count * self._frames.step)

    @property
    def spacing(self) -> tuple[float, ...]:
        """Along x and y; empty unless both are known and even."""
        steps = self._data.spacing
        return tuple(steps[role].size for role in SPACE) if len(steps) == len(SPACE) else ()

    @property
    def periodic(self) -> tuple[bool, ...] | None:
        """Along x and y; None where the file does not say."""
        return self._data.first.periodic

    @property
    def meaning(self) -> Meaning | None:
        """What a model that learns this data remembers of it."""
        if self._data.request.as_release_0_3:
            return None
        units, levels = (texts * any(texts) for texts in (self.units, self.levels))
        return Meaning(
            units,
            levels,
            self._time_interval.months if self._time_interval else 0,
            self._data.place,
        )

    @property
    def left_out(self) -> dict[str, str]:
        """Each array or file that is not read, and why."""
        return dict(self._data.left_out)

    @property
    def notes(self) -> tuple[str, ...]:
        """Choices made in reading that the user may not expect."""
        notes, request = self._data.notes(), self._data.request
        for name, reason in self.left_out.items():
            # With fields named, the rest go without saying. `runtime.info` lists them all.
            unnamed = not (request.spec or request.fields) and name in self._data.first.gridded
            if unnamed or reason in (sources.OUR_OUTPUT, grouping.STATIC_FILE):
                notes.append(f"{name} is not read: {reason}.")
        if files := [p.name for p in self.paths if self._data.left_out.get(p.name) == UNASKED]:
            notes.append(f"Files with none of the wanted fields are not read: {short_list(files)}.")
        return tuple(notes)

    @property
    def problems(self) -> tuple[str, ...]:
        """What `ignore_coordinates` has let pass."""
        return self._problems_for(self._data.request.spec)

    def _problems_for(self, spec: Spec | None) -> tuple[str, ...]:
        return (
            *self._data.problems,
            *matching.model_problems(self._data.placed, self._time_interval, spec),
        )

    def first_frame_problems(self) -> list[str]:
        """What is wrong with the first frame, so that the user hears of land with all the rest."""
        try:
            self[0, 0]
        except InputError as error:
            return [str(error)]
        return []

    def _reopened(self, **changes: Any) -> Self:
        """With another request. It is the same view, unless the frames are now joined otherwise."""
        request = dataclasses.replace(self._data.request, origin=None, **changes)
        again = self.open(self._source, request)
        same = again._data.shape == self._data.shape
        return dataclasses.replace(again, _rows=self._rows, _frames=self._frames) if same else again

    def as_release_0_3(self) -> Self:
        """As release 0.3 read it, to go on with a run that it began."""
        return self._reopened(as_release_0_3=True)

    def matched_to(self, spec: Spec) -> Self:
        """Data that was read with no `spec`, or with another, as this engine must get it."""
        data, request = self, self._data.request
        if spec != request.spec:
            ours, theirs = (
                [n.casefold() for n in s] for s in (self.channels or (), engine_names(spec))
            )
            chosen = request.fields and sorted(ours) != sorted(theirs)
            if len(ours) > 1 and theirs and ours != theirs and not chosen:
                raise InputError(
                    f"the data has the fields {', '.join(self.channels or ())}, and this engine "
                    f"takes {', '.join(spec.channels)}; use runtime.read(path, engine.spec) to "
                    "match them by name"
                )
            first = self._data.first
            if first.main.dims or first.grid.place or any(self.units):
                data = self._reopened(spec=spec)
            if data.shape != self.shape:
                raise InputError(
                    "this engine needs the data's axes or fields read differently; use "
                    "runtime.read(path, engine.spec)"
                )
        if (problems := data._problems_for(spec)) and not request.ignore_coordinates:
            raise InputError(
                f"{'; '.join(problems)}. Resample the data, or read it with ignore_coordinates=True"
            )
        return data

    def describe(self) -> dict[str, Any]:
        """How the data is read, in plain values. It reads one frame, to look for gaps."""
        data, first = self._data, self._data.first
        arrays = {channel.field.variable: channel.field.order for channel in data.channels}
        return {
            "format": data.opener(first.path).format,
            "layout": first.layout or None,
            "files": len(self.paths),
            "arrays": [
                {"name": array.name, "shape": array.shape, "dtype": array.dtype.name, "axes": order}
                for array, order in arrays.items()
            ],
            **{name: getattr(self, name) for name in DESCRIBED.split()},
            "months": self._time_interval.months if self._time_interval else 0,
            "calendar": data.time.attrs.get("calendar") if data.time else None,
            "place": first.grid.place,
            "notes": data.notes(),
            "problems": [*self.problems, *self.first_frame_problems()],
        }

    def close(self) -> None:
        """Unlock the files now, so that they can be written. A later read opens them again."""
        self._data.opener.close()

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<Trajectories {self.shape} from {self._data.first.path}>"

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
        return np.asarray(self._data.read(*spans)[(*after, *index[2:])], order="C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def _slice(span: range) -> slice:
    return slice(span.start, span.stop if span.stop >= 0 else None, span.step) if span else slice(0)
