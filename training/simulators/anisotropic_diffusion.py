"""Diffusion with a constant tensor on the periodic unit square, as APEBench's defaults set it."""

import numpy as np
from scipy import fft

from training.simulators import spectral

GRID = (64, 64)
DIFFUSIVITY = ((1e-3, 5e-4), (5e-4, 2e-3))
FRAME_TIME = 0.1
HIGHEST_MODE = 5


def evolve(u: np.ndarray, duration: float) -> np.ndarray:
    """Advance u (..., x, y) in closed form."""
    grid = u.shape[-2:]
    kx, ky = spectral.wavenumbers(grid, (1 / grid[0], 1 / grid[1]))
    (xx, xy), (_, yy) = DIFFUSIVITY
    return fft.irfft2(
        fft.rfft2(u) * np.exp(-duration * (xx * kx**2 + 2 * xy * kx * ky + yy * ky**2)), grid
    )


def random_start(rng: np.random.Generator, grid: tuple[int, int]) -> np.ndarray:
    """Low Fourier modes of uniform amplitude and phase, with zero mean and a largest size of 1."""
    kx, ky = (
        np.abs(np.rint(k / (2 * np.pi)))
        for k in spectral.wavenumbers(grid, (1 / grid[0], 1 / grid[1]))
    )
    kept = (np.maximum(kx, ky) <= HIGHEST_MODE) & (kx + ky > 0)
    modes = rng.uniform(-1, 1, kept.shape) * np.exp(2j * np.pi * rng.random(kept.shape))
    # APEBench weighs the modes along an axis twice.
    u = fft.irfft2(modes * kept * (1 + (kx * ky == 0)), grid)
    return u / max(np.abs(u).max(), np.finfo(float).tiny)


def trajectory(rng: np.random.Generator, frames: int, grid: tuple[int, int]) -> np.ndarray:
    """Frames (time, 1, x, y)."""
    return spectral.record(random_start(rng, grid)[None], lambda u: evolve(u, FRAME_TIME), frames)
