"""python -m runtime.rollout."""

import dataclasses
import json
import pickle

import numpy as np
import pytest

from runtime import Engine, InputError, engine_flags, files
from tests.support.commands import refusal, succeed
from tests.support.denoisers import write_bare_engine
from tests.support.models import random_context

ROLLOUT = "runtime.rollout"


@pytest.fixture
def start(small):
    return random_context(small.spec, 2)


@pytest.fixture
def flags(small_onnx, start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("start.npy", start)
    return [
        "--engine",
        small_onnx,
        "--backend=onnxruntime",
        "--input=start.npy",
        "--frames=5",
        "--ddim-steps=3",
    ]


def test_the_output_is_what_the_engine_returns(flags, small_onnx, start):
    summary = json.loads(succeed(ROLLOUT, *flags, "--output=out.npz", "--seed=3", "--json").out)
    text = succeed(ROLLOUT, *flags, "--output=OUT.NPY", "--seed=3").out
    expected = Engine(small_onnx, backend="onnxruntime").rollout(start, 5, ddim_steps=3, seed=3)
    with np.load("out.npz") as saved:
        assert saved.files == ["frames", "uncertainty", "step", "trusted"]
        for name in saved:
            np.testing.assert_array_equal(saved[name], getattr(expected, name), strict=True)
    np.testing.assert_array_equal(np.load("OUT.NPY"), expected.frames)
    assert summary.items() >= {"device": "cpu", "mean_step": 3, "tau": 1e3, "frames": 5}.items()
    for word in ("dit.onnx", "ONNX Runtime", "cpu", "mean step  3.00", "frames per second"):
        assert word in text


def test_it_says_when_there_is_no_tau(flags):
    assert (
        "fixed steps of 3 frames and trusts no frame"
        in succeed(ROLLOUT, *flags, "--ddim-steps=2").err
    )
    assert "not calibrated" not in succeed(ROLLOUT, *flags).err


def test_it_points_to_the_fast_engine_on_a_gpu_machine(flags, monkeypatch):
    monkeypatch.setattr("runtime._core.has_gpu", lambda: True)
    assert "--output dit.kernels" in succeed(ROLLOUT, *flags).err
    assert "dit.kernels" not in succeed(ROLLOUT, *flags, "--device=cpu").err


def test_files_as_users_save_them_give_the_same_frames(flags, start):
    succeed(ROLLOUT, *flags, "--output=clean.npy")
    np.save("wide.npy", np.asfortranarray(start.astype(">f8")))
    np.savez_compressed("lone.npz", u=start)
    np.savez("named.npz", frames=start, time=np.arange(2))
    np.save("single.npy", start[0])
    for name in ("wide.npy", "lone.npz", "named.npz", "single.npy"):
        succeed(ROLLOUT, *flags, "--input", name, "--output=out.npy", "--overwrite")
        frames = np.load("out.npy")
        np.testing.assert_array_equal(frames, np.load("clean.npy")[: len(frames)])


def test_bad_inputs_are_named_and_nothing_is_written(flags, start, tmp_path):
    np.save("turned.npy", start.swapaxes(3, 4))
    np.save("flat.npy", start[0, 0])
    np.save("nan.npy", np.where(start == start[1, 1, 0, 2, 3], np.nan, start))
    np.save("text.npy", np.array(["a"]))
    np.save("objects.npy", np.array([{}]))
    np.savez("two.npz", u=start, v=start)
    whole = (tmp_path / "start.npy").read_bytes()
    for name, data in {
        "cut.npy": whole[:-9],
        "empty.npy": b"",
        "pickle.npy": pickle.dumps(start),
        "cut.npz": (tmp_path / "two.npz").read_bytes()[:999],
    }.items():
        (tmp_path / name).write_bytes(data)
    for name, message in {
        "cut.npy": "cut short",
        "cut.npz": "cut short",
        "empty.npy": "is empty",
        "pickle.npy": "is not a .npy",
        "turned.npy": "shape (2, 2, 2, 20, 12)",
        "flat.npy": "from 2 observed frames",
        "nan.npy": "trajectory 1, frame 1, channel 0",
        "text.npy": "real numbers",
        "objects.npy": "real numbers",
        "two.npz": "--fields u_0,u_1",
        "missing.npy": "missing.npy does not exist",
    }.items():
        assert message in refusal(ROLLOUT, *flags, "--input", name, "--output=out.npy")
    assert not (tmp_path / "out.npy").exists()


def test_existing_files_are_safe(flags, tmp_path):
    (tmp_path / "out.npy").write_text("mine")
    (tmp_path / "link.npy").symlink_to("start.npy")
    assert "--overwrite" in refusal(ROLLOUT, *flags, "--output=out.npy")
    assert "step must be" in refusal(ROLLOUT, *flags, "--output=out.npy", "--overwrite", "--step=9")
    assert (tmp_path / "out.npy").read_text() == "mine"
    for name in ("start.npy", "link.npy"):
        assert "also an input" in refusal(ROLLOUT, *flags, "--output", name, "--overwrite")
    assert "the folder no does not exist" in refusal(ROLLOUT, *flags, "--output=no/out.npy")
    assert ".npy or .npz or .h5 or .nc" in refusal(ROLLOUT, *flags, "--output=out.csv")


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    path = tmp_path / "out.npy"
    path.write_text("mine")
    with pytest.raises(OSError, match="full"), files.replacing(path) as partial:
        partial.write_text("half")
        raise OSError("full")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("out.npy", "mine")]


def test_a_diverged_forecast_fails_and_is_kept_under_another_name(flags, start, tmp_path):
    start[1] = 3e38
    np.save("start.npy", start)
    assert "trajectory 1 at frame 0" in refusal(ROLLOUT, *flags, "--output=out.npz")
    assert not (tmp_path / "out.npz").exists()
    with np.load("out.diverged.npz") as kept:
        assert np.isfinite(kept["frames"][0]).all()
        assert np.isnan(kept["frames"][1]).all()
        assert not kept["trusted"][1].any()


def test_the_bundled_start_is_not_forced_on_another_grid(small_onnx):
    assert "with --input" in refusal(ROLLOUT, "--engine", small_onnx)


def test_an_engine_gets_the_start_of_its_own_system(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.bundled.FOLDER", tmp_path)
    np.save("waves.npy", toy.start)
    write_bare_engine(tmp_path / "waves.onnx", dataclasses.replace(toy.engine.spec, system="waves"))
    run = succeed(ROLLOUT, "--engine=waves.onnx", "--frames=2", "--output=out.npy")
    assert "the bundled waves start" in run.out
    np.testing.assert_array_equal(np.load("out.npy"), toy.engine.rollout(toy.start, 2).frames)
    assert "with --input" in refusal(ROLLOUT, "--engine=toy.onnx")


def test_limits_are_refused_before_an_engine_is_opened():
    for name, most in engine_flags.LIMITS.items():
        flag = f"--{name.replace('_', '-')}={most + 1}"
        assert f"at most {most}," in refusal(ROLLOUT, "--engine=missing.onnx", flag)


@pytest.mark.parametrize("name", ["samples", "ddim_steps"])
def test_those_limits_are_the_cores(toy, name):
    most = engine_flags.LIMITS[name]
    assert getattr(toy.engine.settings(**{name: most}), name) == most
    with pytest.raises(InputError):
        toy.engine.settings(**{name: most + 1})
