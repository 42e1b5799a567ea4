"""Running and timing the kernels of a random model: on a GPU, or in the interpreter to rehearse."""

import itertools
import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from export.kernels.archs import ARCHS, archs_for
from export.kernels.compiler import Compiled, Kernel, compile_kernel
from export.kernels.engine import network_of
from export.kernels.program import Json
from export.kernels.running import interpret
from export.kernels.running.driver import Driver
from export.kernels.running.runner import Launcher, Runner
from export.kernels.tiles import Settings
from export.parity import random_model
from runtime.errors import DeviceError
from training.networks.dit import Config

REHEARSAL_ARCH = "sm_90"
REHEARSAL_CONFIG = Config(
    grid=(8, 8), patch=4, width=32, depth=2, heads=1, mlp_ratio=2, mask="causal"
)
SAMPLES = 2
LEVEL = 0.6
# The relative error of v that fp16 operands can explain. A wrong kernel is far beyond it.
TOLERANCE = 3e-3


def gpu_arch() -> str:
    """The architecture whose cubins PyTorch's current GPU runs."""
    if not torch.cuda.is_available():
        raise DeviceError("PyTorch finds no NVIDIA GPU; pass --rehearse to try this on the CPU")
    major, minor = torch.cuda.get_device_capability()
    usable = archs_for(major, minor)
    if not usable:
        raise DeviceError(f"dit.kernels runs on {', '.join(ARCHS)}, not on sm_{major}{minor}")
    return usable[-1]


class Trial:
    """A seeded model, two trajectories and PyTorch's answer. On the CPU it must be interpreted."""

    def __init__(self, config: Config, arch: str, device: str) -> None:
        self.arch, self.device = arch, device
        self.model, generator = random_model(config), torch.Generator().manual_seed(0)
        with torch.no_grad():
            frames = torch.randn(
                2 * SAMPLES, config.frames, config.channels, *config.grid, generator=generator
            )
            self.context, self.x = frames[:2, : config.context], frames[:, config.context :]
            self.expected = self.model(self.context, self.x, torch.tensor([[LEVEL]]))
        self.network = network_of(self.model)
        self.compiled: dict[str, Compiled] = {}

    def compile(self, kernel: Kernel, arch: str) -> Compiled:
        if repr(kernel) not in self.compiled:
            self.compiled[repr(kernel)] = compile_kernel(kernel, arch)
        return self.compiled[repr(kernel)]

    def repeat(self, few: Tensor, count: int) -> Tensor:
        return few.to(self.device)[torch.arange(count, device=self.device) % len(few)]

    def runner(self, variants: dict[int, Settings], rows: int) -> Runner:
        network = self.network
        target, cubins = network.target(variants, self.arch, self.compile)
        launcher: Launcher = interpret.launch if self.device == "cpu" else Driver(cubins)
        inputs = self.repeat(self.context, rows // SAMPLES), self.repeat(self.x, rows), (LEVEL, 0.0)
        return Runner(launcher, network.buffers(), target, network.tensors, *inputs)

    def is_right(self, v: Tensor) -> bool:
        expected = self.repeat(self.expected, len(v)).flatten(1)
        errors = (v.flatten(1) - expected).norm(dim=1) / expected.norm(dim=1)
        return bool((errors < TOLERANCE).all())

    def time_launches(self, runner: Runner, launches: list[Json], first: bool = True) -> float:
        """Microseconds for one of the launches on average, in a window's first step or later."""
        runner.first = first

        def work() -> None:
            for launch in launches:
                runner.launch(launch, a=1.0, b=0.0)  # which keeps x finite

        return self.time(work) / len(launches)

    def time(self, work: Callable[[], object]) -> float:
        """Microseconds for `work`. On a GPU it is the median over replays of a CUDA graph."""
        if self.device == "cpu":
            start = time.perf_counter()
            work()
            return (time.perf_counter() - start) * 1e6
        work()
        # Long enough for the graph's own launch not to count.
        repeats = min(math.ceil(5000 / _replay(work, 1, replays=1)), 200)
        return _replay(work, repeats, replays=7)


def _replay(work: Callable[[], object], repeats: int, replays: int) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            work()
    graph.replay()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return statistics.median(times) * 1000 / repeats
