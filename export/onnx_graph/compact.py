"""The compact model as an ONNX graph: the trunk is the encode pass, and the tail the denoise."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from export.onnx_graph.attention import Attention
from export.onnx_graph.network import NetworkGraph
from training.networks.compact import CompactDiT, has_ends, window_shift, window_tokens
from training.networks.dit import LOGIT_SCALE


def interleaved(axes: int) -> list[int]:
    """From (a, b, *places in a patch, *patches) to (a, b, patch, place, patch, place, ...)."""
    return [0, 1, *(dim for axis in range(axes) for dim in (2 + axes + axis, 2 + axis))]


class CompactGraph(NetworkGraph):
    """Mirrors `CompactDiT`. Tokens and patches are (batch, feature, *axes).

    In that layout every product of a block is a convolution, which runs fastest on the CPU.
    The batch may be empty, so a reshape copies its size and states all the others.
    """

    def __init__(self, model: CompactDiT, half: bool) -> None:
        super().__init__(model, half)
        self.model, self.axes = model, len(model.config.grid)
        self.outputs = self.config.future * self.config.patch_size  # of each patch

    def cache_shapes(self) -> dict[str, list[int]]:
        patches = self.config.patches
        return {"central": [self.outputs, *patches], "gate": [self.config.tail_width, *patches]}

    def write_full(self) -> None:
        self.tail(*self.trunk())
        self.g.name_last("v")

    def write_encode(self, cache: list[str]) -> None:
        for tensor, name in zip(self.trunk(), cache, strict=True):
            self.g.Identity(tensor)
            self.g.name_last(name)

    def write_denoise(self, cache: list[str]) -> None:
        g = self.g
        copies = g.Div(g.Shape("x", end=1), g.Max(g.Shape(cache[0], end=1), [1]))
        spread = g.Concat([1], copies, [1] * (1 + self.axes), axis=0)
        central, gate = (
            g.Reshape(g.Expand(g.Unsqueeze(tensor, [1]), spread), [-1, *shape])
            for tensor, shape in zip(cache, self.cache_shapes().values(), strict=True)
        )
        g.Slice(self.tail(central, gate), [0], g.Shape("x", start=1, end=2), [1])
        g.name_last("v")

    def trunk(self) -> tuple[str, str]:
        """The central forecast, still in patches and without its gain, and the tail's gate."""
        g, config = self.g, self.config
        h = self.add_places(self.widen(self.embed()))
        for index in range(config.depth):
            name, shift = f"blocks.{index}", window_shift(config, index)
            if shift is not None:
                h = g.Add(h, self.widen(self.attend(self.narrow(h), name, shift)))
            mixed = self.convolve(self.narrow(h), f"{name}.mix", [(1, 1)] * self.axes, config.width)
            hidden = self.gelu(self.pointwise(mixed, f"{name}.up"))
            h = g.Add(h, self.widen(self.pointwise(hidden, f"{name}.down")))
        corners = self.narrow(h)
        to_patches = [(0, int(wraps)) for wraps in config.periodic]
        hidden = self.gelu(self.convolve(corners, "tail_in", to_patches))
        return self.convolve(corners, "head", to_patches), self.pointwise(hidden, "tail_gate")

    def gelu(self, u: str) -> str:
        return self.g.Gelu(u, approximate="tanh")

    def tail(self, central: str, gate: str) -> str:
        """v for all F frames, from a central forecast and a gate for each row."""
        g, config = self.g, self.config
        first = g.Reshape(
            g.Slice("x", [0], [1], [1]), [0, config.channels * math.prod(config.grid)]
        )
        noise = g.Slice(first, [0], [config.noise * config.frame_tokens], [1])
        # Libraries may drop an input that nothing reads, and the core passes the level by name.
        noise = g.Add(g.Reshape(noise, [0, config.noise, *config.patches]), g.Mul("level", 0.0))
        mixed = self.convolve(self.narrow(noise), "tail_noise", [(1, 1)] * self.axes)
        deviation = self.pointwise(g.Mul(gate, mixed), "tail_out")
        frames = self.to_frames(g.Add(self.widen(central), self.widen(deviation)))
        if config.conserved:
            mean = g.ReduceMean(frames, list(range(3, 3 + self.axes)))
            frames = g.Sub(frames, g.Mul(mean, self.over_cells(self.model.conserved)))
        return g.Mul(frames, self.over_cells(-self.model.output_gain))

    def embed(self) -> str:
        g, config, p = self.g, self.config, self.config.patch
        fields = "context"
        if config.context > 1:
            changes = g.Sub(g.after(fields, [1], 1), g.Slice(fields, [0], [-1], [1]))
            changes = g.Mul(changes, self.over_cells(self.model.difference_gain))
            fields = g.Concat(changes, g.after(fields, [-1], 1), axis=1)
        count = config.context * (config.channels + config.inputs)
        fields = self.narrow(g.Reshape(fields, [0, count, *config.grid]))
        for dim, (cells, wraps) in enumerate(zip(config.grid, config.periodic, strict=True), 2):
            if extra := -cells % p:
                around = np.arange(cells + extra) % cells
                fields = (
                    g.Gather(fields, around, axis=dim)
                    if wraps
                    else g.Pad(fields, [0, extra], "", [dim])
                )
        # Cutting into patches and reading those at a corner is one convolution over the cells.
        axes, weight = self.axes, self.weight("embed.weight", self.half)
        weight = g.Reshape(weight, [config.width, count, *[p] * axes, *[2] * axes])
        weight = g.Transpose(weight, perm=interleaved(axes))
        weight = g.Reshape(weight, [config.width, count, *[2 * p] * axes])
        padded, zeros = self.pad(fields, [(p, 0 if wraps else p) for wraps in config.periodic])
        return g.Conv(padded, weight, *self.bias("embed"), pads=zeros, strides=[p] * axes)

    def add_places(self, h: str) -> str:
        for axis in (axis for axis in range(self.axes) if has_ends(self.config, axis)):
            table = self.model.places(axis).detach().cpu().numpy().T
            shape = [-1 if other == axis else 1 for other in range(self.axes)]
            h = self.g.Add(h, np.ascontiguousarray(table.reshape(1, len(table), *shape)))
        return h

    def attend(self, h: str, name: str, shift: int) -> str:
        """Windows and heads share one axis, so that libraries know the attention and fuse it."""
        g, config, attention = self.g, self.config, Attention(self.g, self.config, self.half)
        table = window_tokens(config, shift).numpy()
        (windows, slots), heads, size = table.shape, config.heads, config.head_size
        tokens = g.Transpose(g.Reshape(h, [0, config.width, config.tokens]), perm=[0, 2, 1])
        qkv = g.Reshape(
            self.linear(tokens, f"{name}.qkv", self.half), [0, 3 * config.tokens * heads, size]
        )
        # One gather both sorts the tokens into windows and puts heads ahead of slots.
        firsts = 3 * heads * np.maximum(table, 0)[:, None] + np.arange(heads)[:, None]
        q, k, v = (
            g.Gather(qkv, (firsts + part * heads).reshape(-1, slots).astype(np.int32), axis=1)
            for part in range(3)
        )
        cos, sin = (g.constant(t.cpu().numpy()) for t in (self.model.cos, self.model.sin))
        mask = None
        if (table < 0).any():
            hidden = np.where(table < 0, -1e4, 0).repeat(heads, axis=0)[None, :, None]
            mask = g.constant(hidden.astype(np.float16 if self.half else np.float32))
        q, k = attention.rotate(q, cos, sin, LOGIT_SCALE), attention.rotate(k, cos, sin, 1)
        attended = g.Reshape(attention.attend(q, k, v, mask), [0, windows * heads * slots, size])
        window, slot = np.divmod(np.argsort(table.ravel())[-config.tokens :], slots)
        places = (window[:, None] * heads + np.arange(heads)) * slots + slot[:, None]
        attended = g.Gather(attended, places.astype(np.int32), axis=1)
        attended = g.Reshape(attended, [0, config.tokens, config.width])
        projected = self.linear(attended, f"{name}.projection", self.half)
        return g.Reshape(g.Transpose(projected, perm=[0, 2, 1]), [0, config.width, *config.corners])

    def to_frames(self, patches: str) -> str:
        g, config, p, axes = self.g, self.config, self.config.patch, self.axes
        fields = config.future * config.channels
        if axes == 2:  # which ONNX Runtime does five times as fast as the transpose
            cells = g.DepthToSpace(patches, blocksize=p, mode="CRD")
        else:
            cut = g.Reshape(patches, [0, fields, *[p] * axes, *config.patches])
            cells = g.Transpose(cut, perm=interleaved(axes))
        padded = tuple(p * count for count in config.patches)
        frames = g.Reshape(cells, [0, config.future, config.channels, *padded])
        if padded == config.grid:
            return frames
        return g.Slice(frames, [0] * axes, list(config.grid), list(range(3, 3 + axes)))

    def pad(self, u: str, padding: Sequence[tuple[int, int]]) -> tuple[str, list[int]]:
        """Extend the periodic axes, and return a convolution's `pads` for the others.

        OpenVINO cannot read a `Pad` that wraps.
        """
        g, pairs = self.g, list(zip(padding, self.config.periodic, strict=True))
        for dim, ((before, after), wraps) in enumerate(pairs, 2):
            if wraps:
                low = [g.after(u, [-before], dim)] if before else []
                high = [g.Slice(u, [0], [after], [dim])] if after else []
                u = g.Concat(*low, u, *high, axis=dim)
        return u, [0 if wraps else ends[side] for side in (0, 1) for ends, wraps in pairs]

    def convolve(
        self, u: str, name: str, padding: Sequence[tuple[int, int]], groups: int = 1
    ) -> str:
        (padded, zeros), weight = self.pad(u, padding), self.weight(f"{name}.weight", self.half)
        return self.g.Conv(padded, weight, *self.bias(name), pads=zeros, group=groups)

    def pointwise(self, u: str, name: str) -> str:
        weight = self.weight(f"{name}.weight", self.half)
        weight = self.g.Unsqueeze(weight, list(range(2, 2 + self.axes)))
        return self.g.Conv(u, weight, *self.bias(name))

    def bias(self, name: str) -> list[str]:
        return [self.weight(f"{name}.bias", self.half)] if f"{name}.bias" in self.weights else []

    def over_cells(self, values: torch.Tensor) -> np.ndarray:
        return values.cpu().numpy().reshape(*values.shape, *[1] * self.axes)
