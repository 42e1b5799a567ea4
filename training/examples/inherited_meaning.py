"""What a model that goes on from a trained one may say of its data, which need not be the same."""

import dataclasses
from typing import Any

import numpy as np

from runtime import InputError, Spec, Trajectories
from runtime.engine.spec import is_constant
from training.checkpoint import Checkpoint
from training.examples.windows import Statistics, channel_statistics

# The normalisation is kept, so it must suit the data to within this factor.
MOST_RESCALING = 10


def inherited_spec(parent: Spec, statistics: Statistics) -> Spec:
    """With the ranges of both data sets, and no calibration. Data of another size is refused."""
    for channel, name in enumerate(parent.channels):
        mean, std, low, high = (values[channel] for values in statistics)
        if parent.minimum and is_constant(parent.minimum[channel], parent.maximum[channel]):
            value = parent.minimum[channel]
            fits = is_constant(min(low, value), max(high, value))
            known = f"the constant {value:.4g}"
        else:
            ratio = 0 if is_constant(low, high) else std / parent.std[channel]
            offset = abs(mean - parent.mean[channel]) / parent.std[channel]
            fits = ratio > 1 / MOST_RESCALING and max(ratio, offset) < MOST_RESCALING
            known = (
                f"a mean of {parent.mean[channel]:.4g} and a deviation of {parent.std[channel]:.4g}"
            )
        if not fits:
            raise InputError(
                f"{name} runs from {low:.4g} to {high:.4g} in this data, and the model was trained "
                f"on {known}; convert the data to the model's units, or train a new model"
            )
    return dataclasses.replace(
        parent,
        minimum=tuple(map(min, statistics.minimum, parent.minimum or statistics.minimum)),
        maximum=tuple(map(max, statistics.maximum, parent.maximum or statistics.maximum)),
        calibrations=(),
        probe=(),
    )


def is_its_data(parent: Checkpoint, data: Trajectories) -> bool:
    """Whether the data begins with frames that the model has learnt from."""
    spec = parent.spec
    if parent.fingerprints is None:
        return has_its_statistics(parent, data)
    # At another frame interval the frames are known too, but do not follow each other as they did.
    same_length = data.shape[1] == parent.recipe.get("data_shape", (0, 0))[1]
    known = next(parent.fingerprints.recognise(data, (spec.mean, spec.std)))
    return same_length and bool(known.mean() > 0.5)


def has_its_statistics(checkpoint: Checkpoint, data: Trajectories) -> bool:
    """Whether this is its whole training set, which it can tell even without fingerprints."""
    spec, recipe = checkpoint.spec, first_recipe(checkpoint)
    if list(data.shape) != list(recipe.get("data_shape", ())):
        return False
    found = channel_statistics(data)
    gaps = np.subtract([found.mean, found.std], [spec.mean, spec.std]) / spec.std
    return bool(np.abs(gaps).max() < 1e-6)


def first_recipe(checkpoint: Checkpoint) -> dict[str, Any]:
    """That of the run which gave the model its normalisation."""
    recipe = checkpoint.recipe
    while "parent" in recipe:
        recipe = recipe["parent"]
    return recipe
