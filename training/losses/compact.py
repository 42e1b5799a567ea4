"""What a compact model learns: a central forecast near the truth, and a spread like its error."""

import math

import torch
from torch import Tensor


def field_rms(frames: Tensor) -> Tensor:
    """(batch, frame, channel) of frames (batch, frame, channel, *grid)."""
    return (frames.flatten(3).square().mean(-1) + 1e-14).sqrt()


def cosine_basis(cells: int) -> Tensor:
    """The orthonormal matrix (cell, wave) of the discrete cosine transform."""
    waves = torch.outer(torch.arange(cells) + 0.5, torch.arange(cells) * math.pi / cells).cos()
    return waves / waves.norm(dim=0)


def gaussian_crps(deviation: Tensor, error: Tensor) -> Tensor:
    """An unbiased estimate of each value's CRPS, from one draw of a Gaussian with zero mean.

    The CRPS is E|d - e| - E|d - d'| / 2. The first term is averaged over d and -d, and d - d' is
    distributed as √2·d.
    """
    size = deviation.abs()
    return torch.maximum(size, error.abs()) - size / math.sqrt(2)


def spread_loss(deviation: Tensor, error: Tensor, bases: list[Tensor]) -> Tensor:
    """Lowest where a sample's `deviation` from the central forecast is distributed as its `error`.

    Cells alone would be content with white noise. So waves are scored too, and so is the growth
    from frame to frame, which the next window of an ensemble reads as motion.
    """
    # Every window and field counts alike, however small its spread.
    size = field_rms(deviation.detach()).mean(1, keepdim=True)
    both = torch.stack([deviation, error]) / size.reshape(*size.shape, *[1] * len(bases))
    waves = both
    for basis in bases:
        waves = waves.movedim(-len(bases), -1) @ basis
    views = [both, waves, both.diff(dim=2)] if both.shape[2] > 1 else [both, waves]
    return torch.stack([gaussian_crps(*view).mean() for view in views]).sum()
