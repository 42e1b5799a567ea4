"""Plain OpenVINO as a rival, driven by a NumPy loop."""

import functools
import itertools
from pathlib import Path

import numpy as np

from benchmarks.common import timing
from benchmarks.harness.job import SAMPLES, Job, Started
from benchmarks.rivals import window
from runtime.backends.openvino import ov

GRAPHS = {"convert_model": ".xml", "torch.onnx.export": ".onnx"}
HINTS = ("LATENCY", "THROUGHPUT")


class CompiledGraph:
    """For latency a request takes one trajectory. For throughput it takes one row."""

    def __init__(self, job: Job, source: str, hint: str) -> None:
        core, spec = ov.Core(), job.spec()
        model = core.read_model(Path(job.file).with_suffix(GRAPHS[source]))
        self.rows = SAMPLES if hint == "LATENCY" else 1
        frames = [[self.rows, n, *spec.frame_shape] for n in (spec.context, spec.future)]
        model.reshape(dict(enumerate(map(ov.PartialShape, [*frames, [1]]))))
        settings = {"PERFORMANCE_HINT": hint, "INFERENCE_NUM_THREADS": job.threads}
        if hint == "THROUGHPUT":
            settings["PERFORMANCE_HINT_NUM_REQUESTS"] = job.rows
        compiled = core.compile_model(model, "CPU", settings)
        bf16 = compiled.get_property("INFERENCE_PRECISION_HINT") == ov.Type.bf16
        self.precision = "bf16" if bf16 else "fp32"
        self.queue = ov.AsyncInferQueue(compiled)
        self.queue.set_callback(lambda request, v: np.copyto(v, request.get_output_tensor().data))

    def __call__(self, context: np.ndarray, x: np.ndarray, level: float) -> np.ndarray:
        v, levels = np.empty_like(x), np.array([level], np.float32)
        for first in range(0, len(x), self.rows):
            rows = slice(first, first + self.rows)
            self.queue.start_async([context[rows], x[rows], levels], v[rows], share_inputs=True)
        self.queue.wait_all()
        return v


def start(job: Job) -> Started:
    spec, rng = job.spec(), np.random.default_rng(0)
    mean, std = window.normalisation(spec)

    def draw(rows: int, frames: int) -> np.ndarray:
        return rng.standard_normal((rows, frames, *spec.frame_shape), np.float32)

    def seconds(choice: tuple[str, str]) -> float:
        rows = min(job.rows, 2 * job.threads)
        inputs = draw(rows, spec.context), draw(rows, spec.future), 0.5
        return timing.typical(functools.partial(CompiledGraph(job, *choice), *inputs))

    source, hint = min(itertools.product(GRAPHS, HINTS), key=seconds)
    network = CompiledGraph(job, source, hint)

    def rollout(contexts: np.ndarray, windows: int, noise: np.ndarray | None) -> np.ndarray:
        context, frames = (contexts - mean) / std, []
        for index in range(windows):
            x = draw(job.rows, spec.future) if noise is None else noise[index]
            repeated = context.repeat(SAMPLES, axis=0)
            for level in window.LEVELS:
                x = window.A * x + window.B * network(repeated, x, level)
            first, _, _, context = window.conclude(np, context, x, spec.change_scale)
            frames.append(first * std + mean)
        return np.concatenate(frames, axis=1)

    return Started(rollout, network.precision, f"{source}, {hint.lower()} hint")
