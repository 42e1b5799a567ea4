"""Joins the parts that hold the same fields, as trajectories or in time, and reads them."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from runtime.errors import InputError
from runtime.readers import values
from runtime.readers.formats import OpenFiles
from runtime.readers.formats.store import errors_naming
from runtime.readers.layout.fields import Channel, Field, names_of
from runtime.readers.layout.file_part import Part
from runtime.readers.layout.roles import CHANNEL, ROLES, TIME, TRAJECTORY
from runtime.readers.meaning import coordinates
from runtime.readers.meaning.coordinates import Coordinate, Interval
from runtime.readers.meaning.units import SAME

Conversions = dict[tuple[Field, int], tuple[float, float]]  # by field and component


class Series:
    """Parts follow each other as trajectories, or in time if they are frames or carry on."""

    def __init__(self, parts: list[Part], opener: OpenFiles, as_release_0_3: bool) -> None:
        times, self.axis = _times(parts), 0
        orders = [list(range(len(parts)))]
        if times and not as_release_0_3:  # the files' own times beat the order of their names
            orders.insert(0, sorted(orders[0], key=lambda index: times[index].values[0, 0]))
        for order in orders if len(parts) > 1 else ():
            arranged = [parts[i] for i in order], times and [times[i] for i in order]
            if _follow_in_time(*arranged):
                (parts, times), self.axis = arranged, 1
                break
        self.parts, self.opener, self.first = parts, opener, parts[0]
        for part in parts[1:]:
            check_alike(part, self.first, self.axis)
        self.starts = [0, *itertools.accumulate(part.lengths[self.axis] for part in parts)]
        rows, frames = self.first.lengths
        self.lengths = (rows, self.starts[-1]) if self.axis else (self.starts[-1], frames)
        self.time: Coordinate | None = None
        if times:
            stamps = [time.values for time in times]
            if self.axis:
                stamps = [np.broadcast_to(s, (max(map(len, stamps)), s.shape[1])) for s in stamps]
            elif len(parts) > 1:
                stamps = [np.broadcast_to(s, p.lengths) for s, p in zip(stamps, parts, strict=True)]
            jitter = max(time.jitter for time in times)
            self.time = Coordinate(np.concatenate(stamps, self.axis), times[0].attrs, "", jitter)

    def __str__(self) -> str:
        text = f"{self.first.title} has {' × '.join(map(str, self.lengths))} frames"
        if time := self.time:
            first, last = time.values[0, [0, -1]]
            text += f" from {first:.10g} to {last:.10g} {time.attrs.get('units', '')}"
        return text.rstrip()

    def fill(self, block: np.ndarray, rows: range, frames: range, convert: Conversions) -> None:
        """Read its channels into their slots. Both ranges rise."""
        for part, places, own in self.parts_spanned(rows, frames):
            target = block[:, places] if self.axis else block[places]
            whole = (rows, frames[places]) if self.axis else (rows[places], frames)
            # Each run of neighbouring slots that one field fills is read at once.
            runs = itertools.groupby(
                enumerate(part.channels), lambda c: (c[1].field, c[1].slot - c[0])
            )
            for (field, _), run in runs:
                channels, attrs = [channel for _, channel in run], field.variable.attrs
                stored = self._stored(part, field, own, [c.component for c in channels])
                found = [convert.get((field, channel.component), SAME) for channel in channels]
                decoded, bad = values.decode(stored, attrs, found)
                if bad.any():
                    at = row, frame, c = np.unravel_index(bad.argmax(), bad.shape)[:3]
                    raise InputError(
                        f"{part.title}: trajectory {whole[0][row]}, frame {whole[1][frame]}, "
                        f"{title_of(part, channels[c])} "
                        + values.describe_gaps(stored[at], bad[at], attrs)
                    )
                target[:, :, channels[0].slot : channels[-1].slot + 1] = decoded

    def parts_spanned(
        self, rows: range, frames: range
    ) -> Iterator[tuple[Part, slice, list[range]]]:
        """The parts that the ranges pass through, which items lie in each, and where."""
        done, own = 0, [rows, frames]
        span = own[self.axis]
        while done < len(span):
            number = bisect.bisect_right(self.starts, span[done]) - 1
            end, offset = bisect.bisect_left(span, self.starts[number + 1]), self.starts[number]
            own[self.axis] = range(span[done] - offset, span[end - 1] + 1 - offset, span.step)
            yield self.parts[number], slice(done, end), own
            done = end

    def _stored(self, part: Part, field: Field, own: list[range], picks: list[int]) -> np.ndarray:
        """A field's stored values on the five axes, of length 1 where it is repeated."""
        rows, frames = own
        if field.strides and len(rows) > 1:
            each = (self._stored(part, field, [range(r, r + 1), frames], picks) for r in rows)
            return np.concatenate(list(each))
        spans = {TRAJECTORY: rows, TIME: frames}
        if field.order.count(CHANNEL) == 1:
            spans[CHANNEL] = range(min(picks), max(picks) + 1)
            picks = [pick - min(picks) for pick in picks]
        index = []
        for axis, (role, length) in enumerate(zip(field.order, field.variable.shape, strict=True)):
            span = spans.get(role, range(length)) if length > 1 else range(1)
            if role == TRAJECTORY and field.strides:
                span = range(length)[rows[0] // field.strides[axis] % length :][:1]
            index.append(slice(span.start, span[-1] + 1, span.step))
        with errors_naming(part.path):
            stored = self.opener(part.path).read(field.variable.name, tuple(index))
        if stored.dtype.kind not in "fiu":  # MATLAB lists complex arrays as plain ones
            raise InputError(f"{part.title} holds {stored.dtype} values, but frames must be real")
        axes = [[a for a, found in enumerate(field.order) if found == r] for r in (*ROLES, "")]
        shape = [math.prod(stored.shape[a] for a in group) for group in axes[:-1]]
        stored = stored.transpose([a for group in axes for a in group]).reshape(shape)
        return part.grid.orient(stored if picks == list(range(shape[2])) else stored[:, :, picks])


def title_of(part: Part, channel: Channel) -> str:
    return f"field {channel.label}" if names_of(part.channels) else f"channel {channel.slot}"


def time_in_units_of(part: Part, time: Coordinate, first: Part, other: Coordinate) -> Coordinate:
    with errors_naming(part.path):
        found = coordinates.in_units_of(time, other)
    if found is None:
        raise InputError(
            f"{part.title} counts time in {time.units}, and {first.title} in {other.units}"
        )
    return found


def _times(parts: list[Part]) -> list[Coordinate]:
    times = [(part, part.time) for part in parts if part.time]
    return (
        [time_in_units_of(*time, *times[0]) for time in times] if len(times) == len(parts) else []
    )


def _follow_in_time(parts: list[Part], times: Sequence[Coordinate]) -> bool:
    if all(part.lengths[1] == 1 for part in parts):
        return True
    runs = any(TRAJECTORY in channel.field.order for channel in parts[0].channels)
    if not times or runs or parts[0].from_start:
        return False
    stamps = np.concatenate([time.values[0] for time in times])
    if isinstance(coordinates.interval_of(times[0].with_values(stamps), TIME), Interval):
        return True
    # Uneven steps inside the parts, as of months, are no reason to cut a series in pieces.
    steps, joints = np.diff(stamps), np.cumsum([part.lengths[1] for part in parts[:-1]]) - 1
    return bool((steps > 0).all() and steps[joints].max() < 1.5 * np.delete(steps, joints).max())


def check_alike(part: Part, first: Part, axis: int | None) -> None:
    """Parts that are joined along an axis; or with None, that hold different fields."""

    def facts(of: Part) -> Iterator[tuple[str, object]]:
        if axis is not None:
            yield "the fields", ", ".join(names_of(of.channels) or ()).casefold() or "with no names"
            yield "a channel count of", len(of.channels)
        yield "a grid of", "×".join(map(str, of.grid.shape))
        if axis is not None:
            yield "a trajectory count of" if axis else "a frame count of", of.lengths[1 - axis]
        if part.grid.dims == first.grid.dims[::-1]:
            yield "x and y along", " and ".join(of.grid.dims)

    for (what, ours), (_, theirs) in zip(facts(part), facts(first), strict=True):
        if ours != theirs:
            raise InputError(
                f"{part.title} has {what} {ours}, but {first.title} has {what} {theirs}; "
                "the files of a folder must be alike"
            )
