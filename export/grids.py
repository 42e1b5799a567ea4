"""Moves a compact model to a domain of another size, with the same spacing."""

import dataclasses
import math

import numpy as np

from runtime import Calibration, InputError, Spec
from runtime.engine.meaning import Landmarks, Meaning
from runtime.readers.layout.roles import SPACE
from runtime.readers.meaning.place import landmark_cells
from training.checkpoint import Checkpoint
from training.networks.compact import CompactDiT

TRUST_WITHHELD = (
    "It trusts no frame, since its calibration was for another grid. To fit trust anew, export "
    "with --grid to a .safetensors file, and calibrate that on trajectories of the new size."
)


def resized(checkpoint: Checkpoint, grid: tuple[int, ...]) -> Checkpoint:
    """With the same step rule, and nothing else that was measured on the old grid."""
    model, spec = checkpoint.model, checkpoint.spec
    if len(grid) != len(spec.grid):
        raise InputError(f"--grid needs {len(spec.grid)} numbers, the cells along each axis")
    if grid == spec.grid:
        return checkpoint
    if not isinstance(model, CompactDiT):
        raise InputError(
            "only a compact model can move to another grid, and this one has the paper's form; "
            "train it again with no --preset, or on data of the new size"
        )
    x, y = grid
    try:
        moved = model.on_grid((x, y))
    except ValueError as error:
        raise InputError(f"--grid {x} {y} does not suit this model: {error}") from error
    # Uncertainty is a norm over the cells, so it grows with the root of their number.
    growth = math.sqrt(math.prod(grid) / math.prod(spec.grid))
    rules = tuple(
        Calibration(
            old.ddim_steps,
            old.tau * growth,
            old.tolerance,
            short_windows=old.short_windows,
            step=old.step,
        )
        for old in spec.calibrations
    )
    meaning = spec.meaning and _extended(spec.meaning, spec, grid)
    spec = dataclasses.replace(spec, grid=(x, y), calibrations=rules, meaning=meaning, system="")
    return Checkpoint(moved, spec, checkpoint.recipe)


def _extended(meaning: Meaning, spec: Spec, grid: tuple[int, ...]) -> Meaning:
    """With the coordinates carried on at the same spacing, so that inputs are still checked."""
    place = []
    for name, units, values in meaning.place:
        if name not in SPACE:
            raise InputError(
                f"this model has learnt one region, given by its {name}, so it cannot move to "
                "another grid; train it on data of the new region"
            )
        axis = SPACE.index(name)
        known = np.array(values, float)
        first, spacing = known[0], (known[1 + axis] - known[0]) / (spec.grid[axis] - 1)
        old, new = (landmark_cells(np.broadcast_to(0, shape))[axis] for shape in (spec.grid, grid))
        if not np.allclose(known, first + spacing * old, rtol=1e-6, atol=0.05 * abs(spacing)):
            raise InputError(
                f"this model's cells are unevenly spaced along {name}, so it cannot move to "
                "another grid; train it on data of the new size"
            )
        place.append(Landmarks(name, units, tuple((first + spacing * new).tolist())))
    return dataclasses.replace(meaning, place=tuple(place))
