"""Builds and loads the stand-in driver. A process that has loaded it keeps it."""

import ctypes
import subprocess
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

from tests.support import emulator
from tests.support.paths import ROOT

BIND = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_char_p, POINTER(c_uint), POINTER(c_void_p))
RUN = ctypes.CFUNCTYPE(c_void_p, c_int)


def build(folder):
    import triton  # whose wheel has cuda.h

    include = Path(triton.__file__).parent / "backends/nvidia/include"
    library = Path(folder, "libcuda.so.1")
    flags = [
        "-std=c++17",
        "-O1",
        "-ffp-contract=off",
        "-shared",
        "-fPIC",
        f"-I{ROOT}/csrc",
        "-Wl,-soname,libcuda.so.1",
    ]
    source = Path(__file__).with_name("driver.cpp")
    subprocess.run(["c++", *flags, "-isystem", include, source, "-o", library], check=True)
    return library


class FakeDriver:
    """`driver["name"]` reads and writes the driver's `fake_name`. Kernels run on the emulator.

    A test may replace `load` and `execute`, which are the emulator's `load` and `run`.
    """

    def __init__(self, library):
        self.library = ctypes.CDLL(str(library))
        self.load, self.execute, self._launches = emulator.load, emulator.run, []
        self._hooks = {"bind": BIND(self._bind), "run": RUN(self._run)}
        for name, hook in self._hooks.items():
            self[name] = ctypes.cast(hook, c_void_p).value

    def _variable(self, name):
        kind = {"memory": c_size_t, "bind": c_void_p, "run": c_void_p}.get(name, c_int)
        return kind.in_dll(self.library, f"fake_{name}")

    def __getitem__(self, name):
        return self._variable(name).value

    def __setitem__(self, name, value):
        self._variable(name).value = value

    # No exception can pass through the driver, so the next wait for the stream reports it.

    def _bind(self, image, image_size, symbol, sizes, pointers):
        try:
            kernel = self.load(ctypes.string_at(image, image_size), symbol.decode())
            arguments = list(
                map(
                    ctypes.string_at, pointers[: len(kernel.parameters)], kernel.parameters.values()
                )
            )
            launch = emulator.Launch(
                tuple(sizes[:3]), sizes[3], sizes[4], bool(sizes[5]), self._is_constant
            )
            self._launches.append((kernel, launch, arguments))
        except Exception as error:
            self._launches.append(error)
        return len(self._launches) - 1

    def _run(self, index):
        try:
            if isinstance(self._launches[index], Exception):
                raise self._launches[index]
            self.execute(*self._launches[index], self._find)
        except Exception as error:
            self._failure = ctypes.create_string_buffer(repr(error).encode())
            return ctypes.addressof(self._failure)
        return None

    def _is_constant(self, start):
        return bool(self.library.fake_is_as_uploaded(c_void_p(start)))

    def _find(self, address):
        start, size = c_uint64(), c_size_t()
        if self.library.cuMemGetAddressRange_v2(byref(start), byref(size), c_uint64(address)):
            return None
        return start.value, size.value
