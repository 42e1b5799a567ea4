"""Muon for a model's matrices, and AdamW for the rest."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from training.presets import Recipe

MOMENTUM = 0.95
# Five rounds of this odd polynomial bring every singular value close to 1.
NEWTON_SCHULZ, ROUNDS = (3.4445, -4.775, 2.0315), 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """(matrix, row, column), with each matrix's singular values made about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """The update of `torch.optim.Muon`, scaled to match AdamW's, made to suit small models.

    Matrices of one shape share their launches. The rate may be a tensor on the device. bf16 is
    used only if asked for, since it is ten times slower than float32 on a CPU that lacks it.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, decay: float, bf16: bool) -> None:
        super().__init__(weights, {"lr": lr})
        self.decay, self.dtype = decay, torch.bfloat16 if bf16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,), by_shape = self.param_groups, defaultdict(list)
        for weight in group["params"]:
            by_shape[weight.shape].append(weight)
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        for shape, weights in by_shape.items():
            gradients = [weight.grad for weight in weights]
            momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            ahead = torch.stack(torch._foreach_lerp(gradients, momenta, MOMENTUM)).flatten(2)
            update = orthogonalise(ahead.to(self.dtype)).float().reshape(-1, *shape)
            size = 0.2 * math.sqrt(max(ahead.shape[1:]))
            change = (self.decay * torch.stack(weights)).add_(update, alpha=size) * group["lr"]
            torch._foreach_sub_(weights, change.unbind())


def make_optimizers(
    matrices: list[Tensor], rest: list[Tensor], recipe: Recipe, bf16: bool
) -> list[torch.optim.Optimizer]:
    adam = torch.optim.AdamW(rest, recipe.adam_rate, betas=(0.9, 0.95), weight_decay=0, fused=True)
    return [Muon(matrices, recipe.muon_rate, recipe.weight_decay, bf16), adam]


def take_step(optimizers: list[torch.optim.Optimizer], rate: float | Tensor) -> None:
    """`rate` multiplies each optimiser's own."""
    # A fused AdamW can always be captured, but must be told so, and warns if it then is not.
    captured = (
        isinstance(rate, Tensor) and rate.is_cuda and torch.cuda.is_current_stream_capturing()
    )
    for optimizer in optimizers:
        optimizer.param_groups[0] |= {"lr": rate * optimizer.defaults["lr"], "capturable": captured}
        optimizer.step()
        optimizer.zero_grad()
