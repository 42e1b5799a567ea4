"""A file that several processes read and write at once, each at its own places."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from runtime.errors import InputError


class SharedFile:
    """Not mapped, since a full disk would then be a bus error, and its pages our memory."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("r+b", buffering=0)
        fcntl.flock(self._file, fcntl.LOCK_SH)  # so that a new run sees a rank that lingers

    def write(self, data: bytes | np.ndarray, offset: int) -> None:
        left = np.frombuffer(data, np.uint8).data
        with self._named():
            while len(left):
                count = os.pwrite(self._file.fileno(), left, offset)
                left, offset = left[count:], offset + count

    def read(self, length: int, offset: int) -> bytes:
        with self._named():
            data = os.pread(self._file.fileno(), length, offset)
        if len(data) < length:
            raise InputError(f"{self.path} has been cut short; pass --overwrite to start again")
        return data

    def sync(self) -> None:
        with self._named():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error


def sync(*paths: Path) -> None:
    """Wait until these files or folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
