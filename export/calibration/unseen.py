"""Finds the part of a data set that a model has not learnt from. Trust is fitted on that alone."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from runtime import Spec, Trajectories
from runtime.scores.scoring import Task
from training.checkpoint import Checkpoint
from training.examples import inherited_meaning
from training.examples.windows import hold_out, pieces

NO_RECORD = (
    "An earlier release trained this model and kept no record of its training frames, so they may "
    "not be recognised here. Make sure that the model was not trained on any of this data."
)


def find(
    checkpoint: Checkpoint, task: Task, most: int, say: Callable[[str], object]
) -> Task | None:
    """At most so many trajectories: whole ones, or failing those their longest unseen stretches."""
    length, whole, parts, learnt = task.given + task.frames, [], [], 0
    for row, known in enumerate(_learnt_frames(checkpoint, task.data, say)):
        if not known[:length].any():
            whole.append((row, 0))
            if len(whole) == most:
                break
        else:
            learnt += 1
            parts.append((row, _longest_gap(known)))
    if learnt:
        say(f"The model was trained on {learnt} of these trajectories, so they cannot test it.")
    if whole:
        return dataclasses.replace(task, places=tuple(whole))
    longest = max(len(gap) for _, gap in parts)
    parts = [(row, gap) for row, gap in parts if len(gap) > max(task.given, longest / 2)][:most]
    if not parts:
        return None
    frames = min(task.frames, *(len(gap) - task.given for _, gap in parts))
    say(
        f"In {len(parts)} of them, {task.given + frames} frames in a row were not used in "
        "training. Those frames are used to fit which forecasts to trust."
    )
    return Task(task.data, task.given, frames, tuple((row, gap.start) for row, gap in parts))


def _longest_gap(known: np.ndarray) -> range:
    edges = [-1, *np.flatnonzero(known).tolist(), len(known)]
    return max((range(a + 1, b) for a, b in itertools.pairwise(edges)), key=len)


def _learnt_frames(
    checkpoint: Checkpoint, data: Trajectories, say: Callable[[str], object]
) -> Iterator[np.ndarray]:
    known = np.zeros(data.shape[:2], bool)
    first = inherited_meaning.first_recipe(checkpoint)
    if first and not first.get("fingerprinted"):
        if inherited_meaning.has_its_statistics(checkpoint, data):
            share = min(recipe.get("validation", 0) for recipe in (first, checkpoint.recipe))
            rows, frames = hold_out(data, share, checkpoint.model.config.frames)[0].shape[:2]
            known[:rows, :frames] = True
        elif _holds_an_extreme(checkpoint.spec, data):
            known[:] = True
        else:
            say(NO_RECORD)
    if checkpoint.fingerprints is None:
        return iter(known)
    scale = checkpoint.spec.mean, checkpoint.spec.std
    return map(np.logical_or, known, checkpoint.fingerprints.recognise(data, scale))


def _holds_an_extreme(spec: Spec, data: Trajectories) -> bool:
    """Whether one trajectory alone has a channel's very minimum or maximum of the training data."""
    ends = [*enumerate(spec.minimum), *enumerate(spec.maximum)]
    # A round value, or a constant, is a bound that any data may reach.
    holders: dict[tuple[int, float], set[int]] = {
        (channel, value): set()
        for channel, value in ends
        if np.float32(f"{value:.5g}") != np.float32(value)
        and spec.minimum[channel] < spec.maximum[channel]
    }
    for row, _, frames in pieces(data):
        for (channel, value), rows in holders.items():
            if value in (frames[:, channel].min(), frames[:, channel].max()):
                rows.add(row)
    return any(len(rows) == 1 for rows in holders.values())
