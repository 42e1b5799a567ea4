"""The GPU that the tests run on: a real one, the stand-in driver, or none."""

import functools
import os
import re
import subprocess
import sys

from runtime import DeviceError, _core
from tests.support.fake_cuda import FakeDriver
from tests.support.paths import ROOT

# Set by test_fake_cuda.py for the process in which it runs the core's GPU tests.
FAKE = FakeDriver(os.environ["FAKE_CUDA"]) if "FAKE_CUDA" in os.environ else None
if FAKE:
    FAKE["capability"] = int(os.environ.get("FAKE_CUDA_CAPABILITY", 90))


@functools.cache
def no_gpu_reason():
    try:
        _core.open_gpu(0)
    except DeviceError as error:
        return f"needs a GPU: {error}"
    return None


def count_passed(name, **environment):
    """Runs a file of tests/csrc/device in a process of its own."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        ROOT / "tests/csrc/device" / name,
    ]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return int(re.search(r"(\d+) passed", run.stdout)[1])
