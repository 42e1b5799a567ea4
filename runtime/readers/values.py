"""Stored numbers to physical float32, and what to say of those that are missing."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from runtime.errors import InputError
from runtime.readers.formats.store import as_list
from runtime.readers.meaning.units import SAME

Attrs = Mapping[str, Any]
SCALING = ("scale_factor", "add_offset")
UNWRITTEN = "_Unwritten"  # our attribute for NetCDF's default fill value, where that applies
FILLS = ("_FillValue", "missing_value", UNWRITTEN)
RANGES = ("valid_range", "valid_min", "valid_max")
PACKING = (*SCALING, *FILLS, *RANGES, "_Unsigned")
FLOAT_UNWRITTEN = 9.969209968386869e36  # which is no value in any format


def unwritten(dtype: np.dtype, attrs: Attrs) -> dict[str, float]:
    """What a cell of a NetCDF file holds if it was never written. Bytes have no such value."""
    if dtype.kind not in "fiu" or dtype.itemsize == 1 or "_FillValue" in attrs:
        return {}
    if dtype.kind == "f":
        return {UNWRITTEN: FLOAT_UNWRITTEN}
    limits, wide = np.iinfo(dtype), dtype.itemsize == 8
    return {UNWRITTEN: limits.min + 1 + wide if dtype.kind == "i" else limits.max - wide}


def _numbers(attrs: Attrs, key: str, dtype: np.dtype, exact: bool = True) -> np.ndarray:
    """An attribute in the data's type. As in netCDF4, it is void if that would change it."""
    given = np.array([v for v in as_list(attrs.get(key, [])) if isinstance(v, int | float)])
    with np.errstate(over="ignore", invalid="ignore"):
        cast = given.astype(dtype)
    return cast if not exact or (cast == given).all() else cast[:0]


def unsigned(stored: np.ndarray, attrs: Attrs) -> np.ndarray:
    flagged = stored.dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true"
    return stored.view(stored.dtype.str.replace("i", "u")) if flagged else stored


def is_fill(stored: np.ndarray, attrs: Attrs) -> np.ndarray:
    real = stored.dtype.kind == "f"
    fills = [FLOAT_UNWRITTEN] * (real and stored.dtype.itemsize > 2)
    for key in filter(attrs.__contains__, FILLS):
        fills += _numbers(attrs, key, stored.dtype, exact=not real).tolist()
    found = np.zeros_like(stored, bool)
    for value in set(filter(np.isfinite, fills)):
        found |= stored == value
    return found


def is_invalid(stored: np.ndarray, attrs: Attrs) -> np.ndarray | bool:
    """Outside the valid range, which xarray does not apply."""
    if not any(key in attrs for key in RANGES):
        return False
    both, low, high = (unsigned(_numbers(attrs, key, stored.dtype), attrs) for key in RANGES)
    low, high = (both[:1], both[1:]) if len(both) == 2 else (low, high)
    stored = unsigned(stored, attrs)
    return (len(low) == 1 and stored < low[0]) | (len(high) == 1 and stored > high[0])


def unpack(stored: np.ndarray, attrs: Attrs) -> np.ndarray:
    """Undo the CF conventions' packing, in float64."""
    stored = unsigned(stored, attrs)
    if not (scaling := {key: np.float64(attrs[key]) for key in SCALING if key in attrs}):
        return stored
    import xarray

    packed = xarray.Dataset({"values": (tuple(map(str, range(stored.ndim))), stored, scaling)})
    return xarray.decode_cf(packed, decode_times=False).variables["values"].values


def decode(
    stored: np.ndarray, attrs: Attrs, conversions: Sequence[tuple[float, float]] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Trajectories in float32, with each channel converted, and where they cannot be used."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = unpack(stored, attrs)
        if set(conversions) - {SAME}:
            scale, offset = np.transpose(conversions).reshape(2, -1, *[1] * (stored.ndim - 3))
            values = values * scale + offset
        values = values.astype(np.float32, copy=False)
    bad = ~np.isfinite(values)
    bad |= is_fill(stored, attrs)
    if (invalid := is_invalid(stored, attrs)) is not False:
        bad |= invalid
    return values, bad


def describe_gaps(stored: np.ndarray, bad: np.ndarray, attrs: Attrs) -> str:
    """Why one field of one frame cannot be used."""
    cell = np.unravel_index(bad.argmax(), bad.shape)
    value, place = np.asarray(stored[cell]), ", ".join(map("{}={}".format, "xyz", cell))
    where = f"in {bad.sum()} of its {bad.size} cells, first at {place}"
    need = "The model needs a value in every cell"
    remedy = f"{need}: crop to a region without gaps, or fill the gaps"
    if is_fill(value, attrs) or (np.isnan(value) and attrs.keys() & FILLS[:2]):
        return f"holds the fill value {value:g} {where}, as for land or missing data. {remedy}"
    if is_invalid(value, attrs):
        limits = " and ".join(f"{key} {attrs[key]}" for key in RANGES if key in attrs)
        if bad.mean() > 0.5:  # as where a packed field's range is given in physical units
            remedy += ". If the range is wrong, remove that attribute"
        return f"is missing {where}: it holds {value:g}, which its {limits} rules out. {remedy}"
    if np.isfinite(value):
        return f"is not finite in float32: it overflows {where} ({value:g}). Rescale the field"
    return f"is not finite: it holds {value} {where}. {need}"


def finite_float32(
    frames: np.ndarray, first_trajectory: int = 0, first_frame: int = 0
) -> np.ndarray:
    """Convert trajectories to C-ordered float32, naming the first value that is not finite."""
    with np.errstate(over="ignore"):
        converted = np.ascontiguousarray(frames, np.float32)
    finite = np.isfinite(converted)
    if not finite.all():
        at = row, time, channel = np.unravel_index(finite.argmin(), finite.shape)[:3]
        raise InputError(
            f"in the input, trajectory {first_trajectory + row}, frame {first_frame + time}, "
            f"channel {channel} {describe_gaps(frames[at], ~finite[at], {})}"
        )
    return converted
