"""The DiT's compact form: a trunk makes a central forecast, and a small tail samples around it.

A token sits on a corner of the patches. It reads all context frames of the patches that meet
there, and writes to all their future frames, so patches overlap both in and out. No weight depends
on the size of the grid.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training.networks import lattice
from training.networks.dit import LOGIT_SCALE, Config, DiT, rotate

EDGE_TOKENS = 8  # so many tokens from each end of an axis are told how far away it is


class Cache(NamedTuple):
    central: Tensor  # (batch, future, channel, *grid), in the space that the network samples
    gate: Tensor  # (batch, *patches, tail_width): how the noise moves each patch


class Crop(NamedTuple):
    """Where a context that is only a part of the grid lies in it."""

    periodic: tuple[bool, ...]  # False along an axis that is cut
    first_patch: Tensor  # (batch, axis)


def window_angles(config: Config) -> Tensor:
    """The float64 rotary angles (slot, head_size / 2) of the tokens in an attention window.

    They are plane waves in every direction, from four windows long down to two tokens.
    """
    pairs, axes, side = config.head_size // 2, len(config.grid), config.attention_window
    turns = torch.arange(pairs, dtype=torch.float64) * math.pi * (math.sqrt(5) - 1) / 2
    directions = torch.stack([turns.cos(), turns.sin(), (turns * math.sqrt(2)).cos()])[:axes]
    wavenumbers = math.pi * torch.logspace(-math.log10(2 * side), 0, pairs, dtype=torch.float64)
    slots = torch.cartesian_prod(*[torch.arange(side)] * axes).reshape(-1, axes)
    return slots.double() @ (F.normalize(directions, dim=0) * wavenumbers)


def window_shift(config: Config, block: int) -> int | None:
    """None for a block with no attention. Every second one that has it moves its windows."""
    if not config.attention_every or (block + 1) % config.attention_every:
        return None
    return block // config.attention_every % 2 * (config.attention_window // 2)


def window_tokens(config: Config, shift: int) -> Tensor:
    """(window, slot): the index of the token in each slot, or -1 if it is empty."""
    numbers = torch.arange(1, config.tokens + 1).reshape(1, *config.corners, 1)
    return (
        lattice.to_windows(numbers, config.attention_window, shift, config.periodic)[0, ..., 0] - 1
    )


def has_ends(config: Config, axis: int) -> bool:
    """Whether an axis has walls, or a seam where its last patch runs on into its first."""
    return not config.periodic[axis] or config.grid[axis] % config.patch > 0


class Convolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, side: int, axes: int, bias: bool = True) -> None:
        super().__init__()
        spread = (inputs * side**axes) ** -0.5
        self.weight = nn.Parameter(spread * torch.randn(outputs, inputs, *[side] * axes))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def to_corners(self, patches: Tensor, periodic: Sequence[bool]) -> Tensor:
        padding = [(1, int(not wraps)) for wraps in periodic]
        return lattice.convolve(patches, self.weight, self.bias, padding, periodic)

    def to_patches(self, corners: Tensor, periodic: Sequence[bool]) -> Tensor:
        padding = [(0, int(wraps)) for wraps in periodic]
        return lattice.convolve(corners, self.weight, self.bias, padding, periodic)

    def among_neighbours(self, u: Tensor, periodic: Sequence[bool]) -> Tensor:
        return lattice.convolve(u, self.weight, self.bias, [(1, 1)] * len(periodic), periodic)


class CompactBlock(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        width = config.width
        self.heads, self.side = config.heads, config.attention_window
        self.shift = window_shift(config, index)
        if self.shift is not None:
            self.qkv = nn.Linear(width, 3 * width)
            self.projection = nn.Linear(width, width)
            nn.init.zeros_(self.projection.weight)
        self.mix = Convolution(1, width, 3, len(config.grid), bias=False)
        with torch.no_grad():  # it learns faster from a start near the identity
            self.mix.weight.mul_(0.5).flatten(1)[:, 3 ** len(config.grid) // 2] += 1
        self.up = nn.Linear(width, config.mlp_ratio * width)
        self.down = nn.Linear(config.mlp_ratio * width, width)
        nn.init.zeros_(self.down.weight)

    def forward(self, h: Tensor, cos: Tensor, sin: Tensor, periodic: Sequence[bool]) -> Tensor:
        """Update h (batch, *corners, width)."""
        if self.shift is not None:
            h = h + self.projection(self._attend(self.qkv(h), cos, sin, self.shift, periodic))
        hidden = self.up(self.mix.among_neighbours(h, periodic))
        return h + self.down(F.gelu(hidden, approximate="tanh"))

    def _attend(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, shift: int, periodic: Sequence[bool]
    ) -> Tensor:
        sizes, layout = qkv.shape[1:-1], (self.side, shift, periodic)
        windows = lattice.to_windows(qkv, *layout).unflatten(-1, (3, self.heads, -1))
        q, k, v = windows.permute(3, 0, 1, 4, 2, 5)  # each (batch, window, head, slot, head_size)
        logits = rotate(q, LOGIT_SCALE * cos, LOGIT_SCALE * sin) @ rotate(k, cos, sin).mT
        if windows.shape[1] * windows.shape[2] > math.prod(sizes):
            filled = lattice.to_windows(qkv.new_ones(1, *sizes, 1), *layout)
            logits = logits.masked_fill(filled.mT[:, :, None] == 0, -1e4)
        attended = (logits.softmax(-1) @ v).transpose(2, 3).flatten(3)
        return lattice.from_windows(attended, *layout, sizes)


class CompactDiT(nn.Module):
    cos: Tensor
    sin: Tensor
    conserved: Tensor
    difference_gain: Tensor
    output_gain: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        axes, width, tail = len(config.grid), config.width, config.tail_width
        given, outputs = config.channels + config.inputs, config.future * config.patch_size
        self.embed = Convolution(config.context * given * config.patch**axes, width, 2, axes)
        self.edges = nn.Parameter(torch.zeros(axes, 2, EDGE_TOKENS, width))
        self.blocks = nn.ModuleList(CompactBlock(config, index) for index in range(config.depth))
        self.head = Convolution(width, outputs, 2, axes)
        self.tail_in = Convolution(width, tail, 2, axes)
        self.tail_gate = nn.Linear(tail, tail)
        self.tail_noise = Convolution(config.noise, tail, 3, axes, bias=False)
        self.tail_out = nn.Linear(tail, outputs, bias=False)
        nn.init.zeros_(self.head.weight)

        # Training sets these from the data, so that every field and frame is of order 1 within.
        self.register_buffer("difference_gain", torch.ones(given))
        self.register_buffer("output_gain", torch.ones(config.future, config.channels))
        angles = window_angles(config)
        conserved = torch.tensor([index in config.conserved for index in range(config.channels)])
        self.register_buffer("cos", angles.cos().float(), persistent=False)
        self.register_buffer("sin", angles.sin().float(), persistent=False)
        self.register_buffer("conserved", conserved.float(), persistent=False)

    def forward(self, context: Tensor, x: Tensor, level: Tensor) -> Tensor:
        """As `DiT.forward` under the causal mask."""
        return self.denoise(self.encode(context), x, level)

    def encode(self, context: Tensor, crop: Crop | None = None) -> Cache:
        """The trunk, on normalised frames (batch, context, channel and input, *grid)."""
        periodic = crop.periodic if crop else self.config.periodic
        differences = context.diff(dim=1) * self.over_cells(self.difference_gain)
        fields = torch.cat([differences, context[:, -1:]], dim=1).flatten(1, 2)
        h = self.embed.to_corners(lattice.to_patches(fields, self.config.patch, periodic), periodic)
        h = self._add_places(h.to(context.dtype), crop)
        for block in self.blocks:
            h = block(h, self.cos, self.sin, periodic)
        central = self._frames(self.head.to_patches(h, periodic), context.shape[3:])
        # The tail learns how wrong the trunk is, and must not change it.
        hidden = F.gelu(self.tail_in.to_patches(h.detach(), periodic), approximate="tanh")
        return Cache(central, self.tail_gate(hidden))

    def denoise(self, cache: Cache, x: Tensor, level: Tensor) -> Tensor:
        """The tail: v at level 1, whatever `level` is, which is minus a sample.

        x may hold several consecutive rows for each context, and just the first few frames. Only
        the first `noise * frame_tokens` values of a row are read. If they are 0, the sample is the
        central forecast.
        """
        config, samples = self.config, len(x) // len(cache.gate)
        noise = x.flatten(1)[:, : config.noise * config.frame_tokens]
        noise = noise.unflatten(1, (config.noise, *config.patches)).movedim(1, -1)
        central, gate = (part.repeat_interleave(samples, dim=0) for part in cache)
        return -(central + self.deviation(gate, noise, x.shape[3:]))[:, : x.shape[1]]

    def deviation(
        self, gate: Tensor, noise: Tensor, grid: Sequence[int], crop: Crop | None = None
    ) -> Tensor:
        """A sample less the central forecast. It is linear in `noise` (batch, *patches, noise)."""
        periodic = crop.periodic if crop else self.config.periodic
        mixed = self.tail_noise.among_neighbours(noise, periodic)
        return self._frames(self.tail_out(gate * mixed), grid)

    def places(self, axis: int) -> Tensor:
        """(corner, width): what is added to the tokens along an axis. Zeros if it has no ends."""
        count = self.config.corners[axis]
        low, high = (F.pad(end, (0, 0, 0, count - EDGE_TOKENS)) for end in self.edges[axis])
        return (low + high.flip(0)) * has_ends(self.config, axis)

    def on_grid(self, grid: tuple[int, int]) -> Self:
        """The same weights, for another grid of the same spacing and boundaries."""
        config = self.config
        for axis, (old, new) in enumerate(zip(config.grid, grid, strict=True)):
            if (new - old) % config.patch:
                raise ValueError(
                    f"the model has {old} cells along {'xyz'[axis]}, and that can change only by a "
                    f"multiple of its patch size, {config.patch}"
                )
        model = type(self)(dataclasses.replace(config, grid=grid))
        model.load_state_dict(self.state_dict())
        return model.train(self.training)

    def _add_places(self, h: Tensor, crop: Crop | None) -> Tensor:
        axes = len(self.config.grid)
        for axis in (axis for axis in range(axes) if has_ends(self.config, axis)):
            table, count = self.places(axis), h.shape[1 + axis]
            if crop:
                corners = crop.first_patch[:, axis, None] + torch.arange(count, device=h.device)
                table = F.embedding(corners % len(table), table)
            h = h + table.reshape(-1, *[1] * axis, count, *[1] * (axes - 1 - axis), h.shape[-1])
        return h

    def _frames(self, patches: Tensor, grid: Sequence[int]) -> Tensor:
        config = self.config
        fields = lattice.to_cells(patches.to(self.output_gain.dtype), config.patch, grid)
        frames = fields.unflatten(1, (config.future, -1)) * self.over_cells(self.output_gain)
        if config.conserved and tuple(grid) == config.grid:  # a crop's total does change
            mean = frames.mean(tuple(range(3, frames.ndim)), keepdim=True)
            frames = frames - mean * self.over_cells(self.conserved)
        return frames

    def over_cells(self, values: Tensor) -> Tensor:
        return values.reshape(*values.shape, *[1] * len(self.config.grid))


Model = DiT | CompactDiT


def build_model(config: Config) -> Model:
    return CompactDiT(config) if config.compact else DiT(config)
