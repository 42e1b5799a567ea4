"""dit.onnx on ONNX Runtime: the CPU provider, and the CUDA provider with I/O binding."""

import json
import math
import os
from typing import Any

import numpy as np

from runtime import _core
from runtime.backends import graph
from runtime.backends.cpu import CpuBackend, Encoder, Feed, RowRunner
from runtime.engine.spec import Spec
from runtime.errors import DeviceError

# ONNX Runtime reports usage to its makers unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime as ort

CUDA = "CUDAExecutionProvider"


def open_session(model: bytes, options: ort.SessionOptions, provider: Any) -> ort.InferenceSession:
    options.log_severity_level = 4  # failures reach the caller as exceptions
    return ort.InferenceSession(model, options, [provider], enable_fallback=False)


def row_bytes(file: _core.EngineFile) -> int:
    """Another's graph does not say what a row needs: allow for a few hundred copies of x."""
    guess = 1024 * math.prod(graph.shapes(Spec.of(file), 1)["x"])
    return int(json.loads(file.metadata).get("row_bytes", guess)) + graph.cache_bytes(file.cache)


class OnnxRuntimeCpu(CpuBackend):
    name = "ONNX Runtime fp32"

    def __init__(self, file: _core.EngineFile, device: _core.Device, threads: int) -> None:
        super().__init__(file, device, threads)
        self.row_bytes = row_bytes(file)
        self.sessions: dict[bool, tuple[int, ort.InferenceSession]] = {}  # each pass's latest

    def encoders(self, count: int, threads_each: int) -> list[Encoder]:
        session, names = self._session(True, count, threads_each), list(self.cache)

        def encode(context: np.ndarray, cache: Feed) -> None:
            cache.clear()  # so that the session can use that memory again
            cache.update(zip(names, session.run(names, {"context": context}), strict=True))

        return [encode] * count

    def runners(
        self, count: int, threads_each: int, levels: list[float], frames: int
    ) -> list[RowRunner]:
        session = self._session(False, count, threads_each)

        def run(feed: Feed, v: np.ndarray) -> None:
            v[:] = session.run([graph.OUTPUT], feed)[0].reshape(v.shape)

        return [run] * count

    def _session(self, encode: bool, count: int, threads_each: int) -> ort.InferenceSession:
        # A session's pool serves all who call it, and each caller works too.
        threads = count * (threads_each - 1) + 1
        held, session = self.sessions.get(encode, (0, None))
        if held != threads:
            options = ort.SessionOptions()
            # A stated number of threads also turns off pinning, which fails under Slurm.
            options.intra_op_num_threads = threads
            # Planning a compact model's memory gains no time, and takes half as much again.
            options.enable_mem_pattern = not self.spec.central
            options.add_session_config_entry("session.set_denormal_as_zero", "1")
            options.add_session_config_entry("session.force_spinning_stop", "1")
            for axis in ("rows", "trajectories"):
                options.add_free_dimension_override_by_name(axis, 1)
            model = self.file.encode_pass() if encode else self.file.denoise_pass()
            session = open_session(model, options, "CPUExecutionProvider")
            self.sessions[encode] = threads, session
        return session


class OnnxRuntimeCuda:
    name = "ONNX Runtime CUDA fp32"
    capturable = False  # the provider allocates and synchronises as it runs

    def __init__(self, file: _core.EngineFile, device: _core.Device) -> None:
        if CUDA not in ort.get_available_providers():
            raise DeviceError(
                "this ONNX Runtime has no CUDA provider. Export the faster dit.kernels, or run:\n"
                "pip uninstall -y onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'"
            )
        ort.preload_dlls()
        self.file, self.device, self.spec = file, device, Spec.of(file)
        self.row_bytes, self.cache = row_bytes(file), file.cache
        self.causal = bool(self.cache)

    def bind(self, io: _core.Binding) -> "CudaDenoiser":
        return CudaDenoiser(self, io)


class CudaDenoiser:
    def __init__(self, backend: OnnxRuntimeCuda, io: _core.Binding) -> None:
        self.backend, self.io = backend, io
        self.cache = {
            name: backend.device.allocate(4 * math.prod(shape) * (io.max_rows // io.samples))
            for name, shape in backend.cache.items()
        }
        self.addresses = {name: getattr(io, name) for name in (*graph.INPUTS, graph.OUTPUT)}
        self.addresses |= {name: memory.address for name, memory in self.cache.items()}
        self.encode = self._open(backend.file.encode_pass()) if backend.causal else None
        self.denoise = self._open(backend.file.denoise_pass())

    def prepare(self, rows: int) -> None:
        if self.encode:
            self._run(self.encode, rows, None)

    def velocity(self, rows: int, frames: int | None = None) -> None:
        self._run(self.denoise, rows, frames)

    def _open(self, model: bytes) -> ort.InferenceSession:
        settings = {
            "device_id": str(self.backend.device.ordinal),
            "user_compute_stream": str(self.io.stream),
            "use_tf32": "0",
        }
        with graph.as_engine_error(self.backend.file, self.backend.name):
            session = open_session(model, ort.SessionOptions(), (CUDA, settings))
        # ONNX Runtime only warns, and takes the CPU, when the provider's libraries do not load.
        if CUDA not in session.get_providers():
            raise DeviceError(
                "ONNX Runtime's CUDA provider did not load; install its libraries with "
                "pip install 'onnxruntime-gpu[cuda,cudnn]'"
            )
        return session

    def _run(self, session: ort.InferenceSession, rows: int, frames: int | None) -> None:
        backend = self.backend
        contexts = rows // self.io.samples if backend.causal else rows
        shapes = graph.shapes(backend.spec, rows, frames, contexts)
        shapes |= {name: (contexts, *shape) for name, shape in backend.cache.items()}
        if session is self.encode:
            inputs, outputs = ["context"], list(self.cache)
        else:
            inputs, outputs = ["x", "level", *(self.cache or ["context"])], [graph.OUTPUT]
        # Binding copies an input that a CPU node reads, so it is done anew for every step.
        binding, place = session.io_binding(), ("cuda", backend.device.ordinal, np.float32)
        with graph.as_engine_error(backend.file, backend.name):
            for bind, names in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
                for name in names:
                    bind(name, *place, list(shapes[name]), self.addresses[name])
            session.run_with_iobinding(binding)
