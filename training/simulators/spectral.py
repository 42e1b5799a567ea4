"""Pseudo-spectral time stepping on a periodic grid."""

import math
from collections.abc import Callable

import numpy as np
from scipy import fft, special


def wavenumbers(
    grid: tuple[int, ...], spacing: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """kx and ky, which broadcast to the shape of a real transform."""
    kx, ky = fft.fftfreq(grid[0], spacing[0]), fft.rfftfreq(grid[1], spacing[1])
    return 2 * np.pi * kx[:, None], 2 * np.pi * ky


def _phi(order: int, z: np.ndarray) -> np.ndarray:
    """(exp(z) - 1) / z, (exp(z) - 1 - z) / z² and so on, exact near 0."""
    return special.hyp1f1(1, order + 1, z) / math.factorial(order)


def integrate(
    u: np.ndarray,
    linear: np.ndarray,
    nonlinear: Callable[[np.ndarray], np.ndarray],
    duration: float,
    time_step: float,
) -> np.ndarray:
    """Advance dû/dt = linear·û + nonlinear(u) by second-order exponential Runge-Kutta steps."""
    grid, z = u.shape[-2:], linear * time_step
    decay = np.exp(z)
    first, second = time_step * special.exprel(z), time_step * _phi(2, z)
    spectrum = fft.rfft2(u)
    for _ in range(round(duration / time_step)):
        before = nonlinear(fft.irfft2(spectrum, grid))
        guess = decay * spectrum + first * before
        spectrum = guess + second * (nonlinear(fft.irfft2(guess, grid)) - before)
    return fft.irfft2(spectrum, grid)


def fourth_order(
    linear: np.ndarray, nonlinear: Callable[[np.ndarray], np.ndarray], time_step: float
) -> Callable[[np.ndarray, float], np.ndarray]:
    """A function (u, duration) like `integrate`, with Cox and Matthews' steps in u's precision."""
    z = linear * time_step
    p1, p2, p3 = (time_step * _phi(order, z) for order in (1, 2, 3))
    weights = (p1 - 3 * p2 + 4 * p3, 2 * p2 - 4 * p3, 4 * p3 - p2)
    factors = np.array([np.exp(z), np.exp(z / 2), time_step / 2 * _phi(1, z / 2), *weights])

    def advance(u: np.ndarray, duration: float) -> np.ndarray:
        grid, spectrum = u.shape[-2:], fft.rfft2(u)
        decay, half_decay, half, early, middle, late = factors.astype(spectrum.dtype)
        for _ in range(round(duration / time_step)):
            halfway = half_decay * spectrum
            k1 = nonlinear(fft.irfft2(spectrum, grid))
            guess = halfway + half * k1
            k2 = nonlinear(fft.irfft2(guess, grid))
            k3 = nonlinear(fft.irfft2(halfway + half * k2, grid))
            k4 = nonlinear(fft.irfft2(half_decay * guess + half * (2 * k3 - k1), grid))
            spectrum = decay * spectrum + early * k1 + middle * (k2 + k3) + late * k4
        return fft.irfft2(spectrum, grid)

    return advance


def record(u: np.ndarray, advance: Callable[[np.ndarray], np.ndarray], frames: int) -> np.ndarray:
    """`u` and the frames that follow it, in float32."""
    history = [u.astype(np.float32)]
    for _ in range(frames - 1):
        u = advance(u)
        history.append(u.astype(np.float32))
    return np.array(history)
