"""Writing files so that nothing is lost or left half done."""

import itertools
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from runtime.errors import InputError

AXES = "(trajectory, time, channel, x, y)"
ARRAY_SUFFIXES = (".npy", ".npz")


def check_output(
    path: Path, suffixes: Iterable[str], overwrite: bool, inputs: Iterable[Path] = ()
) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"the output {path} must end in {' or '.join(suffixes)}")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: {path.parent} is not a writable folder")
    if not path.exists():
        return
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is also an input; choose another output")
    if path.is_dir():
        raise InputError(f"{path} is a folder; choose another output")
    if not overwrite:
        raise InputError(f"{path} exists; pass --overwrite to replace it")


def unused_name(path: Path, label: str) -> Path:
    """`out.npz` becomes `out.label.npz`, or `out.label-2.npz` if that exists."""
    labels = itertools.chain([label], (f"{label}-{n}" for n in itertools.count(2)))
    names = (path.with_suffix(f".{text}{path.suffix}") for text in labels)
    return next(name for name in names if not name.exists())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path beside `path`, which takes its place only if the block succeeds."""
    path = path.resolve()
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_arrays(path: Path, frames: np.ndarray) -> None:
    """Write a `.npy` or `.npz` file at once."""
    with replacing(path) as partial, partial.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, frames)
        else:
            np.savez(file, frames=frames, allow_pickle=False)
