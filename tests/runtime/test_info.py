"""python -m runtime.info."""

import dataclasses
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from runtime import Calibration, DeviceError
from runtime.backends.survey import survey
from runtime.engine.spec import KEY
from tests.support.commands import refusal, succeed
from tests.support.data_files import dataset
from tests.support.denoisers import write_bare_engine

INFO = "runtime.info"


@pytest.fixture(autouse=True)
def without_a_gpu(tmp_path, monkeypatch):
    def open_gpu(ordinal):
        raise DeviceError("no NVIDIA driver was found")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("runtime._core.open_gpu", open_gpu)


def report(*arguments):
    return json.loads(succeed(INFO, *arguments, "--json").out)


def test_it_says_which_back_ends_work_and_why_not(monkeypatch):
    monkeypatch.setitem(sys.modules, "runtime.backends.openvino", None)
    found = {row["name"]: row for row in report()["backends"]}
    assert found["ONNX Runtime CPU"]["works"]
    assert not any(found[name]["works"] for name in ("OpenVINO", "ONNX Runtime CUDA"))
    assert not any(row["works"] for row in found.values() if row["engine"] != "dit.onnx")
    assert "pip install 'openvino>=" in found["OpenVINO"]["detail"]
    assert "no NVIDIA driver" in found["Triton kernels"]["detail"]
    assert "no NVIDIA driver" in succeed(INFO).out


def test_a_gpu_is_named(monkeypatch):
    gpu = SimpleNamespace(name="H100", capability=(9, 0))
    monkeypatch.setattr("runtime._core.open_gpu", lambda ordinal: gpu)
    monkeypatch.setattr("runtime.backends.survey.Engine", lambda *_, **__: None)
    monkeypatch.setattr("runtime.backends.tensorrt.installed", lambda name: False)
    found = {finding.name: finding for finding in survey()}
    assert (found["Triton kernels"].works, found["Triton kernels"].detail) == (True, "H100, sm_90")
    assert "pip install 'tensorrt>=" in found["TensorRT"].detail


def test_every_kind_of_engine_is_described_without_a_gpu(small, small_onnx, tmp_path):
    kernels = small.spec.to_json(program={"targets": {"sm_80": {}, "sm_90": {}}})
    safetensors.numpy.save_file({}, "dit.kernels", {KEY: kernels})
    plan = small.spec.to_json(tensorrt={"library": "tensorrt", "version": "11", "arch": "sm_89"})
    (tmp_path / "dit.plan").write_text(f"ftrt {plan}")
    for path, kind, targets in [
        (small_onnx, "onnx", []),
        ("dit.kernels", "kernels", ["sm_80", "sm_90"]),
        ("dit.plan", "plan", ["sm_89"]),
    ]:
        engine = report(path)["engine"]
        assert (engine["kind"], engine["targets"], engine["grid"]) == (kind, targets, [12, 20])
        text = succeed(INFO, path).out
        assert all(word in text for word in ["12×20", "τ = 1e+03 at 3 DDIM steps", *targets])
    assert report("cahn-hilliard")["engine"]["grid"] == [64, 64]


def test_a_calibrated_step_and_a_predicted_change_are_shown(small, tmp_path):
    calibration = Calibration(1, tau=0.5, short_windows=True, step=2)
    spec = dataclasses.replace(small.spec, calibrations=(calibration,), change_scale=0.25)
    text = succeed(INFO, write_bare_engine(tmp_path / "e.onnx", spec)).out
    assert "fixed steps of 2 (which beat τ = 0.5 with short windows)" in text
    assert "the change from the last known frame" in text


def test_data_is_described_with_its_problems(small_onnx):
    found = dataset(np.ones((3, 4, 3, 12, 20)), "uvw").assign_coords(time=[0.0, 1, 2, 4])
    found.u[0, 0, 0, 0] = np.nan
    found.transpose(..., "y", "x").to_netcdf("a.nc")
    data = report("a.nc")["data"]
    assert (data["shape"], data["channels"]) == ([3, 4, 3, 12, 20], ["u", "v", "w"])
    assert data["arrays"][0]["axes"] == ["trajectory", "time", "y", "x"]
    assert data["spacing"] == [0.5, 0.25]
    text = succeed(INFO, "a.nc").out
    assert "uneven steps" in text and "fill value" in text
    assert "this engine takes 2 channels" in refusal(INFO, "a.nc", "--engine", small_onnx)
    assert report("a.nc", "--engine", small_onnx, "--fields=w,v")["data"]["channels"] == ["w", "v"]


def test_mistakes_are_named(small, tmp_path):
    np.save("cube.npy", np.ones((8, 8, 8)))
    small.save(tmp_path / "model.safetensors")
    (tmp_path / "table.csv").write_text("1,2\n")
    assert "--axes time,x,y" in refusal(INFO, "cube.npy")
    assert report("cube.npy", "--axes=time,x,y")["data"]["shape"] == [1, 8, 1, 8, 8]
    assert "diffusion-rollout export" in succeed(INFO, "model.safetensors").out
    assert "neither an engine nor" in refusal(INFO, "table.csv")
    assert "cahn-hilliard" in refusal(INFO, "nothing")


def test_all_that_is_not_read_is_listed_with_the_reason(tmp_path):
    found = dataset(np.ones((3, 4, 2, 12, 20)), "uv").assign(
        wall=(("x", "y"), np.ones((12, 20))),
        viscosity=("trajectory", [1.0, 2, 3]),
        edges=(("time", "side"), np.ones((4, 2))),
        flux=(("trajectory", "time", "x_face", "y"), np.ones((3, 4, 11, 20))),
        case=(("trajectory", "time"), np.full((3, 4), "calm")),
    )
    found.time.attrs["bounds"] = "edges"
    (tmp_path / "set/old").mkdir(parents=True)
    (tmp_path / "set/notes.txt").touch()
    found.to_netcdf("set/a.nc")
    reasons = {
        "wall": "no time axis",
        "viscosity": "not lie on the grid",
        "edges": "bounds of time",
    }
    reasons |= {
        "flux": "another grid",
        "case": "text",
        "old": "subfolders",
        "notes.txt": "suffix",
    }
    for flags, expected in (([], reasons), (["--fields=u"], dict.fromkeys([*reasons, "v"], ""))):
        listed, text = report("set", *flags)["data"]["left_out"], succeed(INFO, "set", *flags).out
        assert listed.keys() == expected.keys()
        assert all(
            expected[name] in why and f"{name}: {why}" in text for name, why in listed.items()
        )


def test_no_axes_are_proposed_against_the_files_word(small_onnx):
    dataset(np.ones((3, 4, 2, 20, 12)), "uv").to_netcdf("turned.nc")
    np.savez("turned.npz", u=np.ones((3, 4, 2, 20, 12)), x=np.arange(20.0), y=np.arange(12.0))
    for name in ("turned.nc", "turned.npz"):
        message = refusal(INFO, name, "--engine", small_onnx)
        assert "12×20 grid" in message and "--axes" not in message
    np.savez("lines.npz", u=np.ones((40, 21, 32)), t=np.arange(21.0), x=np.arange(32.0))
    message = refusal(INFO, "lines.npz")
    assert "must be 2-D" in message and "--axes" not in message
