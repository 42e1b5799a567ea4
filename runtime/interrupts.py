"""How a command ends on Ctrl-C during its imports, and when nobody reads its output any more."""

import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

PACKAGES = ("runtime", "training", "export", "benchmarks")
STDOUT, STDERR = 1, 2


def _leave(*_: object) -> None:
    os.write(STDERR, b"interrupted\n")
    os._exit(128 + signal.SIGINT)


def leave_at_once_on_ctrl_c() -> None:
    """Nothing has been begun while a command imports its libraries.

    An exception raised there would end in a traceback, or in a crash inside a compiled library.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _leave)


def imports_are_done() -> None:
    """From here on Ctrl-C raises `KeyboardInterrupt` again, so that work can be saved."""
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def quiet_if_output_closes() -> Iterator[None]:
    """As under `| head`. A broken pipe to anything else is still an error."""
    try:
        try:
            yield
        finally:
            if sys.stdout:  # which is None if the command was started without one
                sys.stdout.flush()
    except BrokenPipeError:
        poll = select.poll()
        for stream in (STDOUT, STDERR):
            poll.register(stream, select.POLLERR | select.POLLHUP)
        if not (closed := poll.poll(0)):
            raise
        for stream, _ in closed:  # or Python's own flush at exit would complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        sys.exit(128 + signal.SIGPIPE)


def _python_m_starts_a_command() -> bool:
    """While `python -m` looks for its module, argv holds "-m" in the module's place."""
    if sys.argv[:1] != ["-m"]:
        return False
    return sys.orig_argv[-len(sys.argv)].removeprefix("-m").partition(".")[0] in PACKAGES


if _python_m_starts_a_command():
    leave_at_once_on_ctrl_c()
