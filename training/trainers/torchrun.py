"""This process's place among those that `torchrun` started. On its own it is rank 0 of 1."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from runtime.errors import DeviceError


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    def share(self, numbers: range) -> range:
        return numbers[self.rank :: self.count]

    def total(self, *values: float) -> list[float]:
        """Each value summed over the ranks."""
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor)
        return tensor.tolist()

    def average(self, tensors: list[Any]) -> None:
        """Replace each tensor by its mean over the ranks."""
        if self.count == 1:
            return
        joined = torch.cat([tensor.flatten() for tensor in tensors]) / self.count
        dist.all_reduce(joined)
        for tensor, mean in zip(tensors, joined.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(mean.view_as(tensor))


def choose_device(name: str | None) -> torch.device:
    """By default, and for a bare "cuda", each rank of a machine takes its own GPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    elif name != "cpu" and os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
        raise DeviceError(f"the ranks cannot share {name}; leave out --device")
    seen = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in seen:
        raise DeviceError(f"PyTorch sees no device {name!r}; use {' or '.join(seen)}")
    return torch.device(name)


@contextmanager
def join(device: torch.device) -> Iterator[Ranks]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_torchelastic_launched():
        yield Ranks(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(device, dist.get_rank(), dist.get_world_size())
    finally:
        gc.collect()  # a model that outlives the group keeps its threads, which abort at exit
        dist.destroy_process_group()
