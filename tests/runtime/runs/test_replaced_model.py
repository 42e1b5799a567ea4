"""Unfinished runs whose bundled model is replaced.

stored/unfinished_runs.tar.xz has a folder for each of two releases, with what its rollout command
left when it was stopped. Each has a run on every model that the release bundled, and runs of
`TOY_FLAGS`, stopped after 9, 2 and 0 frames of their three trajectories, beside a whole one.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xarray as xr

import runtime
from runtime import Meaning, State, Withheld, bundled
from runtime.scores import metrics
from runtime.writers import netcdf, unfinished
from tests.support import toy_rollout
from tests.support.commands import refusal, run, succeed
from tests.support.denoisers import lenient, write_bare_engine
from tests.support.interruptions import ROLLOUT, interrupted
from tests.support.paths import STORED

OLDER, NEWER = RELEASES = "9b4616f", "fb629d6"
TOY_FLAGS = "--input=start.npy", "--frames=9", "--step=2"
DONE = 9, 2, 0
SUCCESSOR = dataclasses.replace(
    toy_rollout.SPEC,
    context=3,
    future=2,
    mean=(0.4, -2.0),
    time_step=0.5,
    ddim_steps=2,
    calibrations=(lenient(2, tau=9.0, tolerance=1e9, error_gain=0.1),),
)


def unpack(release):
    with tarfile.open(STORED / "unfinished_runs.tar.xz") as archive:
        archive.extractall("stored", filter="data")
    shutil.copytree(Path("stored", release), ".", dirs_exist_ok=True)


def contents_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def bundle(toy, monkeypatch):
    """The only bundled model is `toy`, and this replaces it."""
    monkeypatch.setattr(bundled, "FOLDER", Path("models").resolve())
    bundled.FOLDER.mkdir()
    shutil.copy("toy.onnx", bundled.FOLDER)
    return lambda spec=SUCCESSOR: write_bare_engine(bundled.FOLDER / "toy.onnx", spec)


@pytest.fixture(params=RELEASES)
def release(request, bundle, monkeypatch):
    """Its runs on toy.onnx, as if it had bundled that, and today's bundle had a successor."""
    unpack(request.param)
    bundle()
    read = {"context": 2, "time_step": None, "meaning": None}
    checksum = hashlib.sha256(Path("toy.onnx").read_bytes()).hexdigest()[:32]
    monkeypatch.setitem(bundled.RELEASED, checksum, bundled.ReleasedModel("toy-0.2", "toy", read))
    return request.param


def resume(output, *flags):
    return succeed(ROLLOUT, *TOY_FLAGS, f"--output={output}", "--resume", *flags)


def test_given_its_old_engine_a_run_goes_on_as_it_would_have(release):
    assert "replaced" not in resume("out.npz", "--engine=toy.onnx").err
    with np.load("out.npz") as ours, np.load("whole.npz") as theirs:
        assert ours.keys() == theirs.keys()
        # The toy network is NumPy's, whose last digits may differ among machines.
        np.testing.assert_allclose(ours["frames"], theirs["frames"], rtol=1e-5, atol=1e-6)
        frames = ours["frames"]
    succeed(ROLLOUT, *TOY_FLAGS, "--engine=toy.onnx", "--output=today.npy")
    np.testing.assert_array_equal(frames[2], np.load("today.npy")[2])


@pytest.mark.parametrize(
    ("suffix", "engine"), [("npy", ["--engine=toy"]), ("npz", ["--engine=toy-0.2"]), ("nc", [])]
)
def test_otherwise_the_successor_goes_on_and_the_output_says_where(release, suffix, engine):
    output = f"out.{suffix}"
    done = resume(output, *engine, "--json")
    assert "toy-0.2 of an earlier release" in done.err and "model_changed_at" in done.err
    summary = json.loads(done.out)
    assert (summary["resumed_frames"], summary["model_changed"]) == (sum(DONE), 2)
    assert not Path(f"{output}.unfinished").exists()

    if suffix == "npy":
        record = json.loads(Path("out.npy.model-change.json").read_text())
    elif suffix == "npz":
        record = dict(np.load(output))
    else:
        record = {**(file := xr.load_dataset(output)).attrs, **file}
    np.testing.assert_array_equal(record["model_changed_at"], [-1, 2, 0])
    successor = toy_rollout.open_engine("toy")
    if suffix != "npz":
        assert record["successor_engine_sha256"] == successor.sha256
        assert record["successor_ddim_steps"] == 2

    frames, old = np.asarray(runtime.read(output)), np.load("whole.npz")
    for row, count in enumerate(DONE):
        np.testing.assert_array_equal(frames[row, :count], old["frames"][row, :count])
    start, pieces = np.load("start.npy"), []
    context = np.concatenate([start[1], frames[1, :2]])
    successor.stream([State(context, 1, done=2, gathered=1.0)], pieces.extend, 9, step=2)
    np.testing.assert_array_equal(frames[1, 2:], np.concatenate([p.frames for p in pieces]))
    fresh = successor.rollout(start, 9, step=2)
    np.testing.assert_array_equal(frames[2], fresh.frames[2])

    assert fresh.trusted.all()
    if suffix != "npy":
        trusted = np.asarray(record["trusted"])
        np.testing.assert_array_equal(trusted[0], old["trusted"][0])
        assert not trusted[1, 2:].any()
        assert (trusted[2] == (release == NEWER)).all()  # the older read its input by other rules


def test_a_successor_that_is_stopped_and_replaced_in_turn_comes_to_the_same(release, toy, bundle):
    shutil.copytree("out.npz.unfinished", "unbroken.npz.unfinished")
    resume("unbroken.npz")
    toy.flags = ["--engine=toy", *TOY_FLAGS]
    assert interrupted(toy, 2, "--output=out.npz", "--resume", "--batch=1").status == 130
    assert "own copy" in refusal(
        ROLLOUT, *TOY_FLAGS, "--output=out.npz", "--resume", "--engine=toy.onnx"
    )
    bundle(dataclasses.replace(SUCCESSOR, future=5))
    assert "copy of the engine" in resume("out.npz", "--engine=toy").err
    assert Path("out.npz").read_bytes() == Path("unbroken.npz").read_bytes()


def test_a_crash_while_the_change_is_recorded_loses_nothing(release, monkeypatch):
    shutil.copytree("out.nc.unfinished", "unbroken.nc.unfinished")
    resume("unbroken.nc")

    def crash(self, path, *_):
        with path.open("r+b") as file:
            file.write(b"\xff" * 500)
            file.seek(0, 2)
            file.write(b"half a variable")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(netcdf.NetCdf, "add_model_change", crash)
        assert run(ROLLOUT, *TOY_FLAGS, "--output=out.nc", "--resume").status == 130
    resume("out.nc")
    xr.testing.assert_identical(xr.load_dataset("out.nc"), xr.load_dataset("unbroken.nc"))


def test_what_a_successor_cannot_take_over_is_refused_and_kept(release, bundle):
    before = contents_of("out.npy.unfinished")
    np.save("other.npy", np.load("start.npy") + 1)
    write_bare_engine(Path("mine.onnx"), toy_rollout.SPEC, note="trained on")
    flags = ROLLOUT, *TOY_FLAGS, "--output=out.npy", "--resume"
    assert "another engine" in refusal(*flags, "--engine=mine.onnx")
    assert "another input" in refusal(*flags, "--input=other.npy")
    assert "--seed 0" in refusal(*flags, "--seed=1")
    bundle(dataclasses.replace(SUCCESSOR, context=4))
    assert "from 4 frames, and some trajectories have only 3" in refusal(*flags)
    assert contents_of("out.npy.unfinished") == before


def test_a_record_beside_an_output_goes_when_that_is_replaced(release):
    resume("out.npy")
    succeed(ROLLOUT, *TOY_FLAGS, "--engine=toy", "--output=out.npy", "--overwrite")
    assert not Path("out.npy.model-change.json").exists()


def test_forecast_warns_of_a_successor(release):
    engine, data = toy_rollout.open_engine("toy"), runtime.read("start.npy")
    with pytest.warns(UserWarning, match="has since been replaced"):
        tally = runtime.forecast(engine, data, "out.nc", 9, step=2, resume=True)
    assert tally.model_changed.first == [(1, 2), (2, 0)]
    assert Withheld.MODEL_CHANGED in tally.withheld


def test_a_crash_while_an_old_run_gets_its_copy_leaves_it_as_it_was(release, monkeypatch):
    def crash(data, path):
        path.write_bytes(data[:9])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(unfinished, "_copy", crash)
        assert run(ROLLOUT, *TOY_FLAGS, "--output=out.npz", "--resume").status == 130
    assert "replaced" not in resume("out.npz", "--engine=toy.onnx").err


@pytest.mark.parametrize("engine", [["--engine=toy"], []])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_run_of_today_needs_nothing_that_is_bundled(toy, bundle, engine, is_deleted):
    bundle(dataclasses.replace(toy_rollout.SPEC, system="toy", meaning=Meaning()))
    np.save(bundled.start("toy"), toy.start)
    toy.flags = ["--engine=toy", "--frames=23"]
    succeed(ROLLOUT, *toy.flags, "--output=unbroken.nc")
    interrupted(toy, 5, "--output=out.nc")
    bundle()
    np.save(bundled.start("toy"), -toy.start)
    if is_deleted:
        shutil.rmtree(bundled.FOLDER)
    done = succeed(ROLLOUT, *engine, "--frames=23", "--output=out.nc", "--resume")
    assert "copy of the engine" in done.err and "resumed" in done.out
    assert Path("out.nc").read_bytes() == Path("unbroken.nc").read_bytes()
    assert not Path("out.nc.unfinished").exists()


def test_forecast_uses_the_copy_too(toy, bundle):
    toy.flags[0] = "--engine=toy"
    interrupted(toy, 5, "--output=out.npy")
    bundle()
    engine, data = toy_rollout.open_engine("toy"), runtime.read("start.npy")
    with pytest.warns(UserWarning, match="copy of the engine"):
        runtime.forecast(engine, data, "out.npy", 23, resume=True)
    np.testing.assert_array_equal(np.load("out.npy"), toy.engine.rollout(toy.start, 23).frames)


def test_the_copy_is_of_the_engine_that_runs_and_is_mended_if_damaged(toy):
    original, copy = Path("toy.onnx").read_bytes(), Path("out.npy.unfinished/engine.copy")
    Path("toy.onnx").write_text("changed since it was opened")

    def stop(frames):
        raise TimeoutError

    for _ in range(2):
        with pytest.raises(TimeoutError):
            runtime.forecast(toy.engine, toy.start, "out.npy", 23, resume=True, progress=stop)
        assert copy.read_bytes() == original
        copy.write_bytes(original[:-1])


def test_every_model_of_both_releases_has_a_successor_that_takes_its_runs(in_tmp_path, monkeypatch):
    """Whatever replaces a bundled model or its start must keep this true."""
    opened = functools.cache(lambda name: runtime.Engine(name, backend="onnxruntime"))
    monkeypatch.setattr("runtime.engine_flags.open_engine", lambda args, _: opened(args.engine))
    seen, stopped = (
        set(),
        mock.patch.object(runtime.Engine, "stream", side_effect=KeyboardInterrupt),
    )
    for release in RELEASES:
        unpack(release)
        for folder in Path("stored", release).glob("[!o]*.unfinished"):
            checksum = json.loads((folder / "run.json").read_text())["run"]["engine"][:32]
            seen.add(checksum)
            model, output = bundled.RELEASED[checksum], folder.stem
            kept = np.fromfile(folder / "output.partial", np.float32, offset=128)
            flags = f"--engine={model.name}", "--frames=2", "--step=1", f"--output={output}"
            # Two of the runs have a frame. For the others it is enough that they are accepted.
            with contextlib.nullcontext() if kept.any() else stopped:
                done = run(ROLLOUT, *flags, "--resume")
            is_replaced = not opened(model.successor).sha256.startswith(checksum)
            assert ("has since been replaced" in done.err) == is_replaced
            assert done.status == (0 if kept.any() else 130), done.err
            if kept.any():
                first, second = np.load(output)[0]
                np.testing.assert_array_equal(first.ravel(), kept[: first.size])
                assert metrics.relative_l2(second[None, None], first[None, None]) < 0.5
    assert seen == bundled.RELEASED.keys()
