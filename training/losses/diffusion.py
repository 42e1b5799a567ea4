"""Diffusion Forcing: a noise level for each frame, v-prediction, and a cosine schedule."""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

SHARED_LEVEL_FRACTION = 0.5

Network = Callable[[Tensor, Tensor, Tensor], Tensor]  # v from the context, x and the levels


def draw_levels(future: int, rng: np.random.Generator) -> np.ndarray:
    """Each future frame's noise level in [0, 1]. High ones decide the forecast, and come up more.

    Some windows share one level among their frames, as every DDIM step does.
    """
    levels = np.sqrt(rng.random(future))
    return np.full(future, levels[0]) if rng.random() < SHARED_LEVEL_FRACTION else levels


def loss(
    model: Network,
    context: Tensor,
    future: Tensor,
    levels: Tensor,
    noise: Tensor,
) -> Tensor:
    """The mean squared error in v = α·noise − σ·future, where (α, σ) = (cos, sin)(level·π/2)."""
    angle = levels[..., None, None, None] * (math.pi / 2)
    alpha, sigma = angle.cos(), angle.sin()
    v = model(context, alpha * future + sigma * noise, levels)
    return (v - (alpha * noise - sigma * future)).square().mean()


def sample(model: Network, context: Tensor, noise: Tensor, ddim_steps: int) -> Tensor:
    """The core's DDIM loop, for gradients to pass through."""
    x, turn = noise, math.pi / 2 / ddim_steps
    for step in range(ddim_steps, 0, -1):
        v = model(context, x, x.new_full((1, 1), step / ddim_steps))
        x = math.cos(turn) * x - math.sin(turn) * v
    return x


def to_target(context: Tensor, future: Tensor, change_scale: float) -> Tensor:
    """What the network samples: the frames, or their scaled change from the last context frame."""
    return (future - context[:, -1:]) / change_scale if change_scale else future


def to_frames(context: Tensor, sampled: Tensor, change_scale: float) -> Tensor:
    return context[:, -1:] + change_scale * sampled if change_scale else sampled
