"""The core with no network in it: to time the rest of a window, and to read the core's noise."""

import ctypes
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from benchmarks.harness import ours
from runtime import Engine, Spec, _core
from runtime.backends.cpu import view
from runtime.engine.spec import KEY


def write_bare_engine(path: Path, spec: Spec, **extra: Any) -> Path:
    """An engine file with metadata and no graph."""
    model = ModelProto(ir_version=9)
    helper.set_model_props(model, {KEY: spec.to_json(**extra)})
    path.write_bytes(model.SerializeToString())
    return path


def open_engine(
    folder: Path,
    spec: Spec,
    device: str,
    threads: int = 1,
    watch: Callable[[_core.Binding, int], None] = lambda io, rows: None,
) -> Engine:
    """An engine whose v is zero. `watch` is called in place of the network."""
    shape = spec.grid, spec.channels, spec.context, spec.future
    bare = Spec(*shape, spec.mean, spec.std, causal=spec.causal, change_scale=spec.change_scale)
    bare = dataclasses.replace(bare, central=spec.central, noise_values=spec.noise_values)
    path = write_bare_engine(folder / "no-network.onnx", bare)

    def bind(io: _core.Binding) -> SimpleNamespace:
        size = io.max_rows * spec.future * math.prod(spec.frame_shape)
        if device == "cpu":
            view(io.v, (size,))[:] = 0
        else:
            arguments = map(ctypes.c_uint64, (io.v, 0, size, io.stream))
            if status := ctypes.CDLL("libcuda.so.1").cuMemsetD32Async(*arguments):
                raise OSError(f"cuMemsetD32Async failed with status {status}")
        return SimpleNamespace(prepare=lambda rows: None, velocity=lambda rows, *_: watch(io, rows))

    backend: Any = SimpleNamespace(name="none", capturable=device != "cpu", row_bytes=0, bind=bind)
    backend.causal = spec.causal
    return Engine(path, device, backend=lambda file, device: backend, threads=threads)


def core_noise(folder: Path, spec: Spec, trajectories: int, windows: int) -> np.ndarray:
    """(window, row, F, channel, x, y): what every engine of ours draws with the default seed."""
    drawn = []

    def keep(io: _core.Binding, rows: int) -> None:
        drawn.append(view(io.x, (rows, spec.future, *spec.frame_shape)).copy())

    contexts = np.zeros((trajectories, spec.context, *spec.frame_shape), np.float32)
    engine = open_engine(folder, spec, "cpu", watch=keep)
    ours.roll_out(engine, contexts, windows, ddim_steps=1, batch=trajectories)
    return np.stack(drawn)
