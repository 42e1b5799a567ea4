"""Stored numbers to physical float32, and what to say of those that are missing."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from runtime.errors import InputError
from runtime.readers.store import listed

NETCDF_UNWRITTEN = 9.969209968386869e36  # what a float that was never written reads as
PACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")


def is_fill(stored: np.ndarray, attrs: Mapping[str, Any]) -> np.ndarray:
    fills = [v for key in PACKING[:2] for v in listed(attrs.get(key, [])) if not isinstance(v, str)]
    if stored.dtype.kind == "f":
        with np.errstate(over="ignore"):  # the attribute may be wider than the data
            fills = list(np.array([*fills, NETCDF_UNWRITTEN], stored.dtype))
        fills = [value for value in fills if np.isfinite(value)]
    found = np.zeros_like(stored, bool)
    for value in fills:
        found |= stored == value
    return found


def unpack(stored: np.ndarray, attrs: Mapping[str, Any]) -> np.ndarray:
    """Undo the CF conventions' packing."""
    if stored.dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true":
        stored = stored.view(stored.dtype.str.replace("i", "u"))
    if "scale_factor" in attrs or "add_offset" in attrs:
        return stored * np.float64(attrs.get("scale_factor", 1)) + attrs.get("add_offset", 0)
    return stored


def decode(stored: np.ndarray, attrs: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The values in float32, and where they cannot be used."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = unpack(stored, attrs).astype(np.float32, copy=False)
    return values, ~np.isfinite(values) | is_fill(stored, attrs)


def describe_gaps(stored: np.ndarray, attrs: Mapping[str, Any]) -> str:
    """Why one (x, y) field, which has such values, cannot be used."""
    bad = decode(stored, attrs)[1]
    x, y = np.unravel_index(bad.argmax(), bad.shape)
    value = stored[x, y]
    where = f"in {bad.sum()} of its {bad.size} cells, first at x={x}, y={y}"
    if is_fill(stored, attrs)[x, y] or (np.isnan(value) and "_FillValue" in attrs):
        return (
            f"holds the fill value {value:g} {where}, as for land or missing data. The model "
            "needs a value in every cell: crop to a full region, or fill the gaps"
        )
    if np.isfinite(value):
        return f"is not finite in float32: {value:g} overflows it, {where}. Rescale the field"
    return f"is not finite: it holds {value} {where}. The model needs a value in every cell"


def finite_float32(
    frames: np.ndarray, first_trajectory: int = 0, first_frame: int = 0
) -> np.ndarray:
    """Convert trajectories to C-ordered float32, naming the first value that is not finite."""
    with np.errstate(over="ignore"):
        converted = np.ascontiguousarray(frames, np.float32)
    finite = np.isfinite(converted)
    if not finite.all():
        row, time, channel = map(int, np.unravel_index(finite.argmin(), finite.shape)[:3])
        raise InputError(
            f"in the input, trajectory {first_trajectory + row}, frame {first_frame + time}, "
            f"channel {channel} {describe_gaps(frames[row, time, channel], {})}"
        )
    return converted
