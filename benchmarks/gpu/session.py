"""Running a command so that nothing that it starts outlives it.

It gets a session of its own, since a race puts each contender in a process group of its own.
"""

import contextlib
import os
import signal
import subprocess
import threading
import time
from pathlib import Path
from typing import IO

# For killed processes to end, which frees their GPU memory. One that is stuck in a driver may not.
ENDING_SECONDS = 5


def run(
    command: list[str], environment: dict[str, str], log: IO[str], seconds: float
) -> int | None:
    """Its exit status, or None if it was killed after `seconds`."""
    child = subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        kill(child.pid)
        child.poll()
        assert child.stdin
        child.stdin.close()


def end_with_parent() -> None:
    """For a command of `run`: end the session if that process is killed, which closes our input."""

    def watch() -> None:
        os.read(0, 1)
        kill(os.getpid())
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def kill(session: int) -> None:
    """All of its processes but this one, until none is left to start another."""
    deadline = time.monotonic() + ENDING_SECONDS
    while (found := members(session) - {os.getpid()}) and time.monotonic() < deadline:
        for pid in found:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def members(session: int) -> set[int]:
    """Those that have not ended."""
    found = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, _, its_session = (
                (folder / "stat").read_bytes().rpartition(b")")[2].split()[:4]
            )
            if int(its_session) == session and state != b"Z":
                found.add(int(folder.name))
    return found
