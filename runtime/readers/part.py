"""One file, or one group of a file, once it is understood."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from runtime.readers.coordinates import Coordinate
from runtime.readers.fields import Channel
from runtime.readers.roles import Order
from runtime.spec import Spec


@dataclass(frozen=True)
class Request:
    spec: Spec | None
    axes: Order  # empty if they are to be inferred
    fields: tuple[str, ...]
    ignore_coordinates: bool = False


@dataclass(frozen=True, eq=False)
class Part:
    path: Path
    group: str
    layout: str  # the data set that it looks like, if any
    shape: tuple[int, int, int, int, int]
    channels: list[Channel]
    names: tuple[str, ...] | None
    dimensions: Mapping[str, str]  # by role
    coordinates: Mapping[str, Coordinate]  # by role; time's values are (1 or trajectory, time)
    time_name: str = ""  # of the array that time's values came from
    periodic: tuple[bool, bool] | None = None
    left_out: tuple[str, ...] = ()  # arrays on some grid that are not read
    inferred: str = ""  # how its axes were taken, if the user may have meant another order
    predicted: bool = False  # whether it is an output of ours

    @property
    def title(self) -> str:
        return f"{self.path}:{self.group}" if self.group else str(self.path)

    def in_order_of(self, first: "Part") -> "Part":
        """The files of a folder may list the same fields in different orders."""
        ours, theirs = ([name.casefold() for name in p.names or ()] for p in (self, first))
        if self.names == first.names or not ours or sorted(set(ours)) != sorted(theirs):
            return self
        channels = [self.channels[ours.index(name)] for name in theirs]
        return dataclasses.replace(self, channels=channels, names=first.names)
