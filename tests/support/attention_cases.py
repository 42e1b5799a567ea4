"""Inputs for the attention plugins, and PyTorch's answer to them."""

import math
from dataclasses import dataclass
from functools import partial

import torch

from export.kernels.compiler import Kernel
from export.kernels.paper.plugins import cached_kernel, full_kernel
from training.networks.dit import attend, rotate


@dataclass
class Case:
    kernel: Kernel
    inputs: list  # qkv, cos, sin, and then any cached keys and values
    scalars: tuple
    queries: int
    mask: torch.Tensor  # (query, key), with the cached keys first

    def attend(self, dtype):
        qkv, cos, sin, *cache = self.inputs
        heads, tokens = self.kernel.constants["HEADS"], qkv.shape[1]
        q, k, v = qkv.to(dtype).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = (rotate(u, cos[:tokens], sin[:tokens]) for u in (q, k))
        if cache:
            shared = (u.to(dtype).repeat_interleave(len(qkv) // len(u), 0) for u in cache)
            k, v = (torch.cat(pair, dim=2) for pair in zip(shared, (k, v), strict=True))
        return attend(q[:, :, -self.queries :], k, v, self.mask).transpose(1, 2).flatten(2)


def draw(rows, tokens, heads, head_size):
    generator = torch.Generator().manual_seed(2)
    # The squares of these overflow fp16.
    qkv = (1000 * torch.randn(rows, tokens, 3 * heads * head_size, generator=generator)).half()
    angles = 7 * torch.rand(tokens, head_size // 2, generator=generator)
    return [qkv, angles.cos(), angles.sin()], generator


def full(tokens, heads, head_size, first_query):
    queries, inputs = tokens - first_query, draw(2, tokens, heads, head_size)[0]
    mask = torch.ones(queries, tokens, dtype=torch.bool)
    return Case(full_kernel(tokens, heads, head_size, first_query), inputs, (), queries, mask)


def cached(past, heads, head_size, frame_tokens=0, frames=0):
    """Two samples of two trajectories. With no frames it is the context's own attention."""
    rows, tokens = (4, frames * frame_tokens) if frames else (2, past)
    inputs, generator = draw(rows, tokens, heads, head_size)
    k, v = torch.randn(2, 2, heads, past, head_size, generator=generator)
    inputs += [(k / k.norm(dim=-1, keepdim=True)).half(), (1000 * v).half()]
    frame = torch.arange(tokens) // (frame_tokens or math.inf)
    own = (frame <= frame[:, None]) & bool(frames)
    mask = torch.cat([torch.ones(tokens, past, dtype=torch.bool), own], dim=1)
    kernel = cached_kernel(past, heads, head_size, frame_tokens)
    return Case(kernel, inputs, (rows, tokens, 2), tokens, mask)


CASES = {
    "full": partial(full, 128, 2, 64, 0),
    "full, last block": partial(full, 150, 3, 24, 45),
    "full, wide": partial(full, 96, 1, 128, 32),
    "context": partial(cached, 128, 2, 64),
    "ragged context": partial(cached, 70, 3, 24),
    "future": partial(cached, 128, 2, 64, 64, 2),
    "ragged future": partial(cached, 70, 2, 24, 35, 4),
    "one small frame": partial(cached, 64, 2, 64, 16, 1),
    "wide future": partial(cached, 32, 1, 128, 32, 3),
}
