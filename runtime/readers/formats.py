"""Finds the files of a data set, and opens each by its content. Libraries load when needed."""

import functools
import resource
from collections.abc import Callable
from pathlib import Path

from runtime.errors import InputError
from runtime.readers.numpy_files import NumpyStore
from runtime.readers.store import Store, blame, natural

FORMATS = ".npy, .npz, HDF5, NetCDF, .mat or Zarr"
SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4", ".cdf", ".mat")
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
MOST_OPEN_FILES = 256

Opener = Callable[[Path], Store]


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def list_files(path: Path) -> list[Path]:
    """The file itself, or a folder's data files in natural order."""
    if not path.is_dir() or is_zarr(path):
        return [path]
    inside = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
    inside.sort(key=lambda entry: natural(entry.name))
    found = [e for e in inside if (is_zarr(e) if e.is_dir() else e.suffix.lower() in SUFFIXES)]
    if not found:
        folders = [entry for entry in inside if entry.is_dir()]
        remedy = f"; name one of its folders, such as {folders[0]}" if folders else ""
        raise InputError(f"{path} holds no {FORMATS} files{remedy}")
    return found


def keeping_open() -> "functools._lru_cache_wrapper[Store]":
    """`open_store`, with the files last used kept open, well within the process's limit."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return functools.lru_cache(min(allowed // 8, MOST_OPEN_FILES))(open_store)


def open_store(path: Path) -> Store:
    with blame(path):
        if path.is_dir():
            from runtime.readers.zarr_files import ZarrStore

            return ZarrStore(path)
        with path.open("rb") as file:
            head = file.read(2**16)
        if head.startswith((b"\x93NUMPY", b"PK")):
            return NumpyStore(path, zipped=head.startswith(b"PK"))
        # HDF5 may follow a block of the user's own, of a power of two bytes.
        if any(head.startswith(HDF5_SIGNATURE, at) for at in (0, *(2**n for n in range(9, 16)))):
            from runtime.readers.hdf5_files import Hdf5Store, Matlab73Store

            return Matlab73Store(path) if head.startswith(b"MATLAB") else Hdf5Store(path)
        if head.startswith((b"CDF\x01", b"CDF\x02", b"MATLAB 5")):
            from runtime.readers.scipy_files import MatlabStore, Netcdf3Store

            return Netcdf3Store(path) if head.startswith(b"CDF") else MatlabStore(path)
    if head.startswith(b"CDF\x05"):
        raise InputError(f"{path} is in NetCDF's CDF-5 format; convert it with nccopy -k nc4")
    raise InputError(f"{path} is not a {FORMATS} file" if head else f"{path} is empty")
