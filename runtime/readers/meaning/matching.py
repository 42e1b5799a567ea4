"""Whether data means what the model's did, or what a folder's first file does."""

import re
from collections.abc import Mapping, Sequence

from runtime.engine.meaning import Landmarks, Meaning
from runtime.engine.spec import Spec
from runtime.errors import InputError
from runtime.readers.joining.series import Conversions, title_of
from runtime.readers.layout.fields import Channel
from runtime.readers.layout.file_part import Part
from runtime.readers.layout.roles import SPACE
from runtime.readers.meaning import coordinates, place, units
from runtime.readers.meaning.coordinates import Interval
from runtime.readers.meaning.place import Grid

DIFFERENCE = re.compile("anomal|difference|perturbation|increment", re.IGNORECASE)


class MatchedChannels:
    """Each slot's units and level: the model's, or else those of the first file that has them."""

    def __init__(self, parts: Sequence[Part], count: int, meaning: Meaning) -> None:
        self.units, self.levels = (list(s or [""] * count) for s in (meaning.units, meaning.levels))
        self.conversions: Conversions = {}
        self.notes: dict[str, None] = {}  # in order, each once
        self.problems: list[str] = []
        self._units_of, self._level_of = ["the model's"] * count, ["the model's"] * count
        for part in parts:
            for channel in part.channels:
                self._check_level(part, channel)
                self._convert(part, channel)

    def _check_level(self, part: Part, channel: Channel) -> None:
        ours, theirs = channel.level, self.levels[slot := channel.slot]
        if not theirs:
            self.levels[slot], self._level_of[slot] = ours, f"that of {part.title}"
        elif not _same_level(ours, theirs):
            self.problems.append(
                f"{title_of(part, channel)} of {part.title} is at the level {ours}, "
                f"and {self._level_of[slot]} is at {theirs}"
            )

    def _convert(self, part: Part, channel: Channel) -> None:
        ours, theirs = channel.units, self.units[slot := channel.slot]
        if not theirs:
            self.units[slot], self._units_of[slot] = ours, f"that of {part.title}"
        if (found := units.conversion(ours, theirs)) is None:
            raise InputError(
                f"{part.title}: {title_of(part, channel)} is in {ours}, and "
                f"{self._units_of[slot]} is in {theirs}. No exact conversion is known; "
                "convert the field, or correct its units attribute"
            )
        variable = channel.field.variable
        said = map(variable.text, ("units_metadata", "standard_name", "long_name"))
        if found[1] and DIFFERENCE.search(" ".join(said)):  # 1 K warmer is 1 °C warmer
            found = found[0], 0.0
        if found != units.SAME:
            self.conversions[channel.field, channel.component] = found
            self.notes[f"{variable.base} is converted from {ours} to {theirs}."] = None


def _same_level(ours: str, theirs: str) -> bool:
    (a, _, a_units), (b, _, b_units) = ours.partition(" "), theirs.partition(" ")
    if not (a and b) or ours == theirs:
        return True
    if a_units and b_units and ours.endswith(" deep") != theirs.endswith(" deep"):
        return False
    return a == b and units.conversion(a_units, b_units) == units.SAME


def spacing(grid: Grid) -> tuple[dict[str, Interval], dict[str, str]]:
    """By role, the even steps of a grid, and what is uneven."""
    names = dict(zip(SPACE, grid.dims, strict=True))
    measured = {role: axis for role, axis in grid.axes.items() if not axis[::-1].is_index}
    found = {r: coordinates.interval_of(axis, names[r] or r) for r, axis in measured.items()}
    steps = {role: step for role, step in found.items() if isinstance(step, Interval)}
    return steps, {role: text for role, text in found.items() if isinstance(text, str)}


def grid_problems(
    part: Part,
    steps: Mapping[str, Interval],
    where: Sequence[Landmarks],
    whose: str,
    within: str = "",
) -> list[str]:
    """How a part's grid differs from one with these steps and in this place."""
    grid, (ours, uneven) = part.grid, spacing(part.grid)
    found = place.differences_from(grid, where, whose)
    fixed = any(marks.name not in SPACE for marks in where)
    if found and fixed:
        return [f"the grid{within} lies elsewhere: its {' and its '.join(found.values())}"]
    if grid.moves and fixed and not within:
        return [f"the grid moves from frame to frame, and {whose} stays in one place"]
    found = {role: f"the grid's {text}{within}" for role, text in found.items()}
    for role in ours.keys() & steps.keys():
        found.pop(role, None)
        if ours[role].differs(steps[role]):
            found[role] = (
                f"the spacing along {role}{within} is {ours[role]}, and {whose} is {steps[role]}"
            )
    # Latitudes and spectral grids are stretched by design, as is one that the model has learnt.
    for role, text in uneven.items():
        known = grid.on_earth or part.layout == "Dedalus" or role in (marks.name for marks in where)
        if role in steps or not known or not (coordinates.differences(grid.axes[role]) > 0).all():
            found[role] = text + within
    return [found[role] for role in sorted(found)]


def model_problems(part: Part, time: Interval | None, spec: Spec | None) -> list[str]:
    meaning = (spec and spec.meaning) or Meaning()
    stated = {marks.name.removeprefix(place.MAP): marks.units for marks in meaning.place}
    pairs = zip(SPACE, spec.spacing if spec else (), strict=False)
    steps = {role: Interval(size, 0, stated.get(role, "")) for role, size in pairs}
    found = grid_problems(part, steps, meaning.place, "the model's")
    if time and (learnt := model_time_step(spec)) and time.differs(learnt):
        found.insert(0, f"the time step is {time}, and the model's is {learnt}")
    return found


def model_time_step(spec: Spec | None) -> Interval | None:
    if not (spec and spec.time_step):
        return None
    return Interval(spec.time_step, 0, spec.time_units, (spec.meaning or Meaning()).months)
