"""Checking and timing a plan, as far as this machine can."""

import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from export import parity
from export.plan.builder import cache_of, plain_graph
from runtime import Engine
from runtime.backends import default_threads
from runtime.backends.tensorrt import CACHE, PAST
from training.checkpoint import Checkpoint
from training.model import DiT

WARM_WINDOWS, TIMED_WINDOWS = 5, 20


def try_plan(source: str, plan: str, rows: int) -> tuple[str, float]:
    """Run in a child process. Return the plan's parity, and its seconds for a window of `rows`."""
    checkpoint, engine = Checkpoint.load(Path(source)), Engine(plan, device="cuda:0")
    match = _check(checkpoint.model, engine.denoise, min(2, rows // 2))
    spec = checkpoint.spec
    noise = np.random.default_rng(0).standard_normal((spec.context, *spec.frame_shape), np.float32)
    mean, std = (np.array(values, np.float32)[:, None, None] for values in (spec.mean, spec.std))
    context = mean + std * noise
    ends = []
    for _ in range(WARM_WINDOWS + TIMED_WINDOWS):
        # Each window starts afresh: a free rollout from noise could diverge with a sound plan.
        list(engine.windows(context, spec.future, step=spec.future, samples=rows))
        ends.append(time.perf_counter())
    return str(match), statistics.median(b - a for a, b in pairwise(ends[WARM_WINDOWS - 1 :]))


def open_session(graph: onnx.ModelProto) -> Any:
    """The graph as it is written, on ONNX Runtime's CPU provider."""
    from runtime.backends.onnxruntime import ort  # not needed where the plan itself can run

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = default_threads()  # a stated number turns off pinning
    options.log_severity_level = 4
    # Its rewrites take it that no tensor is empty.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])


def check_graph(model: DiT) -> parity.Parity:
    """Check the graph that TensorRT is given, on the CPU. It says nothing of TensorRT's kernels."""
    graph = plain_graph(model)
    session = open_session(graph)
    empty = {name: np.empty((0, *shape), np.float16) for name, shape in cache_of(graph).items()}

    def run(outputs: list[str], cache: dict[str, np.ndarray], **feed: np.ndarray) -> Any:
        return session.run(outputs, feed | {PAST + name: cache[name] for name in cache})

    def denoise(context: np.ndarray, x: np.ndarray, level: float) -> np.ndarray:
        levels, cache = np.array([level], np.float32), {}
        if empty:
            names = [CACHE + name for name in empty]
            made = run(names, empty, context=context, x=x[:0, :1], level=levels)
            cache, context = dict(zip(empty, made, strict=True)), context[:0]
        return run(["v"], cache, context=context, x=x, level=levels)[0]

    return _check(model, denoise, 2)


def _check(model: DiT, denoise: parity.Denoise, trajectories: int) -> parity.Parity:
    """A causal model's v is put together from two samples' rows, and from two lengths of x."""

    def in_parts(context: np.ndarray, x: np.ndarray, level: float) -> np.ndarray:
        pairs = x.repeat(2, axis=0)
        first = denoise(context, pairs[:, :1], level)[::2]
        return np.concatenate([first, denoise(context, pairs, level)[1::2, 1:]], axis=1)

    causal = model.config.mask == "causal"
    return parity.check(model, in_parts if causal else denoise, half=True, rows=trajectories)
