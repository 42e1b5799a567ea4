"""Joins parts into one data set, and reads blocks of it."""

import bisect
import itertools
import math
from collections.abc import Iterator

import numpy as np

from runtime.errors import InputError
from runtime.readers import coordinates, values
from runtime.readers.coordinates import Coordinate, Step
from runtime.readers.fields import Field
from runtime.readers.formats import OpenFiles
from runtime.readers.part import Part
from runtime.readers.roles import CHANNEL, ROLES, TIME, TRAJECTORY, X, Y
from runtime.readers.store import blame

PIECE_VALUES = 2**22  # read at once, which bounds the memory beside the result


class Series:
    """Parts follow each other as trajectories, or in time if they are frames or carry on."""

    def __init__(self, parts: list[Part], opener: OpenFiles) -> None:
        self.parts, self.opener, self.first = parts, opener, parts[0]
        times = self._times()
        self.axis = 1 if len(parts) > 1 and _follow_in_time(parts, times) else 0
        for part in parts[1:]:
            _check_alike(part, self.first, self.axis)
        self.starts = [0, *itertools.accumulate(part.shape[self.axis] for part in parts)]
        self.shape = tuple(
            self.starts[-1] if axis == self.axis else length
            for axis, length in enumerate(self.first.shape)
        )
        self.flipped = {part: _descending(part) for part in parts}
        self.coordinates = {
            role: coordinate[::-1] if role in self.flipped[self.first] else coordinate
            for role, coordinate in self.first.coordinates.items()
            if role != TIME
        }
        if times:
            rows = [time.values for time in times]
            if self.axis:
                rows = [np.broadcast_to(r, (max(map(len, rows)), r.shape[1])) for r in rows]
            self.coordinates[TIME] = Coordinate(np.concatenate(rows, self.axis), times[0].attrs)

    def _times(self) -> list[Coordinate]:
        if not all(TIME in part.coordinates for part in self.parts):
            return []
        times = []
        for part in self.parts:
            with blame(part.path):
                time = coordinates.in_units_of(part.coordinates[TIME], self.first.coordinates[TIME])
            times.append(time)
        return times

    def read(self, rows: range, frames: range) -> np.ndarray:
        """Both ranges rise."""
        block = np.empty((len(rows), len(frames), *self.shape[2:]), np.float32)
        frame_size = math.prod(self.shape[2:])
        frames_at_once = max(PIECE_VALUES // frame_size, 1)
        rows_at_once = max(frames_at_once // max(len(frames), 1), 1)
        for i in range(0, len(rows), rows_at_once):
            for j in range(0, len(frames), frames_at_once):
                where = slice(i, i + rows_at_once), slice(j, j + frames_at_once)
                self._fill(block[where], rows[where[0]], frames[where[1]])
        return block

    def first_gaps(self) -> list[str]:
        """What is wrong with the first frame, so that the user hears of land with all the rest."""
        try:
            self.read(range(1), range(1))
        except InputError as error:
            return [str(error)]
        return []

    def _fill(self, block: np.ndarray, rows: range, frames: range) -> None:
        for number, places in self._crossed((rows, frames)[self.axis]):
            part, whole = self.parts[number], [rows, frames]
            span = whole[self.axis] = whole[self.axis][places]
            own = list(whole)
            offset = self.starts[number]
            own[self.axis] = range(span.start - offset, span.stop - offset, span.step)
            target = block[:, places] if self.axis else block[places]
            for _, run in itertools.groupby(enumerate(part.channels), lambda c: id(c[1].field)):
                slots, channels = zip(*run, strict=True)
                field = channels[0].field
                attrs = field.variable.attrs
                stored = self._stored(part, field, own, [c.component for c in channels])
                decoded, bad = values.decode(stored, attrs)
                if bad.any():
                    row, frame, c = map(int, np.unravel_index(bad.argmax(), bad.shape)[:3])
                    name = f"field {part.names[slots[c]]}" if part.names else f"channel {slots[c]}"
                    raise InputError(
                        f"{part.title}: trajectory {whole[0][row]}, frame {whole[1][frame]}, "
                        f"{name} {values.describe_gaps(stored[row, frame, c], attrs)}"
                    )
                target[:, :, slots[0] : slots[-1] + 1] = decoded

    def _crossed(self, span: range) -> Iterator[tuple[int, slice]]:
        """The parts that a range passes through, and which of its items lie in each."""
        done = 0
        while done < len(span):
            number = bisect.bisect_right(self.starts, span[done]) - 1
            end = bisect.bisect_left(span, self.starts[number + 1])
            yield number, slice(done, end)
            done = end

    def _stored(self, part: Part, field: Field, own: list[range], picks: list[int]) -> np.ndarray:
        """A field's stored values on the five axes, of length 1 where it is repeated."""
        spans = dict(zip((TRAJECTORY, TIME), own, strict=True))
        if field.order.count(CHANNEL) == 1:
            spans[CHANNEL] = range(min(picks), max(picks) + 1)
            picks = [pick - min(picks) for pick in picks]
        index = tuple(
            slice(span.start, span[-1] + 1, span.step)
            if (span := spans.get(role)) and length > 1
            else slice(None)
            for role, length in zip(field.order, field.variable.shape, strict=True)
        )
        with blame(part.path):
            stored = self.opener(part.path).read(field.variable.name, index)
        if stored.dtype.kind not in "fiu":  # MATLAB lists complex arrays as plain ones
            raise InputError(f"{part.title} holds {stored.dtype} values, and frames must be real")
        axes = [[a for a, found in enumerate(field.order) if found == r] for r in (*ROLES, "")]
        shape = [math.prod(stored.shape[a] for a in group) for group in axes[:5]]
        stored = stored.transpose([a for group in axes for a in group]).reshape(shape)
        if picks != list(range(shape[2])):
            stored = stored[:, :, picks]
        return np.flip(stored, tuple(map(ROLES.index, self.flipped[part])))


def _follow_in_time(parts: list[Part], times: list[Coordinate]) -> bool:
    if all(part.shape[1] == 1 for part in parts):
        return True
    if not times or any(TRAJECTORY in channel.field.order for channel in parts[0].channels):
        return False
    stamps = np.concatenate([time.values[0] for time in times])
    if isinstance(coordinates.step_of(Coordinate(stamps, times[0].attrs), TIME), Step):
        return True
    # Uneven steps inside the parts, as of months, are no reason to cut a series in pieces.
    steps, joints = np.diff(stamps), np.cumsum([part.shape[1] for part in parts[:-1]]) - 1
    return bool((steps > 0).all() and steps[joints].max() < 1.5 * np.delete(steps, joints).max())


def _check_alike(part: Part, first: Part, axis: int) -> None:
    def facts(of: Part) -> dict[str, str]:
        return {
            "the fields": ", ".join(of.names or ()).casefold() or "with no names",
            "a channel count of": str(of.shape[2]),
            "a grid of": "{}×{}".format(*of.shape[3:]),
            "a trajectory count of" if axis else "a frame count of": str(of.shape[1 - axis]),
        }

    pairs = [(what, ours, facts(first)[what]) for what, ours in facts(part).items()]
    for channel, other in zip(part.channels, first.channels, strict=False):
        if channel.units and other.units:
            pairs.append(("the units", channel.units, other.units))
    grid, usual = ([of.dimensions.get(role, "") for role in (X, Y)] for of in (part, first))
    if grid == usual[::-1]:
        pairs.append(("x and y along", " and ".join(grid), " and ".join(usual)))
    for what, ours, theirs in pairs:
        if ours != theirs:
            raise InputError(
                f"{part.title} has {what} {ours}, and {first.title} has {what} {theirs}; "
                "the files of a folder must be alike"
            )


def _descending(part: Part) -> tuple[str, ...]:
    found = {r: coordinates.differences(c) for r, c in part.coordinates.items() if r in (X, Y)}
    return tuple(role for role, steps in found.items() if steps.size and (steps < 0).all())
