"""Writing files so that nothing is lost or left half done."""

import errno
import fcntl
import itertools
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from runtime.errors import InputError

AXES = "(trajectory, time, channel, x, y)"
ARRAY_SUFFIXES = (".npy", ".npz")
MOST_TRIED = 2**28  # bytes, since some file systems allocate by writing
UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # by some network file systems


def check_output(
    path: Path, suffixes: Iterable[str], overwrite: bool, inputs: Iterable[Path] = ()
) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"the output {path} must end in {' or '.join(suffixes)}")
    folder = path.resolve().parent if path.is_symlink() else path.parent
    if not folder.exists():
        raise InputError(f"cannot write {path}: the folder {folder} does not exist; make it first")
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: {folder} is a file, not a folder")
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}: you may not write in the folder {folder}")
    check_room(path, 1)
    if not path.exists():
        return
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is also an input; choose another output")
    if path.is_dir():
        raise InputError(f"{path} is a folder; choose another output")
    if not overwrite:
        raise InputError(f"{path} exists; pass --overwrite to replace it")
    if not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only; choose another output, or make it writable")


def check_room(path: Path, size: int) -> None:
    """Take `size` bytes beside `path` for a moment, which finds quotas as well as full disks."""
    try:
        with tempfile.TemporaryFile(dir=path.resolve().parent) as file:
            if size > shutil.disk_usage(path.resolve().parent).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.posix_fallocate(file.fileno(), 0, min(size, MOST_TRIED))
    except OSError as error:
        if error.errno in UNSUPPORTED:
            return
        amount = f" ({size_text(size)} in all)" if size > 1 else ""
        raise InputError(
            f"cannot write {path}{amount}: {error.strerror}; make room, or choose another folder"
        ) from error


def size_text(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def lock(file: BinaryIO, output: Path) -> None:
    """Until the file is closed or the process ends, however it does."""
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(file.fileno()).st_nlink:  # or its last holder has just removed it
            return
    raise InputError(f"another run is writing {output}; wait, or choose another output")


@contextmanager
def claimed(
    path: Path, suffixes: Iterable[str], overwrite: bool, inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """Check an output, and keep our other commands from it for as long as a job takes.

    It yields a path with the same suffix, whose file, if the block succeeds and has written it,
    becomes the output. If another program has written the output meanwhile, both files are kept.
    """
    check_output(path, suffixes, True, inputs)
    target = path.resolve()
    marker = target.with_name(f".{target.name[:200]}.lock")
    with marker.open("ab") as held:
        try:
            lock(held, path)
        except OSError as error:  # with no lock, a change to the output is still found at the end
            if error.errno not in UNSUPPORTED:
                raise
        draft = target.with_name(f".{secrets.token_hex(6)}.partial{path.suffix}")
        try:
            check_output(path, suffixes, overwrite)
            before = _version(target)
            yield draft
            if not draft.exists():
                return
            if _version(target) not in (before, None):
                other = draft.rename(unused_name(target, "new"))
                raise InputError(
                    f"{path} was changed by another program while this one ran, and is left as "
                    f"it is. The result is in {other}"
                )
            _put_in_place(draft, target)
        finally:
            draft.unlink(missing_ok=True)
            marker.unlink(missing_ok=True)


def _version(path: Path) -> tuple[int, ...] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def keep_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode and, as far as this user may, the owners of the file that it replaces."""
    if old.exists():
        status = old.stat()
        for owner in (-1, status.st_uid):
            with suppress(OSError):
                os.chown(new, owner, status.st_gid)
        with suppress(OSError):  # some file systems keep no modes
            shutil.copymode(old, new)


def _put_in_place(new: Path, path: Path) -> None:
    keep_permissions(path, new)
    new.replace(path)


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
        _put_in_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_arrays(path: Path, frames: np.ndarray) -> None:
    """Write a `.npy` or `.npz` file at once."""
    with replacing(path) as partial, partial.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, frames)
        else:
            np.savez(file, frames=frames, allow_pickle=False)
