"""Who takes part. To add a contender, add a line to `CONTENDERS`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from benchmarks.harness.job import CHECKPOINT, Job, Started

CPU, GPU, BOTH = ("cpu",), ("cuda",), ("cpu", "cuda")
PLAIN_ONNX, PLAIN_OPENVINO = "plain-fp16.onnx", "plain-fp32.xml"


@dataclass(frozen=True)
class Contender:
    name: str
    devices: tuple[str, ...]
    file: str  # what it runs. Ours run a dit.* engine
    # "folder.module.function" in benchmarks/, and its arguments after the job. It is imported
    # only in the contender's process, so that no other is charged for its libraries.
    starter: str = "harness.ours.start"
    arguments: tuple[Any, ...] = ()
    needs: str | None = None  # a library that `is_installed` knows
    command: tuple[str, ...] = ()  # a program that times itself, in place of the starter

    @property
    def ours(self) -> bool:
        return self.file.startswith("dit.") and not self.command

    def load(self) -> Callable[[Job], Started]:
        module, name = self.starter.rsplit(".", 1)
        function = getattr(importlib.import_module(f"benchmarks.{module}"), name)
        return lambda job: function(job, *self.arguments)


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender("dit.kernels", GPU, "dit.kernels", needs="triton"),
        Contender("dit.plan", GPU, "dit.plan", needs="tensorrt"),
        Contender("dit.onnx-openvino", CPU, "dit.onnx", arguments=("openvino",), needs="openvino"),
        Contender("dit.onnx-onnxruntime", CPU, "dit.onnx", arguments=("onnxruntime",)),
        Contender("dit.onnx-cuda", GPU, "dit.onnx", needs="onnxruntime-gpu"),
        Contender("eager", BOTH, CHECKPOINT, "rivals.torch_rivals.eager"),
        Contender("compile-fp16", GPU, CHECKPOINT, "rivals.torch_rivals.compiled_gpu"),
        Contender("compile-fp32", CPU, CHECKPOINT, "rivals.torch_rivals.compiled_cpu", ("fp32",)),
        Contender("compile-bf16", CPU, CHECKPOINT, "rivals.torch_rivals.compiled_cpu", ("bf16",)),
        Contender("tensorrt", GPU, PLAIN_ONNX, "rivals.gpu_rivals.tensorrt", needs="tensorrt"),
        Contender(
            "onnxruntime-cuda",
            GPU,
            PLAIN_ONNX,
            "rivals.gpu_rivals.onnxruntime",
            needs="onnxruntime-gpu",
        ),
        Contender("openvino", CPU, PLAIN_OPENVINO, "rivals.openvino_rival.start", needs="openvino"),
    )
}


def is_installed(library: str | None) -> bool:
    if library == "tensorrt":
        from runtime.backends import tensorrt

        return any(map(tensorrt.installed, tensorrt.TITLES))
    if library == "onnxruntime-gpu":
        from runtime.backends.onnxruntime import CUDA, ort

        return CUDA in ort.get_available_providers()
    return library is None or find_spec(library) is not None
