"""Ctrl-C while a command is still importing its libraries. Nothing has been begun by then.

An exception raised there would end in a traceback, or in a crash inside a compiled library.
"""

import os
import signal
import sys

PACKAGES = ("runtime", "training", "export", "benchmarks")
STATUS = 128 + signal.SIGINT


def _leave(*_: object) -> None:
    os.write(2, b"interrupted\n")
    os._exit(STATUS)


def _starts_a_command() -> bool:
    """While `python -m` looks for its module, argv holds "-m" in the module's place."""
    if sys.argv[:1] != ["-m"]:
        return False
    return sys.orig_argv[-len(sys.argv)].removeprefix("-m").partition(".")[0] in PACKAGES


def imports_are_done() -> None:
    """From here on Ctrl-C raises `KeyboardInterrupt` again, so that work can be saved."""
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


if _starts_a_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _leave)
