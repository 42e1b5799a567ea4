"""Hot gas shearing over cold, and cooling where they mix: a stand-in for The Well's 2-D layer."""

import math

import numpy as np

from training.simulators import euler, spectral

GRID = (32, 64)
CONTRAST = 100.0
# Density, pressure, vx and vy. The hot gas passes the cold at half its own speed of sound.
COLD = (CONTRAST, 1.0, -0.05, 0.0)
HOT = (1.0, 1.0, 0.5 * math.sqrt(euler.GAMMA) - 0.05, 0.0)
WIDTH, HEIGHT, COLD_HEIGHT = 1.0, 2.0, 0.875
THICKNESS = 0.03
PERTURBATION = 0.03  # the root mean square of vy along the interface
HIGHEST_MODE = 3
COOLING_TIMES = (0.3, 3.0)
# Temperature is pressure over density. The hot gas, at 1, stays clear of the range that cools.
COLDEST, HOTTEST = 1 / CONTRAST, 0.5
FRAME_TIME = 0.2


def cool(gas: np.ndarray, duration: float, cooling_time: float) -> np.ndarray:
    """Solve d ln T/dt = -4 s (1 - s) / cooling_time exactly, at fixed density.

    s is ln T on a scale from 0 at COLDEST to 1 at HOTTEST. Colder gas warms; hotter gas is inert.
    """
    span = math.log(HOTTEST / COLDEST)
    s = np.minimum(np.log(gas[1] / (COLDEST * gas[0])) / span, 1)
    decayed = s * math.exp(-4 * duration / (span * cooling_time))
    cooled = gas.copy()
    cooled[1] *= np.exp(span * (decayed / (1 - s + decayed) - s))
    return cooled


def evolve(gas: np.ndarray, cooling_time: float, duration: float) -> np.ndarray:
    """Advance density, pressure, vx and vy (4, x, y)."""
    spacing = (WIDTH / gas.shape[1], HEIGHT / gas.shape[2])
    outside = np.array([COLD, HOT])
    return euler.advance(
        gas, spacing, duration, outside, lambda gas, time_step: cool(gas, time_step, cooling_time)
    )


def random_start(rng: np.random.Generator, grid: tuple[int, int]) -> np.ndarray:
    """The two gases in pressure balance, with random eddies along their interface."""
    x = (np.arange(grid[0])[:, None] + 0.5) * WIDTH / grid[0]
    y = (np.arange(grid[1]) + 0.5) * HEIGHT / grid[1] - COLD_HEIGHT
    hot = np.broadcast_to((1 + np.tanh(y / THICKNESS)) / 2, grid)
    gas = np.multiply.outer(COLD, 1 - hot) + np.multiply.outer(HOT, hot)
    amplitudes = rng.standard_normal(HIGHEST_MODE)
    amplitudes *= PERTURBATION * math.sqrt(2) / np.linalg.norm(amplitudes)
    for mode, amplitude in enumerate(amplitudes, 1):
        k = 2 * np.pi * mode / WIDTH
        phase = k * x + rng.uniform(0, 2 * np.pi)
        # Free of divergence, so that they make little sound.
        gas[2] -= amplitude * np.tanh(k * y) / np.cosh(k * y) * np.cos(phase)
        gas[3] += amplitude / np.cosh(k * y) * np.sin(phase)
    return gas.astype(np.float32)


def trajectory(rng: np.random.Generator, frames: int, grid: tuple[int, int]) -> np.ndarray:
    """Frames (time, 4, x, y) of density, pressure, vx and vy."""
    cooling_time = math.exp(rng.uniform(*np.log(COOLING_TIMES)))
    start = random_start(rng, grid)
    return spectral.record(start, lambda gas: evolve(gas, cooling_time, FRAME_TIME), frames)
