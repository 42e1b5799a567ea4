"""Checks what a caller passes to an engine, and puts it in the form that the core takes."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime import _core, files, readers
from runtime.engine.spec import Spec
from runtime.errors import InputError

CUDA_DEVICE_TYPES = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged
LEGACY_DEFAULT_STREAM = 1
MAX_ID, MAX_MEMBER = 2**64 - 1, 2**32 - 1


@dataclass(frozen=True)
class Contexts:
    array: _core.Array
    first_frame: int  # where in `array` each trajectory's context starts
    count: int
    on_gpu: bool
    given: int  # frames of the input, of which the context is the last
    observed: readers.Trajectories | None = None  # those frames, if the input has labels


def whole_number(name: str, value: Any, low: int = 1, high: int = 2**31 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}") from None
    if not low <= number <= high:
        bound = f"{low} or more" if number < low else f"at most {high}"
        raise InputError(f"{name} must be {bound}, not {number}")
    return number


def read_frames_and_seed(frames: Any, seed: Any) -> tuple[int, int]:
    return (
        whole_number("frames", frames, 1, _core.MAX_FRAMES),
        whole_number("seed", seed, 0, 2**64 - 1),
    )


def read_ids(ids: Any, count: int) -> np.ndarray:
    if ids is None:
        return np.arange(count, dtype=np.uint64)
    return np.array(_one_each(ids, count, "ids", "an id", MAX_ID), np.uint64)


def read_members(members: Any, count: int) -> np.ndarray:
    if members is None:
        return np.zeros(count, np.uint32)
    return np.array(_one_each(members, count, "members", "a member", MAX_MEMBER), np.uint32)


def _one_each(numbers: Any, count: int, plural: str, name: str, high: int) -> list[int]:
    values = np.atleast_1d(np.asarray(numbers, object))
    if values.shape != (count,):
        raise InputError(f"{plural} must hold one number for each of the {count} trajectories")
    return [whole_number(name, value, 0, high) for value in values]


def read_contexts(data: Any, spec: Spec, given: int | None, device: _core.Device) -> Contexts:
    """Take the last C of each trajectory's given frames. One trajectory may lack its own axis."""
    data = readers.read(data, spec) if readers.is_xarray(data) else data
    if hasattr(data, "__dlpack_device__") and data.__dlpack_device__()[0] in CUDA_DEVICE_TYPES:
        with _converting(), device:  # PyTorch hands over arrays of the current GPU only
            array = _core.Array(data.__dlpack__(stream=LEGACY_DEFAULT_STREAM))
        first = first_frame(array.shape, spec, given)
        count = array.shape[0] if len(array.shape) == 5 else 1
        return Contexts(array, first, count, True, first + spec.context)

    with _converting():
        values = data if isinstance(data, readers.Trajectories) else np.asanyarray(data)
    if values.dtype.kind not in "fiu":
        raise InputError(f"the input holds {values.dtype} values, and frames must be real numbers")
    first = first_frame(values.shape, spec, given)
    given, observed = first + spec.context, None
    if isinstance(values, readers.Trajectories):
        values = observed = values.matched_to(spec).view(time=slice(given))
    contexts = (values if values.ndim == 5 else values[None])[:, first : first + spec.context]
    if np.ma.is_masked(contexts):
        raise InputError("the input has masked values; the model needs one in every cell")
    converted = readers.finite_float32(contexts, first_frame=first)
    return Contexts(_core.Array(converted), 0, len(converted), False, given, observed)


@contextmanager
def _converting() -> Iterator[None]:
    try:
        yield
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the input cannot be read as an array: {error}") from error


def first_frame(shape: tuple[int, ...], spec: Spec, given: int | None) -> int:
    if len(shape) not in (4, 5) or shape[-3:] != spec.frame_shape or 0 in shape:
        frame = ", ".join(map(str, spec.frame_shape))
        raise InputError(
            f"the input has shape {shape}, and this engine takes {files.AXES} = "
            f"(any, {spec.context} or more, {frame})"
        )
    held = shape[-4]
    given = held if given is None else whole_number("given", given)
    if given > held:
        raise InputError(
            f"{given} frames are to be taken as given, but the input holds only {held} frames"
        )
    if given < spec.context:
        cause = f"the input holds only {held}"
        if held >= spec.context:
            cause = f"--given is {given}; make it {spec.context} or more"
        raise InputError(f"this engine forecasts from {spec.context} observed frames, and {cause}")
    return given - spec.context
