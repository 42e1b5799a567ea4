"""Builds each kind of engine, and checks it against the model as far as this machine can run it."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from export import onnx_engine, parity
from runtime import DeviceError, Engine, InputError, _core, files
from training.checkpoint import Checkpoint

MANY_TOKENS = 4096  # beyond which a check of one row saves memory that matters


def write(checkpoint: Checkpoint, path: Path, arch: str | None = None) -> str:
    """Write the engine that the suffix names, only if it passes, and say what was checked."""
    kind = path.suffix.lower()
    if arch and kind not in (".kernels", ".plan"):
        raise InputError("--arch is for dit.kernels and dit.plan")
    with files.replacing(path) as partial:
        return WRITERS[kind](checkpoint, partial, arch)


def write_onnx(checkpoint: Checkpoint, path: Path, arch: str | None) -> str:
    path.write_bytes(onnx_engine.build(checkpoint))

    def denoise(*inputs: Any) -> np.ndarray:
        """The engine opens once PyTorch is done, so that they do not need memory together."""
        return Engine(path, backend="onnxruntime").denoise(*inputs)

    rows = 1 if checkpoint.model.config.tokens > MANY_TOKENS else 2
    return f"On ONNX Runtime fp32: {parity.check(checkpoint.model, denoise, False, rows)}."


def write_kernels(checkpoint: Checkpoint, path: Path, arch: str | None) -> str:
    from export import kernels
    from export.kernels import archs, compiler
    from export.kernels.running import interpret

    chosen = [archs.arch_for(arch)] if arch else archs.ARCHS
    path.write_bytes(kernels.build(checkpoint, chosen))
    names = ", ".join("any later GPU (as PTX)" if a == archs.PORTABLE else a for a in chosen)
    built = f"Compiled for {names}, with a driver for CUDA {compiler.oldest_cuda()} or later."
    advice = ""
    try:
        gpu = _core.open_gpu(0)
        major, minor = gpu.capability
        usable = archs.archs_for(major, minor)
        if set(chosen).isdisjoint(usable):
            advice = "" if usable else f" {archs.alternatives(major, minor)}"
            raise DeviceError(f"cuda:0 is sm_{major}{minor}")
    except DeviceError as error:
        denoise = functools.partial(interpret.denoise, path, chosen[-1])
        result = parity.check(checkpoint.model, denoise, half=True, rows=1)
        reason = str(error).split(";")[0]
        return f"{built} Not run on a GPU: {reason}. In Triton's interpreter: {result}.{advice}"
    result = parity.check(checkpoint.model, Engine(path).denoise, half=True)
    return f"{built} On the {gpu.name}: {result}."


def write_plan(checkpoint: Checkpoint, path: Path, arch: str | None) -> str:
    from export import plan

    data, note = plan.build(checkpoint, arch)
    path.write_bytes(data)
    return note


def write_checkpoint(checkpoint: Checkpoint, path: Path, arch: str | None) -> str:
    checkpoint.save(path)
    return "It is a checkpoint, to calibrate or export."


WRITERS = {
    ".kernels": write_kernels,
    ".plan": write_plan,
    ".onnx": write_onnx,
    ".safetensors": write_checkpoint,
}
