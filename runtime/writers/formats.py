"""The kinds of output. A file lacks its signature until it is sealed, so no library opens it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from runtime.writers.contents import Contents
from runtime.writers.labels import Labels
from runtime.writers.model_change import ModelChange
from runtime.writers.numpy_files import Npy, Npz

SUFFIXES = (".npy", ".npz", ".h5", ".nc")

Offsets = Mapping[str, int]  # of each array's first byte in the file


class Format(Protocol):
    def create(self, path: Path, contents: Contents, labels: Labels) -> Offsets:
        """Lay the file out, with room for those of the arrays that it holds."""

    def seal(
        self, file: BinaryIO, contents: Contents, offsets: Offsets, run: Mapping[str, Any] | None
    ) -> None:
        """Make the filled file readable. After a crash this is done again.

        `run` is all that the frames depend on, for a format that `create` could not record it in.
        """

    def recorded_run(self, path: Path) -> Mapping[str, Any] | None:
        """That of a sealed file, or None if the file does not say."""

    def add_model_change(self, path: Path, change: ModelChange, output: Path) -> None:
        """To the sealed file at `path`, which is about to be renamed to `output`."""


def format_of(path: Path) -> Format:
    if (suffix := path.suffix.lower()) in (".npy", ".npz"):
        return Npy() if suffix == ".npy" else Npz()
    from runtime.writers.netcdf import NetCdf

    return NetCdf()
