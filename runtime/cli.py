"""What the command lines share: a user's mistake ends in a short message, not a traceback."""

import argparse
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from runtime import commands, extras, interrupts
from runtime.engine.trust import OldCalibrationWarning
from runtime.errors import RolloutError

# PyTorch and the C++ library have no exception type of their own for it.
OUT_OF_MEMORY = ("can't allocate memory", "bad_alloc", "Cannot allocate memory")


class Terminated(KeyboardInterrupt):
    """SIGTERM, as a scheduler sends when the time is up."""


def parser(module: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(commands.usage_name(module), description=description)


def run(main: Callable[[], None]) -> None:
    try:
        interrupts.imports_are_done()
        # The commands' own summaries say so.
        quiet = warnings.catch_warnings(action="ignore", category=OldCalibrationWarning)
        with quiet, interrupts.quiet_if_output_closes():
            main()
    except (Exception, KeyboardInterrupt) as error:
        if not isinstance(_cause(error), RolloutError | OSError | MemoryError | KeyboardInterrupt):
            raise
        message, status = explain(error)
        print(message, file=sys.stderr)
        sys.exit(status)


def _cause(error: BaseException) -> BaseException:
    """Libraries wrap a Ctrl-C during their import, or a failed allocation, in other errors."""
    earlier: BaseException | None = error
    while earlier and not isinstance(error, RolloutError | OSError):
        if isinstance(earlier, KeyboardInterrupt | MemoryError):
            return earlier
        if any(text in str(earlier) for text in OUT_OF_MEMORY):
            return MemoryError()
        earlier = earlier.__context__
    return error


def explain(error: BaseException) -> tuple[str, int]:
    """What to print, and the exit status."""
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    error = _cause(error)
    if isinstance(error, Terminated):
        return f"terminated{notes}", 128 + signal.SIGTERM
    if isinstance(error, KeyboardInterrupt):
        return f"interrupted{notes}", 128 + signal.SIGINT
    if isinstance(error, MemoryError):
        remedy = "use a smaller batch, grid or model, or a machine with more memory"
        return f"error: out of memory; {remedy}{notes}", 1
    if isinstance(error, RolloutError | OSError):
        return f"error: {error}{notes}", 1
    if isinstance(error, SystemExit):
        return str(error), 1
    return "".join(traceback.format_exception(error)), 1


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Unwind as for Ctrl-C."""

    def stop(*_: object) -> None:
        raise Terminated

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap a command's imports, to say which extra provides a missing package."""
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: {error.name} is not installed. To install what this needs (the '{extra}' "
            f"extra), run: {extras.install_command(extra)}"
        )


def progress_bar(total: int, unit: str, **options: Any) -> tqdm:
    """On standard error. The delay keeps it from standing above an error in the settings."""
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(total=total, unit=unit, delay=0.1, mininterval=interval, **options)


def positive(text: str) -> int:
    value = int(text)
    if value < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {value}")
    return value


def natural(text: str) -> int:
    value = int(text)
    if not 0 <= value < 2**64:
        raise argparse.ArgumentTypeError(f"must be from 0 to 2^64 - 1, not {value}")
    return value
