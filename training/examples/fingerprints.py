"""A few numbers for each frame that a model has learnt from, by which to know it again.

They are random projections, so a frame is still known in another file or order, or rounded.
"""

import base64
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.spatial import KDTree

from runtime import Trajectories, _core
from training.examples.windows import pieces

PROJECTIONS = 8
# Frames are the same if they differ by less than this share of their variation over the grid.
CLOSE = 5e-3
FLAT = 1e-3  # a variation, in normalised units, under which a frame could be from any trajectory
# Past so many frames only every second is kept, and so on up to the longest stride.
USUAL_COUNT, LONGEST_STRIDE = 2**14, 8

Scale = tuple[tuple[float, ...], tuple[float, ...]]  # each channel's mean and deviation


@dataclass(frozen=True)
class Fingerprints:
    points: np.ndarray  # (frame, projection)
    stride: int

    @classmethod
    def of(cls, data: Trajectories, scale: Scale) -> Self:
        stride = min(math.ceil(len(data) * data.shape[1] / USUAL_COUNT), LONGEST_STRIDE)
        kept = data.view(time=slice(None, None, stride))
        return cls(_project(kept, scale)[0].astype("<f4"), stride)

    def __or__(self, other: Self) -> Self:
        points = np.unique(np.concatenate([self.points, other.points]), axis=0)
        return type(self)(points, max(self.stride, other.stride))

    def to_dict(self) -> dict[str, Any]:
        return {"points": base64.b64encode(self.points.tobytes()).decode(), "stride": self.stride}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        points = np.frombuffer(base64.b64decode(stored["points"]), "<f4")
        return cls(points.reshape(-1, PROJECTIONS), int(stored["stride"]))

    def recognise(self, data: Trajectories, scale: Scale) -> Iterator[np.ndarray]:
        """For each trajectory in turn, which of its frames the model may have learnt from."""
        tree, near = KDTree(self.points), np.ones(2 * self.stride - 1)
        for row in range(len(data)):
            points, variation = _project(data.view(slice(row, row + 1)), scale)
            radius = CLOSE * np.maximum(variation, FLAT) * math.sqrt(PROJECTIONS)
            known = tree.query(points)[0] <= radius
            if (telling := np.flatnonzero(variation > FLAT)).size:
                # A flat frame goes with the last one before it that is not.
                latest = np.searchsorted(telling, np.arange(len(known)), "right") - 1
                known = known[telling[np.maximum(latest, 0)]]
            yield np.convolve(known, near)[self.stride - 1 :][: len(known)] > 0


def _project(data: Trajectories, scale: Scale) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's projections, and its root-mean-square variation over the grid."""
    size = math.prod(data.shape[2:])
    # The core's noise, since NumPy does not promise the same numbers in every release.
    directions = _core.probe_input(size * PROJECTIONS).reshape(size, -1) / np.sqrt(size)
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in scale)
    points, variation = [], []
    for _, _, piece in pieces(data):
        frames = (piece - mean) / std
        points.append(frames.reshape(-1, size) @ directions)
        variation.append(np.sqrt(frames.var(axis=(2, 3)).mean(axis=1)))
    return np.concatenate(points), np.concatenate(variation)
