"""The diffusion transformer: adaLN-Zero blocks with 3-D rotary space-time attention."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training.presets import DEFAULT_CONTEXT, DEFAULT_FUTURE

# Queries and keys have unit length and logits are LOGIT_SCALE times their cosine. exp(11) is just
# inside fp16, so attention needs no running maximum, whatever the weights and the input.
LOGIT_SCALE = 11.0
NORM_EPS = 1e-6
LEVEL_FEATURES = 64

Mask = Literal["full", "causal"]
KeysValues = tuple[Tensor, Tensor]  # each (batch, head, token, head_size), the keys rotated


@dataclass(frozen=True)
class Config:
    """The architecture. The defaults are the `tokens-640` reference shape."""

    grid: tuple[int, int] = (64, 64)
    channels: int = 1
    context: int = DEFAULT_CONTEXT
    future: int = DEFAULT_FUTURE
    patch: int = 8
    width: int = 128
    depth: int = 10
    heads: int = 2
    mlp_ratio: int = 4
    mask: Mask = "full"
    periodic: tuple[bool, bool] = (False, False)
    # A token holds all the frames of its place, and one step makes a sample: see compact.py.
    # The fields below are that model's alone.
    compact: bool = False
    attention_every: int = 3  # every third block has attention; 0 for none
    attention_window: int = 8  # tokens along each axis
    tail_width: int = 64
    noise: int = 4  # random values for each patch
    conserved: tuple[int, ...] = ()  # the channels whose totals do not change
    inputs: int = 0  # further channels of the context, which are not predicted

    def __post_init__(self) -> None:
        sizes = (*self.grid, self.channels, self.context, self.future, self.patch, self.width)
        if min(*sizes, self.depth, self.heads, self.mlp_ratio) < 1:
            raise ValueError(f"every size must be positive in {self}")
        if self.width % (2 * self.heads):
            raise ValueError(f"width {self.width} does not split into {self.heads} even heads")
        if self.mask not in ("full", "causal"):
            raise ValueError(f"the mask is 'full' or 'causal', not {self.mask!r}")
        if self.compact:
            self._check_compact()

    def _check_compact(self) -> None:
        if self.mask != "causal":
            raise ValueError("a compact model's mask is 'causal'")
        sizes = (self.attention_window, self.tail_width, self.noise)
        if min(sizes) < 1 or min(self.attention_every, self.inputs) < 0:
            raise ValueError(f"a size is out of range in {self}")
        if self.noise * self.frame_tokens > self.channels * math.prod(self.grid):
            raise ValueError(f"a frame has too few values for a noise of {self.noise} a patch")
        if not set(self.conserved) <= set(range(self.channels)):
            raise ValueError(f"{self.conserved} are not all among the {self.channels} channels")

    @property
    def frames(self) -> int:
        return self.context + self.future

    @property
    def patches(self) -> tuple[int, ...]:
        """Patches along each axis. The last ones are padded where the grid ends."""
        return tuple(-(-cells // self.patch) for cells in self.grid)

    @property
    def corners(self) -> tuple[int, ...]:
        """The patches' corners along each axis, on which a compact model's tokens sit."""
        return tuple(n + (not wraps) for n, wraps in zip(self.patches, self.periodic, strict=True))

    @property
    def frame_tokens(self) -> int:
        return math.prod(self.patches)

    @property
    def tokens(self) -> int:
        return math.prod(self.corners) if self.compact else self.frames * self.frame_tokens

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def patch_size(self) -> int:
        return self.channels * self.patch ** len(self.grid)


def rotary_angles(config: Config) -> Tensor:
    """The float64 angles (token, head_size / 2) by which elements i and i + head_size / 2 turn.

    An eighth of the pairs turn with time. The others are plane waves in every direction, which
    single out one patch better than waves along the two axes do.
    """
    pairs = config.head_size // 2
    timed = max(pairs // 8, 1)
    wave_vectors = torch.zeros(3, pairs, dtype=torch.float64)
    wave_vectors[0, :timed] = torch.logspace(0, -1.2, timed, dtype=torch.float64) * math.pi / 2
    direction = torch.arange(pairs - timed, dtype=torch.float64) * math.pi * (math.sqrt(5) - 1) / 2
    for axis, component in enumerate((direction.cos(), direction.sin())):
        # Whole waves over a periodic axis; over twice the length of any other, so its ends differ.
        span = 1 if config.periodic[axis] else 2
        top = math.log10(max(span * config.patches[axis] / 2, 1))
        waves = (torch.logspace(0, top, pairs - timed, dtype=torch.float64) * component).round()
        wave_vectors[1 + axis, timed:] = (
            2 * math.pi * waves * config.patch / (span * config.grid[axis])
        )
    positions = torch.cartesian_prod(*map(torch.arange, (config.frames, *config.patches)))
    return positions.double() @ wave_vectors


def visible_tokens(config: Config) -> Tensor:
    """How many tokens each token attends to. Under both masks they are the first ones."""
    if config.mask == "full":
        return torch.full((config.tokens,), config.tokens)
    frames = torch.arange(1, config.frames + 1).clamp(min=config.context)
    return (frames * config.frame_tokens).repeat_interleave(config.frame_tokens)


def level_frequencies() -> Tensor:
    """The frequencies of the sinusoids that encode a noise level in [0, 1]."""
    return torch.logspace(0, 1.5, LEVEL_FEATURES // 2)


def modulate(h: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(h, h.shape[-1:], eps=NORM_EPS) * (1 + scale) + shift


def rotate(u: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Scale each head's vector to unit length and turn it, in float32 or better."""
    wide = u.to(torch.promote_types(u.dtype, torch.float32))
    a, b = (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + NORM_EPS)).chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(u.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    if q.requires_grad and q.is_cpu and k.shape[-2] <= 1024:
        # Plain products train twice as fast as the CPU's flash kernel, while the scores are small.
        logits = (q * LOGIT_SCALE) @ k.mT
        return (logits if mask is None else logits.masked_fill(~mask, -math.inf)).softmax(-1) @ v
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=LOGIT_SCALE)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.up = nn.Linear(width, config.mlp_ratio * width)
        self.down = nn.Linear(config.mlp_ratio * width, width)

    def forward(
        self,
        h: Tensor,
        condition: Tensor,
        cos: Tensor,
        sin: Tensor,
        mask: Tensor | None,
        skip: int,
        past: KeysValues | None = None,
    ) -> tuple[Tensor, KeysValues]:
        """Update h (batch, frame, patch, width), and return its own keys and values too.

        The first `skip` frames have no queries. `past` belongs to the tokens ahead of h's.
        """
        modulation = self.modulation(condition)
        shift, scale = modulation.chunk(6, dim=-1)[:2]
        qkv = self.qkv(modulate(h, shift, scale)).flatten(1, 2).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (batch, head, token, head_size)
        own = k, v = rotate(k, cos, sin), v
        if skip == h.shape[1]:
            return h[:, skip:], own
        if past is not None:
            k, v = (
                torch.cat([old.repeat_interleave(len(h) // len(old), dim=0), new], dim=2)
                for old, new in zip(past, own, strict=True)
            )
        first = skip * h.shape[2]
        q = rotate(q[:, :, first:], cos[first:], sin[first:])
        attended = attend(q, k, v, None if mask is None else mask[first:])
        h = h[:, skip:]
        attention_gate, shift, scale, mlp_gate = modulation[:, skip:].chunk(6, dim=-1)[2:]
        h = h + attention_gate * self.projection(attended.transpose(1, 2).reshape(h.shape))
        hidden = F.gelu(self.up(modulate(h, shift, scale)), approximate="tanh")
        return h + mlp_gate * self.down(hidden), own


class DiT(nn.Module):
    cos: Tensor
    sin: Tensor
    mask: Tensor | None
    frequencies: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.embed = nn.Linear(config.patch_size, width)
        self.frame_embedding = nn.Parameter(0.02 * torch.randn(config.frames, width))
        self.level_in = nn.Linear(LEVEL_FEATURES, width)
        self.level_out = nn.Linear(width, width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.modulation = nn.Linear(width, 2 * width)
        self.head = nn.Linear(width, config.patch_size)
        # A token can be narrower than its patch, so the noise in v takes this way round the blocks.
        self.bypass = nn.Linear(width, 1)
        for name, parameter in self.named_parameters():
            if "modulation" in name or name.startswith(("head", "bypass")):
                nn.init.zeros_(parameter)

        angles = rotary_angles(config)
        mask = (
            torch.arange(config.tokens) < visible_tokens(config)[:, None]
            if config.mask == "causal"
            else None
        )
        self.register_buffer("cos", angles.cos().float(), persistent=False)
        self.register_buffer("sin", angles.sin().float(), persistent=False)
        self.register_buffer("mask", mask, persistent=False)
        self.register_buffer("frequencies", level_frequencies(), persistent=False)

    def forward(self, context: Tensor, x: Tensor, level: Tensor) -> Tensor:
        """Predict v for the noisy future frames x, given the clean context.

        Frames are normalised and shaped (batch, frame, channel, x, y). `level` is (batch, future),
        and either axis may be 1. x may hold several consecutive samples for each context, and
        under the causal mask just the first few frames.
        """
        config = self.config
        if config.mask == "causal":
            return self.denoise(self.encode(context), x, level)
        frames = torch.cat([context.repeat_interleave(len(x) // len(context), dim=0), x], dim=1)
        condition = self.condition(F.pad(level.expand(-1, config.future), (config.context, 0)))
        h, _ = self._run_blocks(frames, condition, 0)
        return self._velocity(h, condition[:, config.context :], x)

    def encode(self, context: Tensor) -> list[KeysValues]:
        """Each block's keys and values of the context. Under the causal mask x cannot move them."""
        return self._run_blocks(context, self.condition(context.new_zeros(1, 1)), 0)[1]

    def denoise(self, cache: list[KeysValues], x: Tensor, level: Tensor) -> Tensor:
        """`forward` under the causal mask, from what `encode` made of the context."""
        condition = self.condition(level)
        h, _ = self._run_blocks(x, condition, self.config.context, cache)
        return self._velocity(h, condition, x)

    def condition(self, levels: Tensor) -> Tensor:
        angles = levels[:, :, None, None] * self.frequencies
        features = torch.cat([angles.cos(), angles.sin()], dim=-1)
        return F.silu(self.level_out(F.silu(self.level_in(features))))

    def _run_blocks(
        self, frames: Tensor, condition: Tensor, first: int, cache: list[KeysValues] | None = None
    ) -> tuple[Tensor, list[KeysValues]]:
        """On the window's frames from `first` on. Only future frames leave the last block."""
        config, last = self.config, first + frames.shape[1]
        tokens = slice(first * config.frame_tokens, last * config.frame_tokens)
        mask = None
        if self.mask is not None and last > config.context + 1:
            mask = self.mask[tokens, : tokens.stop]
        h = self.embed(self.patchify(frames)) + self.frame_embedding[first:last, None]
        made = []
        for index, block in enumerate(self.blocks):
            skip = config.context - first if index == config.depth - 1 else 0
            past = cache[index] if cache else None
            h, own = block(h, condition, self.cos[tokens], self.sin[tokens], mask, skip, past)
            made.append(own)
        return h, made

    def _velocity(self, h: Tensor, condition: Tensor, x: Tensor) -> Tensor:
        v = self.unpatchify(self.head(modulate(h, *self.modulation(condition).chunk(2, dim=-1))))
        return v + self.bypass(condition)[..., None] * x

    def patchify(self, frames: Tensor) -> Tensor:
        """(batch, frame, channel, x, y) to (batch, frame, patch, channel * patch²)."""
        p, (nx, ny) = self.config.patch, self.config.patches
        frames = F.pad(frames, (0, ny * p - frames.shape[-1], 0, nx * p - frames.shape[-2]))
        cut = frames.unflatten(-1, (ny, p)).unflatten(-3, (nx, p))
        return cut.permute(0, 1, 3, 5, 2, 4, 6).flatten(4).flatten(2, 3)

    def unpatchify(self, tokens: Tensor) -> Tensor:
        p, (x, y) = self.config.patch, self.config.grid
        cut = tokens.unflatten(-1, (-1, p, p)).unflatten(2, self.config.patches)
        return cut.permute(0, 1, 4, 2, 5, 3, 6).flatten(5).flatten(3, 4)[..., :x, :y]
