"""HDF5, and the two formats built on it: NetCDF-4 and MATLAB 7.3."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from runtime.errors import InputError
from runtime.readers import values
from runtime.readers.formats.store import (
    EMPTY_UNITS,
    Index,
    Store,
    Variable,
    natural_key,
    plain_value,
)

# Each open dataset has its own chunk cache, so these two bound the memory of an open file.
OPEN_DATASETS, CHUNK_CACHE_BYTES = 16, 2**20
BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
BOOKKEEPING = ("DIMENSION_", "REFERENCE_LIST", "CLASS", "NAME", "_Netcdf4", "_nc3")


class Hdf5Store(Store):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = h5py.File(path, "r", rdcc_nbytes=CHUNK_CACHE_BYTES)
        self._node = functools.lru_cache(OPEN_DATASETS)(self._file.__getitem__)
        self._members: dict[str, list[str]] = {}
        netcdf = "_NCProperties" in self._file.attrs or path.suffix.lower() in (".nc", ".nc4")
        super().__init__("NetCDF-4" if netcdf else "HDF5")

    def close(self) -> None:
        self._file.close()

    def members(self, group: str = "") -> list[str]:
        if group not in self._members:
            node = self._file[group or "/"]
            names = [name for name in node if not name.startswith("#")]  # MATLAB's own
            ordered = node.id.get_create_plist().get_link_creation_order()
            self._members[group] = names if ordered else sorted(names, key=natural_key)
        return self._members[group]

    def is_group(self, name: str) -> bool:
        return isinstance(self._file.get(name), h5py.Group)

    def names(self, group: str = "") -> list[str]:
        return list(self._walk(group, ()))

    def _walk(self, group: str, above: tuple[h5py.Group, ...]) -> Iterator[str]:
        parent = self._file[group or "/"]
        if parent in above:  # a link back up
            return
        for member in self.members(group):
            name, node = f"{group}/{member}".lstrip("/"), parent.get(member)
            if node is None:
                link = parent.get(member, getlink=True)
                target = getattr(link, "filename", link.path)
                raise InputError(f"{name} is a link to {target}, which is missing")
            if isinstance(node, h5py.Group):
                yield from self._walk(name, (*above, parent))
            elif isinstance(node, h5py.Dataset) and node.shape is not None:
                label = plain_value(node.attrs.get("NAME", ""))
                if not str(label).startswith(BARE_DIMENSION):
                    yield name

    def attrs(self, group: str) -> Mapping[str, Any]:
        stored, found = self._node(group or "/").attrs, {}
        for key in (key for key in stored if not key.startswith(BOOKKEEPING)):
            with contextlib.suppress(OSError, TypeError):  # of a type that NumPy lacks
                if not isinstance(value := stored[key], h5py.Empty):
                    found[key] = plain_value(value)
                elif key == "units":
                    found[EMPTY_UNITS] = str(value)
        return found

    def variable(self, name: str) -> Variable:
        node = self._node(name)
        self._follow(name, node)
        if not len(node.attrs):
            return Variable(name, node.shape, node.dtype)
        attrs, scales = dict(self.attrs(name)), list[tuple[str, ...]]()
        if node.is_scale and node.ndim == 1:
            dims = [name.rpartition("/")[2]]
        else:
            scales = [tuple(scale.name.strip("/") for scale in d.values()) for d in node.dims]
            firsts = (paths[0].rpartition("/")[2] if paths else "" for paths in scales)
            dims = [d.label or first for d, first in zip(node.dims, firsts, strict=True)]
        if self.format == "NetCDF-4":
            attrs |= values.unwritten(node.dtype, attrs)
        return Variable(name, node.shape, node.dtype, (*dims,) * any(dims), attrs, (*scales,))

    def _follow(self, name: str, node: h5py.Dataset) -> None:
        """Note where the values lie. HDF5 reads zeros from a virtual source that has gone."""
        home = self.path if node.id.fileno == self._file.id.fileno else Path(node.file.filename)
        sources = [s.file_name for s in node.virtual_sources()] if node.is_virtual else []
        others = [
            home.parent / s if (home.parent / s).exists() else Path(s) for s in sources if s != "."
        ]
        for other in dict.fromkeys([home, *others]):
            if other != self.path and other not in self.linked:
                if not other.exists():
                    raise InputError(
                        f"the values of {name} are stored in {other}, which is missing"
                    )
                self.linked += (other,)

    def read(self, name: str, index: Index = ()) -> np.ndarray:
        node = self._node(name)
        try:
            return np.asarray(node[index])
        except OSError:
            import hdf5plugin  # noqa: F401  (adds Zstandard, Blosc, LZ4, bzip2 and others)

        layout = node.id.get_create_plist()
        for number, *_ in map(layout.get_filter, range(layout.get_nfilters())):
            if not h5py.h5z.filter_avail(number):
                raise InputError(
                    f"{self.path}: {name} is compressed with HDF5 filter {number}, which is not "
                    "installed; set HDF5_PLUGIN_PATH to its folder"
                )
        return np.asarray(node[index])


class Matlab73Store(Hdf5Store):
    """Arrays have the shapes that MATLAB shows, which are the reverse of HDF5's."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.format = "MATLAB 7.3"

    def variable(self, name: str) -> Variable:
        stored = super().variable(name)
        text = stored.attrs.get("MATLAB_class") in ("char", "logical")
        return Variable(name, stored.shape[::-1], np.dtype(object) if text else stored.dtype)

    def read(self, name: str, index: Index = ()) -> np.ndarray:
        return super().read(name, index[::-1]).T
