"""Finds the files of a data set, and opens each by its content. Libraries load when needed.

To add a format, subclass `store.Store` in a module of this folder. Then name it in `FORMAT_NAMES`,
`SUFFIXES` and `MARKS` (its first bytes), and open it in `open_store`.
"""

import resource
import threading
from pathlib import Path

from runtime.errors import InputError
from runtime.readers.formats.numpy_files import NumpyStore
from runtime.readers.formats.store import Store, errors_naming, natural_key

FORMAT_NAMES = ".npy, .npz, HDF5, NetCDF, .mat or Zarr"
SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4", ".cdf", ".mat")
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
MARKS = {
    b"\x93NUMPY": "npy",
    b"PK": "npz",
    b"CDF\x01": "netcdf3",
    b"CDF\x02": "netcdf3",
    b"CDF\x05": "cdf5",
    b"MATLAB 5": "mat",
    b"MATLAB 7.3": "mat73",
    b"\x80\x02\x8a\x0al\xfc": "torch",
    **{bytes([0x80, protocol]): "pickle" for protocol in range(2, 6)},
    b"GRIB": "grib",
    b"\x0e\x03\x13\x01": "hdf4",
}
UNREAD = {
    "torch": "a PyTorch pickle, which is never loaded; save its tensor with numpy.save",
    "pickle": "a Python pickle, which is never loaded; save its array with numpy.save",
    "grib": "a GRIB file; open it with xarray and cfgrib, and save it as NetCDF",
    "hdf4": "an HDF4 file; convert it with h4toh5",
}
MOST_OPEN_FILES, MOST_HELD_BYTES = 256, 2**30


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def list_files(path: Path) -> tuple[list[Path], list[Path]]:
    """The file itself, or a folder's data files in natural order; and its other entries."""
    if not path.is_dir() or is_zarr(path):
        return [path], []
    inside = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
    inside.sort(key=lambda entry: natural_key(entry.name))
    found = [e for e in inside if (is_zarr(e) if e.is_dir() else e.suffix.lower() in SUFFIXES)]
    if not found:
        folders = [entry for entry in inside if entry.is_dir()]
        remedy = f"; name one of its folders, such as {folders[0]}" if folders else ""
        if inside and (what := UNREAD.get(identify(inside[0]))):
            remedy = f"; {inside[0].name} is {what}"
        raise InputError(f"{path} holds no {FORMAT_NAMES} files{remedy}")
    return found, sorted(set(inside) - set(found))


def why_unread(entry: Path) -> str:
    """Of a folder's entry that `list_files` leaves out."""
    return (
        "subfolders are not read"
        if entry.is_dir()
        else f"its suffix is not that of a {FORMAT_NAMES} file"
    )


class OpenFiles:
    """Keeps the files last used open, well within the process's limit and a bound on memory."""

    def __init__(self, stores: dict[Path, Store] | None = None) -> None:
        # A mapped file may take two descriptors, and a program may read several data sets.
        self._most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, MOST_OPEN_FILES)
        self._given = stores or {}  # which cannot be opened again
        self._stores: dict[Path, Store] = {}  # the last used comes last
        self._lock = threading.Lock()

    def __call__(self, path: Path) -> Store:
        if path in self._given:
            return self._given[path]
        with self._lock:
            stores = self._stores
            store = stores.pop(path, None) or open_store(path)
            held = sum(other.held_bytes for other in stores.values())
            while stores and (len(stores) >= self._most or held > MOST_HELD_BYTES):
                held -= stores.pop(next(iter(stores))).held_bytes
            stores[path] = store
        return store

    def close(self) -> None:
        with self._lock:
            while self._stores:
                self._stores.popitem()[1].close()


def identify(path: Path) -> str:
    """The kind of data that a path holds, or "" if it is none that is known."""
    if path.is_dir():
        return "zarr" if is_zarr(path) else "folder"
    with path.open("rb") as file:
        head = file.read(2**16)
    # HDF5 may follow a block of the user's own, of a power of two bytes.
    hdf5 = any(head.startswith(HDF5_SIGNATURE, at) for at in (0, *(2**n for n in range(9, 16))))
    kind = next((kind for mark, kind in MARKS.items() if head.startswith(mark)), "hdf5" * hdf5)
    return "torch" if kind == "npz" and b"/data.pkl" in head[:512] else kind


def open_store(path: Path) -> Store:
    kind = identify(path)
    with errors_naming(path):
        if kind in ("npy", "npz"):
            return NumpyStore(path, zipped=kind == "npz")
        if kind in ("hdf5", "mat73"):
            from runtime.readers.formats.hdf5_files import Hdf5Store, Matlab73Store

            return Hdf5Store(path) if kind == "hdf5" else Matlab73Store(path)
        if kind == "mat":
            from runtime.readers.formats.matlab_files import MatlabStore

            return MatlabStore(path)
        if kind in ("netcdf3", "cdf5", "zarr"):
            from runtime.readers.formats.xarray_files import open_netcdf, open_zarr

            return open_zarr(path) if kind == "zarr" else open_netcdf(path, kind == "cdf5")
    what = f"not a {FORMAT_NAMES} file" if path.stat().st_size else "empty"
    raise InputError(f"{path} is {what}" + (f", but {UNREAD[kind]}" if kind in UNREAD else ""))
