"""The machine: what it is, and how fast it multiplies matrices."""

import contextlib
import functools
import platform
import re
import subprocess
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.common import timing
from benchmarks.harness.job import Json
from benchmarks.rivals.torch_rivals import DTYPES

PACKAGES = (
    *("diffusion-rollout", "numpy", "torch", "triton", "onnxruntime", "onnxruntime-gpu"),
    *("openvino", "tensorrt", "tensorrt-rtx"),
)


def describe(device: str, threads: int) -> Json:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    gpu = None
    if device != "cpu":
        gpu = torch.cuda.get_device_name()
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            versions["driver"] = subprocess.check_output(query, text=True, timeout=20).split()[0]
    cpu = named[1] if named else platform.machine()
    return {"device": device, "gpu": gpu, "cpu": cpu, "threads": threads, "versions": versions}


@functools.cache
def matrix_rate(device: str, precision: str, seconds: float = 0.2) -> float:
    """FLOP/s of a large product of random matrices, by the fastest of PyTorch's libraries."""
    on_gpu = device != "cpu"
    size, products = (8192, 4) if on_gpu else (1024, 1)
    a, b = torch.randn(2, size, size, device=device).to(DTYPES[precision])
    ways = [lambda: a @ b]
    if not on_gpu and precision == "fp32" and torch.backends.mkldnn.is_available():
        # MKL, which takes fp32 by default, leaves the widest vectors unused on some CPUs.
        packed = a.to_mkldnn(), b.to_mkldnn()
        ways.append(lambda: torch.nn.functional.linear(*packed))

    def multiply(way: Callable[[], object]) -> None:
        for _ in range(products):
            way()
        if on_gpu:
            torch.cuda.synchronize()

    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        for way in ways:
            multiply(way)  # loads the library
        # A ceiling, so the best time counts and not the median.
        best = min(min(timing.repeat(functools.partial(multiply, way), seconds)) for way in ways)
    finally:
        torch.set_float32_matmul_precision("highest")
    return 2 * size**3 * products / best
