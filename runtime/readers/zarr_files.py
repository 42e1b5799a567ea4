"""Zarr 2 and 3, with the dimension names and fill values that xarray adds."""

import base64
import functools
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from runtime.readers.store import Index, Store, Variable, natural


class ZarrStore(Store):
    format = "Zarr"

    def __init__(self, path: Path) -> None:
        root: Any = zarr.open(path, mode="r")
        self._node = functools.cache(lambda name: root[name] if name else root)

    def members(self, group: str = "") -> list[str]:
        return sorted(self._node(group).keys(), key=natural) if self.is_group(group) else []

    def is_group(self, name: str) -> bool:
        return isinstance(self._node(name), zarr.Group)

    def names(self, group: str = "") -> list[str]:
        if not self.is_group(group):
            return [group]
        inside = (f"{group}/{member}".lstrip("/") for member in self.members(group))
        return [name for member in inside for name in self.names(member)]

    def attrs(self, group: str) -> Mapping[str, Any]:
        return dict(self._node(group).attrs)

    def variable(self, name: str) -> Variable:
        node, attrs = self._node(name), dict(self.attrs(name))
        dims = attrs.pop("_ARRAY_DIMENSIONS", None)
        if dims and node.metadata.zarr_format == 2 and node.metadata.fill_value is not None:
            attrs["_FillValue"] = node.metadata.fill_value
        elif node.dtype.kind == "f" and isinstance(attrs.get("_FillValue"), str):
            (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(attrs["_FillValue"]))
        dims = dims or getattr(node.metadata, "dimension_names", None) or ()
        return Variable(name, node.shape, node.dtype, tuple(d or "" for d in dims), attrs)

    def read(self, name: str, index: Index = ()) -> np.ndarray:
        return np.asarray(self._node(name)[index])
