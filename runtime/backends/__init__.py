"""Denoisers written in Python, over libraries whose wheels have no C++ headers.

On a GPU the core calls a capturable one once with each number of rows to warm it up, then under
stream capture, and from then on only replays the graph. The device is current during every call.

The binding's `context` is (row, C, channel, x, y), and `x` and `v` are (row, F, channel, x, y). A
row is one sample, or a central forecast, which is a sample with no noise. `io.samples` counts both,
so row r belongs to trajectory r // io.samples.

The back end of a causal engine may set `causal = True`. Then `context` has one entry for each
trajectory, and the call is `velocity(rows, frames)`, with `x` and `v` dense (row, frames, channel,
x, y). The warm-up is for each pair of the two. `horizons` is the host address of each trajectory's
own number of frames, as int32: a denoiser that is not captured may skip the frames past it.
"""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Protocol

from runtime import _core, extras
from runtime.engine.spec import Spec
from runtime.errors import DeviceError, EngineError, InputError


class Denoiser(Protocol):
    def prepare(self, rows: int) -> None:
        """Called once a window, when the context has changed."""

    @property
    def velocity(self) -> Callable[..., None]:
        """Writes v for the first `rows` rows of the binding, in its stream's order."""


class Backend(Protocol):
    name: str
    capturable: bool
    row_bytes: int  # the device memory that it needs for each row

    def bind(self, io: _core.Binding) -> Denoiser: ...


Loader = Callable[[_core.EngineFile, _core.Device], Backend]


def default_threads() -> int:
    """The cores that this process may run on, which a scheduler may have narrowed."""
    return len(os.sched_getaffinity(0))


def _load_onnxruntime(file: _core.EngineFile, device: _core.Device, threads: int) -> Backend:
    from runtime.backends.onnxruntime import OnnxRuntimeCpu, OnnxRuntimeCuda

    return OnnxRuntimeCuda(file, device) if device.is_gpu else OnnxRuntimeCpu(file, device, threads)


def _has_openvino() -> bool:
    return all(map(find_spec, ("openvino", "onnx")))


def _load_openvino(file: _core.EngineFile, device: _core.Device, threads: int) -> Backend:
    if device.is_gpu:
        raise DeviceError("OpenVINO runs on the CPU only; use the onnxruntime back end")
    if not _has_openvino():
        raise EngineError(f"OpenVINO is not installed; {extras.install_command('openvino')}")
    from runtime.backends.openvino import OpenVino

    return OpenVino(file, device, threads)


# What --backend lists. Each is named after its module here, which is imported only when chosen.
ONNX_BACKENDS = {"onnxruntime": _load_onnxruntime, "openvino": _load_openvino}


def load(
    file: _core.EngineFile, device: _core.Device, choice: str | Loader | None, threads: int
) -> Backend | None:
    """The back end for an engine, or None for dit.kernels, which the core runs itself."""
    if callable(choice):
        return choice(file, device)
    if choice is not None and (file.kind != "onnx" or choice not in ONNX_BACKENDS):
        raise InputError(
            f"a back end can be chosen only for dit.onnx, and is {' or '.join(ONNX_BACKENDS)}; "
            f"this is {choice!r}, for dit.{file.kind}"
        )
    if file.kind == "kernels":
        return None
    if file.kind == "plan":
        if not device.is_gpu:
            raise DeviceError("dit.plan runs on a GPU only; export dit.onnx for the CPU")
        from runtime.backends.tensorrt import TensorRT

        return TensorRT(file, device)

    # A compact model runs faster on ONNX Runtime, which also starts sooner.
    prefers_openvino = _has_openvino() and not device.is_gpu and not Spec.of(file).central
    name = choice or ("openvino" if prefers_openvino else "onnxruntime")
    return ONNX_BACKENDS[name](file, device, threads)
