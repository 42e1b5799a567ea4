"""Gray-Scott reaction and diffusion on the periodic square [-1, 1]², with The Well's constants."""

from collections.abc import Callable

import numpy as np
from scipy import fft

from training.simulators import spectral

GRID = (64, 64)
DIFFUSIVITIES = (2e-5, 1e-5)
# The feed and kill rates of six kinds of pattern.
RATES = (
    (0.014, 0.054),
    (0.098, 0.057),
    (0.029, 0.057),
    (0.058, 0.065),
    (0.018, 0.051),
    (0.030, 0.062),
)
FRAME_TIME = 100.0
TIME_STEP = 2.0
FEWEST_CELLS = 128  # along an axis; coarser grids do not resolve the fronts


def evolve(
    u: np.ndarray, feed: float, kill: float, duration: float, time_step: float = TIME_STEP
) -> np.ndarray:
    """Advance the two concentrations (2, x, y), in their own precision."""
    return _solver(u.shape[-2:], feed, kill, time_step)(u, duration)


def _solver(
    grid: tuple[int, ...], feed: float, kill: float, time_step: float
) -> Callable[[np.ndarray, float], np.ndarray]:
    kx, ky = spectral.wavenumbers(grid, (2 / grid[0], 2 / grid[1]))
    losses = (feed, feed + kill)
    linear = np.array(
        [-d * (kx**2 + ky**2) - loss for d, loss in zip(DIFFUSIVITIES, losses, strict=True)]
    )

    def reaction(u: np.ndarray) -> np.ndarray:
        converted = fft.rfft2(u[0] * u[1] * u[1])
        change = np.array([-converted, converted])
        change[0, 0, 0] += feed * u[0].size
        return change

    return spectral.fourth_order(linear, reaction, time_step)


def random_start(rng: np.random.Generator, grid: tuple[int, int]) -> np.ndarray:
    """Gaussian bumps or patches of noise of the second species, which displaces the first."""
    kx, ky = spectral.wavenumbers(grid, (2 / grid[0], 2 / grid[1]))
    if rng.random() < 0.5:
        bumps = rng.uniform((-1, -1, 0.04, 1), (1, 1, 0.06, 3), (rng.integers(10, 101), 4))
        spectrum = sum(
            height * width**2 * np.exp(-((width**2) * (kx**2 + ky**2)) / 2 - 1j * (kx * x + ky * y))
            for x, y, width, height in bumps
        )
    else:
        spectrum = fft.rfft2(rng.standard_normal(grid)) * np.exp(-(0.06**2) * (kx**2 + ky**2) / 2)
    pattern = fft.irfft2(spectrum, grid)
    # Only the peaks of noise: a start that reacts everywhere at once uses up its feed and dies.
    pattern = np.maximum(pattern / pattern.max(), 0)
    return np.array([1 - pattern, pattern], np.float32)


def trajectory(rng: np.random.Generator, frames: int, grid: tuple[int, int]) -> np.ndarray:
    """Frames (time, 2, x, y) of one of the six patterns, sampled from a finer grid."""
    feed, kill = RATES[rng.integers(len(RATES))]
    every_x, every_y = (-(-FEWEST_CELLS // cells) for cells in grid)
    start = random_start(rng, (grid[0] * every_x, grid[1] * every_y))
    advance = _solver(start.shape[-2:], feed, kill, TIME_STEP)
    history = spectral.record(start, lambda u: advance(u, FRAME_TIME), frames)
    return history[..., ::every_x, ::every_y].copy()
