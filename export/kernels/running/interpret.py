"""Running an engine's launches on the CPU, in Triton's interpreter.

This checks the Triton source, the weights, the arguments and the launch order, but not the cubins.
Triton chooses between compiling and interpreting on import, so this happens in a process apart.
"""

import dataclasses
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from export.kernels import engine as engine_file
from export.kernels.program import Json, kernel_of
from export.kernels.running.runner import Runner
from runtime.errors import EngineError, RolloutError

Result = TypeVar("Result")


def denoise(
    engine: bytes | Path, arch: str, context: np.ndarray, x: np.ndarray, level: float
) -> np.ndarray:
    """v for normalised arrays shaped (rows, frame, channel, x, y), by the launches for `arch`."""
    with Interpreter() as process:
        return process.call(denoise_here, engine, arch, context, x, level)


def denoise_here(
    engine: bytes | Path, arch: str, context: np.ndarray, x: np.ndarray, level: float
) -> np.ndarray:
    """`denoise`, in a process that interprets already."""
    program, tensors = engine_file.read(engine)
    if arch not in program["targets"]:
        raise EngineError(f"this engine has code for {list(program['targets'])}, not for {arch}")
    inputs = torch.tensor(context), torch.tensor(x), (float(level), 0.0)
    runner = Runner(launch, program["buffers"], program["targets"][arch], tensors, *inputs)
    return runner.predict().numpy()


def launch(
    entry: Json, grid: tuple[int, int], values: Sequence[int | float], overlap: bool = False
) -> None:
    """Run one launch of a stored kernel, in a process started with TRITON_INTERPRET=1.

    Pointers are host addresses. Values beyond `entry["types"]`, Triton's scratch, are ignored.
    """
    if not triton.knobs.runtime.interpret:
        raise EngineError("interpreting needs a process started with TRITON_INTERPRET=1")
    kernel = kernel_of(entry)
    args = dict(zip(kernel.variables, map(_scalar, kernel.types, values), strict=True))
    builder = interpreter.interpreter_builder
    # The overflow check doubles the work, and outside debug mode its verdict is thrown away.
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(builder, "options", options),
        mock.patch.object(builder, "create_dot", _dot),
        mock.patch.object(interpreter, "_patch_lang", _patch_once()),
        np.errstate(all="ignore"),  # padding may hold anything
    ):
        kernel.function[tuple(grid)](**args, **kernel.constants)


def _scalar(kind: str, value: int | float) -> tl.tensor:
    dtype = tl.str_to_ty(kind, None)
    data = np.array([value], {"i32": np.int32, "fp32": np.float32}.get(kind, np.uint64))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def _dot(a: Any, b: Any, accumulator: Any, *options: Any) -> Any:
    """As tensor cores, 16 terms at a time. BLAS would sum in an order that depends on the tile."""
    left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), accumulator.data
    for k in range(0, len(right), 16):
        total = (left[:, k : k + 16] @ right[k : k + 16] + total).astype(np.float32)
    return interpreter.TensorHandle(total, accumulator.dtype.scalar)


def _patch_once() -> Callable[[Any], Any]:
    """Triton swaps in its interpreted language on every nested call, which is slow."""
    patch, scopes = interpreter._patch_lang, {}

    def patch_module(function: Any) -> Any:
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
            # Triton 3.6 converts a run-time loop bound in a way that numpy 2.4 refuses.
            tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())
        return scopes[function.__module__]

    return patch_module


class Interpreter:
    """A process that interprets Triton, and calls importable functions on request."""

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as module; module._serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.communicate()

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        try:
            pickle.dump((function, args), requests)
            requests.flush()
            result = pickle.load(answers)
        except (EOFError, BrokenPipeError):
            status = self._process.wait()
            raise EngineError(
                f"the process that runs the kernels ended with status {status}"
            ) from None
        if isinstance(result, Exception):
            raise result
        return result


def _serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that printing cannot garble an answer
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, args = pickle.load(sys.stdin.buffer)
        try:
            result = function(*args)
        except RolloutError as error:
            result = error
        pickle.dump(result, answers)
        answers.flush()
