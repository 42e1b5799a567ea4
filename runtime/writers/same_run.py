"""Whether a command is the one that began an output, and which flags would make it so."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runtime.errors import InputError
from runtime.writers.formats import format_of

# They change only the rounding, so a finished output is still the one that was asked for.
OF_THE_MACHINE = ("backend", "device")
ELSEWHERE = "It is left as it is. For a new forecast, choose another --output"


def differences(earlier: Mapping[str, Any], run: Mapping[str, Any]) -> list[str]:
    """What the earlier run had in place of this one's values, in the words of the command line."""
    return [_words(key, earlier.get(key)) for key in run if earlier.get(key) != run[key]]


def _words(key: str, value: Any) -> str:
    flag = key.replace("_", "-")
    if key in ("engine", "input"):
        return f"another {key}"
    if key == "short_windows":
        return f"--{flag}" if value else f"--no-{flag}"
    return f"no --{flag}" if value is None else f"--{flag} {value}"


def check_finished(output: Path, run: Mapping[str, Any]) -> None:
    """Refuse a finished output unless it records that this very run wrote it."""
    earlier = format_of(output).recorded_run(output)
    if earlier is None:
        cannot = "a .npy file cannot" if output.suffix.lower() == ".npy" else "it does not"
        raise InputError(
            f"{output} exists and has no unfinished run, but {cannot} record which input and "
            f"settings made it. {ELSEWHERE}"
        )
    asked = {key: value for key, value in run.items() if key not in OF_THE_MACHINE}
    if changes := differences(earlier, asked):
        raise InputError(
            f"{output} is complete, but it was made with {', '.join(changes)}. {ELSEWHERE}"
        )
