"""Launching an engine's cubins on PyTorch's stream, for the tuner and the kernel benchmark."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_uint, c_uint64, c_void_p
from itertools import zip_longest
from typing import Any

import torch

from export.kernels.program import Json
from runtime.errors import DeviceError

# From cuda.h.
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
PROGRAMMATIC_STREAM_SERIALIZATION = 6


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class Driver:
    """A `runner.Launcher`. A kernel's first launch loads it, so must come before any capture."""

    def __init__(self, cubins: Mapping[str, bytes]) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._cubins = cubins
        self._functions: dict[str, c_void_p] = {}
        version = c_int()
        self._call("cuDriverGetVersion", byref(version))
        self._can_overlap = version.value >= 12030  # older drivers cannot capture that

    def __call__(
        self, entry: Json, grid: tuple[int, int], values: Sequence[int | float], overlap: bool
    ) -> None:
        types: dict[str, Any] = {"i32": c_int, "fp32": c_float}
        args = [types.get(kind, c_uint64)(v) for kind, v in zip_longest(entry["types"], values)]
        addresses = (c_void_p * len(args))(*map(ctypes.addressof, args))
        attribute = LaunchAttribute(PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
        config = LaunchConfig(
            (*grid, 1),
            (entry["threads"], 1, 1),
            entry["shared"],
            torch.cuda.current_stream().cuda_stream,
            ctypes.pointer(attribute),
            overlap and self._can_overlap,
        )
        self._call("cuLaunchKernelEx", byref(config), self._function(entry), addresses, None)

    def _function(self, entry: Json) -> c_void_p:
        name = entry["cubin"]
        if name not in self._functions:
            module, function = c_void_p(), c_void_p()
            self._call("cuModuleLoadData", byref(module), self._cubins[name])
            self._call("cuModuleGetFunction", byref(function), module, entry["symbol"].encode())
            self._call(
                "cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, entry["shared"]
            )
            self._functions[name] = function
        return self._functions[name]

    def _call(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            raise DeviceError(f"{name} failed with error {status}: {(text.value or b'').decode()}")
