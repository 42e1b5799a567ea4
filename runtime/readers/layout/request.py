"""What is asked of the reader."""

from dataclasses import dataclass

from runtime.engine.meaning import Meaning
from runtime.engine.spec import Spec
from runtime.readers.layout.roles import Order


@dataclass(frozen=True)
class Request:
    spec: Spec | None
    axes: Order  # empty if they are to be inferred
    fields: tuple[str, ...]
    ignore_coordinates: bool = False
    as_release_0_3: bool = (
        False  # by usual names alone, as for work that release 0.3 left unfinished
    )
    origin: float | None = None  # the longitude at which a whole circle is to begin

    @property
    def meaning(self) -> Meaning:
        return (self.spec and self.spec.meaning) or Meaning()

    @property
    def keeps_axes(self) -> bool:
        """A model with no `Meaning` learnt its axes by their usual names, or else as stored."""
        return self.as_release_0_3 or (self.spec is not None and self.spec.meaning is None)
