"""What a model remembers of its training data, beyond the numbers."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self


class Landmarks(NamedTuple):
    """One coordinate at the grid's corners and along its diagonal, or a number of its map."""

    name: str  # "longitude", "latitude", "map x", "x", ..., or a CF grid mapping's attribute
    units: str
    values: tuple[float | None, ...]  # None where the file has a gap


@dataclass(frozen=True)
class Meaning:
    """Whatever the data did not state is empty, and is not checked."""

    units: tuple[str, ...] = ()  # for each channel
    levels: tuple[str, ...] = ()  # for each channel, such as "850 hPa"
    months: int = 0  # from frame to frame, if the time step follows the calendar
    place: tuple[Landmarks, ...] = ()

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        place = (Landmarks(name, units, tuple(v)) for name, units, v in stored.get("place", ()))
        units, levels = (tuple(stored.get(key, ())) for key in ("units", "levels"))
        return cls(units, levels, stored.get("months", 0), tuple(place))
