"""The compact model in PyTorch: the trunk for each trajectory, and the tail for each sample."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness.job import SAMPLES
from benchmarks.rivals import torch_loop
from runtime import Spec
from training.networks import lattice
from training.networks.compact import CompactBlock, CompactDiT
from training.networks.dit import LOGIT_SCALE, rotate


class CompactLoop(torch_loop.TorchLoop):
    """`optimise` gets the whole window as one function, so that a compiler can fuse across it."""

    def __init__(
        self,
        spec: Spec,
        trajectories: int,
        device: str,
        model: CompactDiT,
        optimise: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function,
    ) -> None:
        super().__init__(spec, trajectories, device, lambda context, x, step: x)
        self.model, config = model, model.config
        self.noise = self.context.new_zeros(trajectories, SAMPLES, config.noise, *config.patches)
        self.advance = optimise(self._advance)

    def _advance(self, context: Tensor, noise: Tensor) -> Tensor:
        central, gate = self.model.encode(context)
        gate = gate[:, None].expand(-1, SAMPLES, *gate.shape[1:]).flatten(0, 1)
        # The samples' spread is that of their deviations, so the samples need not be formed.
        deviations = self.model.deviation(
            gate, noise.flatten(0, 1).movedim(1, -1), context.shape[3:]
        )
        frames, uncertainty, _, advanced = torch_loop.conclude(
            context, deviations, self.mean, self.std, self.change_scale, central
        )
        self.frames.copy_(frames)
        context.copy_(advanced)
        return uncertainty

    @torch.no_grad()
    def window(self, draw: bool) -> None:
        if draw:
            self.noise.normal_()
        self.uncertainty = self.advance(self.context, self.noise)

    def give(self, noise: Tensor) -> None:
        rows = noise.flatten(1).unflatten(0, (len(self.noise), -1))
        self.noise.flatten(2).copy_(rows[:, :SAMPLES, : self.noise[0, 0].numel()])


def in_precision(model: CompactDiT, dtype: torch.dtype) -> CompactDiT:
    """For use within `fusable`. The gains and the rotary tables are buffers, and stay fp32."""
    model = copy.deepcopy(model).requires_grad_(False)
    for parameter in model.parameters():
        # With the inputs last, a convolution's weight is a matrix with no copy.
        layout = torch.channels_last if parameter.ndim == 4 else torch.contiguous_format
        parameter.data = parameter.data.to(dtype, memory_format=layout)
    return model


@contextmanager
def fusable() -> Iterator[None]:
    """The model in operations that Inductor fuses, with its stream in the weights' precision."""
    with (
        mock.patch.object(lattice, "convolve", _convolve),
        mock.patch.object(CompactBlock, "_attend", _attend),
        mock.patch.object(CompactDiT, "_add_places", _add_places),
    ):
        yield


_ADD_PLACES = CompactDiT._add_places


def _add_places(model: CompactDiT, h: Tensor, crop: None) -> Tensor:
    return _ADD_PLACES(model, h.to(model.edges.dtype), crop)


def _convolve(
    u: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Sequence[tuple[int, int]],
    periodic: Sequence[bool],
) -> Tensor:
    """As shifts and one product. A library's convolution would need a padded copy first."""
    side, taps = weight.shape[-1], []
    for offsets in itertools.product(range(side), repeat=len(periodic)):
        tap = u.to(weight.dtype)
        for dim, (offset, ends, wraps) in enumerate(
            zip(offsets, padding, periodic, strict=True), 1
        ):
            if wraps:
                tap = tap.roll(ends[0] - offset, dim)
            else:
                tap = lattice.pad_axis(tap, dim, *ends, wraps=False)
                tap = tap.narrow(dim, offset, tap.shape[dim] - side + 1)
        taps.append(tap)
    if weight.shape[1] == u.shape[-1]:
        return F.linear(torch.cat(taps, -1), weight.movedim(1, -1).flatten(1), bias)
    terms = [tap * factor for tap, factor in zip(taps, weight.flatten(1).T, strict=True)]
    return sum(terms[1:], terms[0])


def _attend(
    block: CompactBlock, qkv: Tensor, cos: Tensor, sin: Tensor, shift: int, periodic: Sequence[bool]
) -> Tensor:
    sizes, layout = qkv.shape[1:-1], (block.side, shift, periodic)
    windows = lattice.to_windows(qkv, *layout).unflatten(-1, (3, block.heads, -1))
    q, k, v = windows.flatten(0, 1).permute(2, 0, 3, 1, 4)
    filled = None
    if windows.shape[1] * windows.shape[2] > sizes.numel():
        slots = lattice.to_windows(qkv.new_ones(len(qkv), *sizes, 1), *layout)
        filled = (slots.flatten(0, 1).mT[:, None] - 1) * 1e4
    attended = F.scaled_dot_product_attention(
        rotate(q, cos, sin), rotate(k, cos, sin), v, filled, scale=LOGIT_SCALE
    )
    by_window = attended.transpose(1, 2).flatten(2).unflatten(0, (len(qkv), -1))
    return lattice.from_windows(by_window, *layout, sizes)
