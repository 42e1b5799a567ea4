"""xarray's objects, and the files that it opens for us: classic NetCDF and Zarr."""

import contextlib
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from runtime.readers import values
from runtime.readers.formats.store import Index, Store, Variable, as_list, natural_key, plain_value

UNDECODED: dict[str, Any] = {"decode_cf": False, "cache": False, "create_default_indexes": False}
# SciPy maps a file, and each page that is read counts as our memory until the file is closed.
MOST_MAPPED_BYTES = 2**25
_MAPPED = weakref.WeakKeyDictionary[Store, int]()
LINKS = ("coordinates", "bounds", "grid_mapping")  # which xarray moves to the encoding


class XarrayStore(Store):
    """Each variable is shown as its file would store it, so one path reads them both."""

    def __init__(self, format: str, groups: Mapping[str, xr.Dataset], file: Any = None) -> None:
        super().__init__(format)
        self._file = file
        self._packed: dict[str, np.dtype] = {}  # the stored types of those that are unpacked
        for path, dataset in groups.items():
            self._attrs[path.strip("/")] = {key: plain_value(v) for key, v in dataset.attrs.items()}
            names = list(dataset.variables)
            for name in (
                sorted(names, key=lambda n: natural_key(str(n))) if format == "Zarr" else names
            ):
                self._add(f"{path}/{name}".strip("/"), dataset.variables[name], dataset)

    def _add(self, name: str, array: xr.Variable, dataset: xr.Dataset) -> None:
        encoding = array.encoding
        array = _as_saved(array)
        moved = {k: encoding[k] for k in (*values.PACKING, *LINKS) if encoding.get(k) is not None}
        attrs = {str(key): plain_value(value) for key, value in (moved | array.attrs).items()}
        # xarray shares every coordinate among all variables, and remembers whose each was.
        claims = (v.encoding.get("coordinates") or "" for v in dataset.variables.values())
        others = set(" ".join(claims).split()) if "dtype" in encoding else set()
        others -= set(str(attrs.get("coordinates", "")).split())
        beside = [n for n, c in dataset.coords.variables.items() if set(c.dims) <= set(array.dims)]
        if beside := [str(n) for n in beside if n not in dataset.dims and n not in others]:
            attrs["coordinates"] = " ".join(beside)
        dtype = array.dtype if isinstance(array.dtype, np.dtype) else np.dtype(object)
        dtype = np.dtype(np.int8) if dtype.kind == "b" else dtype
        stored = np.dtype(encoding.get("dtype", dtype)) if dtype.kind in "fiu" else dtype
        if self.format != "Zarr":
            attrs |= values.unwritten(stored, attrs)
        unpacked = moved.keys() & {*values.SCALING, "_Unsigned"} or dtype.kind != stored.kind
        if unpacked and dtype.kind in "fiu":
            self._packed[name] = stored
        self._arrays[name] = array
        self._variables[name] = Variable(name, array.shape, dtype, (*map(str, array.dims),), attrs)

    def read(self, name: str, index: Index = ()) -> np.ndarray:
        found = super().read(name, index)
        if self._file:
            _MAPPED[self] = _MAPPED.get(self, 0) + max(found.nbytes, 2**16)
            if sum(_MAPPED.values()) > MOST_MAPPED_BYTES:
                for store in list(_MAPPED):
                    store.close()
        found = found.astype(np.int8) if found.dtype.kind == "b" else found
        dtype = self._packed.get(name)
        return found if dtype is None else _pack(found, dtype, self._variables[name].attrs)

    def close(self) -> None:
        """xarray opens a file again when it is next read. The caller's own stay open."""
        _MAPPED.pop(self, None)
        if self._file:
            self._file.close()


def _as_saved(array: xr.Variable) -> xr.Variable:
    """Dates, durations and Pint's quantities, as numbers with units."""
    quantity: Any = array._data  # `data` would read a lazy array
    if hasattr(quantity, "magnitude"):
        attrs = array.attrs | {"units": f"{quantity.units:D}"}
        return xr.Variable(array.dims, quantity.magnitude, attrs)
    if array.dtype.kind not in "MOm" or array.ndim > 3:
        return array
    array = (_without_pandas(array) if array.ndim == 1 else array).to_base_variable().compute()
    array.attrs = {k: v for k, v in array.attrs.items() if k not in ("units", "calendar")}
    coder = xr.coders.CFTimedeltaCoder if array.dtype.kind == "m" else xr.coders.CFDatetimeCoder
    with warnings.catch_warnings(action="ignore"):  # that the file's units now need fractions
        return coder().encode(array) if isinstance(array.dtype, np.dtype) else array


def _without_pandas(array: xr.Variable) -> xr.Variable:
    """Periods, time zones and stacked dimensions are pandas's own, and no file holds them."""
    index = array.to_index()
    if isinstance(index, pd.MultiIndex):
        return xr.Variable(array.dims, np.arange(len(index)))
    if isinstance(index, pd.PeriodIndex):
        return xr.Variable(array.dims, index.to_timestamp(), array.attrs)
    if isinstance(index, pd.DatetimeIndex) and index.tz:
        return xr.Variable(array.dims, index.tz_convert(None), array.attrs)
    return array


def _pack(found: np.ndarray, dtype: np.dtype, attrs: Mapping[str, Any]) -> np.ndarray:
    """Valid ranges speak of stored numbers. Values that were changed since are not rounded."""
    scale, offset = attrs.get("scale_factor", 1), attrs.get("add_offset", 0)
    exact = (found.astype(np.float64) - offset) / scale
    rounding = 2 * np.spacing(np.abs(found) + abs(offset)) / abs(scale)
    with np.errstate(invalid="ignore"):
        stored = (exact if dtype.kind == "f" else np.rint(exact).astype(np.int64)).astype(dtype)
        kept = np.abs(values.unsigned(stored, attrs) - exact) <= rounding
        limits = [
            v for key in (values.UNWRITTEN, *values.RANGES) for v in as_list(attrs.get(key, []))
        ]
        fills = [v for key in values.FILLS[:2] for v in as_list(attrs.get(key, []))]
        exactly = [(v, np.abs(exact - v) <= rounding) for v in limits if _holds(dtype, v)]
        for value, cells in exactly + [(v, np.isnan(exact)) for v in fills[:1] if _holds(dtype, v)]:
            stored, kept = np.where(cells, dtype.type(value), stored), kept | cells
    return stored if kept.all() else np.where(kept, values.unsigned(stored, attrs), exact)


def _holds(dtype: np.dtype, value: Any) -> bool:
    return isinstance(value, int | float) and bool(np.array(value).astype(dtype) == value)


def wrap(data: xr.Dataset | xr.DataArray | xr.DataTree) -> Store:
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name="data" if data.name in (None, *data.coords) else data.name)
    groups = data.to_dict() if isinstance(data, xr.DataTree) else {"": data}
    store = XarrayStore("xarray", groups)
    held: list[Any] = [
        item for group in groups.values() for item in (group, *group.variables.values())
    ]
    sources = dict.fromkeys(str(item.encoding.get("source", "")) for item in held)
    store.linked = tuple(Path(source) for source in sources if source and Path(source).exists())
    return store


def open_netcdf(path: Path, cdf5: bool) -> Store:
    dataset = None
    # SciPy fails on a short file while it holds a view of the map, and warns of that too.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError, IndexError):
        opener: Any = xr.backends.NetCDF4DataStore.open if cdf5 else xr.backends.ScipyDataStore
        dataset = xr.open_dataset(file := opener(str(path.resolve())), **UNDECODED)
    if dataset is None or dataset.nbytes > path.stat().st_size:  # netCDF4 would read zeros
        raise ValueError("its header does not describe its contents")
    return XarrayStore("NetCDF CDF-5" if cdf5 else "NetCDF-3", {"": dataset}, file)


def open_zarr(path: Path) -> Store:
    """xarray opens only those whose axes all have names."""
    import zarr

    root: Any = zarr.open(path, mode="r")
    inside = root.members(max_depth=None) if isinstance(root, zarr.Group) else ()
    nodes = {"": root, **dict(sorted(inside, key=lambda member: natural_key(member[0])))}
    arrays = {name: node for name, node in nodes.items() if isinstance(node, zarr.Array)}
    dims: dict[str, Any] = {
        name: node.attrs.get("_ARRAY_DIMENSIONS") or getattr(node.metadata, "dimension_names", ())
        for name, node in arrays.items()
    }
    if "" not in arrays and all(all(dims[n] or [""] * a.ndim) for n, a in arrays.items()):
        with warnings.catch_warnings(action="ignore"):  # of metadata that is not consolidated
            return XarrayStore("Zarr", xr.open_groups(path, engine="zarr", **UNDECODED))
    store = Store("Zarr", arrays)
    store._attrs = {name: dict(node.attrs) for name, node in nodes.items() if name not in arrays}
    for name, node in arrays.items():
        names = tuple(dim or "" for dim in dims[name] or ())
        store._variables[name] = Variable(name, node.shape, node.dtype, names, dict(node.attrs))
    return store
