"""Random models and contexts, and the shapes that the benchmarks time."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from export.parity import random_model
from runtime import Calibration, Spec
from training.checkpoint import Checkpoint
from training.model import Config
from training.presets import PRESETS

REFERENCE_SHAPES = ("tokens-640", "tokens-2560")
# Fields of `Config`. Nothing was tuned for 48x96x3, and `tiny` is for trying the benchmark out.
SHAPES: dict[str, dict[str, Any]] = {
    **{name: PRESETS[name] for name in REFERENCE_SHAPES},
    "48x96x3": {"grid": (48, 96), "channels": 3},
    "tiny": {"grid": (8, 12), "channels": 2, "patch": 4, "width": 64, "depth": 2},
}


def random_checkpoint(
    seed: int = 0, calibrations: Iterable[Calibration] = (), **config_fields: Any
) -> Checkpoint:
    """Fields of `Config` that are not given take the `tokens-640` values."""
    config = Config(**config_fields)
    channels = range(config.channels)
    spec = Spec(
        config.grid,
        tuple(f"field_{c}" for c in channels),
        config.context,
        config.future,
        mean=tuple(0.5 - 3.0 * c for c in channels),
        std=tuple(0.25 + 2.0 * c for c in channels),
        calibrations=tuple(calibrations),
    )
    return Checkpoint(random_model(config, seed), spec)


def random_context(spec: Spec, trajectories: int = 1, seed: int = 0) -> np.ndarray:
    """Contexts in the spec's physical units."""
    shape = (trajectories, spec.context, *spec.frame_shape)
    mean, std = (np.reshape(v, (-1, 1, 1)) for v in (spec.mean, spec.std))
    return (np.random.default_rng(seed).standard_normal(shape) * std + mean).astype(np.float32)
