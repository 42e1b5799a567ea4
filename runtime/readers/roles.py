"""The five axes, the names that files give them, and the value of `--axes`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from runtime.errors import InputError

ROLES = TRAJECTORY, TIME, CHANNEL, X, Y = "trajectory", "time", "channel", "x", "y"
VERTICAL = "vertical"
Order = tuple[str, ...]  # a role for each stored axis; "" for one of length 1 that has none

LETTERS = dict(zip("ntcxy", ROLES, strict=True))
NAMES = {
    TRAJECTORY: "n trajectory trajectories traj sample samples batch member members ensemble "
    "realization realisation number run runs sim simulation case",
    TIME: "t nt time times timestep timesteps time_step time_counter valid_time frame frames",
    CHANNEL: "c channel channels variable variables var field fields component components feature",
    X: "x nx lon long longitude rlon grid_longitude west_east easting projection_x_coordinate",
    Y: "y ny lat latitude rlat grid_latitude south_north northing projection_y_coordinate",
    VERTICAL: "z nz lev level levels plev pressure_level depth height altitude bottom_top",
}
BY_NAME = {name: role for role, names in NAMES.items() for name in names.split()}
BY_CF_AXIS = {"T": TIME, "X": X, "Y": Y, "Z": VERTICAL}
BY_UNITS = {"degrees_east": X, "degrees_north": Y, "hpa": VERTICAL, "millibars": VERTICAL}


def spell(letters: str) -> Order:
    return tuple(LETTERS[letter] for letter in letters)


def role_of(name: str, attrs: Mapping[str, Any] | None = None) -> str:
    """What a dimension is, by its coordinate's CF attributes or its name; "" if neither says."""
    attrs = attrs or {}
    units = str(attrs.get("units", "")).lower()
    return (
        BY_CF_AXIS.get(str(attrs.get("axis")).upper())
        or BY_NAME.get(re.sub(r"[-_ ]coord(inate)?s?$", "", name.casefold()))
        or BY_NAME.get(str(attrs.get("standard_name")))
        or BY_UNITS.get(units)
        or (TIME if " since " in units else "")
        or (VERTICAL if "positive" in attrs else "")
    )


def split(value: str | Sequence[str]) -> list[str]:
    words = value.split(",") if isinstance(value, str) else value
    return [text for word in words if (text := str(word).strip())]


def parse_axes(value: str | Sequence[str]) -> Order:
    """From `time,y,x`, or from the initials `TYX`."""
    words = " ".join(split(value)).casefold().strip("()").split()
    if len(words) == 1 and set(words[0]) <= set(LETTERS):
        words = list(words[0])
    order = tuple(BY_NAME.get(word, word) for word in words)
    if not {X, Y} <= set(order) <= set(ROLES) or len(set(order)) != len(order):
        raise InputError(
            f"--axes lists the stored axes in order, each once and x and y among them, out of "
            f"{','.join(ROLES)}; not {','.join(split(value))}"
        )
    return order


def flag(order: Order) -> str:
    return f"--axes {','.join(filter(None, order))}"


def swapped(order: Order) -> Order:
    return tuple({X: Y, Y: X}.get(role, role) for role in order)
