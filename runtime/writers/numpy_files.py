""".npy and .npz files, whose arrays are filled in any order."""

import functools
import io
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

from numpy.lib import format as npy

from runtime.writers.contents import Array, Contents
from runtime.writers.labels import Labels

# Polynomials over GF(2) as CRC-32 holds them, with x⁰ in the highest bit.
MODULUS, ONE, X8 = 0xEDB88320, 1 << 31, 1 << 23


class Npy:
    needs_checksums = False

    def create(self, path: Path, contents: Contents, labels: Labels) -> Mapping[str, int]:
        frames = contents.arrays["frames"]
        os.truncate(path, len(_header(frames)) + frames.nbytes)
        return {"frames": len(_header(frames))}

    def seal(self, file: BinaryIO, contents: Contents, offsets: object, checksums: object) -> None:
        file.write(_header(contents.arrays["frames"]))


class Npz:
    """An uncompressed zip archive. Its checksums come from the rows', so nothing is read back."""

    needs_checksums = True

    def create(self, path: Path, contents: Contents, labels: Labels) -> Mapping[str, int]:
        offsets, end = {}, 0
        for name, array in contents.arrays.items():
            offsets[name] = end + len(_entry(name, array, 0).FileHeader(True) + _header(array))
            end = offsets[name] + array.nbytes
        os.truncate(path, end)
        return offsets

    def seal(
        self,
        file: BinaryIO,
        contents: Contents,
        offsets: Mapping[str, int],
        checksums: Callable[[str], Iterable[int]],
    ) -> None:
        entries = []
        for name, array in contents.arrays.items():
            crc = joined_crc(zlib.crc32(_header(array)), checksums(name), array.place(1, 0))
            entries.append(entry := _entry(name, array, crc))
            headers = entry.FileHeader(True) + _header(array)
            entry.header_offset = file.seek(offsets[name] - len(headers))
            file.write(headers)
            file.seek(array.nbytes, os.SEEK_CUR)
        with zipfile.ZipFile(file, "w") as archive:  # which adds the directory alone
            archive.filelist += entries
        file.truncate()


def _header(array: Array) -> bytes:
    buffer = io.BytesIO()
    fields = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    npy.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()


def _entry(name: str, array: Array, crc: int) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(f"{name}.npy")
    entry.file_size = entry.compress_size = len(_header(array)) + array.nbytes
    entry.CRC, entry.external_attr = crc, 0o644 << 16
    return entry


def joined_crc(head: int, parts: Iterable[int], length: int) -> int:
    """The CRC-32 of some bytes and then parts of `length` bytes each, from the CRC-32s alone."""
    shift = ONE  # becomes x^(8·length)
    for bit in f"{length:b}":
        shift = _product(_product(shift, shift), X8 if bit == "1" else ONE)
    return functools.reduce(lambda crc, part: _product(crc, shift) ^ part, parts, head)


def _product(a: int, b: int) -> int:
    product = 0
    for power in range(32):
        product ^= b if a & (ONE >> power) else 0
        b = (b >> 1) ^ (MODULUS if b & 1 else 0)
    return product
