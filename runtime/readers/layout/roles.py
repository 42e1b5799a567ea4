"""The five axes, the names that files give them, and the value of `--axes`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from runtime.errors import InputError

ROLES = TRAJECTORY, TIME, CHANNEL, X, Y = "trajectory", "time", "channel", "x", "y"
VERTICAL, LEAD = "vertical", "lead time"
SPACE = X, Y
LONGITUDE, LATITUDE = EARTH = "longitude", "latitude"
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
BY_PATTERN = {
    TRAJECTORY: r"member_id|ens|ensemble_member|start",
    TIME: r"sim_time|ocean_time|xtime",
    LEAD: r"lead(_?time)?|forecast_?(period|hour|month)|prediction_timedelta",
    X: r"nlon|ni|x[cfhqtu]|xi_\w+|lon_\w+|west_east_stag|grid_xt?|x_[acf]{3}|(g\d_)?lon_?\d+",
    Y: r"nlat|nj|y[cfhqtu]|eta_\w+|lat_\w+|south_north_stag|grid_yt?|y_[acf]{3}|(g\d_)?lat_?\d+",
    VERTICAL: r"z[cf]|bottom_top_stag|soil_layers_stag|s_rho|s_w|isobaric\w*|depth\w|pressure",
}
EARTH_NAMES = {
    LONGITUDE: r"(nav_|x)?lon(g|gitude)?(_rho|_psi|_[uvtm])?",
    LATITUDE: r"(nav_|x)?lat(itude)?(_rho|_psi|_[uvtm])?",
}
BY_CF_KIND = {LONGITUDE: X, LATITUDE: Y, "vertical": VERTICAL, **BY_CF_AXIS}
CF_KEYS = ("axis", "standard_name", "units", "positive", "_CoordinateAxisType", "cartesian_axis")


def order_from_letters(letters: str) -> Order:
    return tuple(LETTERS[letter] for letter in letters)


def cf_kinds(attrs: Mapping[str, Any]) -> list[str]:
    """What cf-xarray makes of a coordinate's attributes: "longitude", "X", "vertical", ..."""
    said = {key: str(attrs[key]) for key in CF_KEYS if key in attrs}
    units = said.get("units", "")
    # The commonest coordinates are spared the half second that importing xarray takes.
    if kind := {"degrees_east": LONGITUDE, "degrees_north": LATITUDE}.get(
        units, "T" * (" since " in units)
    ):
        return [kind]
    if not (said.keys() - {"units"} or units.startswith("degree")):
        return []
    from cf_xarray.criteria import coordinate_criteria as criteria

    return [k for k in BY_CF_KIND if any(v in criteria[k].get(a, ()) for a, v in said.items())]


def stated_role(attrs: Mapping[str, Any]) -> str:
    """What a coordinate's attributes say that it is; "" if nothing."""
    if attrs.get("standard_name") == "forecast_period":
        return LEAD
    kinds = cf_kinds(attrs)
    return BY_CF_AXIS.get(str(attrs.get("axis")).upper()) or (BY_CF_KIND[kinds[0]] if kinds else "")


def role_of(name: str, attrs: Mapping[str, Any] | None = None) -> str:
    """What a dimension or coordinate is, by its attributes or else its name; "" if neither says."""
    named = (role for role, pattern in BY_PATTERN.items() if re.fullmatch(pattern, name.casefold()))
    return stated_role(attrs or {}) or usual_role(name, attrs) or next(named, "")


def on_earth(name: str, attrs: Mapping[str, Any]) -> str:
    """Whether a coordinate is "longitude" or "latitude", and not that of a rotated pole."""
    in_degrees = str(attrs.get("units") or "deg").lower().startswith("deg")
    if not in_degrees or str(attrs.get("standard_name")).startswith(("grid_", "projection_")):
        return ""
    named = [kind for kind, form in EARTH_NAMES.items() if re.fullmatch(form, name.casefold())]
    return next((kind for kind in [*cf_kinds(attrs), *named] if kind in EARTH), "")


def usual_role(name: str, attrs: Mapping[str, Any] | None = None) -> str:
    """By the usual names and attributes. Models with no `Meaning` learnt their axes by this."""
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
            f"--axes {','.join(split(value))} is not valid. List the file's axes in order, each "
            f"once, out of {','.join(ROLES)}. x and y are required"
        )
    return order


def axes_flag(order: Order) -> str:
    return f"--axes {','.join(filter(None, order))}"


def swapped(order: Order) -> Order:
    return tuple({X: Y, Y: X}.get(role, role) for role in order)
