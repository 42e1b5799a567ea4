"""The parts of a file or a folder as one data set: chosen, joined, converted and checked."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from runtime.errors import InputError
from runtime.readers import calendars, coordinates, fields, inference, matching
from runtime.readers.coordinates import Step
from runtime.readers.fields import Channel, names_of
from runtime.readers.formats import OpenFiles
from runtime.readers.part import Part, Request
from runtime.readers.roles import TIME
from runtime.readers.series import Series, check_alike, time_in_units_of

PIECE_VALUES = 2**22  # read at once, which bounds the memory beside the result


class DataSet:
    """One series of parts; or several side by side, where each field has files of its own."""

    def __init__(
        self, parts: list[Part], opener: OpenFiles, request: Request, left_out: Mapping[str, str]
    ) -> None:
        self.opener, self.request, self.left_out = opener, request, dict(left_out)
        self.series = [Series(held, opener, request.by_names) for held in self._choose(parts)]
        self.parts = [part for series in self.series for part in series.parts]
        self.first, self.time = self.parts[0], self.series[0].time
        heads = (channel for series in self.series for channel in series.first.channels)
        self.channels = sorted(heads, key=lambda channel: channel.slot)
        self.shape = (*self.series[0].lengths, len(self.channels), *self.first.grid.shape)
        for series in self.series[1:]:
            self._check_beside(series)
        self.matched = matching.Channels(self.parts, len(self.channels), request.meaning)
        self.problems = self.matched.problems[:3]

        time, expected = self.time, request.meaning.months
        self.months = (
            calendars.Months.of(time.values, time.attrs, expected)
            if time and not request.by_names
            else None
        )
        name = self.first.dimensions.get(TIME, TIME)
        step = coordinates.step_of(time, name, self.months) if time else None
        if isinstance(step, Step) and step.size < 0:
            step = f"{name} runs backwards"
        self.step = step if isinstance(step, Step) else None
        if isinstance(step, str):
            learnt = matching.learnt_step(request.spec)
            self.problems.append(step + f", and the model's time step is {learnt}" * bool(learnt))
        self.spacing = matching.spacing(grid := self.first.grid)[0]
        self.place = () if grid.moves else grid.place  # that all of it shares
        for part in (part for part in self.parts if part.grid is not grid):
            where = () if request.by_names or (grid.moves and part.grid.moves) else grid.place
            if found := matching.grid_problems(
                part, self.spacing, where, "the first file's", f" in {part.title}"
            ):
                self.problems += found
                self.place, own = (), matching.spacing(part.grid)[0]
                self.spacing = {
                    r: s for r, s in self.spacing.items() if r in own and not s.differs(own[r])
                }
                break
        kinds = {
            calendars.kind_of(p.time.attrs): p
            for p in self.parts
            if p.time and calendars.is_dated(p.time.attrs)
        }
        if len(kinds) > 1:
            self.problems.append(
                " and ".join(f"{p.title} has the {kind} calendar" for kind, p in kinds.items())
            )

    def _choose(self, parts: list[Part]) -> list[list[Part]]:
        """For each series, its parts with their channels."""
        kinds: dict[frozenset[str], list[Part]] = {}
        for part in parts:
            names = {f.variable.base.casefold() for f in part.fields if TIME in f.order}
            kinds.setdefault(
                frozenset(names or (f.variable.base.casefold() for f in part.fields)), []
            ).append(part)
        every = [name for names in kinds for name in names]
        apart = len(set(every)) == len(every) and not any(map(fields.is_placeholder, every))
        if len(kinds) == 1 or not apart or not all(kinds):
            chosen = [self._with(self._on_grid(part), self._pick([part])) for part in parts]
            return [[_in_order_of(part, chosen[0]) for part in chosen]]

        groups = list(kinds.values())
        if timed := [held for held in groups if held[0].lengths[1] > 1 or len(held) > 1]:
            for held in (held for held in groups if held not in timed and not held[0].time):
                self.left_out[held[0].path.name] = "it has no time axis"
                groups.remove(held)
        channels, found = self._pick([held[0] for held in groups]), []
        for first, *others in groups:
            if own := [channel for channel in channels if channel.field in first.fields]:
                found.append([self._with(self._on_grid(first), own)])
                for part in others:
                    again = self._pick([part], Request(None, (), (*(c.label for c in own),)))
                    slots = itertools.chain((c.slot for c in own), itertools.repeat(0))
                    found[-1].append(
                        self._with(
                            part, [c._replace(slot=s) for c, s in zip(again, slots, strict=False)]
                        )
                    )
            else:
                self.left_out |= {
                    part.path.name: "its fields are not asked for" for part in (first, *others)
                }
        return found

    def _pick(self, parts: list[Part], request: Request | None = None) -> list[Channel]:
        request, held = request or self.request, [f for part in parts for f in part.fields]
        try:
            chosen = fields.choose(held, request.fields, request.spec, parts[0].left_out)
        except InputError as error:
            raise InputError(
                f"{parts[0].path.parent if parts[1:] else parts[0].path}: {error}"
            ) from None
        return [channel._replace(slot=slot) for slot, channel in enumerate(chosen)]

    def _on_grid(self, part: Part) -> Part:
        if (spec := self.request.spec) and part.grid.shape != spec.grid:
            error = inference.wrong_grid(part.main, [part.order] if part.order else [], spec)
            raise InputError(f"{part.path}: {error}")
        return part

    def _with(self, part: Part, channels: list[Channel]) -> Part:
        unread = {f.variable.name for f in part.fields} - {c.field.variable.name for c in channels}
        if not part.group or not self.left_out.keys() & part.left_out.keys():
            self.left_out |= {
                **part.left_out,
                **dict.fromkeys(sorted(unread), "it is not asked for"),
            }
        return replace(part, channels=tuple(channels))

    def _check_beside(self, series: Series) -> None:
        first, time = self.series[0], series.time
        check_alike(series.first, self.first, None)
        same = series.lengths == first.lengths
        if same and time and self.time:
            time = time_in_units_of(series.first, time, self.first, self.time)
            slack = coordinates.TOLERANCE * np.abs(np.diff(self.time.values)).max(initial=0)
            same = bool((np.abs(time.values - self.time.values) <= slack).all())
        if not same:
            ours, theirs = (
                f"{s.first.title} has {' × '.join(map(str, s.lengths))} frames"
                + (
                    f" from {s.time.values.flat[0]:g} {s.time.attrs.get('units', '')}".rstrip()
                    if s.time
                    else ""
                )
                for s in (series, first)
            )
            raise InputError(
                f"{ours}, and {theirs}; the fields of a folder must have the same times"
            )

    def read(self, rows: range, frames: range) -> np.ndarray:
        """Both ranges rise."""
        block = np.empty((len(rows), len(frames), *self.shape[2:]), np.float32)
        frames_at_once = max(PIECE_VALUES // math.prod(self.shape[2:]), 1)
        rows_at_once = max(frames_at_once // max(len(frames), 1), 1)
        starts = range(0, len(rows), rows_at_once), range(0, len(frames), frames_at_once)
        for i, j, series in itertools.product(*starts, self.series):
            where = slice(i, i + rows_at_once), slice(j, j + frames_at_once)
            series.fill(block[where], rows[where[0]], frames[where[1]], self.matched.conversions)
        return block

    def notes(self) -> list[str]:
        """Choices that the user may not expect."""
        first, request, notes = self.first, self.request, [*self.matched.notes]
        if self.series[0].axis:
            notes.append(f"The {len(self.series[0].parts)} files or groups are joined in time.")
        if len(self.series) > 1:
            notes.append("The files hold different fields, and are read as one data set.")
        for role in first.grid.flipped:
            name = first.dimensions.get(role, role)
            notes.append(f"{name} descends in the file. It is read, and written out, ascending.")
        if any(part.grid.shift for part in self.parts):
            notes.append(f"Longitudes are rolled to begin at {request.origin:g}, in outputs too.")
        if first.grid.moves:
            notes.append("The grid moves. Outputs have its coordinates at the last given frame.")
        if self.step and self.time and self.time.jitter and self.step.slack > 1e-4 * self.step.size:
            notes.append(
                f"Frames were written at the solver's nearest step, {self.step} apart on average."
            )
        names = names_of(self.channels) or ()
        if (
            request.spec
            and len(names) > 1
            and not (request.fields or fields.engine_names(request.spec))
        ):
            notes.append(
                f"This engine's channels have no names, so the fields are taken in the order "
                f"{','.join(names)}. --fields sets another."
            )
        notes += first.notes
        if first.predicted and request.spec:
            notes.append(
                "The input is itself a forecast. Its frames are taken as real, so trust leaves out "
                "the error that they already have."
            )
        return notes


def _in_order_of(part: Part, first: Part) -> Part:
    """The files of a folder may list the same fields in different orders."""
    ours, theirs = ([name.casefold() for name in names_of(p.channels) or ()] for p in (part, first))
    if ours == theirs or sorted(set(ours)) != sorted(theirs):
        return part
    channels = (
        part.channels[ours.index(name)]._replace(slot=slot) for slot, name in enumerate(theirs)
    )
    return replace(part, channels=tuple(channels))
