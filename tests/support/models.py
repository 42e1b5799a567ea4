"""Small models for tests."""

import lzma

from export import metadata
from export.random_models import random_checkpoint, random_context
from tests.support.paths import STORED

__all__ = ["CAUSAL_SHAPES", "COMPACT", "SMALL", "edited", "random_checkpoint", "random_context"]

# Non-square and multi-channel, so that a transpose shows.
SMALL = {
    "grid": (12, 20),
    "channels": 2,
    "context": 2,
    "future": 3,
    "patch": 4,
    "width": 64,
    "depth": 2,
}

# With a wall, a conserved field, and attention in windows of both shifts that have empty slots.
COMPACT = SMALL | {
    "compact": True,
    "mask": "causal",
    "periodic": (True, False),
    "conserved": (0,),
    "attention_every": 1,
    "attention_window": 4,
    "mlp_ratio": 2,
}

# Those of the bundled models.
CAUSAL_SHAPES = {
    "causal 64x64": {"mask": "causal", "depth": 10},
    "causal patch 16": {"mask": "causal", "depth": 4, "patch": 16},
    "causal 64x64x2": {"mask": "causal", "depth": 6, "channels": 2},
    "causal 32x64x4": {"mask": "causal", "depth": 6, "grid": (32, 64), "channels": 4},
}


def edited(engine, old, new):
    """An engine file with some bytes replaced, and its checksum made right again."""
    start = engine.index(b"crc32:")
    unsealed = metadata.UNSEALED.encode()
    data = engine[:start] + unsealed + engine[start + len(unsealed) :]
    return metadata.seal(data.replace(old, new))


def stored_engine():
    return lzma.decompress((STORED / "format_2_causal.kernels.xz").read_bytes())
