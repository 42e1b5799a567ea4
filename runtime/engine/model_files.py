"""Opens the engine or checkpoint that a user names, and says what it is if it is not one."""

import json
import os
from pathlib import Path
from typing import Any

from runtime import _core, bundled
from runtime.errors import EngineError
from runtime.readers import formats

SUFFIXES = (".onnx", ".kernels", ".plan", ".safetensors")
CHECKPOINT_KEY = "diffusion_rollout_checkpoint"
LARGEST_HEADER = 10**8  # bytes, as safetensors allows


def is_data(path: Path) -> bool:
    """The suffix goes first, since a model's file may begin with any bytes."""
    suffix = path.suffix.lower()
    return suffix not in SUFFIXES and (suffix in formats.SUFFIXES or bool(formats.identify(path)))


def describe_missing(name: str | Path) -> str:
    return f"{name} is neither a file nor a bundled model ({', '.join(bundled.names())})"


def open_engine_file(name: str | Path) -> _core.EngineFile:
    path = bundled.resolve(name)
    try:
        return _core.EngineFile(os.fsencode(path))
    except EngineError:
        if not path.exists():
            raise EngineError(describe_missing(name)) from None
        if path.is_file() and is_data(path):
            raise EngineError(
                f"{name} is a data file, not an engine; pass it as --input. An engine is a file "
                "from `diffusion-rollout export`, or a bundled model's name"
            ) from None
        raise


def checkpoint_header(path: Path) -> dict[str, Any] | None:
    """All of a checkpoint but its weights, read without PyTorch. None for any other file."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        text = file.read(size) if size <= LARGEST_HEADER else b""
    try:
        return dict(json.loads(json.loads(text)["__metadata__"][CHECKPOINT_KEY]))
    except (ValueError, KeyError, TypeError):
        return None
