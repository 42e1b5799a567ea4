"""Runs the GPU tests that can run on the stand-in driver, in a process apart."""

import subprocess
import sys

import numpy as np
import pytest

from export import kernels, models
from export.parity import relative_error
from tests.support import commands, fake_cuda
from tests.support.gpu import count_passed
from tests.support.paths import ROOT


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return fake_cuda.build(tmp_path_factory.mktemp("driver"))


def test_the_cores_gpu_path(library):
    assert count_passed("test_gpu_core.py", FAKE_CUDA=library) >= 20


def test_the_core_launches_a_stored_engine_as_its_release_did(library):
    assert count_passed("test_gpu_stored.py", FAKE_CUDA=library) == 1


@pytest.mark.parametrize(
    ("case", "capability", "tests"), [("small", "80", 6), ("small causal", "90", 7)]
)
def test_the_core_launches_an_engines_ptx(case, capability, tests, library):
    names = {"FAKE_CUDA": library, "FAKE_CUDA_CASE": case, "FAKE_CUDA_CAPABILITY": capability}
    assert count_passed("test_gpu_engines.py", **names) >= tests


def test_the_core_launches_a_compact_engines_ptx(library):
    names = {"FAKE_CUDA": library, "FAKE_CUDA_CASE": "small compact"}
    chosen = "-k 'as_the_cpu_does or no_launch_of_its_own'"  # the others are slow to emulate
    assert count_passed("test_gpu_engines.py", PYTEST_ADDOPTS=chosen, **names) == 2


def test_every_gpu_and_driver_gets_code_or_advice(library):
    assert count_passed("test_gpu_kinds.py", FAKE_CUDA=library) >= 15


def test_the_command_line_forecasts_the_bundled_start_on_an_emulated_hopper(tmp_path):
    """Every launch runs from its PTX, the core's own too. Older drivers would not overlap them."""
    engine, checkpoint = tmp_path / "dit.kernels", models.load("cahn-hilliard")
    engine.write_bytes(kernels.build(checkpoint, ["sm_90"]))
    gpu, cpu = tmp_path / "gpu.npz", tmp_path / "cpu.npz"
    command = [
        sys.executable,
        "-m",
        "tests.support.fake_cuda",
        "--cuda=12.3",
        "sm_90",
        "runtime.rollout",
    ]
    command += ["--engine", engine, "--frames=2", "--output", gpu]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "EMULATED" in run.stderr and "Triton kernels" in run.stdout
    commands.succeed("runtime.rollout", "--backend=onnxruntime", "--frames=2", "--output", cpu)
    gpu, cpu, mean = np.load(gpu), np.load(cpu), checkpoint.spec.mean[0]
    assert relative_error(gpu["frames"] - mean, cpu["frames"] - mean) < 2e-3
    np.testing.assert_allclose(gpu["uncertainty"], cpu["uncertainty"], rtol=2e-2)
    assert gpu["step"].tolist() == cpu["step"].tolist() == [[2, 2]]
    assert gpu["trusted"].all() and cpu["trusted"].all()
