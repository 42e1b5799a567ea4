"""Checking and timing a plan, as far as this machine can."""

import functools
import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from export import parity
from export.plan.builder import standard_graph
from runtime import Engine
from runtime.backends import default_threads
from training.checkpoint import Checkpoint
from training.networks.compact import Model

WARM_WINDOWS, TIMED_WINDOWS = 5, 20


def try_plan(source: str, plan: str, cached: bool, trajectories: int) -> tuple[str, float]:
    """Run in a child process. Return the plan's parity, and its seconds for a window."""
    checkpoint, engine = Checkpoint.load(Path(source)), Engine(plan, device="cuda:0")
    denoise = functools.partial(in_parts, engine.denoise) if cached else engine.denoise
    match = parity.check(checkpoint.model, denoise, half=True, rows=min(2, trajectories))
    spec = checkpoint.spec
    shape = (trajectories, spec.context, *spec.frame_shape)
    noise = np.random.default_rng(0).standard_normal(shape, np.float32)
    mean, std = (np.array(values, np.float32)[:, None, None] for values in (spec.mean, spec.std))
    context = mean + std * noise
    ends = []
    for _ in range(WARM_WINDOWS + TIMED_WINDOWS):
        # Each window starts afresh: a free rollout from noise could diverge with a sound plan.
        engine.rollout(context, spec.future, step=spec.future, samples=2)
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


def check_graph(model: Model) -> parity.Parity:
    """Check the plain plan's graph on the CPU. That says nothing of TensorRT's kernels."""
    session = open_session(standard_graph(model, cached=False))

    def denoise(context: np.ndarray, x: np.ndarray, level: float) -> np.ndarray:
        feed = {"context": context, "x": x, "level": np.array([level], np.float32)}
        return session.run(["v"], feed)[0]

    return parity.check(model, denoise, half=True)


def in_parts(
    denoise: parity.Denoise, context: np.ndarray, x: np.ndarray, level: float
) -> np.ndarray:
    """A causal model's v, put together from two samples' rows and from two lengths of x."""
    pairs = x.repeat(2, axis=0)
    first = denoise(context, pairs[:, :1], level)[::2]
    return np.concatenate([first, denoise(context, pairs, level)[1::2, 1:]], axis=1)
