"""One rank's access to an unfinished output."""

import contextlib
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np

from runtime.errors import InputError
from runtime.writers.contents import Contents
from runtime.writers.journal import Journal, Record
from runtime.writers.shared_file import SharedFile
from runtime.writers.unfinished import Unfinished

COMMIT_SECONDS = 1.0


class Writer:
    """Records reach the journal only after the frames that they count have reached the disk.

    A thread of its own waits for the disk, so neither the sink nor the next window does.
    """

    def __init__(self, unfinished: Unfinished, contents: Contents) -> None:
        if not (stored := unfinished.stored()):
            raise InputError(
                f"{unfinished.folder} is not there; all ranks must see the same file system"
            )
        self.contents, self.journal = contents, Journal(unfinished.journal)
        self._files = [SharedFile(unfinished.data), SharedFile(unfinished.rest)]
        self.places = {
            name: (file, offset)
            for file in self._files
            for name, offset in stored["offsets"][file.path.name].items()
        }
        self._pending: dict[int, Record] = {}
        self._lock, self._closing = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        self._thread = ThreadPoolExecutor(1)
        self._committing = self._thread.submit(self._commit_until_closed)
        return self

    def __exit__(self, *failure: object) -> None:
        with contextlib.ExitStack() as stack:
            for file in (*self._files, self.journal):
                stack.callback(file.close)
            self._closing.set()
            self._thread.shutdown()
            self._committing.result()

    def write(self, row: int, time: int, blocks: Mapping[str, np.ndarray]) -> None:
        """Add to a row of each of some arrays."""
        if self._committing.done():
            self._committing.result()
        for name, block in blocks.items():
            array, (file, offset) = self.contents.arrays[name], self.places[name]
            file.write(np.ascontiguousarray(block, array.dtype), offset + array.place(row, time))

    def record_progress(self, index: int, record: Record) -> None:
        with self._lock:
            self._pending[index] = record

    def read(self, name: str, row: int, times: range) -> np.ndarray:
        array, (file, offset) = self.contents.arrays[name], self.places[name]
        data = file.read(array.place(0, len(times)), offset + array.place(row, times.start))
        return np.frombuffer(data, array.dtype).reshape(len(times), *array.shape[2:])

    def _commit_until_closed(self) -> None:
        """A failure ends it for good, since a second sync would not report the lost frames."""
        closing = False
        while not closing:
            closing = self._closing.wait(COMMIT_SECONDS)
            with self._lock:
                pending, self._pending = self._pending, {}
            if pending:
                for file in self._files:
                    file.sync()
                for index, record in pending.items():
                    self.journal[index] = record
                self.journal.sync()
