"""Long runs: whatever stops one, it goes on to the same bytes, and nothing else is lost."""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import runtime
from runtime.writers import SUFFIXES, journal
from runtime.writers.shared_file import SharedFile
from tests.support import toy_rollout
from tests.support.commands import refusal, run, succeed
from tests.support.denoisers import CAUSAL, causal_engine, contexts, toy_network, write_bare_engine
from tests.support.interruptions import ROLLOUT, assert_resumes, interrupted


def contents_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_run_that_is_stopped_again_and_again_equals_an_unbroken_one(toy, suffix):
    rng, path = np.random.default_rng(len(suffix)), f"out{suffix}"
    for windows, batch in zip((2, *rng.integers(2, 5, 3)), itertools.cycle((1, 2, 4))):
        flags = ["--output", path, "--resume", f"--batch={batch}", "--ensemble=2"]
        stopped = interrupted(toy, windows, *flags)
        assert stopped.status == 130 and "with --resume" in stopped.err
        assert not Path(path).exists()
    for part in Path(f"{path}.unfinished").iterdir():
        with pytest.raises(runtime.InputError):
            runtime.read(part)
    assert assert_resumes(toy, path, "--ensemble=2") >= 8


def test_short_windows_go_on_with_their_horizon(tmp_path):
    engine = causal_engine(write_bare_engine(tmp_path / "c.onnx", CAUSAL), toy_network)
    start, keywords = contexts(2), {"ddim_steps": 2, "short_windows": True}
    keywords["tau"] = float(np.median(engine.rollout(start, 5, ddim_steps=2).uncertainty))

    def stop(frames):
        raise TimeoutError

    path = tmp_path / "out.npy"
    while not path.exists():  # a window at a time
        with contextlib.suppress(TimeoutError):
            runtime.forecast(engine, start, path, 14, resume=True, progress=stop, **keywords)
    np.testing.assert_array_equal(np.load(path), engine.rollout(start, 14, **keywords).frames)


@pytest.mark.parametrize(
    ("name", "status", "path"),
    [("SIGINT", 130, "o.npy"), ("SIGTERM", 143, "o.npz"), ("SIGKILL", -signal.SIGKILL, "o.nc")],
)
def test_it_resumes_after_a_signal(toy, name, status, path):
    stopped = toy_rollout.finished(*toy.flags, "--output", path, TOY_FAULT=f"0 12 {name}")
    assert stopped.returncode == status, stopped.stderr
    assert "Traceback" not in stopped.stderr and not Path(path).exists()
    assert assert_resumes(toy, path) > 0


@pytest.mark.parametrize("writes", [10, 41, 130])
def test_it_resumes_after_a_full_disk(toy, monkeypatch, writes):
    """The last write is cut short. At 130 it is one of the ensemble's mean."""
    count, pwrite = itertools.count(), os.pwrite

    def filling(descriptor, data, offset):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("journal"):
            return pwrite(descriptor, data, offset)
        if (number := next(count)) > writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data[: 3 if number == writes else None], offset)

    flags = ["--ensemble=2", "--step=4", "--frames=20"]
    with monkeypatch.context() as patch:
        patch.setattr("runtime.writers.contents.BLOCK_VALUES", 500)
        patch.setattr(os, "pwrite", filling)
        message = refusal(ROLLOUT, *toy.flags, *flags, "--output=out.npz")
    assert "No space left" in message and "with --resume" in message
    assert assert_resumes(toy, "out.npz", *flags) == min(writes // 4 * 4, 120)


def test_frames_that_did_not_reach_the_disk_are_not_counted(toy, monkeypatch):
    def failing(self):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch:
        patch.setattr(SharedFile, "sync", failing)
        assert "Input/output" in refusal(ROLLOUT, *toy.flags, "--output=out.npy")
    assert assert_resumes(toy, "out.npy") == 0


@pytest.mark.parametrize("path", ["out.npz", "out.h5"])
def test_it_resumes_after_sealing(toy, monkeypatch, path):
    def stop(*paths):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", stop)
        assert run(ROLLOUT, *toy.flags, "--output", path).status == 130
    assert assert_resumes(toy, path) == 3 * 23


def test_a_damaged_record_costs_its_trajectory_alone(toy):
    interrupted(toy, 17, "--output=out.npz", "--step=4", "--batch=1")
    with open("out.npz.unfinished/run.journal", "r+b") as file:
        file.seek(journal.SIZE + 13)
        file.write(b"\xff")
    assert assert_resumes(toy, "out.npz", "--step=4") == 23 + 8


def test_changes_are_refused_and_the_run_is_kept(toy):
    interrupted(toy, 5, "--output=out.nc")
    before = contents_of("out.nc.unfinished")
    np.save("other.npy", np.where(toy.start == toy.start[2, 2, 1, 3, 3], 0, toy.start))
    write_bare_engine(Path("other.onnx"), toy_rollout.SPEC, note="trained on")
    for flag, cause in {
        "--seed=1": "begun with --seed 0.",
        "--frames=24": "--frames 23",
        "--tau=4": "--tau 5.0",
        "--step=2": "no --step",
        "--samples=3": "--samples 2",
        "--ddim-steps=2": "--ddim-steps 1",
        "--ensemble=2": "--ensemble 1",
        "--given=2": "--given 3",
        "--input=other.npy": "another input",
        "--engine=other.onnx": "another engine",
    }.items():
        assert cause in refusal(ROLLOUT, *toy.flags, "--output=out.nc", "--resume", flag)
    assert "holds an unfinished run" in refusal(ROLLOUT, *toy.flags, "--output=out.nc")
    assert "must be" in refusal(ROLLOUT, *toy.flags, "--output=out.nc", "--overwrite", "--step=9")
    assert contents_of("out.nc.unfinished") == before
    shutil.copy("toy.onnx", "moved.onnx")
    os.utime("start.npy")
    succeed(ROLLOUT, *toy.flags, "--output=out.nc", "--resume", "--engine=moved.onnx")
    assert "already complete" in succeed(ROLLOUT, *toy.flags, "--output=out.nc", "--resume").out


@pytest.mark.parametrize("output", ["out.nc", "out.h5", "out.npz", "out.npy"])
@pytest.mark.parametrize("rule", ["--tau=inf", "--step=2"])
def test_resuming_a_finished_run_succeeds_only_if_the_output_is_known_to_be_its_own(
    toy, output, rule
):
    command = ROLLOUT, *toy.flags, f"--output={output}", "--resume", rule, f"--seed={2**64 - 1}"
    succeed(*command)
    before = Path(output).read_bytes()
    toy.before_window = lambda: pytest.fail("it has started")
    np.save("other.npy", toy.start + 1)
    if output == "out.npy":
        refusals = {"--batch=1": "cannot record"}
    else:
        assert '"already_complete": true' in succeed(*command, "--json", "--batch=1").out
        refusals = {"--frames=9": "--frames 23", "--input=other.npy": "another input"}
    for flag, cause in refusals.items():
        message = refusal(*command, flag)
        assert cause in message and "--overwrite" not in message
    assert Path(output).read_bytes() == before
    assert not Path(f"{output}.unfinished").exists()
    Path(output).write_bytes(before[:-99])
    assert "record which input" in refusal(*command)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("run.json", '{"diffusion_rollout_unfinished": 4}', "in format 4"),
        ("run.json", '{"diffusion_ro', "damaged"),
        ("output.partial", "", "cut short"),
        ("run.journal", "", "cut short"),
    ],
)
def test_a_run_that_cannot_be_resumed_goes_only_with_overwrite(toy, name, text, cause):
    interrupted(toy, 5, "--output=out.npy")
    Path("out.npy.unfinished", name).write_text(text)
    before = contents_of("out.npy.unfinished")
    assert cause in refusal(ROLLOUT, *toy.flags, "--output=out.npy", "--resume")
    assert contents_of("out.npy.unfinished") == before
    told = succeed(ROLLOUT, *toy.flags, "--output=out.npy", "--overwrite").err
    assert "discarded" in told or name == "run.journal"
    np.testing.assert_array_equal(np.load("out.npy"), toy.engine.rollout(toy.start, 23).frames)


def test_an_old_output_stays_until_the_new_one_is_whole(toy):
    Path("out.npy").write_text("mine")
    interrupted(toy, 5, "--output=out.npy", "--overwrite")
    assert Path("out.npy").read_text() == "mine"
    assert_resumes(toy, "out.npy")


def test_a_file_that_appears_meanwhile_is_not_replaced(toy):
    toy.before_window = lambda: Path("out.npy").write_text("mine")
    for flags in ([], ["--resume"]):
        assert "has appeared" in refusal(ROLLOUT, *toy.flags, "--output=out.npy", *flags)
    toy.before_window = lambda: None
    assert Path("out.npy").rename("mine.npy").read_text() == "mine"
    assert assert_resumes(toy, "out.npy") == 3 * 23


def test_two_runs_cannot_write_one_output(toy):
    with toy_rollout.started(*toy.flags, "--output=out.h5", TOY_FAULT="0 5 wait") as first:
        while not Path("waiting-0").exists():
            assert first.poll() is None
            time.sleep(0.02)
        for flag in ("--resume", "--overwrite", "--seed=0"):
            assert "another run is writing" in refusal(ROLLOUT, *toy.flags, "--output=out.h5", flag)
    assert assert_resumes(toy, "out.h5") > 0


def test_what_cannot_be_done_is_refused_before_the_work(toy, monkeypatch):
    toy.before_window = lambda: pytest.fail("it has started")
    flags = [*toy.flags, "--output=out.nc"]
    assert "has room for" in refusal(ROLLOUT, *flags, "--frames=100000000", "--ensemble=9999")
    assert "at most 65536" in refusal(ROLLOUT, *flags, "--ensemble=65537")
    assert "at most 100000000" in refusal(ROLLOUT, *flags, "--frames=100000001")
    assert "batch must be" in refusal(ROLLOUT, *flags, "--batch=40000")
    assert "needs the --output" in refusal(ROLLOUT, *toy.flags, "--resume")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10_000))
        assert "its disk has room for" in refusal(ROLLOUT, *flags)
    toy.start[2, 2, 0, 0, 0] = np.nan
    np.save("start.npy", toy.start)
    for arguments in (flags, toy.flags):
        assert "trajectory 2, frame 2" in refusal(ROLLOUT, *arguments, "--batch=1")
    assert sorted(os.listdir()) == ["start.npy", "toy.onnx"]
