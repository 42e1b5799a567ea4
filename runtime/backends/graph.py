"""The ONNX graph's inputs and output (docs/reference/formats.md), for every back end."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from runtime import _core
from runtime.engine.spec import Spec
from runtime.errors import EngineError

INPUTS = ("context", "x", "level")
OUTPUT = "v"


def input_shapes(
    spec: Spec, rows: int, frames: int | None = None, contexts: int | None = None
) -> dict[str, tuple[int, ...]]:
    """Only a causal graph takes fewer `frames` than F, or fewer `contexts` than rows."""
    return {
        "context": (contexts or rows, spec.context, *spec.frame_shape),
        "x": (rows, frames or spec.future, *spec.frame_shape),
        "level": (1,),
    }


def shapes(
    spec: Spec, rows: int, frames: int | None = None, contexts: int | None = None
) -> dict[str, tuple[int, ...]]:
    inputs = input_shapes(spec, rows, frames, contexts)
    return inputs | {OUTPUT: inputs["x"]}


def cache_bytes(cache: dict[str, tuple[int, ...]]) -> int:
    """For one trajectory."""
    return 4 * sum(map(math.prod, cache.values()))


@contextmanager
def as_engine_error(file: _core.EngineFile, library: str) -> Iterator[None]:
    """Report a library's failure, which may be of any type, as this engine's."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())[-400:]
        raise EngineError(f"{library} cannot run {file.path}: {reason}") from error
