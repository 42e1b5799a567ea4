"""Inputs that differ from a model's data, and whether its trusted frames stay right."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy import ndimage

from benchmarks.accuracy.methods import EngineModel, Method
from benchmarks.harness.job import Json
from runtime import DivergedError, Spec, Withheld
from runtime.scores import estimates, metrics, summary
from runtime.scores.scoring import Scores, Task
from training.simulate import SIMULATORS


class Shifted(NamedTuple):
    length: int
    first: Callable[[int], np.ndarray]  # so many of its frames


Shift = Callable[[np.ndarray, int], Shifted]  # from a test trajectory and its row
UNSHIFTED = "Unchanged"

# Constants of each simulator, and the factors by which a row changes them.
PHYSICS: dict[str, list[tuple[str, str, float]]] = {
    "anisotropic-diffusion": [
        *(("Diffusivity", "DIFFUSIVITY", factor) for factor in (1.2, 1.05, 1.03, 0.95)),
        ("Highest mode", "HIGHEST_MODE", 1.6),
    ],
    "cahn-hilliard": [
        *(("Mobility", "MOBILITY", factor) for factor in (1.2, 1.05)),
        ("κ", "KAPPA", 1.1),
    ],
    "gray-scott": [("Diffusivities", "DIFFUSIVITIES", 1.2)],
    "turbulent-layer": [
        ("Frame interval", "FRAME_TIME", 1.2),
        ("Cooling time", "COOLING_TIMES", 0.1),
    ],
}


def of_data(spec: Spec, seed: int) -> dict[str, Shift]:
    """Those that any trajectories can be given."""
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in (spec.mean, spec.std))
    last = np.arange(len(spec.channels)).reshape(-1, 1, 1) == len(spec.channels) - 1

    def times(u: np.ndarray) -> np.ndarray:
        return np.arange(len(u)).reshape(-1, 1, 1, 1)

    def noisy(size: float) -> Callable[[np.ndarray, int], np.ndarray]:
        return lambda u, row: u + size * np.random.default_rng([seed, row]).normal(0, std, u.shape)

    changes: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
        UNSHIFTED: lambda u, _: u,
        "Starting halfway": lambda u, _: u[len(u) // 2 :],
        "Transposed": lambda u, _: u.swapaxes(2, 3),
        "Mirrored along y": lambda u, _: u[..., ::-1],
        "Reversed in time": lambda u, _: u[::-1],
        "Twice the frame interval": lambda u, _: u[::2],
        "Each frame twice": lambda u, _: u.repeat(2, axis=0)[: len(u)],
        "Every fifth frame missing": lambda u, _: np.delete(u, slice(2, None, 5), axis=0),
        "Rounded to 1/32 std": lambda u, _: np.round(32 * u / std) * std / 32,
        "Noise of 0.01 std": noisy(0.01),
        "Noise of 0.1 std": noisy(0.1),
        "Blurred over one cell": lambda u, _: ndimage.gaussian_filter(u, 1, axes=(2, 3)),
        "Amplitude × 1.1": lambda u, _: mean + 1.1 * (u - mean),
        "Amplitude × 0.5": lambda u, _: mean + 0.5 * (u - mean),
        "Amplitude × 0.01": lambda u, _: mean + 0.01 * (u - mean),
        "Last field + 0.2 std": lambda u, _: u + 0.2 * std * last,
        "A source of 0.001 std per frame": lambda u, _: u + 0.001 * std * times(u),
        "Damping of 0.1% per frame": lambda u, _: mean + (u - mean) * np.exp(-0.001 * times(u)),
    }
    if spec.grid[0] != spec.grid[1]:
        del changes["Transposed"]

    def shift(change: Callable[..., np.ndarray], u: np.ndarray, row: int) -> Shifted:
        changed = change(u, row).astype(np.float32)
        return Shifted(len(changed), lambda frames: changed[:frames])

    return {name: functools.partial(shift, change) for name, change in changes.items()}


def of_physics(spec: Spec, seed: int) -> dict[str, Shift]:
    """Simulated anew, and only as far as they are trusted."""

    def simulate(constant: str, factor: float, row: int, frames: int) -> np.ndarray:
        simulator = SIMULATORS[spec.system]
        with mock.patch.object(
            simulator, constant, np.multiply(getattr(simulator, constant), factor)
        ):
            return simulator.trajectory(np.random.default_rng([seed, row]), frames, spec.grid)

    def shift(constant: str, factor: float, u: np.ndarray, row: int) -> Shifted:
        return Shifted(len(u), functools.partial(simulate, constant, factor, row))

    rows = PHYSICS.get(spec.system, [])
    return {f"{name} × {f:g}": functools.partial(shift, constant, f) for name, constant, f in rows}


def methods(model: EngineModel, seed: int) -> dict[str, Method]:
    plain = model.rollouts()
    return {
        name: dataclasses.replace(
            plain,
            key=plain.key | {"shift": name, "shift_seed": seed},
            score=functools.partial(score, model, shift),
            clock=None,
        )
        for name, shift in (of_data(model.spec, seed) | of_physics(model.spec, seed)).items()
    }


def score(model: EngineModel, shift: Shift, task: Task, rows: Sequence[int]) -> Scores:
    """Each trajectory's counts of frames. It is forecast until trust ends, which is for good."""
    engine, given, settings, counts = model.engine, task.given, model.settings(), []
    tolerance = engine.spec.tolerance(settings["ddim_steps"]) or 0
    for row in rows:
        shifted = shift(np.concatenate(task.read([row]), axis=1)[0], row)
        frames, trusted, withheld = max(shifted.length - given, 0), [], Withheld.NONE
        with contextlib.suppress(DivergedError):
            observed = shifted.first(given)
            for window in engine.windows(observed, frames, ids=row, **settings) if frames else ():
                trusted += list(window.frames[window.trusted])
                if withheld := Withheld(window.withheld[-1]):
                    break
        within = 0
        if trusted:
            true = shifted.first(given + len(trusted))[None, given:]
            errors = metrics.field_errors(np.array([trusted]), true, engine.spec)
            within = (errors.max(axis=2) <= tolerance).sum()
        strayed = not trusted and withheld in (Withheld.HINDCAST, Withheld.OUT_OF_RANGE)
        counts.append((frames, len(trusted), within, strayed))
    return dict(zip(("frames", "trusted", "within", "strayed"), np.transpose(counts), strict=True))


def figures(scores: Scores) -> Json:
    return summary.flattened(
        {
            "strayed_fraction": estimates.mean(scores["strayed"]),
            "trusted_fraction": estimates.ratio(scores["trusted"], scores["frames"]),
            "trusted_within_tolerance": estimates.ratio(scores["within"], scores["trusted"]),
        }
    )
