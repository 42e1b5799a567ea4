"""Runs the ONNX graph on the CPU, one row to a call.

A row's bits then cannot depend on the batch, its activations stay in cache, and rows share out
among threads with no waiting inside the network.
"""

import ctypes
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from runtime import _core
from runtime.backends import graph
from runtime.engine.spec import Spec

# Tensors by their names in the graph. Those of the cache are in the library's own form.
Feed = dict[str, Any]
# One thread at a time calls either. This takes one row's inputs, and writes its v.
RowRunner = Callable[[Feed, np.ndarray], None]
# This takes one trajectory's context, and fills its cache, which is empty the first time.
Encoder = Callable[[np.ndarray, Feed], None]


def view(address: int, shape: tuple[int, ...], element: Any = ctypes.c_float) -> np.ndarray:
    return np.ctypeslib.as_array((element * math.prod(shape)).from_address(address)).reshape(shape)


class CpuBackend:
    name: str
    capturable = False

    def __init__(self, file: _core.EngineFile, device: _core.Device, threads: int) -> None:
        self.file, self.device, self.threads = file, device, threads
        self.spec, self.cache = Spec.of(file), file.cache
        self.causal = bool(self.cache)
        self.row_bytes = graph.cache_bytes(self.cache)

    def encoders(self, count: int, threads_each: int) -> list[Encoder]:
        """Encoders that can work side by side."""
        raise NotImplementedError

    def runners(
        self, count: int, threads_each: int, levels: list[float], frames: int
    ) -> list[RowRunner]:
        """Runners that can work side by side, on so many frames, in DDIM steps at these levels."""
        raise NotImplementedError

    def bind(self, io: _core.Binding) -> "CpuDenoiser":
        return CpuDenoiser(self, io)


class CpuDenoiser:
    def __init__(self, backend: CpuBackend, io: _core.Binding) -> None:
        self.backend, self.io, spec = backend, io, backend.spec
        self.samples = io.samples if backend.causal else 1  # rows for each context
        count = io.max_rows // self.samples
        self.context = view(io.context, (count, 1, spec.context, *spec.frame_shape))
        self.x, self.v = (
            view(address, (io.max_rows * spec.future, *spec.frame_shape))
            for address in (io.x, io.v)
        )
        self.level = view(io.level, (1,))
        # Two at least, so that the probe's one row compiles what a trajectory's two will use.
        self.workers = min(backend.threads, max(io.max_rows, 2))
        self.pool = ThreadPoolExecutor(self.workers)
        self.runners: dict[int, list[RowRunner]] = {}  # by their number of frames
        self.pasts: list[Feed]
        if backend.causal:
            self.horizons = view(io.horizons, (count,), ctypes.c_int32)
            self.pasts = [{} for _ in range(count)]
            # A lone trajectory's context gets every thread.
            workers = min(backend.threads, count)
            with graph.as_engine_error(backend.file, backend.name):
                self.encoders = backend.encoders(workers, backend.threads // workers)
        else:
            self.horizons = np.full(count, spec.future)
            self.pasts = [{"context": context} for context in self.context]

    def prepare(self, rows: int) -> None:
        def encode(worker: int, trajectory: int) -> None:
            self.encoders[worker](self.context[trajectory], self.pasts[trajectory])

        if self.backend.causal:
            count = rows // self.samples
            self._run_in_parallel(encode, range(count), min(len(self.encoders), count))

    def velocity(self, rows: int, frames: int | None = None) -> None:
        """Each row runs on its own number of frames, whatever its neighbours'."""
        backend, stride = self.backend, frames or self.backend.spec.future
        horizons = self.horizons.repeat(self.samples)[:rows].tolist()
        for n in set(horizons) - self.runners.keys():
            with graph.as_engine_error(backend.file, backend.name):
                threads_each = backend.threads // self.workers
                self.runners[n] = backend.runners(self.workers, threads_each, self.io.levels, n)

        def run(worker: int, row: int) -> None:
            own = slice(row * stride, row * stride + horizons[row])
            feed = self.pasts[row // self.samples] | {"x": self.x[None, own], "level": self.level}
            self.runners[horizons[row]][worker](feed, self.v[None, own])

        longest_first = sorted(range(rows), key=horizons.__getitem__, reverse=True)
        self._run_in_parallel(run, longest_first, min(self.workers, rows))

    def _run_in_parallel(
        self, task: Callable[[int, int], None], items: Iterable[int], workers: int
    ) -> None:
        queue = iter(items)

        def work(worker: int) -> None:
            with self.backend.device, graph.as_engine_error(self.backend.file, self.backend.name):
                for item in queue:
                    task(worker, item)

        helpers = [self.pool.submit(work, worker) for worker in range(1, workers)]
        try:
            work(0)
        finally:
            wait(helpers)  # they write to the core's buffers
        for helper in helpers:
            helper.result()
