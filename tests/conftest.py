import importlib.util
import os
import signal
from types import SimpleNamespace

import pytest

from tests.support.gpu import no_gpu_reason

# Before PyTorch loads: the threads of parallel test processes would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Some tests press Ctrl-C, which a shell's background jobs would ignore.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These cannot be imported without their libraries, which a machine kept for GPU tests may lack.
NEEDS = {
    "benchmarks/test_accuracy.py": ["neuralop", "matplotlib"],
    "benchmarks/test_fno.py": ["neuralop"],
    "benchmarks/test_files.py": ["h5netcdf", "zarr"],
}
collect_ignore = [n for n, needs in NEEDS.items() if not all(map(importlib.util.find_spec, needs))]


def pytest_report_header():
    return [f"left out {name}, which needs {' and '.join(NEEDS[name])}" for name in collect_ignore]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and no_gpu_reason():
        pytest.skip(no_gpu_reason())


@pytest.fixture(scope="session")
def small():
    from tests.support.denoisers import lenient
    from tests.support.models import SMALL, random_checkpoint

    calibration = lenient(ddim_steps=3, tau=1e3, tolerance=0.5, error_gain=0.01)
    return random_checkpoint(calibrations=[calibration], **SMALL)


@pytest.fixture(scope="session")
def small_onnx(small, tmp_path_factory):
    from export import onnx_engine

    path = tmp_path_factory.mktemp("engine") / "dit.onnx"
    path.write_bytes(onnx_engine.build(small))
    return path


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """A toy engine and a start in the working folder, on which the commands run."""
    from tests.support import toy_rollout

    def open_engine(args, ranks):
        return toy_rollout.open_engine(args.engine, lambda: found.before_window())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("runtime.engine_flags.open_engine", open_engine)
    engine, start = toy_rollout.prepare(tmp_path)
    flags = ["--engine=toy.onnx", "--input=start.npy", "--frames=23"]
    found = SimpleNamespace(engine=engine, start=start, flags=flags, before_window=lambda: None)
    return found
