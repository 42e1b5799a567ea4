"""Plain TensorRT and ONNX Runtime's CUDA provider as rivals, driven by an eager PyTorch loop."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness.job import CHECKPOINT, Job, Started
from benchmarks.rivals import torch_loop, window
from export.plan.builder import row_limit
from runtime.backends import graph
from runtime.backends import tensorrt as libraries
from runtime.errors import DeviceError, EngineError
from training.checkpoint import Checkpoint


def chunk_rows(job: Job) -> int:
    """All the rows, unless the attention scores would pass 2³¹ elements."""
    config = Checkpoint.load(Path(job.folder, CHECKPOINT)).model.config
    return window.largest_divisor(job.rows, row_limit(config, plugin=False))


def own_stream() -> int:
    """Move PyTorch off the default stream, on which both libraries would synchronise."""
    stream = torch.cuda.Stream()
    torch.cuda.set_stream(stream)
    return stream.cuda_stream


def started(job: Job, network: torch_loop.Network, rows: int, title: str) -> Started:
    update = torch_loop.update_with(network, job.device)
    loop = torch_loop.TorchLoop(job.spec(), job.trajectories, job.device, update, rows)
    return Started(loop, "fp16", f"{title}, torch.onnx.export, {rows} rows a call")


def onnxruntime(job: Job) -> Started:
    from runtime.backends.onnxruntime import CUDA, ort

    rows, options, run_options = chunk_rows(job), ort.SessionOptions(), ort.RunOptions()
    options.add_free_dimension_override_by_name("rows", rows)
    provider: Any = "CPUExecutionProvider"
    if job.on_gpu:
        provider = (CUDA, {"user_compute_stream": str(own_stream())})
        run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    session = ort.InferenceSession(job.file, options, [provider])
    if job.on_gpu and CUDA not in session.get_providers():
        raise DeviceError("ONNX Runtime's CUDA provider did not load")
    binding = session.io_binding()

    def network(context: Tensor, x: Tensor, level: Tensor) -> Tensor:
        v = torch.empty_like(x)
        for name, array in zip((*graph.INPUTS, graph.OUTPUT), (context, x, level, v), strict=True):
            bind = binding.bind_output if name == graph.OUTPUT else binding.bind_input
            bind(name, job.device, 0, np.float32, list(array.shape), array.data_ptr())
        session.run_with_iobinding(binding, run_options)
        return v

    return started(job, network, rows, f"ONNX Runtime {ort.__version__}")


def build_plan(library: libraries.Library, job: Job, rows: int) -> bytes:
    """With the builder's defaults, and for this one number of rows."""
    trt, builder = library.trt, library.create("Builder")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, shape in graph.input_shapes(job.spec(), rows).items():
        if name != "level":
            profile.set_shape(name, shape, shape, shape)
    config.add_optimization_profile(profile)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse(Path(job.file).read_bytes()):
        raise EngineError(f"{library.title} could not parse the graph: {parser.get_error(0)}")
    return bytes(library.check(builder.build_serialized_network(network, config), "build a plan"))


def tensorrt(job: Job) -> Started:
    name = libraries.FULL if libraries.installed(libraries.FULL) else libraries.RTX
    library, rows, stream = libraries.open_library(name), chunk_rows(job), own_stream()
    check, runtime = library.check, library.create("Runtime")
    engine = check(runtime.deserialize_cuda_engine(build_plan(library, job, rows)), "load the plan")
    execution = check(engine.create_execution_context(), "create an execution context")
    for tensor, shape in graph.input_shapes(job.spec(), rows).items():
        check(execution.set_input_shape(tensor, shape), f"set the shape of {tensor}")

    # `owners` must outlive the execution context.
    def network(
        context: Tensor, x: Tensor, level: Tensor, owners: Any = (runtime, engine)
    ) -> Tensor:
        v = torch.empty_like(x)
        for name, array in zip((*graph.INPUTS, graph.OUTPUT), (context, x, level, v), strict=True):
            execution.set_tensor_address(name, array.data_ptr())
        check(execution.execute_async_v3(stream), "run the network")
        return v

    return started(job, network, rows, f"{library.title} {library.version}")
