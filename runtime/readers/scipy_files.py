"""The classic formats: NetCDF-3, and MATLAB up to version 7."""

import mmap
from pathlib import Path

import numpy as np
import scipy.io

from runtime.readers.store import Index, Store, Variable, plain


class MappedNetcdf(scipy.io.netcdf_file):
    def __del__(self) -> None:
        """The map goes with its last view. SciPy would warn if a traceback still held one."""


class Netcdf3Store(Store):
    format = "NetCDF-3"

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._file = MappedNetcdf(file, mmap=True)

    def names(self, group: str = "") -> list[str]:
        return list(self._file.variables)

    def variable(self, name: str) -> Variable:
        stored = self._file.variables[name]
        attrs = {key: plain(value) for key, value in stored._attributes.items()}
        return Variable(name, stored.shape, stored.data.dtype, stored.dimensions, attrs)

    def read(self, name: str, index: Index = ()) -> np.ndarray:
        values = np.array(self._file.variables[name].data[index])
        self._file._mm.madvise(mmap.MADV_DONTNEED)  # or every page ever read counts as our memory
        return values


class MatlabStore(Store):
    """The format has no way to read part of an array, so each is loaded at its first use."""

    format = "MATLAB"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._loaded: dict[str, np.ndarray] = {}
        self._variables = {
            name: Variable(name, shape, np.dtype(kind if _is_number(kind) else object))
            for name, shape, kind in scipy.io.whosmat(path, appendmat=False)
        }

    def names(self, group: str = "") -> list[str]:
        return list(self._variables)

    def variable(self, name: str) -> Variable:
        return self._variables[name]

    def read(self, name: str, index: Index = ()) -> np.ndarray:
        if name not in self._loaded:
            found = scipy.io.loadmat(self.path, appendmat=False, variable_names=[name])
            self._loaded[name] = found[name]
            self.held_bytes += found[name].nbytes
        return self._loaded[name][index]


def _is_number(kind: str) -> bool:
    return kind.startswith(("double", "single", "int", "uint"))
