"""Cahn-Hilliard phase separation on a periodic grid, solved pseudo-spectrally."""

import numpy as np
from scipy import fft

from training.simulators import spectral

GRID = (64, 64)
MOBILITY = 1.0
KAPPA = 0.5
BARRIER = 2.0
SPACING = 0.5
FIRST_FRAME_TIME = 5.0
FRAME_TIME = 1.0
TIME_STEP = 0.025


def evolve(c: np.ndarray, duration: float, time_step: float = TIME_STEP) -> np.ndarray:
    """Advance concentrations (..., x, y)."""
    kx, ky = spectral.wavenumbers(c.shape[-2:], (SPACING, SPACING))
    k2 = kx**2 + ky**2
    diffusion = -MOBILITY * k2

    def separation(c: np.ndarray) -> np.ndarray:
        return diffusion * fft.rfft2(c * (1 - c) * (2 * BARRIER - 4 * BARRIER * c))

    return spectral.integrate(c, KAPPA * diffusion * k2, separation, duration, time_step)


def trajectory(rng: np.random.Generator, frames: int, grid: tuple[int, int]) -> np.ndarray:
    """Quench a random mixture and return its frames (time, 1, x, y)."""
    c = evolve(rng.uniform(0.4, 0.6) + 0.1 * rng.standard_normal(grid), FIRST_FRAME_TIME)
    return spectral.record(c[None], lambda c: evolve(c, FRAME_TIME), frames)
