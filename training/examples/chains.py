"""A compact model's examples: chains of windows, cut, moved and turned on the training device.

The host draws a few integers for each example, from the seed and the step's number alone, so a run
can resume or be shared. All else is the same operations on the same tensors in every step.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime import Trajectories, memory
from training.examples.fingerprints import Scale
from training.examples.windows import pieces
from training.networks.compact import Crop
from training.networks.dit import Config
from training.presets import Recipe
from training.trainers.torchrun import Ranks

# In patches. An axis longer than the first is cut to about the second. Near a cut the model lacks
# its neighbours, so the margin is not scored.
LONGEST_WHOLE, CROP, MARGIN = 40, 32, 4
# This share of the chains starts from one frame, repeated. The model then learns how fast a system
# runs, besides reading that off its context, so a hindcast can tell data that runs at another rate.
ONE_FRAME_SHARE = 1 / 8
NOISE_FIELDS = 256  # drawn once, and shared by all examples


class Batch(NamedTuple):
    context: Tensor  # (batch, context, channel, *cells), normalised
    truth: Tensor  # (window, batch, future, channel, *cells)
    steps: Tensor  # (window, batch): how many frames each window starts after the one before
    noise: Tensor  # (window, batch, *patches, noise)
    crop: Crop | None
    scored: Tensor | None  # (batch, 1, 1, *cells): in a crop, 1 for the cells that count


def example_grid(config: Config) -> tuple[int, ...]:
    """The cells of an example. A crop at a wall has its attention windows where the grid does."""
    return tuple(
        cells if count <= LONGEST_WHOLE else config.patch * (CROP + count % config.attention_window)
        for cells, count in zip(config.grid, config.patches, strict=True)
    )


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory.available()


class Chains:
    def __init__(
        self, data: Trajectories, config: Config, scale: Scale, recipe: Recipe, ranks: Ranks
    ) -> None:
        self.data, self.config, self.recipe, self.ranks = data, config, recipe, ranks
        self.grid = example_grid(config)
        self.mean, self.std = (np.reshape(s, (-1, *[1] * len(self.grid))) for s in scale)
        # As many windows as the trajectories have room for, and the frames that they can span.
        self.windows = min(recipe.unroll, data.shape[1] - config.frames + 1)
        self.span = min(config.context + self.windows * config.future, data.shape[1])

        device = ranks.device
        sharers = ranks.count if device.type == "cpu" else 1
        self.resident = 4 * math.prod(data.shape) * sharers < free_bytes(device) / 4
        shape = data.shape[:2] if self.resident else (recipe.batch // ranks.count, self.span)
        self.frames = torch.zeros(*shape, *data.shape[2:], device=device)
        for row, first, piece in pieces(data) if self.resident else ():
            self._store(row, first, piece)
        patches = [math.ceil(cells / config.patch) for cells in self.grid]
        generator = torch.Generator().manual_seed(recipe.seed)
        self.noise = torch.randn(NOISE_FIELDS, *patches, config.noise, generator=generator).to(
            device
        )
        drawn = self._draw(0)
        self.widths = {name: part.shape[1] for name, part in drawn.items()}
        self.table = torch.from_numpy(np.hstack(list(drawn.values()))).to(device)

    def choose(self, step: int) -> None:
        """Decide what `batch` returns. Data that does not fit on the device is read now."""
        drawn = self._draw(step)
        if not self.resident:
            for index, place in enumerate(drawn["place"]):
                row, start = place
                self._store(index, 0, self.data[row, start : start + self.span])
                place[:] = index, 0
        self.table.copy_(torch.from_numpy(np.hstack(list(drawn.values()))), non_blocking=True)

    def batch(self) -> Batch:
        config = self.config
        drawn = dict(zip(self.widths, self.table.split([*self.widths.values()], 1), strict=True))
        cells, inside, scored = self._cells(drawn)
        row, start = drawn["place"].T
        first = row * self.frames.shape[1] + start

        def read(first: Tensor, count: int) -> Tensor:
            fields = first[..., None] * config.channels + self._range(count * config.channels)
            index = fields[..., None] * math.prod(config.grid) + cells.flatten(1)[:, None]
            return self.frames.take(index).reshape(*first.shape, count, -1, *self.grid)

        steps, noise = drawn["steps"].T, self.noise[drawn["noise"].T]
        context, alone = read(first, config.context), drawn["alone"][:, 0]
        context = torch.where(
            alone.reshape(-1, *[1] * (context.ndim - 1)) > 0, context[:, :1], context
        )
        given = config.context - alone * (config.context - 1)
        truth = read(first + given + steps.cumsum(0), config.future)
        if self.grid == config.grid:
            return Batch(context, truth, steps, noise, None, None)
        axes = zip(config.periodic, self.grid, config.grid, strict=True)
        crop = Crop(tuple(wraps and own == whole for wraps, own, whole in axes), drawn["origin"])
        inside, scored = inside[:, None, None], scored[:, None, None].float()
        return Batch(context * inside, truth * inside, steps, noise, crop, scored)

    def normalised(self, frames: np.ndarray) -> Tensor:
        return torch.from_numpy(((frames - self.mean) / self.std).astype(np.float32))

    def _store(self, row: int, first: int, frames: np.ndarray) -> None:
        self.frames[row, first : first + len(frames)] = self.normalised(frames)

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self.ranks.device)

    def _draw(self, step: int) -> dict[str, np.ndarray]:
        """This rank's share of a step's integers, each part (example, number)."""
        config, symmetries, count = self.config, self.recipe.symmetries, self.recipe.batch
        rng, each_axis = np.random.default_rng([self.recipe.seed, step]), (count, len(self.grid))
        # Long steps come up more often: they leave the largest errors in the context.
        longest = min(config.future, (self.span - config.frames) // max(self.windows - 1, 1))
        steps = np.ceil(longest * np.sqrt(rng.random((count, self.windows)))).astype(int)
        steps[:, 0] = 0
        # So do early frames: their errors have the longest to grow.
        starts = rng.random(count) ** 2 * (self.data.shape[1] - config.frames - steps.sum(1) + 1)
        # A crop that would reach past a wall is moved back, so that walls are seen often enough.
        patches, own = np.array(config.patches), -(-np.array(self.grid) // config.patch)
        centres = rng.integers(patches, size=each_axis)
        origins = np.where(config.periodic, centres, np.clip(centres - own // 2, 0, patches - own))
        shifts = rng.integers(config.grid, size=each_axis) * config.periodic
        drawn = {
            "place": np.stack([rng.integers(len(self.data), size=count), starts.astype(int)], 1),
            "steps": steps,
            "alone": (rng.random((count, 1)) < ONE_FRAME_SHARE).astype(int),
            "noise": rng.integers(NOISE_FIELDS, size=steps.shape),
            "origin": origins * (own < patches),
            "shift": shifts * ("shift" in symmetries),
            "flip": rng.integers(2, size=each_axis) * ("flip" in symmetries),
            "transpose": rng.integers(2, size=(count, 1)) * ("transpose" in symmetries),
        }
        return {name: part[self.ranks.rank :: self.ranks.count] for name, part in drawn.items()}

    def _cells(self, drawn: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Each (batch, *cells): its index in a field, and if it is on the grid, and scored."""
        config, axes = self.config, len(self.grid)
        indices, insides, scoreds = [], [], []
        for axis, (own, whole) in enumerate(zip(self.grid, config.grid, strict=True)):
            origin, shift, flip = (
                drawn[name][:, axis, None] for name in ("origin", "shift", "flip")
            )
            wraps, padded = config.periodic[axis], config.patches[axis] * config.patch
            first, offset, margin = origin * config.patch, self._range(own), MARGIN * config.patch
            cell = (first + offset) % padded
            clear_below = (offset >= margin) | ((first == 0) & (not wraps))
            clear_above = (offset < own - margin) | ((first + own == padded) & (not wraps))
            source = (torch.where(flip > 0, whole - 1 - cell, cell) + shift) % whole
            strides = [math.prod(config.grid[a + 1 :]) for a in (axis, axes - 1 - axis)]
            shape = (-1, *[1] * axis, own, *[1] * (axes - 1 - axis))
            index = torch.where(drawn["transpose"] > 0, source * strides[1], source * strides[0])
            indices.append(index.reshape(shape))
            insides.append(((cell < whole) | wraps).reshape(shape))
            scored = (cell < whole) & ((clear_below & clear_above) | (own == whole))
            scoreds.append(scored.reshape(shape))
        return sum(indices[1:], indices[0]), _all(insides), _all(scoreds)


def _all(masks: list[Tensor]) -> Tensor:
    return functools.reduce(torch.logical_and, masks)
