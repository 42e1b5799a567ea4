"""A system that stands still, and toy engines whose faults on it are known."""

import dataclasses
import math

import numpy as np

from runtime import Spec
from tests.support.denoisers import function_engine, write_bare_engine

SPEC = Spec((6, 8), ("u",), context=2, future=4, mean=(0.0,), std=(1.0,), ddim_steps=1)


def data(trajectories=12, frames=18, seed=0):
    rng = np.random.default_rng(seed)
    sizes = rng.uniform(0.5, 2, (trajectories, 1, 1, 1, 1))
    start = sizes * rng.standard_normal((trajectories, 1, *SPEC.frame_shape))
    return start.repeat(frames, axis=1).astype(np.float32)


def engine(folder, noise, bias=lambda lead: 0, **fields):
    """It gives the last frame, plus `bias` and noise of the size `noise(lead, level, context)`."""

    def network(context, x, level):
        angle = float(level) * math.pi / 2
        signal, spread = math.cos(angle), math.sin(angle)
        lead = np.arange(1, x.shape[1] + 1).reshape(-1, 1, 1, 1)
        mean = context[:, -1:] + bias(lead)
        clean = mean + noise(lead, level, context) * (x - signal * mean) / spread
        return (signal * x - clean) / spread

    path = write_bare_engine(folder / "still.onnx", dataclasses.replace(SPEC, **fields))
    return function_engine(path, network)


def uneven(lead, level, context):
    """Grows with the lead and wanders with the state, so that adaptive steps vary."""
    return 0.02 * lead * (1.2 + np.sin(40 * context[:, -1:, :, :1, :1]))
