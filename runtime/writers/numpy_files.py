""".npy and .npz files, whose arrays are filled in any order."""

import io
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from numpy.lib import format as npy

from runtime import files
from runtime.writers import model_change
from runtime.writers.contents import Array, Contents
from runtime.writers.labels import Labels

BLOCK_BYTES = 2**15
RUN_KEY = "diffusion_rollout_run"


class Npy:
    def create(self, path: Path, contents: Contents, labels: Labels) -> Mapping[str, int]:
        frames = contents.arrays["frames"]
        os.truncate(path, len(_header(frames)) + frames.nbytes)
        return {"frames": len(_header(frames))}

    def seal(self, file: BinaryIO, contents: Contents, offsets: object, run: object) -> None:
        file.write(_header(contents.arrays["frames"]))

    def recorded_run(self, path: Path) -> None:
        return None

    def add_model_change(self, path: Path, change: model_change.ModelChange, output: Path) -> None:
        """In a file beside it, since a .npy file holds one array."""
        record = {**change.attributes, model_change.NAME: change.first_frames.tolist()}
        with files.replacing(model_change_file(output)) as draft:
            draft.write_text(json.dumps(record))


def model_change_file(output: Path) -> Path:
    return Path(f"{output}.model-change.json")


class Npz:
    """An uncompressed zip archive, which `zipfile` writes around the arrays where they lie."""

    def create(self, path: Path, contents: Contents, labels: Labels) -> Mapping[str, int]:
        offsets, end = {}, 0
        for name, array in contents.arrays.items():
            offsets[name] = end + len(_entry(name).FileHeader(zip64=True) + _header(array))
            end = offsets[name] + array.nbytes
        os.truncate(path, end)
        return offsets

    def seal(
        self,
        file: BinaryIO,
        contents: Contents,
        offsets: Mapping[str, int],
        run: Mapping[str, Any] | None,
    ) -> None:
        target: Any = _Around(file)
        with zipfile.ZipFile(target, "w") as archive:
            if run:  # as the archive's comment, which numpy.load passes over
                archive.comment = json.dumps({RUN_KEY: run}).encode()
            for name, array in contents.arrays.items():
                with archive.open(_entry(name), "w", force_zip64=True) as member:
                    member.write(_header(array))
                    assert file.tell() == offsets[name]
                    for done in range(0, array.nbytes, BLOCK_BYTES):
                        member.write(target.next_block(min(BLOCK_BYTES, array.nbytes - done)))
        file.truncate()

    def recorded_run(self, path: Path) -> Mapping[str, Any] | None:
        try:
            with zipfile.ZipFile(path) as archive:
                return dict(json.loads(archive.comment)[RUN_KEY])
        except (zipfile.BadZipFile, ValueError, KeyError, TypeError):
            return None

    def add_model_change(self, path: Path, change: model_change.ModelChange, output: Path) -> None:
        with (
            zipfile.ZipFile(path, "a") as archive,
            archive.open(_entry(model_change.NAME), "w", force_zip64=True) as member,
        ):
            npy.write_array(member, change.first_frames)


class _Around:
    """A file that does not write again the block that has just been read from it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._block = file, b""
        self.seek, self.tell, self.flush = file.seek, file.tell, file.flush

    def next_block(self, length: int) -> bytes:
        self._block = self._file.read(length)
        self._file.seek(-len(self._block), os.SEEK_CUR)
        return self._block

    def write(self, data: bytes) -> int:
        if data is not self._block:
            return self._file.write(data)
        self._file.seek(len(data), os.SEEK_CUR)
        return len(data)


def _header(array: Array) -> bytes:
    buffer = io.BytesIO()
    fields = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    npy.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()


def _entry(name: str) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(f"{name}.npy")
    entry.CRC, entry.external_attr = 0, 0o644 << 16
    return entry
