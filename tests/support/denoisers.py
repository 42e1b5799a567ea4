"""Engines whose network is a Python function, to test the core on its own."""

import ctypes
import dataclasses
import functools
import math
from types import SimpleNamespace

import numpy as np

from runtime import Calibration, Engine, Spec
from runtime.backends import graph
from runtime.backends.cpu import view
from runtime.engine.spec import KEY
from runtime.engine.trust import HINDCAST_MEASURES

# A frame of 2·7·43 values is no multiple of 4, and gives the 512 lanes unequal shares.
SPEC = Spec((7, 43), ("a", "b"), context=2, future=5, mean=(0.5, -3.0), std=(0.25, 2.0))
CAUSAL = dataclasses.replace(SPEC, causal=True)


def lenient(*fields, channels=2, **named):
    """A calibration under which every hindcast passes."""
    return Calibration(
        *fields, **named, hindcast_limits=(1e30,) * len(HINDCAST_MEASURES) * channels
    )


def write_bare_engine(path, spec=SPEC, **extra):
    """An engine file with metadata and no graph."""
    from onnx import ModelProto, helper  # which would cost every toy process a second

    model = ModelProto(ir_version=9)
    helper.set_model_props(model, {KEY: spec.to_json(**extra)})
    path.write_bytes(model.SerializeToString())
    return path


def contexts(count, spec=SPEC, seed=0):
    shape = (count, spec.context, *spec.frame_shape)
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def toy_network(context, x, level):
    """Depends on every input, with a spread that is not monotone and differs among trajectories."""
    lead = np.arange(x.shape[1]).reshape(-1, 1, 1, 1)
    gain = 0.5 + 0.4 * np.sin(2 * lead + 3 * context[:, :1, :1, :1, :1])
    return gain * x * level - 0.3 * np.tanh(context[:, -1:] + 0.5 * context[:, :1] + 0.1 * lead)


def backend(velocity, capturable=False, row_bytes=0, causal=False):
    """A loader, from `velocity(file, io, rows)`, which also takes the frames if it is causal."""

    def load(file, device):
        def bind(io):
            return SimpleNamespace(
                prepare=lambda rows: None, velocity=functools.partial(velocity, file, io)
            )

        return SimpleNamespace(
            name="test", capturable=capturable, row_bytes=row_bytes, causal=causal, bind=bind
        )

    return load


def function_engine(path, network):
    """On the CPU, with v = network(context, x, level)."""

    def velocity(file, io, rows):
        context, x, level, v = (
            view(getattr(io, n), s) for n, s in graph.shapes(Spec.of(file), rows).items()
        )
        v[:] = network(context, x, level[0])

    return Engine(path, backend=backend(velocity))


def causal_engine(path, network):
    """Likewise, with a call for each trajectory on its own frames. The others' v is NaN."""

    def velocity(file, io, rows, frames):
        count = rows // io.samples
        shapes = graph.shapes(Spec.of(file), rows, frames, count)
        context, x, level, v = (view(getattr(io, name), shape) for name, shape in shapes.items())
        v[:] = np.nan
        for i, n in enumerate(view(io.horizons, (count,), ctypes.c_int32)):
            own = slice(i * io.samples, (i + 1) * io.samples), slice(n)
            v[own] = network(context[i : i + 1], x[own], level[0])

    return Engine(path, backend=backend(velocity, causal=True))


@functools.cache
def cuda():
    return ctypes.CDLL("libcuda.so.1")


def copy(to, source, nbytes, stream):
    """On a CUDA stream, or at once if there is none."""
    if not stream:
        ctypes.memmove(to, source, nbytes)
        return
    arguments = map(ctypes.c_uint64, (to, source, nbytes, stream))
    assert cuda().cuMemcpyAsync(*arguments) == 0


def copying_velocity(file, io, rows):
    """A network made of copies alone, which has the same bits on any device."""
    shapes = graph.shapes(Spec.of(file), 1)
    frame = 4 * math.prod(shapes["x"][2:])
    context_frames, future = shapes["context"][1], shapes["x"][1]
    copy(io.v, io.x, rows * future * frame, io.stream)
    for row in range(rows):
        v, context = io.v + row * future * frame, io.context + row * context_frames * frame
        copy(v + frame, context + (context_frames - 1) * frame, frame // 8 * 4, io.stream)
        copy(v + (future - 1) * frame, context, 16, io.stream)
        copy(v + 4, io.level, 4, io.stream)


def copying_engine(path, device, **options):
    return Engine(path, device, backend=backend(copying_velocity, device != "cpu"), **options)


def causal_copying_velocity(file, io, rows, frames):
    """Copies alone too. Each frame takes a little of its trajectory's context."""
    spec = Spec.of(file)
    frame = 4 * math.prod(spec.frame_shape)
    copy(io.v, io.x, rows * frames * frame, io.stream)
    for row in range(rows):
        context = io.context + row // io.samples * spec.context * frame
        for lead in range(frames):
            copy(io.v + (row * frames + lead) * frame, context + frame, 16 + 4 * lead, io.stream)


def causal_copying_engine(path, device, **options):
    loader = backend(causal_copying_velocity, device != "cpu", causal=True)
    return Engine(path, device, backend=loader, **options)


def stream(engine, states, frames, **settings):
    """All the pieces, in order."""
    pieces = []
    engine.stream(states, pieces.extend, frames, **settings)
    return pieces


def joined(pieces, count):
    """Pieces of the trajectories with ids 0 to count - 1, with the names and shapes of a result."""
    own = [[piece for piece in pieces if piece.id == row] for row in range(count)]
    names = ("frames", "uncertainty", "step", "trusted", "withheld", "gathered", "error_estimate")
    return SimpleNamespace(
        **{n: np.stack([np.concatenate([getattr(p, n) for p in ps]) for ps in own]) for n in names}
    )


def assert_same(one, other, rows=slice(None)):
    """Bit for bit, against some `rows` of the other result."""
    for name in ("frames", "uncertainty", "step", "trusted"):
        np.testing.assert_array_equal(getattr(one, name), getattr(other, name)[rows], name)
