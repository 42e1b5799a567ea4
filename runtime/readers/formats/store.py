"""What every format is reduced to: named arrays that are read a piece at a time."""

import functools
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import InputError, RolloutError
from runtime.extras import install_command

Index = tuple[slice, ...]
EMPTY_UNITS = "_EmptyUnits"  # our attribute for what release 0.3 made of a units of no length


@dataclass(frozen=True, eq=False)
class Variable:
    name: str  # its path in the file
    shape: tuple[int, ...]
    dtype: np.dtype
    dims: tuple[str, ...] = ()  # empty if no axis has a name
    attrs: Mapping[str, Any] = field(default_factory=dict)
    scales: tuple[tuple[str, ...], ...] = ()  # for each axis, the arrays that HDF5 attaches to it
    labels: tuple[str, ...] = ()  # its channels' names, where the file's layout gives them
    values: np.ndarray | None = None  # of a coordinate that the layout implies

    @functools.cached_property
    def base(self) -> str:
        return self.name.rpartition("/")[2]

    @functools.cached_property
    def group(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def text(self, key: str) -> str:
        value = self.attrs.get(key, "")
        return "" if value is None or value == [] else str(value).strip()


class Store:
    """An open file, or arrays in memory. It closes when the last reference to it goes."""

    held_bytes = 0  # that reading has left in memory
    linked: tuple[Path, ...] = ()  # the other files that its arrays have been found to lie in

    def __init__(self, format: str, arrays: Mapping[str, Any] | None = None) -> None:
        self.format, self._arrays = format, dict(arrays or {})
        self._variables = {n: Variable(n, a.shape, a.dtype) for n, a in self._arrays.items()}
        self._attrs: dict[str, Mapping[str, Any]] = {}

    def names(self, group: str = "") -> list[str]:
        """The arrays at any depth under a group, in the file's order if it keeps one."""
        return [name for name in self._variables if not group or name.startswith(f"{group}/")]

    def variable(self, name: str) -> Variable:
        return self._variables[name]

    def read(self, name: str, index: Index = ()) -> np.ndarray:
        """The values as they are stored. `index` is empty, or has a rising slice for each axis."""
        return np.asarray(self._arrays[name][index])

    def members(self, group: str = "") -> list[str]:
        """The names of a group's own arrays and groups."""
        paths = (path.rpartition("/") for path in (*self._variables, *self._attrs))
        return [name for parent, _, name in paths if name and parent == group]

    def is_group(self, name: str) -> bool:
        return name in self._attrs

    def attrs(self, group: str) -> Mapping[str, Any]:
        return self._attrs.get(group, {})

    def close(self) -> None:
        """Let go of any lock on the file."""


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Each library has its own errors for a file that it cannot read, and none names it."""
    try:
        yield
    except (RolloutError, MemoryError, FileNotFoundError, PermissionError):
        raise
    except ModuleNotFoundError as error:
        remedy = install_command("zarr") if error.name == "zarr" else f"pip install {error.name}"
        raise InputError(f"reading {path} needs {error.name}: {remedy}") from error
    except BlockingIOError as error:
        raise InputError(
            f"{path} is open for writing in another program; close it there, or wait"
        ) from error
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(
            f"cannot read {path}: {cause}. The file may be damaged or cut short"
        ) from error


def plain_value(value: Any) -> Any:
    """An attribute as text, a number, or a list of them."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else value.ravel().tolist()
    if isinstance(value, list | tuple):
        return [plain_value(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def texts(stored: np.ndarray) -> list[str]:
    if stored.dtype == "S1" and stored.ndim == 2:  # NetCDF-3 has only arrays of characters
        return [plain_value(b"".join(row)).strip() for row in stored.tolist()]
    return [str(plain_value(text)) for text in stored.ravel().tolist()]


def natural_key(name: str) -> tuple[list[str | Decimal], str]:
    """A sort key that puts run_2 before Run_10, and t_5e-05 before t_0.25 before t_0.5."""
    pieces = re.split(r"(\d+(?:\.\d+)?(?:e[-+]\d\d(?!\d))?)", name.casefold())
    return [Decimal(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], name
