"""Real ranks on this machine, under the mpiexec beside this Python."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from runtime import engine_flags
from runtime.runs import launch
from runtime.runs.ranks import Ranks
from tests.support import toy_rollout
from tests.support.commands import refusal, succeed
from tests.support.interruptions import assert_resumes, interrupted
from tests.support.paths import ROOT

ROLLOUT = "runtime.rollout"
MPIEXEC = Path(sys.executable).with_name("mpiexec")
needs_mpi = pytest.mark.skipif(not MPIEXEC.exists(), reason="needs the mpich wheel")


def launcher(size=2):
    return [str(MPIEXEC), "-n", str(size)]


def on_ranks(*flags, size=2, through=(), **variables):
    return toy_rollout.finished(*flags, launcher=[*launcher(size), *through], **variables)


def summary_of(run):
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)  # which two summaries would fail


@needs_mpi
def test_two_ranks_leave_the_output_of_one_and_share_the_cores(toy):
    flags = [*toy.flags, "--ensemble=3", "--json"]
    alone = json.loads(succeed(ROLLOUT, *flags, "--output=one.nc").out)
    together = summary_of(on_ranks(*flags, "--output=two.nc"))
    assert Path("two.nc").read_bytes() == Path("one.nc").read_bytes()
    assert (together["ranks"], together["windows"]) == (2, alone["windows"])
    first, second = (set(json.loads(path.read_text())) for path in Path().glob("cores-*"))
    assert first | second == os.sched_getaffinity(0)
    assert not first & second or len(first | second) == 1


@needs_mpi
def test_more_ranks_than_trajectories_resume_one_ranks_run(toy):
    np.save("start.npy", toy.start[:1])
    succeed(ROLLOUT, *toy.flags, "--output=one.npz")
    interrupted(toy, 3, "--output=two.npz")
    wrapper = ["sh", "-c", '"$@"; exit $?', "sh"]
    Path("toy.onnx").unlink()  # so that each rank opens the run's own copy
    run = on_ranks(*toy.flags, "--output=two.npz", "--resume", "--json", through=wrapper)
    assert summary_of(run)["resumed_frames"] > 0 and summary_of(run)["ranks"] == 2
    assert Path("two.npz").read_bytes() == Path("one.npz").read_bytes()


@needs_mpi
@pytest.mark.parametrize(
    ("fault", "message"),
    [("1 4 raise", "rank 1 of 2: error: the GPU"), ("1 4 SIGKILL", "signal 9")],
)
def test_a_failed_rank_ends_the_job_and_one_rank_resumes_it(toy, fault, message):
    run = on_ranks(*toy.flags, "--output=out.npz", TOY_FAULT=fault)
    assert run.returncode != 0 and message in run.stdout + run.stderr
    assert not Path("out.npz").exists()
    assert assert_resumes(toy, "out.npz") > 0


@needs_mpi
def test_a_job_that_is_terminated_resumes(toy):
    arguments = [*toy.flags, "--output=out.h5"]
    with toy_rollout.started(*arguments, launcher=launcher(), TOY_FAULT="all 4 wait") as job:
        while len(list(Path().glob("waiting-*"))) < 2:
            assert job.poll() is None
            time.sleep(0.02)
        job.terminate()
        assert job.communicate(timeout=60)[1].count("with --resume") == 1
    assert assert_resumes(toy, "out.h5") >= 8


@needs_mpi
def test_a_mistake_is_told_once(toy):
    Path("out.npy").write_text("mine")
    run = on_ranks(*toy.flags, "--output=out.npy")
    assert run.returncode != 0
    assert run.stderr == "error: out.npy exists; pass --overwrite to replace it\n"


@needs_mpi
def test_ranks_with_outputs_of_their_own_are_separate_runs(toy):
    run = on_ranks(*toy.flags, through=["sh", "-c", '"$@" --output=out$PMI_RANK.npy', "sh"])
    assert run.returncode == 0, run.stderr
    for rank in (0, 1):
        expected = toy.engine.rollout(toy.start, 23).frames
        np.testing.assert_array_equal(np.load(f"out{rank}.npy"), expected)


@needs_mpi
def test_evaluate_gives_the_figures_of_one_process(toy):
    toy_rollout.prepare(Path(), starts=3, frames=12)
    flags = [*toy.flags[:2], "--json"]
    alone = json.loads(succeed("runtime.evaluate", *flags).out)
    assert summary_of(on_ranks(*flags, TOY_COMMAND="runtime.evaluate")) == alone


@needs_mpi
def test_a_command_that_an_mpi_program_calls_runs_alone():
    program = """import subprocess, sys
from mpi4py import MPI
code = "from runtime.runs import launch; print(launch.launched_size(), end='')"
subprocess.run(["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", code])"""
    command = [*launcher(), sys.executable, "-c", program]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert run.stdout == "11", run.stderr


@pytest.mark.parametrize(
    ("variables", "terminal", "size"),
    [
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, False, 1),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "4"}, False, 4),
        ({"SLURM_STEP_NUM_TASKS": "4"}, True, 1),
        ({"SLURM_STEP_NUM_TASKS": "4", "PMI_SIZE": "1"}, False, 1),
        ({"OMPI_COMM_WORLD_SIZE": "3"}, False, 3),
        ({"OMPI_COMM_WORLD_SIZE": "1", "PMIX_RANK": "0"}, False, 1),
        ({"PMIX_RANK": "0"}, False, None),
        ({"PMIX_RANK": "2"}, False, 3),
        ({"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "1"}, False, None),
        ({"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "4"}, False, 4),
        ({"PMIX_RANK": "0", "SLURM_STEP_NUM_TASKS": "4"}, True, 1),
        ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "1"}, False, None),
        ({"PALS_RANKID": "1", "PALS_LOCAL_SIZE": "4"}, False, 4),
    ],
)
def test_only_a_launch_counts(monkeypatch, variables, terminal, size):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "isatty", lambda descriptor: terminal)
    assert launch.launched_size() == size


@needs_mpi
@pytest.mark.parametrize("name", ["PMIX_RANK", "PALS_RANKID"])
def test_ranks_share_the_work_under_a_launcher_that_gives_no_size(toy, name):
    """MPICH needs its own size, so that is hidden from us alone."""
    program = """import runpy, sys
from runtime.runs import launch
launch.SIZES = ()
del sys.argv[1:4]
runpy.run_module("tests.support.toy_rollout", run_name="__main__")"""
    wrapper = ["sh", "-c", f'{name}=$PMI_RANK exec "$1" -c "$0" "$@"', program]
    run = on_ranks(*toy.flags, "--output=out.npy", "--json", through=wrapper)
    assert summary_of(run)["ranks"] == 2
    np.testing.assert_array_equal(np.load("out.npy"), toy.engine.rollout(toy.start, 23).frames)


@pytest.mark.parametrize("name", ["PMIX_RANK", "PALS_RANKID"])
def test_without_mpi_only_the_first_such_rank_runs(toy, monkeypatch, name):
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv(name, "1")
    assert "2 or more processes" in refusal(ROLLOUT, *toy.flags, "--output=out.npy")
    monkeypatch.setenv(name, "0")
    assert json.loads(succeed(ROLLOUT, *toy.flags, "--output=out.npy", "--json").out)["ranks"] == 1


def test_ranks_that_cannot_reach_each_other_do_not_race(toy, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert "pip install 'mpi4py>=4'" in refusal(ROLLOUT, *toy.flags, "--output=out.npy")
    lonely = SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1)))
    monkeypatch.setitem(sys.modules, "mpi4py", lonely)
    assert "MPI sees only this one" in refusal(ROLLOUT, *toy.flags, "--output=out.npy")
    succeed(ROLLOUT, *toy.flags, "--output=out.npy", "--no-mpi")


@pytest.mark.parametrize(
    ("allowed", "shares"),
    [
        ([[0, 1, 2, 3, 4]] * 2, [[0, 1], [2, 3, 4]]),
        ([[0, 1], [2, 3]], [[0, 1], [2, 3]]),
        ([[0, 1], [2, 3], [0, 1]], [[0], [2, 3], [1]]),
        ([[4, 6]] * 3, [[4], [4], [6]]),
    ],
)
def test_cores_are_shared_within_the_launchers_binding(allowed, shares):
    assert [launch.share_of_cores(allowed, rank) for rank in range(len(allowed))] == shares


@pytest.mark.parametrize(
    ("kind", "device", "gpus", "expected"),
    [
        ("kernels", None, 4, "cuda:2"),
        ("kernels", None, 1, "cuda:0"),
        ("kernels", "cuda:1", 4, "cuda:1"),
        ("onnx", "cuda", 4, "cuda:2"),
        ("onnx", None, 4, None),
    ],
)
def test_a_rank_takes_its_own_gpu(monkeypatch, kind, device, gpus, expected):
    driver = SimpleNamespace(cuDeviceGetCount=lambda count: setattr(count._obj, "value", gpus))
    monkeypatch.setattr("ctypes.CDLL", lambda name: driver)
    monkeypatch.setattr("runtime._core.has_gpu", lambda: True)
    monkeypatch.setattr("runtime._core.EngineFile", lambda path: SimpleNamespace(kind=kind))
    monkeypatch.setattr(engine_flags, "Engine", lambda path, device, **keywords: device)
    args = SimpleNamespace(engine="dit", device=device, backend=None, threads=None)
    assert engine_flags.open_engine(args, Ranks(local_rank=2)) == expected
