"""What every format is reduced to: named arrays that are read a piece at a time."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import InputError, RolloutError

Index = tuple[slice, ...]


@dataclass(frozen=True)
class Variable:
    name: str  # its path in the file
    shape: tuple[int, ...]
    dtype: np.dtype
    dims: tuple[str, ...] = ()  # empty if no axis has a name
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def group(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Store(ABC):
    """An open file. It closes when the last reference to it goes."""

    format: str
    held_bytes = 0  # of arrays that could only be read whole, and are kept
    linked: tuple[Path, ...] = ()  # the other files that its arrays have been found to lie in

    @abstractmethod
    def names(self, group: str = "") -> list[str]:
        """The arrays at any depth under a group, in the file's order if it keeps one."""

    @abstractmethod
    def variable(self, name: str) -> Variable: ...

    @abstractmethod
    def read(self, name: str, index: Index = ()) -> np.ndarray:
        """The values as they are stored. `index` is empty, or has a rising slice for each axis."""

    def members(self, group: str = "") -> list[str]:
        """The names of a group's own arrays and groups, in formats that have groups."""
        return []

    def is_group(self, name: str) -> bool:
        return False

    def close(self) -> None:  # noqa: B027
        """Let go of any lock on the file."""

    def attrs(self, group: str) -> Mapping[str, Any]:
        return {}


@contextmanager
def blame(path: Path) -> Iterator[None]:
    """Each library has its own errors for a bad file, and none of them names it."""
    try:
        yield
    except (RolloutError, MemoryError, FileNotFoundError, PermissionError):
        raise
    except ModuleNotFoundError as error:
        extra = "'.[zarr]'" if error.name == "zarr" else error.name
        raise InputError(f"reading {path} needs {error.name}: pip install {extra}") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(
            f"cannot read {path}, which may be damaged or cut short: {cause}"
        ) from error


def plain(value: Any) -> Any:
    """An attribute as text, a number, or a list of them."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else value.ravel().tolist()
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def natural(name: str) -> tuple[list[str | Decimal], str]:
    """A sort key that puts run_2 before Run_10, and t_5e-05 before t_0.25 before t_0.5."""
    pieces = re.split(r"(\d+(?:\.\d+)?(?:e[-+]\d\d(?!\d))?)", name.casefold())
    return [Decimal(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], name
