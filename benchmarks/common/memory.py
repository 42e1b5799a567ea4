"""A process's peak memory, watched from outside so that every contender is measured alike."""

import functools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime import _core

INTERVAL = 0.05  # seconds between readings
RELEASE = 0.25  # seconds for the driver to take back a dead process's memory


@functools.cache
def _gpu() -> _core.Device:
    return _core.open_gpu(0)


def in_use(device: str, pid: int | None) -> int:
    """Bytes from an arbitrary zero. With no `pid`, what is in use without the process.

    On a GPU it is the whole device's use, since containers hide that of a single process.
    """
    if device != "cpu":
        time.sleep(RELEASE if pid is None else 0)
        with _gpu():
            return -_gpu().free_memory()
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


@contextmanager
def watching(device: str, pid: int) -> Iterator[list[int]]:
    """Collects readings of `in_use`."""
    readings, done = [in_use(device, pid)], threading.Event()

    def watch() -> None:
        while not done.wait(INTERVAL):
            readings.append(in_use(device, pid))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()
