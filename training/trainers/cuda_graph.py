"""Runs a training step as a CUDA graph. A small model is otherwise bound by Python and launches."""

from collections.abc import Callable

import torch

WARM_UP_CALLS = 3  # in which the libraries choose their kernels and the optimisers make their state


class Replayed:
    """Calls `work`, which must do the same to the same tensors each time, and read no value."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work, self.calls = work, 0
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self) -> None:
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.work()
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.calls == WARM_UP_CALLS + 1:
            with torch.cuda.graph(self.graph, stream=self.stream):  # which records and does not run
                self.work()
        self.graph.replay()
