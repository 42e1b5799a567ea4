"""Models with random weights, and contexts for them, to test and time engines without training."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from export.parity import random_model
from runtime import Calibration, Spec
from training.checkpoint import Checkpoint
from training.networks.dit import Config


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
    if config.compact:
        spec = dataclasses.replace(spec, ddim_steps=1, ddim_steps_fixed=True, change_scale=0.125)
    return Checkpoint(random_model(config, seed), spec)


def random_context(spec: Spec, trajectories: int = 1, seed: int = 0) -> np.ndarray:
    """Contexts in the spec's physical units."""
    shape = (trajectories, spec.context, *spec.frame_shape)
    mean, std = (np.reshape(v, (-1, 1, 1)) for v in (spec.mean, spec.std))
    return (np.random.default_rng(seed).standard_normal(shape) * std + mean).astype(np.float32)
