""".npy and .npz files, mapped where they are not compressed. Nothing is ever unpickled."""

import mmap
import struct
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from runtime.errors import InputError
from runtime.readers.formats.store import Index, Store, Variable

ZIP_HEADER = struct.Struct("<26xHH")  # a member's: the lengths of its name and its extra field
PREFETCHED_BYTES = 2**20


class NumpyStore(Store):
    def __init__(self, path: Path, zipped: bool) -> None:
        super().__init__(".npz" if zipped else ".npy")
        self.path = path
        self._places: dict[str, tuple[int, bool]] = {}  # the offset, and whether in Fortran order
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if zipped:
                self._list_archive(file)
            else:
                self._add("", file, 0, len(self._map))

    def _list_archive(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if not entry.filename.endswith(".npy"):
                    continue
                start = None
                if entry.compress_type == zipfile.ZIP_STORED:
                    lengths = ZIP_HEADER.unpack_from(self._map, entry.header_offset)
                    start = entry.header_offset + ZIP_HEADER.size + sum(lengths)
                with archive.open(entry) as member:
                    self._add(entry.filename.removesuffix(".npy"), member, start, entry.file_size)
        if not self._variables:
            raise InputError(f"{self.path} is an archive with no .npy arrays; use numpy.savez")

    def _add(self, name: str, file: IO[bytes], start: int | None, length: int) -> None:
        old = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        variable = self._variables[name] = Variable(name, shape, dtype)
        if dtype.hasobject:
            return
        if (needed := file.tell() + variable.size * dtype.itemsize) > length:
            raise ValueError(f"shape {shape} needs {needed} bytes, and there are {length}")
        if start is not None:
            self._places[name] = start + file.tell(), fortran

    def read(self, name: str, index: Index = ()) -> np.ndarray:
        if name not in self._places:
            if name not in self._arrays:
                with np.load(self.path, allow_pickle=False) as archive:
                    self._arrays[name] = archive[name]
                self.held_bytes += self._arrays[name].nbytes
            return self._arrays[name][index]
        variable, (offset, fortran) = self._variables[name], self._places[name]
        flat = np.frombuffer(self._map, variable.dtype, variable.size, offset)
        wanted = flat.reshape(variable.shape, order="F" if fortran else "C")[index]
        self._prefetch(wanted, flat.ctypes.data - offset)
        values = np.array(wanted)
        self._map.madvise(mmap.MADV_DONTNEED)  # or every page ever read counts as our memory
        return values

    def _prefetch(self, wanted: np.ndarray, base: int) -> None:
        """Ask for short, scattered rows by name. A page fault would read far around each."""
        if wanted.ndim < 2 or not wanted.size:
            return
        first, end = (address - base for address in np.lib.array_utils.byte_bounds(wanted[0]))
        if wanted.strides[0] >= mmap.PAGESIZE and end - first <= PREFETCHED_BYTES:
            for row in range(len(wanted)):
                start, skew = divmod(first + row * wanted.strides[0], mmap.PAGESIZE)
                self._map.madvise(mmap.MADV_WILLNEED, start * mmap.PAGESIZE, skew + end - first)
