"""Normalisation, the validation split, and random windows. No more than a piece is read at once."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime.errors import InputError
from runtime.readers import Trajectories, wrap
from training.losses import diffusion
from training.networks.dit import Config

PIECE_VALUES = 2**24
SCALE_EXAMPLES = 256


class Statistics(NamedTuple):
    """One value for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    minimum: tuple[float, ...]
    maximum: tuple[float, ...]


def pieces(data: Trajectories) -> Iterator[tuple[int, int, np.ndarray]]:
    """All the data in order, as a trajectory, a first frame, and frames (time, channel, x, y)."""
    frames_at_once = max(PIECE_VALUES // math.prod(data.shape[2:]), 1)
    for row in range(len(data)):
        for time in range(0, data.shape[1], frames_at_once):
            yield row, time, data[row, time : time + frames_at_once]


def channel_statistics(
    data: np.ndarray | Trajectories, watch: Callable[[np.ndarray], object] | None = None
) -> Statistics:
    """A constant channel gets a deviation of 1. `watch` sees each piece, to save another pass."""
    counts, means, variances, extremes = [], [], [], []
    for _, _, piece in pieces(wrap(data)):
        counts.append(len(piece))
        means.append(piece.mean(axis=(0, 2, 3), dtype=np.float64))
        variances.append(piece.var(axis=(0, 2, 3), dtype=np.float64))
        extremes += [piece.min(axis=(0, 2, 3)), piece.max(axis=(0, 2, 3))]
        if watch:
            watch(piece)
    mean = np.average(means, axis=0, weights=counts)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, axis=0, weights=counts))
    std[std <= np.abs(mean) * np.finfo(np.float32).eps] = 1
    columns = (mean, std, np.min(extremes, axis=0), np.max(extremes, axis=0))
    return Statistics(*(tuple(column.tolist()) for column in columns))


def hold_out(
    data: np.ndarray | Trajectories, share: float, window: int
) -> tuple[Trajectories, Trajectories | None]:
    """Keep the last trajectories for validation, or the end of a single one."""
    data = wrap(data)
    trajectories, frames = data.shape[:2]
    if frames < window:
        raise InputError(
            f"training needs {window} frames in a row (--context plus --future), and the "
            f"data's trajectories have {frames}"
        )
    if share == 0:
        return data, None
    if trajectories > 1:
        cut = max(trajectories - math.ceil(share * trajectories), 1)
        return data.view(slice(cut)), data.view(slice(cut, None))
    cut = frames - max(math.ceil(share * frames), window)
    if cut < window:
        raise InputError(
            f"one trajectory of {frames} frames is too short to hold some out; pass --validation 0"
        )
    return data.view(time=slice(cut)), data.view(time=slice(cut, None))


def check_symmetries(symmetries: tuple[str, ...], config: Config) -> None:
    if "shift" in symmetries and not any(config.periodic):
        raise InputError("the shift symmetry needs a periodic axis; pass --periodic")
    if "transpose" in symmetries and (len(set(config.grid)), len(set(config.periodic))) != (1, 1):
        raise InputError(
            "the transpose symmetry needs a square grid whose axes are both periodic or both not"
        )


@dataclass(frozen=True)
class Examples:
    """An example depends on the seed and its number alone, so a run can resume or be shared."""

    data: np.ndarray | Trajectories
    config: Config
    mean: tuple[float, ...]
    std: tuple[float, ...]
    symmetries: tuple[str, ...] = ()
    seed: int = 0

    def batch(self, numbers: range) -> list[Tensor]:
        """The normalised context and future, the levels and the noise, for `diffusion.loss`."""
        return self._stack(self._window, numbers)

    def pairs(self, numbers: range) -> list[Tensor]:
        """The context, truth, steps and noise of two windows in a row, for `distillation.loss`."""
        return self._stack(self._pair, numbers)

    def change_scale(self) -> float:
        """The root-mean-square change from the last context frame; 1 if nothing changes."""
        windows = (self.batch(range(number, number + 1)) for number in range(SCALE_EXAMPLES))
        squares = [diffusion.to_target(c, f, 1).square().mean().item() for c, f, *_ in windows]
        return float(f"{math.sqrt(np.mean(squares)):.3g}") or 1.0

    def _stack(self, draw: Callable[[np.random.Generator], tuple], numbers: range) -> list[Tensor]:
        examples = [draw(np.random.default_rng([self.seed, n])) for n in numbers]
        return [
            torch.from_numpy(np.array(part, np.float32)) for part in zip(*examples, strict=True)
        ]

    def _window(self, rng: np.random.Generator) -> tuple:
        context, future = self._frames(self.config.frames, rng)
        levels = diffusion.draw_levels(self.config.future, rng)
        return context, future, levels, rng.standard_normal(future.shape, np.float32)

    def _pair(self, rng: np.random.Generator) -> tuple:
        config = self.config
        # Long steps come up more often: they leave the largest errors in the context.
        step = math.ceil(config.future * rng.random() ** (1 / 3))
        step = min(step, self.data.shape[1] - config.frames)
        context, future = self._frames(config.frames + step, rng)
        truth = np.stack([future[: config.future], future[step:]])
        return context, truth, step, rng.standard_normal(truth.shape, np.float32)

    def _frames(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """`count` normalised frames in a row, cut into the context and the rest."""
        config = self.config
        # Early frames come up more often: their errors have the longest to grow.
        start = int(rng.random() ** 2 * (self.data.shape[1] - count + 1))
        window = self.data[rng.integers(len(self.data)), start : start + count]
        if "shift" in self.symmetries:
            window = np.roll(
                window, tuple(rng.integers(config.grid) * config.periodic), axis=(2, 3)
            )
        if "flip" in self.symmetries:
            window = np.flip(window, tuple(axis for axis in (2, 3) if rng.random() < 0.5))
        if "transpose" in self.symmetries and rng.random() < 0.5:
            window = window.swapaxes(2, 3)
        mean, std = (np.reshape(values, (-1, 1, 1)) for values in (self.mean, self.std))
        return np.split((window - mean) / std, [config.context])
