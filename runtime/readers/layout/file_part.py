"""One file, or one group of a file, once its fields and axes are understood."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from runtime.readers.formats.store import Variable
from runtime.readers.layout.fields import Channel, Field
from runtime.readers.layout.roles import Order
from runtime.readers.meaning.coordinates import Coordinate
from runtime.readers.meaning.place import Grid


@dataclass(frozen=True, eq=False)
class Part:
    path: Path
    group: str
    layout: str  # the data set that it looks like, if any
    main: Variable  # the array that its axes were worked out from
    order: Order  # empty if the file itself names x and y
    lengths: tuple[int, int]  # along trajectory and time
    fields: list[Field]
    dimensions: Mapping[str, str]  # by role
    time: Coordinate | None  # (1 or trajectory, time)
    grid: Grid
    left_out: Mapping[str, str]  # why each array is neither a field nor a coordinate
    gridded: frozenset[str]  # the arrays that could have been fields
    periodic: tuple[bool, ...] | None = None
    notes: tuple[str, ...] = ()
    predicted: bool = False  # whether it is an output of ours
    from_start: bool = False  # whether its time is a lead time, so that it carries on no other
    channels: tuple[Channel, ...] = ()  # those chosen among its fields

    @property
    def title(self) -> str:
        return f"{self.path}:{self.group}" if self.group else str(self.path)
