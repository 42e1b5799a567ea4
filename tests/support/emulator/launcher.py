"""The emulator as a `runner.Launcher`, on the memory of PyTorch's CPU tensors."""

import struct
from itertools import zip_longest

from tests.support import emulator

FORMATS = {"i32": "i", "fp32": "f"}  # any other argument is a pointer


class Emulator:
    """Takes what `Driver` does. Kernels may touch only the tensors that are put in `memory`."""

    def __init__(self, images):
        self.images, self.memory = images, {}

    def __call__(self, entry, grid, values, overlap):
        kernel = emulator.load(self.images[entry["cubin"]], entry["symbol"])
        weights = {v.data_ptr() for name, v in self.memory.items() if name.startswith("tensor:")}
        sizes = (*grid, 1), entry["threads"], entry["shared"]
        launch = emulator.Launch(*sizes, overlap, weights.__contains__)
        pairs = zip_longest(entry["types"], values)
        arguments = [struct.pack(FORMATS.get(kind, "Q"), value) for kind, value in pairs]
        ranges = [(tensor.data_ptr(), tensor.nbytes) for tensor in self.memory.values()]

        def find(address):
            return next((each for each in ranges if 0 <= address - each[0] < each[1]), None)

        emulator.run(kernel, launch, arguments, find)
