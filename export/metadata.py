"""The JSON text that every engine carries, and its checksum (docs/reference/formats.md)."""

import dataclasses
import zlib
from typing import Any

from export.parity import predict
from runtime import _core, probe_input
from runtime.errors import EngineError
from training.checkpoint import Checkpoint

PROBE_VALUES = 32
UNSEALED = "crc32:00000000"


def describe(checkpoint: Checkpoint, **extra: Any) -> str:
    """The checkpoint's spec with its probe values, the `extra` keys and room for the checksum."""
    v = predict(checkpoint.model, *probe_input(checkpoint.spec), _core.PROBE_LEVEL).ravel()
    probe = tuple(float(f"{v[_core.probe_index(i, v.size)]:.6g}") for i in range(PROBE_VALUES))
    config = checkpoint.model.config
    spec = dataclasses.replace(
        checkpoint.spec,
        probe=probe,
        causal=config.mask == "causal",
        central=config.compact,
        noise_values=config.noise * config.frame_tokens if config.compact else 0,
    )
    return spec.to_json(checksum=UNSEALED, **extra)


def seal(data: bytes) -> bytes:
    """Fill in the checksum of bytes that hold the text from `describe`."""
    if data.count(UNSEALED.encode()) != 1:
        raise EngineError(f"a channel's name may not contain {UNSEALED!r}")
    return data.replace(UNSEALED.encode(), b"crc32:%08x" % zlib.crc32(data))
