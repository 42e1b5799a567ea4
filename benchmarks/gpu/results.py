"""The output folder: what a run has found so far, and the names of its files."""

import fcntl
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness.job import Json
from runtime import files
from runtime.errors import InputError

RESULTS, REPORT, TILES = "results.json", "report.md", "tiles.json"
MARK = "python -m benchmarks.gpu"  # by which a folder is known to be ours
# How a check or a stage ended.
PASSED, FAILED, NOT_RUN, UNFINISHED = "passed", "failed", "not run", "did not finish"


def load(folder: Path) -> Json:
    return json.loads((folder / RESULTS).read_text())


def write(path: Path, text: str) -> None:
    with files.replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def save(folder: Path, results: Json) -> None:
    write(folder / RESULTS, json.dumps(results, indent=1) + "\n")


def tiles_checksum(folder: Path) -> str | None:
    path = folder / TILES
    return f"{zlib.crc32(path.read_bytes()):08x}" if path.exists() else None


def remove_partial_files(folder: Path) -> None:
    """Those of `files.replacing`, which stay if a stage is killed while it saves."""
    for path in folder.glob(f".{12 * '[0-9a-f]'}.partial"):
        path.unlink()


@contextmanager
def claim(folder: Path, machine: Json, rehearsal: bool, may_replace: bool) -> Iterator[None]:
    """Hold the folder for one run. It must be new, empty, or that of a run on this kind of GPU."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; --output takes a folder")
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing to {folder}") from None
        results = {"command": MARK, "rehearsal": rehearsal, "gpu": machine["gpu"], "stages": {}}
        if any(folder.iterdir()):
            results["stages"] = _earlier_stages(folder, machine["gpu"], may_replace)
        save(folder, results)
        yield
    finally:
        os.close(handle)


def _earlier_stages(folder: Path, gpu: str | None, may_replace: bool) -> Json:
    try:
        earlier = load(folder)
        mark, other, stages = earlier["command"], earlier["gpu"], dict(earlier["stages"])
    except (OSError, ValueError, KeyError, TypeError):
        mark = None
    if mark != MARK:
        raise InputError(f"{folder} holds other files; choose a new or an empty folder")
    if other != gpu:
        origin = f"a run on the {other}" if other else "a rehearsal"
        raise InputError(f"{folder} holds the results of {origin}; choose another folder")
    if stages and not may_replace:
        raise InputError(
            f"{folder} holds results already; pass --overwrite to replace them, "
            "or --stages to replace those of some stages"
        )
    return stages
