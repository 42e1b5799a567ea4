"""The 2-D Euler equations by finite volumes: MUSCL-Hancock sweeps with HLLC fluxes.

A gas is an array (4, x, y) of density, pressure, vx and vy. Its precision is kept.
"""

import math
from collections.abc import Callable

import numpy as np

GAMMA = 5 / 3
COURANT = 0.8
FLOOR = 1e-6  # of density and pressure, for a gas in which they are of order 1
SWAP_VELOCITIES = [0, 1, 3, 2]


def advance(
    gas: np.ndarray,
    spacing: tuple[float, float],
    duration: float,
    outside: np.ndarray | None = None,
    source: Callable[[np.ndarray, float], np.ndarray] = lambda gas, duration: gas,
) -> np.ndarray:
    """Advance a gas that is periodic in x, at second order by Strang splitting.

    y is open to the two states `outside` (2, 4), below and above, or else periodic too.
    `source` advances whatever acts within a cell.
    """
    dx, dy = spacing
    turned_outside = None if outside is None else outside[:, SWAP_VELOCITIES]
    while duration > 0:
        sound = _sound_speed(gas)
        rate = max((np.abs(gas[2]) + sound).max() / dx, (np.abs(gas[3]) + sound).max() / dy)
        time_step = duration / math.ceil(
            duration * float(rate) / (2 * COURANT)
        )  # two sweeps an axis
        gas = _sweep(gas, time_step / 2 / dx, None)
        gas = _swap_axes(_sweep(_swap_axes(gas), time_step / 2 / dy, turned_outside))
        gas = source(gas, time_step)
        gas = _swap_axes(_sweep(_swap_axes(gas), time_step / 2 / dy, turned_outside))
        gas = _sweep(gas, time_step / 2 / dx, None)
        duration -= time_step
    return gas


def conserved(gas: np.ndarray) -> np.ndarray:
    """Mass, energy and the two momenta, per volume."""
    density, pressure, u, v = gas
    energy = pressure / (GAMMA - 1) + 0.5 * density * (u * u + v * v)
    return np.array([density, energy, density * u, density * v])


def _primitive(amounts: np.ndarray) -> np.ndarray:
    density = np.maximum(amounts[0], FLOOR)
    u, v = amounts[2:] / density
    pressure = (GAMMA - 1) * (amounts[1] - 0.5 * density * (u * u + v * v))
    return np.array([density, np.maximum(pressure, FLOOR), u, v])


def _sound_speed(gas: np.ndarray) -> np.ndarray:
    return np.sqrt(GAMMA * gas[1] / gas[0])


def _swap_axes(gas: np.ndarray) -> np.ndarray:
    return gas.swapaxes(1, 2)[SWAP_VELOCITIES]


def _sweep(gas: np.ndarray, ratio: float, outside: np.ndarray | None) -> np.ndarray:
    """One step along the first axis of space; `ratio` is the time step over the spacing."""
    padded = gas.take(np.arange(-2, gas.shape[1] + 2), axis=1, mode="wrap")
    if outside is not None:
        padded[:, :2], padded[:, -2:] = outside[..., None, None]
    flux = _flux(*_faces(padded, ratio))
    return _primitive(conserved(gas) - ratio * (flux[:, 1:] - flux[:, :-1]))


def _faces(padded: np.ndarray, ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """The gas on the left and the right of each face, half a step ahead."""
    gas, jumps = padded[:, 1:-1], padded[:, 1:] - padded[:, :-1]
    behind, ahead = jumps[:, :-1], jumps[:, 1:]
    # The change over half a cell, under the monotonised central limiter.
    lowest = np.minimum(np.maximum(behind, ahead), 0)
    highest = np.maximum(np.minimum(behind, ahead), 0)
    slope = np.minimum(np.maximum(0.25 * (behind + ahead), lowest), highest)

    density, pressure, u, _ = gas
    change = u * slope
    change[0] += density * slope[2]
    change[1] += GAMMA * pressure * slope[2]
    change[2] += slope[1] / density
    middle = gas - ratio * change
    # First order wherever a face would lose its density or pressure.
    steep = (middle[:2] - np.abs(slope[:2]) < FLOOR).any(axis=0)
    if steep.any():
        middle[:, steep], slope[:, steep] = gas[:, steep], 0
    return (middle + slope)[:, :-1], (middle - slope)[:, 1:]


def _flux(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """HLLC, which keeps a contact and a shear layer sharp."""
    sound_left, sound_right = _sound_speed(left), _sound_speed(right)
    slowest = np.minimum(left[2] - sound_left, right[2] - sound_right)
    fastest = np.maximum(left[2] + sound_left, right[2] + sound_right)
    mass_left, mass_right = left[0] * (slowest - left[2]), right[0] * (fastest - right[2])
    push = right[1] - left[1] + mass_left * left[2] - mass_right * right[2]
    contact = push / (mass_left - mass_right)

    # The side of the contact on which the face lies, and that side's wave if it crosses the face.
    on_left = contact >= 0
    gas = np.where(on_left, left, right)
    wave = np.where(on_left, np.minimum(slowest, 0), np.maximum(fastest, 0))
    density, pressure, u, _ = gas
    weight = wave * (contact - u) / (wave - contact)
    impulse = weight * density * (wave - u)
    flux = (u + weight) * conserved(gas)
    flux[1] += (u + weight) * pressure + impulse * contact
    flux[2] += pressure + impulse
    return flux
