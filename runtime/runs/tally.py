"""What is known of a whole run, in memory that does not grow with it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from runtime.engine.trust import Withheld
from runtime.writers.journal import NEVER, Record

LISTED = 5


@dataclass
class Occurrences:
    count: int = 0
    first: list[tuple[int, int]] = field(default_factory=list)  # a few, as (trajectory, frame)

    def add(self, count: int, places: Iterable[tuple[int, int]]) -> None:
        self.count += count
        self.first = sorted([*self.first, *places])[:LISTED]


@dataclass
class Tally:
    """Sums over a run's trajectories, those that an earlier attempt finished included."""

    trajectories: int = 0
    frames: int = 0
    resumed_frames: int = 0  # that an earlier attempt had written
    trusted_frames: int = 0
    windows: int = 0
    advance: int = 0  # the sum of the windows' steps
    strayed: Occurrences = field(default_factory=Occurrences)
    diverged: Occurrences = field(default_factory=Occurrences)
    model_changed: Occurrences = field(default_factory=Occurrences)  # where a successor took over
    output: Path | None = None  # which has another name if a trajectory diverged
    # For each reason, the trajectories whose trust it ended, and their first untrusted frames.
    withheld: dict[Withheld, Occurrences] = field(default_factory=dict)

    @property
    def mean_step(self) -> float:
        return self.advance / self.windows

    @property
    def trusted_fraction(self) -> float:
        return self.trusted_frames / self.frames

    def count(self, row: int, record: Record) -> None:
        """A trajectory that has ended."""
        self.trajectories += 1
        self.frames += record.done
        self.trusted_frames += record.trusted
        self.windows += record.windows
        self.advance += record.advance
        for occurrences, frame in (self.strayed, record.strayed), (self.diverged, record.diverged):
            if frame != NEVER:
                occurrences.add(1, [(row, frame)])
        if record.successor_from:
            self.model_changed.add(1, [(row, record.successor_from - 1)])
        if record.withheld:
            ended = self.withheld.setdefault(Withheld(record.withheld), Occurrences())
            ended.add(1, [(row, record.trusted)])

    def withheld_from_first(self) -> Withheld:
        """Why the first trajectory's trust ended."""
        reasons = (reason for reason, ended in self.withheld.items() if ended.first[0][0] == 0)
        return next(reasons, Withheld.NONE)

    def add(self, other: "Tally") -> None:
        for reason, ended in other.withheld.items():
            self.withheld.setdefault(reason, Occurrences()).add(ended.count, ended.first)
        for name, value in vars(other).items():
            if isinstance(value, Occurrences):
                getattr(self, name).add(value.count, value.first)
            elif isinstance(value, int):
                setattr(self, name, getattr(self, name) + value)
