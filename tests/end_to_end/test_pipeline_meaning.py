"""What the training data means reaches the engine, through every command on the way."""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from export.plan import builder
from runtime import Engine, EngineError, Meaning, Spec, read
from tests.support.commands import refusal, succeed
from tests.support.earth_data import EAST, LON, globe, in_units, model_of, winds, with_meshes, xr
from training.checkpoint import Checkpoint

BRIEFLY = ["--steps=2", "--validation=0", "--device=cpu"]


def test_a_model_remembers_its_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = globe(9)
    other = in_units(data, "m", 1e-3).roll(lon=4).assign_coords(lon=("lon", LON - 180, EAST))
    data.to_netcdf("mm.nc")
    other.to_netcdf("m.nc")
    in_units(globe(9, seed=1), "cm", 0.1).to_netcdf("valid.nc")
    data.assign_coords(lat=data.lat + 50).to_netcdf("north.nc")
    np.save("bare.npy", read("mm.nc"))
    shape = ["--preset=tiny", "--context=2", "--future=2"]
    succeed("training.train", "--data=mm.nc", "--output=a.safetensors", *shape, *BRIEFLY)
    distill = [
        "training.distill",
        "a.safetensors",
        "--output=b.safetensors",
        "--overwrite",
        *BRIEFLY,
    ]
    assert "lies elsewhere" in refusal(*distill, "--data=north.nc")
    for name in ("bare.npy", "m.nc"):
        succeed(*distill, f"--data={name}")
        spec = Checkpoint.load(Path("b.safetensors")).spec
        assert spec.meaning == read("mm.nc").meaning
        assert spec.maximum[0] == pytest.approx(float(data.rain.max()))
    assert "from cm to mm" in succeed("export.calibrate", "b.safetensors", "--input=valid.nc").err
    succeed("export", "b.safetensors", "--output=dit.onnx")
    text = succeed("runtime.info", "dit.onnx").out
    assert "rain [mm]" in text and "longitude runs from 0" in text

    flags = ["runtime.rollout", "--engine=dit.onnx", "--backend=onnxruntime", "--frames=3"]
    assert "from m to mm" in succeed(*flags, "--input=m.nc", "--output=out.nc").err
    expected = Engine("dit.onnx", backend="onnxruntime").rollout(data, 3).to_xarray()
    with xr.open_dataset("out.nc") as saved:
        np.testing.assert_allclose(saved.frames[:, :, 0], expected.rain, atol=1e-3)
    assert "lies elsewhere" in refusal(*flags, "--input=north.nc")


def test_bare_arrays_need_none_of_the_libraries_for_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", read(globe(9)))
    for name in ("xarray", "cf_xarray", "pint", "cftime", "h5netcdf", "hdf5plugin"):
        monkeypatch.setitem(sys.modules, name, None)
    shape = ["--preset=tiny", "--context=2", "--future=2", "--time-step=0.1"]
    succeed("training.train", "--data=a.npy", "--output=a.safetensors", *shape, *BRIEFLY)
    succeed("export", "a.safetensors", "--output=dit.onnx")
    flags = ["--engine=dit.onnx", "--backend=onnxruntime", "--frames=2", "--output=out.npz"]
    succeed("runtime.rollout", "--input=a.npy", *flags)
    assert np.isfinite(np.load("out.npz")["frames"]).all()


def test_a_bundled_model_heeds_the_files_word_and_an_earlier_one_stays_so():
    assert Engine(backend="onnxruntime").spec.meaning == Meaning()
    stored = model_of(globe()).to_dict() | {"diffusion_rollout": 2}
    del stored["meaning"]
    assert Spec.from_dict(Spec.from_dict(stored).to_dict()).meaning is None


def test_the_meaning_is_stored_whole_and_is_small():
    for data in (winds(), with_meshes(globe().assign_coords(lat=globe().lat / 7))):
        spec = model_of(data)
        assert Spec.from_dict(json.loads(spec.to_json())) == spec
        added = len(spec.to_json()) - len(dataclasses.replace(spec, meaning=None).to_json())
        assert 50 < added < builder.NAME_LIMIT / 12
    with pytest.raises(EngineError, match="each channel"):
        Spec.from_dict(spec.to_dict() | {"meaning": {"units": ["m", "s"]}})
