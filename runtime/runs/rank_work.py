"""One rank's share of a run's trajectories: where each goes on from, and where its pieces go."""

import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from runtime.engine.stream import Piece, State
from runtime.engine.trust import Withheld
from runtime.readers import Trajectories
from runtime.runs.tally import Tally
from runtime.writers import Contents, Record, Writer
from runtime.writers.contents import OF_ROLLOUTS

# Gets the first trajectory's arrays from a time on, under their names in an output.
Watcher = Callable[[int, Mapping[str, np.ndarray]], object]
AFTER_DIVERGENCE = {"frames": np.nan, "uncertainty": np.nan, "step": 0, "trusted": False}


class RankWork:
    """`states` and `sink` are those of `Engine.stream`."""

    def __init__(
        self,
        contexts: Trajectories,
        context_frames: int,
        contents: Contents,
        rows: range,
        writer: Writer | None,
        watch: Watcher | None,
        progress: Callable[[int], object],
        withheld: Withheld = Withheld.NONE,
        is_successor: bool = False,
    ) -> None:
        """`withheld` is a reason to trust none of the frames that are still to come.

        `is_successor` says that another model began the run.
        """
        self.withheld, self.is_successor = withheld, is_successor
        self.context_frames = context_frames
        self.contents, self.rows, self.writer = contents, rows, writer
        self.watch, self.progress = watch, progress
        self.context_of = functools.lru_cache(1)(contexts.__getitem__)  # which members share
        self.running: dict[int, Record] = {}
        self.tally = Tally()  # the sink's alone, once the stream runs

    def count_earlier_work(self) -> None:
        for row in self.rows if self.writer else ():
            record = self._stored(row)
            self.tally.resumed_frames += record.done
            if record.done == self.contents.frames:
                self.tally.count(row, record)

    def states(self) -> Iterator[State]:
        for row in self.rows:
            record = self._stored(row)
            if record.done == self.contents.frames:
                continue
            if self.is_successor:
                record = record.handed_to_successor()
            start, member = divmod(row, self.contents.members)
            context = self.context_of(start)
            if self.writer and record.done:
                latest = self.writer.read("frames", row, range(record.done)[-self.context_frames :])
                context = np.concatenate([context, latest])
            self.running[row] = record
            carried = record.gathered, record.horizon, self.withheld or record.withheld
            yield State(context, start, member, record.done, *carried)

    def sink(self, pieces: list[Piece]) -> None:
        frames = 0
        for piece in pieces:
            row = piece.id * self.contents.members + piece.member
            record = self.running[row].after(piece)
            blocks = {name: getattr(piece, name) for name in OF_ROLLOUTS}
            if self.watch and row == 0:
                self.watch(piece.time, blocks)
            if self.writer:
                self.writer.write(row, piece.time, blocks)
            if piece.diverged:
                record = self._blank(row, record)
            # A frame may overflow a window before the core gives up, and makes no context.
            if self.writer and (piece.state is None or np.isfinite(piece.state.context).all()):
                self.writer.record_progress(row, record)
            if piece.state:
                self.running[row] = record
            else:
                del self.running[row]
                self.tally.count(row, record)
            frames += record.done - piece.time
        self.progress(frames)

    def _stored(self, row: int) -> Record:
        return self.writer.journal[row] if self.writer else Record()

    def _blank(self, row: int, record: Record) -> Record:
        if self.writer:
            for times in self.contents.blocks(record.done):
                blocks = {
                    name: np.full((len(times), *self.contents.arrays[name].shape[2:]), value)
                    for name, value in AFTER_DIVERGENCE.items()
                }
                self.writer.write(row, times.start, blocks)
        return record._replace(done=self.contents.frames)
