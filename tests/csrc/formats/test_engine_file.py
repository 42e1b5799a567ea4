"""Damaged and foreign files are refused with their cause."""

import dataclasses
import json

import numpy as np
import onnx
import pytest

from export import onnx_engine
from runtime import DeviceError, Engine, EngineError, _core
from tests.support.denoisers import SPEC, function_engine, toy_network, write_bare_engine
from tests.support.gpu import no_gpu_reason
from tests.support.models import SMALL, random_checkpoint
from tests.support.paths import STORED


def test_an_engine_is_recognised_by_its_content(small_onnx, tmp_path):
    renamed = tmp_path / "mödel.plan"
    renamed.write_bytes(small_onnx.read_bytes())
    assert Engine(renamed).kind == "onnx"


def test_any_truncation_or_flipped_bit_is_refused(small_onnx, tmp_path):
    data, rng, path = small_onnx.read_bytes(), np.random.default_rng(0), tmp_path / "dit.onnx"
    metadata = data.index(b'{"diffusion_rollout"')
    places = [
        0,
        1,
        len(data) - 1,
        *rng.integers(len(data), size=40),
        *metadata + rng.integers(300, size=40),
    ]
    for place in places:
        flipped = bytearray(data)
        flipped[place] ^= 1 << rng.integers(8)
        for damaged in (data[:place], flipped):
            path.write_bytes(damaged)
            with pytest.raises(EngineError, match=r"cannot use the engine .*dit\.onnx"):
                Engine(path)


def test_the_probe_catches_other_weights_where_there_is_no_checksum(small_onnx, tmp_path):
    stored = json.loads(_core.EngineFile(str(small_onnx)).metadata)
    del stored["checksum"]
    model = onnx.load_from_string(onnx_engine.build(random_checkpoint(seed=1, **SMALL)))
    onnx.helper.set_model_props(model, {"diffusion_rollout": json.dumps(stored, indent=1)})
    onnx.save(model, tmp_path / "dit.onnx")
    with pytest.raises(EngineError, match="differs from the PyTorch model"):
        Engine(tmp_path / "dit.onnx")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"diffusion_rollout": 5}, "format 5.*upgrade"),
        ({"schedule": "linear"}, "schedule"),
        ({"grid": [4, 4, 4]}, "two-dimensional"),
        ({"grid": [65536, 65536]}, "a frame must hold"),
        ({"future": 0}, "'future' is not a whole number"),
        ({"context": "4"}, "'context' is not a number"),
        ({"std": [1, 0]}, "'std' must be positive"),
        ({"mean": [0]}, "for each channel"),
        ({"calibrations": [{"tau": 1}]}, "has no 'ddim_steps'"),
    ],
)
def test_bad_metadata_is_named(tmp_path, change, message):
    with pytest.raises(EngineError, match=message):
        Engine(write_bare_engine(tmp_path / "dit.onnx", **change))


def test_channel_names_stay_as_they_are(tmp_path):
    spec = dataclasses.replace(SPEC, channels=('ρ "𝜃"\n\\', "007"))
    assert function_engine(write_bare_engine(tmp_path / "dit.onnx", spec), toy_network).spec == spec


def test_other_files_are_named_for_what_they_are(small, tmp_path):
    small.save(tmp_path / "model.safetensors")
    onnx.save(onnx.ModelProto(ir_version=9), tmp_path / "plain.onnx")
    np.save(tmp_path / "data.npy", np.zeros(3))
    for name, message in {
        "model.safetensors": "file of weights; build an engine",
        "plain.onnx": "no 'diffusion_rollout' metadata",
        "data.npy": "is a data file, not an engine",
        "missing.plan": "neither a file nor a bundled model",
        ".": "Is a directory",
    }.items():
        with pytest.raises(EngineError, match=message):
            Engine(tmp_path / name)


def test_an_unknown_device_is_refused(small_onnx):
    with pytest.raises(DeviceError, match="'cpu' or 'cuda:N'"):
        Engine(small_onnx, "gpu")


@pytest.mark.skipif(not no_gpu_reason(), reason="this machine has a GPU")
def test_a_missing_driver_is_named(small_onnx):
    with pytest.raises(DeviceError, match=r"no NVIDIA driver|no GPU support|could not find a GPU"):
        Engine(small_onnx, "cuda:0")


def test_an_engine_of_format_3_gives_the_frames_and_trust_of_its_release():
    engine = Engine(STORED / "format_3_causal.onnx", backend="onnxruntime")
    stored = np.load(STORED / "format_3_causal.npz")
    result = engine.rollout(stored["context"], 7, ddim_steps=2, members=[0, 1])
    for name in ("frames", "uncertainty", "trusted", "error_estimate"):
        np.testing.assert_allclose(getattr(result, name), stored[name], 1e-4, 1e-5, err_msg=name)
