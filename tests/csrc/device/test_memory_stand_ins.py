"""The checks of test_gpu_memory.py, on the stand-ins for the driver and for TensorRT.

They pass with the real core and back ends, and fail once a leak is planted. No network runs.
"""

import ctypes
import math
from types import SimpleNamespace

import pytest

from runtime import _core
from runtime.backends.tensorrt import FULL
from tests.support import fake_cuda, fake_tensorrt
from tests.support.denoisers import cuda
from tests.support.fake_tensorrt import IExecutionContext, make_causal
from tests.support.gpu import FAKE, count_passed
from tests.support.leaks import TOLERANCE, assert_flat, check_batch_sizes, check_engines
from tests.support.models import edited, stored_engine

world = fake_tensorrt.world  # a fixture
on_stand_in = pytest.mark.skipif(not FAKE, reason="runs in the stand-in driver's process")
CHECKS = pytest.mark.parametrize("check", [check_batch_sizes, check_engines])
LEAKS = {
    "device": lambda: _core.open_gpu(0).allocate(TOLERANCE),
    "host": lambda: b"leak" * TOLERANCE,
}


@pytest.mark.skipif(bool(FAKE), reason="starts the stand-in driver's process")
def test_the_checks_on_the_stand_ins(tmp_path):
    assert count_passed("test_memory_stand_ins.py", FAKE_CUDA=fake_cuda.build(tmp_path)) == 11


def expect(leak, check, path):
    if leak is None:
        check(path, rounds=1)
        return
    with pytest.raises(AssertionError, match=f"{leak} memory grew"):
        check(path, rounds=1)


@on_stand_in
@CHECKS
@pytest.mark.parametrize("leak", [None, "device"])
def test_kernels(check, leak, tmp_path, monkeypatch):
    path, leaked = tmp_path / "dit.kernels", []
    path.write_bytes(edited(stored_engine(), b'"probe\\"', b'"other\\"'))

    def load(image, symbol):
        return SimpleNamespace(name=symbol, parameters={})

    def execute(kernel, launch, arguments, find):
        if leak and kernel.name == "modulation":  # once for each new batch
            leaked.append(LEAKS[leak]())

    monkeypatch.setattr(FAKE, "load", load)
    monkeypatch.setattr(FAKE, "execute", execute)
    expect(leak, check, path)


@on_stand_in
@CHECKS
@pytest.mark.parametrize("leak", [None, *LEAKS])
@pytest.mark.parametrize("world", [FULL], indirect=True)
def test_a_plan(check, leak, world, monkeypatch):
    path, leaked = make_causal(world, cached=True).write(arch="sm_90"), []
    text = path.read_bytes()[4:-1]  # the checksum covers the metadata alone
    path.write_bytes(b"ftrt" + edited(text, b'"probe"', b'"other"') + b"\0")

    def execute(context, stream):
        if not context._used:
            # As a real context does, it holds device memory for as long as it lives.
            context._used, context._memory = True, LEAKS["device"]()
            if leak:
                leaked.append(LEAKS[leak]())
        zeros = (context._addresses["v"], 0, math.prod(context._shapes["x"]), stream)
        return cuda().cuMemsetD32Async(*map(ctypes.c_uint64, zeros)) == 0

    monkeypatch.setattr(IExecutionContext, "execute_async_v3", execute)
    expect(leak, check, path)


@on_stand_in
def test_a_pool_that_grows_once_is_no_leak():
    pool, sizes = [], iter([1, 1, 8 * TOLERANCE, 1])
    assert_flat(lambda: pool.append(_core.open_gpu(0).allocate(next(sizes))), rounds=1)
