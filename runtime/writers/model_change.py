"""Records in an output where a successor took over from the model that began its run."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runtime.writers.contents import Contents
from runtime.writers.shared_file import sync

NAME = "model_changed_at"
MEANING = "index of the first frame that the successor model predicted, or -1 if it predicted none"


class ModelChange(NamedTuple):
    first_frames: np.ndarray  # (trajectory,) int32
    attributes: Mapping[str, Any]  # the two engines, and the successor's settings


def restore_structure(
    data: Path, backup: Path, size: int, contents: Contents, offsets: Mapping[str, int]
) -> None:
    """Back up all of `data` that lies outside its arrays; or put it back, if that has been done.

    The record is added to a file that was laid out without it, and a crash during that could leave
    the file's structure broken. `size` is that of the file as it was laid out.
    """
    gaps = list(_gaps(size, contents, offsets))
    with data.open("r+b") as file:
        if backup.exists():
            with backup.open("rb") as kept:
                for gap in gaps:
                    file.seek(gap.start)
                    file.write(kept.read(len(gap)))
            file.truncate(size)
            return
        draft = backup.with_suffix(".partial")
        with draft.open("wb") as kept:
            for gap in gaps:
                kept.write(os.pread(file.fileno(), len(gap), gap.start))
    sync(draft)
    draft.replace(backup)
    sync(backup.parent)


def _gaps(size: int, contents: Contents, offsets: Mapping[str, int]) -> Iterator[range]:
    end = 0
    for name in sorted(offsets, key=offsets.__getitem__):
        yield range(end, offsets[name])
        end = offsets[name] + contents.arrays[name].nbytes
    yield range(end, size)
