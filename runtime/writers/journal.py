"""How far each trajectory has come: a table of records that are overwritten in place.

A record and the frames that it counts make a `State`, so the journal holds no frames, and does
not depend on who wrote what. It has a record for each row, and then one for each start's ensemble.
"""

import contextlib
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from runtime.engine.stream import Piece
from runtime.engine.trust import Withheld
from runtime.writers.shared_file import SharedFile

SIZE = 64  # of a record, which so never crosses a disk's sector
BODY = struct.Struct("<IfIIIIii16xII4x")  # its own CRC-32 follows
NEVER = -1


class Record(NamedTuple):
    done: int = 0  # this and the next two as in `State`
    gathered: float = 0.0
    horizon: int = 0
    windows: int = 0
    advance: int = 0  # the sum of their steps
    trusted: int = 0  # frames
    strayed: int = NEVER  # the first frame whose context had strayed
    diverged: int = NEVER  # the first frame that is not finite
    withheld: int = 0  # why its last frame is not trusted
    successor_from: int = 0  # 1 + the first frame that a successor model predicts, or 0

    def handed_to_successor(self) -> Self:
        """Its calibration says nothing of a forecast that goes on from another model's frames."""
        if self.successor_from:
            return self
        withheld = self.withheld or (Withheld.MODEL_CHANGED if self.done else Withheld.NONE)
        return self._replace(successor_from=self.done + 1, horizon=0, withheld=withheld)

    def after(self, piece: Piece) -> Self:
        done, state = piece.time + len(piece.frames), piece.state
        # A context strays as a whole, so the first frame of its window tells.
        strays = self.strayed == NEVER and len(piece.frames) and piece.gathered[0] == np.inf
        return self._replace(
            done=done,
            gathered=state.gathered if state else 0.0,
            horizon=state.horizon if state else 0,
            windows=self.windows + 1,
            advance=self.advance + (int(piece.step[0]) if len(piece.step) else 0),
            trusted=self.trusted + int(np.count_nonzero(piece.trusted)),
            strayed=piece.time if strays else self.strayed,
            diverged=done if piece.diverged else NEVER,
            withheld=int(piece.withheld[-1]) if len(piece.withheld) else self.withheld,
        )


class Journal(SharedFile):
    @staticmethod
    def create(path: Path, records: int) -> None:
        """Written out, so that progress can still be recorded once the disk is full."""
        with path.open("wb") as file:
            for first in range(0, records, 2**14):
                file.write(bytes(SIZE * min(records - first, 2**14)))

    @staticmethod
    def is_blank(path: Path) -> bool:
        with path.open("rb") as file:
            return not any(block.strip(b"\0") for block in iter(lambda: file.read(2**20), b""))

    @classmethod
    def records(cls, path: Path, count: int) -> Iterator[Record]:
        with contextlib.closing(cls(path)) as journal:
            yield from map(journal.__getitem__, range(count))

    def __getitem__(self, index: int) -> Record:
        """One that is blank or damaged starts again, and comes to the same frames."""
        stored = self.read(SIZE, SIZE * index)
        if stored != _checked(stored[: BODY.size]):
            return Record()
        return Record._make(BODY.unpack_from(stored))

    def __setitem__(self, index: int, record: Record) -> None:
        self.write(_checked(BODY.pack(*record)), SIZE * index)


def _checked(body: bytes) -> bytes:
    return body + zlib.crc32(body).to_bytes(4, "little")
