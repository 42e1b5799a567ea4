"""The rollout loop of every rival whose arrays are PyTorch's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness.job import DDIM_STEPS, SAMPLES
from benchmarks.rivals import window
from runtime import Spec

# From the context, x and the DDIM step's index to the next x.
Update = Callable[[Any, Tensor, int], Tensor]
# From the context, x and the level, shaped (1,), to v.
Network = Callable[[Any, Tensor, Tensor], Tensor]


def update_with(network: Network, device: str) -> Update:
    levels = [torch.tensor([level], device=device) for level in window.LEVELS]
    return lambda context, x, step: window.A * x + window.B * network(context, x, levels[step])


def with_cache(encode: Callable[[Tensor], Any], update: Update) -> Update:
    """`update` takes, in the context's place, what `encode` makes of each trajectory's."""
    cache = None

    def cached(context: Tensor, x: Tensor, step: int) -> Tensor:
        nonlocal cache
        if step == 0:
            cache = encode(context[::SAMPLES])
        return update(cache, x, step)

    return cached


def ddim(update: Update, context: Tensor, x: Tensor) -> Tensor:
    for step in range(DDIM_STEPS):
        x = update(context, x, step)
    return x


def conclude(
    context: Tensor,
    x: Tensor,
    mean: Tensor,
    std: Tensor,
    change_scale: float,
    central: Tensor | None = None,
) -> tuple[Tensor, ...]:
    first, uncertainty, step, context = window.conclude(
        torch, context, x, change_scale, central=central
    )
    return first * std + mean, uncertainty, step, context


def capture(work: Callable[[], object], pool: object = None) -> torch.cuda.CUDAGraph:
    """`work` as a CUDA graph. It must have run before, so that nothing is left to set up."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):  # type: ignore[arg-type]
        work()
    return graph


class TorchLoop:
    """A `Rollout` on fixed buffers. With fixed steps the host waits only once, at the end."""

    def __init__(
        self,
        spec: Spec,
        trajectories: int,
        device: str,
        update: Update,
        chunk_rows: int | None = None,
        conclude: Callable[..., tuple[Tensor, ...]] = conclude,
    ) -> None:
        self.update, self.conclude, self.change_scale = update, conclude, spec.change_scale
        rows = trajectories * SAMPLES
        self.chunk_rows = chunk_rows or rows
        self.mean, self.std = (torch.tensor(v, device=device) for v in window.normalisation(spec))
        self.context = torch.zeros(trajectories, spec.context, *spec.frame_shape, device=device)
        self.frames = torch.zeros(trajectories, spec.future, *spec.frame_shape, device=device)
        self.noise = torch.zeros(rows, spec.future, *spec.frame_shape, device=device)
        self.graphs: dict[bool, torch.cuda.CUDAGraph] = {}

    @torch.no_grad()
    def window(self, draw: bool) -> None:
        if draw:
            self.noise.normal_()
        context = self.context[:, None].expand(-1, SAMPLES, -1, -1, -1, -1).flatten(0, 1)
        chunks = (array.split(self.chunk_rows) for array in (context.contiguous(), self.noise))
        samples = [ddim(self.update, *pair) for pair in zip(*chunks, strict=True)]
        x = samples[0] if len(samples) == 1 else torch.cat(samples)
        frames, _, _, advanced = self.conclude(
            self.context, x, self.mean, self.std, self.change_scale
        )
        self.frames.copy_(frames)
        self.context.copy_(advanced)

    def give(self, noise: Tensor) -> None:
        """Take the core's noise for the next window."""
        self.noise.copy_(noise)

    def capture(self) -> None:
        """Make each window one CUDA graph: one that draws its noise, and one that is given it."""
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self.window(draw=True)
        torch.cuda.synchronize()
        self.graphs[True] = capture(lambda: self.window(draw=True))
        self.graphs[False] = capture(lambda: self.window(draw=False), self.graphs[True].pool())

    def __call__(self, contexts: np.ndarray, windows: int, noise: np.ndarray | None) -> np.ndarray:
        self.context.copy_(torch.from_numpy(contexts)).sub_(self.mean).div_(self.std)
        output = self.frames.new_empty(len(contexts), windows, *self.frames.shape[1:])
        for index in range(windows):
            if noise is not None:
                self.give(torch.from_numpy(noise[index]))
            if self.graphs:
                self.graphs[noise is None].replay()
            else:
                self.window(draw=noise is None)
            output[:, index] = self.frames
        if output.is_cuda:
            output = torch.empty(output.shape, pin_memory=True).copy_(output)
        return output.flatten(1, 2).numpy()
