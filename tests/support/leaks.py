"""Checks that memory stays flat, on the GPU and on the host."""

import gc
import re
from pathlib import Path

import numpy as np

from runtime import Engine, _core
from tests.support.models import random_context

PERIODS = 3
TOLERANCE = 2**20  # bytes in a period. A GPU's free memory moves in steps of twice that
TRAJECTORIES = 3


def host_bytes():
    """Resident memory that the process may touch, which leaves out the stand-in's device memory."""
    pattern = r"^\w+-\w+ r.*?^Rss: +(\d+) kB"
    sizes = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    return 1024 * sum(map(int, sizes))


def in_use():
    gc.collect()
    with _core.open_gpu(0) as gpu:
        return -gpu.free_memory(), host_bytes()


def assert_flat(work, rounds):
    """A leak shows in every period. A pool that grows once, or another process, does not."""
    readings = []
    gc.collect()
    gc.freeze()  # or each reading would search all of PyTorch for garbage
    try:
        for _ in range(1 + PERIODS):  # the first fills the caches
            for _ in range(rounds):
                work()
            readings.append(in_use())
    finally:
        gc.unfreeze()
    for place, growth in zip(("device", "host"), np.diff(readings, axis=0).T, strict=True):
        assert growth.min() < TOLERANCE, f"{place} memory grew by {growth.tolist()} bytes"


def change_batch_sizes(engine):
    """The last batch of each is smaller, and so is the last window."""
    start = random_context(engine.spec, TRAJECTORIES)
    for batch in range(1, TRAJECTORIES + 1):
        engine.rollout(start, frames=3, step=min(batch, 2), ddim_steps=1, batch=batch)


def check_batch_sizes(path, rounds=40):
    engine = Engine(path)
    assert_flat(lambda: change_batch_sizes(engine), rounds)


def check_engines(path, rounds=5):
    assert_flat(lambda: change_batch_sizes(Engine(path)), rounds)
