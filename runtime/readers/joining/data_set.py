"""The parts of a file or a folder as one data set: chosen, joined, converted and checked."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from runtime.errors import InputError
from runtime.readers.formats import OpenFiles
from runtime.readers.joining import grouping
from runtime.readers.joining.series import Series, check_alike, time_in_units_of
from runtime.readers.layout import fields
from runtime.readers.layout.file_part import Part
from runtime.readers.layout.request import Request
from runtime.readers.layout.roles import TIME
from runtime.readers.meaning import calendars, coordinates, matching
from runtime.readers.meaning.calendars import Months
from runtime.readers.meaning.coordinates import Interval

PIECE_VALUES = 2**22  # read at once, which bounds the memory beside the result


class DataSet:
    """One series of parts; or several side by side, where each field has files of its own."""

    def __init__(
        self, parts: list[Part], opener: OpenFiles, request: Request, left_out: Mapping[str, str]
    ) -> None:
        self.opener, self.request, self.left_out = opener, request, dict(left_out)
        groups = grouping.group(parts, request, self.left_out)
        self.series = [Series(held, opener, request.as_release_0_3) for held in groups]
        self.parts = [part for series in self.series for part in series.parts]
        self.first = self.parts[0]
        self.time = next((series.time for series in self.series if series.time), None)
        heads = (channel for series in self.series for channel in series.first.channels)
        self.channels = sorted(heads, key=lambda channel: channel.slot)
        self.shape = (*self.series[0].lengths, len(self.channels), *self.first.grid.shape)
        for series in self.series[1:]:
            self._check_beside(series)
        self.matched = matching.MatchedChannels(self.parts, len(self.channels), request.meaning)
        self.months: Months | None = None
        self.time_interval: Interval | None = None
        # The first part that says the most of where it lies speaks for all.
        self.placed = max(self.parts, key=lambda p: (p.grid.on_earth, len(p.grid.place)))
        self.spacing = matching.spacing(grid := self.placed.grid)[0]
        self.place = () if grid.moves else grid.place
        self.problems = [*self.matched.problems[:3], *self._measure_time(), *self._compare_grids()]

    def _measure_time(self) -> list[str]:
        if not (time := self.time):
            return [] if self.request.as_release_0_3 else self._compare_steps()
        stated = [(part.time.attrs, part.title) for part in self.parts if part.time]
        kinds = {calendars.calendar_kind(a): title for a, title in stated if calendars.is_dated(a)}
        if len(kinds) > 1 and not self.request.as_release_0_3:
            return [" and ".join(f"{title} has the {k} calendar" for k, title in kinds.items())]
        if not self.request.as_release_0_3:
            self.months = Months.of(time.values, time.attrs, self.request.meaning.months)
        name = self.first.dimensions.get(TIME, TIME)
        learnt = matching.model_time_step(self.request.spec)
        step = coordinates.interval_of(time, name, self.months)
        if isinstance(step, Interval) and step.size < 0:
            step = f"{name} runs backwards"
        if isinstance(step, str):
            return [step + f", and the model's time step is {learnt}" * bool(learnt)]
        self.time_interval = step
        return []

    def _compare_steps(self) -> list[str]:
        """Where some parts have no times, the others must still agree."""
        usual, whose = matching.model_time_step(self.request.spec), "the model's"
        for part, time in ((part, part.time) for part in self.parts if part.time):
            step = coordinates.interval_of(time, TIME, Months.of(time.values, time.attrs))
            if isinstance(step, str):
                return [f"{step} in {part.title}"]
            if step and usual and step.differs(usual):
                return [f"the time step in {part.title} is {step}, and {whose} is {usual}"]
            if not usual:
                usual, whose = step, f"that in {part.title}"
        return []

    def _compare_grids(self) -> list[str]:
        """What they do not all share is forgotten."""
        grid, steps = self.placed.grid, self.spacing
        for part in (part for part in self.parts if part.grid is not grid):
            where = (
                ()
                if self.request.as_release_0_3 or (grid.moves and part.grid.moves)
                else grid.place
            )
            within = f" in {part.title}"
            if found := matching.grid_problems(part, steps, where, "the first file's", within):
                self.place, own = (), matching.spacing(part.grid)[0]
                self.spacing = {
                    r: s for r, s in steps.items() if r in own and not s.differs(own[r])
                }
                return found
        return []

    def _check_beside(self, series: Series) -> None:
        check_alike(series.first, self.first, None)
        same, time = series.lengths == self.shape[:2], series.time
        if same and time and self.time:
            time = time_in_units_of(series.first, time, self.first, self.time)
            slack = coordinates.TOLERANCE * np.abs(np.diff(self.time.values)).max(initial=0)
            same = bool((np.abs(time.values - self.time.values) <= slack).all())
        if not same:
            raise InputError(
                f"{series}, but {self.series[0]}; the fields of a folder must have the same times"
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
            notes.append(f"{name} descends in the file. It is reversed, so it ascends in outputs.")
        if any(part.grid.shift for part in self.parts):
            notes.append(f"Longitudes are rolled to begin at {request.origin:g}, in outputs too.")
        if first.grid.moves:
            notes.append("The grid moves. Outputs have its coordinates at the last given frame.")
        if (
            self.time_interval
            and self.time
            and self.time.jitter
            and self.time_interval.slack > 1e-4 * self.time_interval.size
        ):
            notes.append(
                "The solver wrote frames at slightly uneven times. They are taken to be "
                f"{self.time_interval} apart, which is their average."
            )
        names, spec = fields.names_of(self.channels) or (), request.spec
        if spec and len(names) > 1 and not (request.fields or fields.engine_names(spec)):
            notes.append(
                f"This engine's channels have no names, so the fields are taken in the order "
                f"{','.join(names)}. Pass --fields to change the order."
            )
        if len(learnt := fields.engine_names(spec)) == len(names) == 1 and not request.fields:
            known = names[0], fields.at_level(names[0], self.channels[0].level)
            if learnt[0].casefold() not in map(str.casefold, known):
                notes.append(f"The field {names[0]} is used as this engine's {learnt[0]}.")
        notes += first.notes
        if first.predicted and request.spec:
            notes.append(
                "The input is itself a forecast. Its frames are treated as exact, so `trusted` "
                "does not count the error that they already have."
            )
        return notes
