"""MATLAB up to version 7. The format cannot read part of an array, so each is loaded whole."""

from pathlib import Path

import numpy as np
import scipy.io

from runtime.readers.formats.store import Index, Store, Variable


class MatlabStore(Store):
    def __init__(self, path: Path) -> None:
        super().__init__("MATLAB")
        self.path = path
        for name, shape, kind in scipy.io.whosmat(path, appendmat=False):
            number = kind.startswith(("double", "single", "int", "uint"))
            self._variables[name] = Variable(name, shape, np.dtype(kind if number else object))

    def read(self, name: str, index: Index = ()) -> np.ndarray:
        if name not in self._arrays:
            found = scipy.io.loadmat(self.path, appendmat=False, variable_names=[name])
            self._arrays[name] = found[name]
            self.held_bytes += found[name].nbytes
        return super().read(name, index)
