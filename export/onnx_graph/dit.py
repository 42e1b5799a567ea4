"""The paper's DiT as an ONNX graph, with each block's rotary attention as one node."""

import numpy as np

from export.onnx_graph.attention import DOMAIN, Attention
from export.onnx_graph.network import NetworkGraph
from training.networks.dit import NORM_EPS, DiT, visible_tokens


class DiTGraph(NetworkGraph):
    """Mirrors `training.networks.dit.DiT`.

    Tokens are (rows, frame, patch, width), or (rows, token, width) where all have one level.
    """

    def __init__(self, model: DiT, half: bool) -> None:
        super().__init__(model, half)
        self.model = model

    def cache_shapes(self) -> dict[str, list[int]]:
        config = self.config
        shape = [config.heads, config.context * config.frame_tokens, config.head_size]
        return {f"{i}.{kind}": shape for i in range(config.depth) for kind in ("keys", "values")}

    def silu(self, h: str) -> str:
        return self.g.Mul(h, self.g.Sigmoid(h))

    def condition(self, level: str, factors: list[int]) -> str:
        """A row for each multiple of the level."""
        g = self.g
        angles = g.Mul(
            level, np.array(factors, np.float32)[:, None] * self.model.frequencies.cpu().numpy()
        )
        features = g.Concat(g.Cos(angles), g.Sin(angles), axis=-1)
        return self.silu(self.linear(self.silu(self.linear(features, "level_in")), "level_out"))

    def modulation(self, condition: str, name: str, parts: int) -> list[str]:
        table = self.linear(condition, name)
        return self.g.Split(table, axis=-1, num_outputs=parts, outputs=parts)

    def modulate(self, h: str, shift: str, scale: str) -> str:
        g, ones = self.g, np.ones(self.config.width, np.float32)
        normed = g.LayerNormalization(h, ones, axis=-1, epsilon=NORM_EPS)
        return g.Add(g.Mul(normed, g.Add(scale, 1.0)), shift)

    def qkv(self, h: str, shift: str, scale: str, name: str) -> str:
        return self.linear(self.narrow(self.modulate(h, shift, scale)), f"{name}.qkv", self.half)

    def finish_block(self, h: str, attended: str, modulation: list[str], name: str) -> str:
        g, half = self.g, self.half
        attention_gate, shift, scale, mlp_gate = modulation
        projected = self.widen(self.linear(attended, f"{name}.projection", half))
        h = g.Add(h, g.Mul(projected, attention_gate))
        hidden = self.linear(self.narrow(self.modulate(h, shift, scale)), f"{name}.up", half)
        down = self.linear(g.Gelu(hidden, approximate="tanh"), f"{name}.down", half)
        return g.Add(h, g.Mul(self.widen(down), mlp_gate))

    def patchify(self, frames: str, count: int) -> str:
        """`count` is the number of frames, or -1 if that is dynamic."""
        g, config, p, (nx, ny) = self.g, self.config, self.config.patch, self.config.patches
        if (nx * p, ny * p) != config.grid:
            frames = g.Pad(frames, [0] * 8 + [nx * p - config.grid[0], ny * p - config.grid[1]])
        cut = g.Transpose(
            g.Reshape(frames, [-1, config.channels, nx, p, ny, p]), perm=[0, 2, 4, 1, 3, 5]
        )
        return self.like(cut, frames, count, [config.frame_tokens, config.patch_size])

    def like(self, tensor: str, frames: str, count: int, sizes: list[int]) -> str:
        """Reshape to the rows and frames of `frames`, and then `sizes`."""
        g = self.g
        if count > 0:
            return g.Reshape(tensor, [-1, count, *sizes])
        return g.Reshape(tensor, g.Concat(g.Shape(frames, end=2), sizes, axis=0), allowzero=1)

    def embed(self, frames: str, first: int, count: int) -> str:
        """The tokens of the window's frames from `first` on."""
        g, h = self.g, self.linear(self.patchify(frames, count), "embed")
        table = self.weight("frame_embedding")
        if count != self.config.frames:
            table = g.Slice(table, [first], g.Add(g.Shape(frames, start=1, end=2), [first]), [0])
        return g.Add(h, g.Unsqueeze(table, [1]))

    def embed_flat(self, frames: str, first: int, count: int) -> str:
        """As (rows, token, width). The tokens are counted, since there may be no rows."""
        g = self.g
        tokens = g.Mul(g.Shape(frames, start=1, end=2), [self.config.frame_tokens])
        shape = g.Concat([0], tokens, [self.config.width], axis=0)
        return g.Reshape(self.embed(frames, first, count), shape)

    def velocity(self, h: str, condition: str, count: int) -> None:
        g, config, p, (nx, ny) = self.g, self.config, self.config.patch, self.config.patches
        tokens = self.linear(self.modulate(h, *self.modulation(condition, "modulation", 2)), "head")
        cut = g.Transpose(
            g.Reshape(tokens, [-1, nx, ny, config.channels, p, p]), perm=[0, 3, 1, 4, 2, 5]
        )
        v = self.like(cut, "x", count, [config.channels, nx * p, ny * p])
        if (nx * p, ny * p) != config.grid:
            v = g.Slice(v, [0, 0], list(config.grid), [3, 4])
        g.Add(v, g.Mul("x", self.linear(condition, "bypass")))
        g.name_last("v")

    def tables(self, tokens: slice) -> list[str]:
        return [self.g.constant(t[tokens].cpu().numpy()) for t in (self.model.cos, self.model.sin)]

    def write_full(self) -> None:
        """The whole window in one pass, under either mask."""
        g, config = self.g, self.config
        condition = self.condition("level", [0, 1])
        rows = np.array([0] * config.context + [1] * config.future)[:, None]
        h = self.embed(g.Concat("context", "x", axis=1), 0, config.frames)
        visible, masks = visible_tokens(config).numpy(), []
        if config.mask == "causal":
            keys, limits = g.constant(np.arange(config.tokens)), g.constant(visible[:, None])
            masks = [Attention(g, config, self.half).mask(keys, limits)]
        for index in range(config.depth):
            name, skip = f"blocks.{index}", config.context if index == config.depth - 1 else 0
            table = g.Gather(self.linear(condition, f"{name}.modulation"), rows, axis=0)
            shift, scale, *rest = g.Split(table, axis=-1, num_outputs=6, outputs=6)
            attended = g.RotaryAttention(
                g.Reshape(self.qkv(h, shift, scale, name), [0, config.tokens, 3 * config.width]),
                *self.tables(slice(None)),
                *(g.after(m, [skip * config.frame_tokens], 0) if skip else m for m in masks),
                domain=DOMAIN,
                heads=config.heads,
                first_query=skip * config.frame_tokens,
                context_tokens=int(visible[0]),
                frame_tokens=config.frame_tokens,
            )
            attended = g.Reshape(
                attended, [0, config.frames - skip, config.frame_tokens, config.width]
            )
            if skip:
                h, rest = g.after(h, [skip], 1), [g.after(part, [skip], 0) for part in rest]
            h = self.finish_block(h, attended, rest, name)
        self.velocity(h, g.after(condition, [1], 0), config.future)

    def write_encode(self, cache: list[str]) -> None:
        """From the context to each block's keys and values, which get the names in `cache`."""
        g, config, attention = self.g, self.config, Attention(self.g, self.config, self.half)
        condition = self.condition(g.constant(0.0), [1])
        h = self.embed_flat("context", 0, config.context)
        tables = self.tables(slice(config.context * config.frame_tokens))
        for index in range(config.depth):
            name, cached = f"blocks.{index}", cache[2 * index : 2 * index + 2]
            shift, scale, *rest = self.modulation(condition, f"{name}.modulation", 6)
            qkv = self.qkv(h, shift, scale, name)
            _, k, v = attention.split(qkv)
            k = attention.rotate(k, tables[0], tables[1], 1)
            for tensor, label in zip((k, v), cached, strict=True):
                g.Identity(tensor)
                g.name_last(label)
            if index < config.depth - 1:
                attended = g.ContextAttention(
                    qkv, *tables, *cached, domain=DOMAIN, heads=config.heads
                )
                h = self.finish_block(h, attended, rest, name)

    def write_denoise(self, cache: list[str]) -> None:
        g, config = self.g, self.config
        condition = self.condition("level", [1])
        h = self.embed_flat("x", config.context, -1)
        for index in range(config.depth):
            name = f"blocks.{index}"
            shift, scale, *rest = self.modulation(condition, f"{name}.modulation", 6)
            attended = g.FutureAttention(
                self.qkv(h, shift, scale, name),
                *self.tables(slice(config.context * config.frame_tokens, None)),
                *cache[2 * index : 2 * index + 2],
                domain=DOMAIN,
                heads=config.heads,
                frame_tokens=config.frame_tokens,
            )
            h = self.finish_block(h, attended, rest, name)
        self.velocity(h, condition, -1)
