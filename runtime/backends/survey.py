"""Which back ends work on this machine, and why the others do not."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

from runtime import _core, bundled, extras
from runtime.backends import tensorrt
from runtime.engine.controller import Engine
from runtime.errors import EngineError, RolloutError


@dataclass(frozen=True)
class Finding:
    name: str
    engine: str  # the kind of file that it runs
    works: bool
    detail: str  # what was found, or what is missing


def survey() -> list[Finding]:
    checks: list[tuple[str, str, Callable[[], str]]] = [
        ("ONNX Runtime CPU", "dit.onnx", _onnxruntime),
        ("OpenVINO", "dit.onnx", _openvino),
        ("ONNX Runtime CUDA", "dit.onnx", _onnxruntime_cuda),
        ("Triton kernels", "dit.kernels", _gpu),
        ("TensorRT", "dit.plan", lambda: _tensorrt(tensorrt.FULL)),
        ("TensorRT-RTX", "dit.plan", lambda: _tensorrt(tensorrt.RTX)),
    ]
    found = []
    for name, engine, check in checks:
        try:
            found.append(Finding(name, engine, True, check()))
        except (RolloutError, ImportError) as error:
            found.append(Finding(name, engine, False, " ".join(str(error).split())))
    return found


def _onnxruntime() -> str:
    return f"version {importlib.import_module('runtime.backends.onnxruntime').ort.__version__}"


def _openvino() -> str:
    try:
        module = importlib.import_module("runtime.backends.openvino")
    except ModuleNotFoundError as error:
        remedy = extras.install_command("openvino")
        raise EngineError(f"{error.name} is not installed; {remedy}") from error
    return f"version {module.ov.__version__.partition('-')[0]}"


def _gpu() -> str:
    device = _core.open_gpu(0)
    return f"{device.name}, {tensorrt.arch_of(device)}"


def _onnxruntime_cuda() -> str:
    """The provider is listed even when its libraries do not load, so a model is run."""
    gpu = _gpu()
    Engine(bundled.DEFAULT, "cuda:0", backend="onnxruntime")
    return f"{_onnxruntime()}, on {gpu}"


def _tensorrt(name: str) -> str:
    if not tensorrt.installed(name):
        raise EngineError(f"it is not installed; {tensorrt.INSTALL[name]}")
    gpu = _gpu()  # first, since TensorRT may crash with no driver
    tensorrt.check_arch(name, tensorrt.arch_of(_core.open_gpu(0)))
    tensorrt.check_driver(name)
    return f"version {tensorrt.open_library(name).version}, on {gpu}"
