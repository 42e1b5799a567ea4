"""What the command lines share: a user's mistake ends in a short message, not a traceback."""

import argparse
import itertools
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from tqdm import tqdm

from runtime import extras, interrupts, subcommands
from runtime.engine.trust import OldCalibrationWarning
from runtime.errors import RolloutError

# PyTorch and the C++ library have no exception type of their own for it.
OUT_OF_MEMORY = ("can't allocate memory", "bad_alloc", "Cannot allocate memory")


class Terminated(KeyboardInterrupt):
    """SIGTERM, as a scheduler sends when the time is up."""


class Parser(argparse.ArgumentParser):
    """Its errors are two lines, and a list with commas may have spaces in their place."""

    LISTS = ("fields", "axes")

    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(prog, description=description)
        self.register("type", int, whole)
        self.register("type", float, number)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nFor the options, see {self.prog} --help\n")

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A list takes only the words that are left over, since a file's name may follow it."""
        words = list(sys.argv[1:] if args is None else args)
        found, left = self.parse_known_args(words, namespace)
        for at, word in enumerate(words):
            flag, equals, _ = word.partition("=")
            if flag.startswith("--") and (name := flag[2:]) in self.LISTS and name in found:
                for more in itertools.takewhile(_is_value, words[at + (1 if equals else 2) :]):
                    if more not in left:
                        break
                    left.remove(more)
                    setattr(found, name, f"{getattr(found, name)},{more}")
        if left:
            self.error(f"unrecognized arguments: {' '.join(left)}")
        return found


def _is_value(word: str) -> bool:
    return not word.startswith("-")


def parser(module: str, description: str | None) -> argparse.ArgumentParser:
    return Parser(subcommands.usage_name(module), description)


def any_of(choices: Sequence[str]) -> dict[str, Any]:
    """The keywords of a flag that takes any of these words, with spaces or commas between them."""

    class Choose(argparse.Action):
        def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
            words = " ".join(values).replace(",", " ").split()
            if wrong := [word for word in words if word not in choices]:
                raise argparse.ArgumentError(self, f"takes {', '.join(choices)}, not {wrong[0]!r}")
            setattr(namespace, self.dest, words)

    return {"nargs": "*", "action": Choose, "metavar": f"{{{','.join(choices)}}}"}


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
    if isinstance(error, OSError) and error.strerror:
        return f"error: {_plainly(error)}{notes}", 1
    if isinstance(error, RolloutError | OSError):
        return f"error: {error}{notes}", 1
    if isinstance(error, SystemExit):
        return str(error), 1
    return "".join(traceback.format_exception(error)), 1


def _plainly(error: OSError) -> str:
    """Without the error's number."""
    paths = " to ".join(str(path) for path in (error.filename, error.filename2) if path)
    if isinstance(error, FileNotFoundError) and paths and not error.filename2:
        return f"{paths} does not exist"
    return f"{paths}: {error.strerror}" if paths else str(error.strerror)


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
def needs_extra(
    extra: str, make_parser: Callable[[], argparse.ArgumentParser] | None = None
) -> Iterator[None]:
    """Wrap a command's imports, to say which extra provides a missing package.

    With `make_parser`, the command's --help works without that package.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        if make_parser and {"-h", "--help"} & set(sys.argv[1:]):
            make_parser().parse_args(["--help"])
        sys.exit(
            f"error: {error.name} is not installed. To install what this needs (the '{extra}' "
            f"extra), run: {extras.install_command(extra)}"
        )


def progress_bar(total: int, unit: str, **options: Any) -> tqdm:
    """On standard error. The delay keeps it from standing above an error in the settings."""
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(total=total, unit=unit, delay=0.1, mininterval=interval, **options)


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a number, not {text!r}") from None


def whole(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}") from None


def positive(text: str) -> int:
    value = whole(text)
    if value < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {value}")
    return value


def natural(text: str) -> int:
    value = whole(text)
    if not 0 <= value < 2**64:
        raise argparse.ArgumentTypeError(f"must be from 0 to 2^64 - 1, not {value}")
    return value
