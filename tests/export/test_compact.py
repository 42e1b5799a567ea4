"""The compact model's ONNX graph, its engines, and `export --grid`."""

import dataclasses

import numpy as np
import pytest
import torch
import xarray as xr

import runtime
from export import grids, models, onnx_engine, parity
from export.onnx_graph import build_graph
from export.plan import trial
from runtime import Engine, InputError, Withheld
from runtime.backends import ONNX_BACKENDS
from runtime.engine.meaning import Landmarks, Meaning
from tests.support import oracle
from tests.support.commands import refusal, succeed
from tests.support.denoisers import assert_same, lenient
from tests.support.models import COMPACT, SMALL, random_checkpoint, random_context
from training.networks.dit import Config

BACKENDS = list(ONNX_BACKENDS)


def open_engine(checkpoint, folder, backend="onnxruntime", **options):
    if backend == "openvino":
        pytest.importorskip("openvino")
    path = folder / "dit.onnx"
    path.write_bytes(onnx_engine.build(checkpoint))
    return Engine(path, backend=backend, **options)


def random_fields(rng, axes):
    channels = int(rng.integers(1, 4))
    return COMPACT | {
        "grid": tuple(rng.integers(3, 30 if axes < 3 else 12, axes).tolist()),
        "periodic": tuple((rng.random(axes) < 0.5).tolist()),
        "channels": channels,
        "conserved": tuple(np.flatnonzero(rng.random(channels) < 0.5).tolist()),
        "context": int(rng.integers(1, 4)),
        "future": int(rng.integers(1, 4)),
        "patch": int(rng.choice([2, 4, 8])),
        "attention_every": int(rng.integers(3)),
        "noise": 1,
    }


@pytest.mark.parametrize("seed", range(8))
def test_any_shape_matches_pytorch(seed, tmp_path):
    checkpoint = random_checkpoint(seed, **random_fields(np.random.default_rng(seed), 2))
    engine = open_engine(checkpoint, tmp_path, "openvino" if seed % 4 == 3 else "onnxruntime")
    assert parity.check(checkpoint.model, engine.denoise, half=False).error < 1e-5


@pytest.mark.parametrize("axes", [1, 3])
def test_the_graph_is_written_for_any_number_of_axes(axes):
    rng = np.random.default_rng(axes)
    model = parity.random_model(Config(**random_fields(rng, axes) | {"attention_every": 1}))
    session = trial.open_session(build_graph(model, half=False))
    config = model.config
    context, x = (
        rng.standard_normal((rows, frames, config.channels, *config.grid), np.float32)
        for rows, frames in [(2, config.context), (6, config.future)]
    )
    feed = {"context": context, "x": x, "level": np.ones(1, np.float32)}
    expected = model(*map(torch.tensor, feed.values())).detach().numpy()
    assert parity.relative_error(session.run(["v"], feed)[0], expected) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_rollouts_follow_pytorch_keep_the_total_and_keep_their_bits(backend, tmp_path):
    checkpoint = random_checkpoint(**COMPACT)
    engine = open_engine(checkpoint, tmp_path, backend, threads=1)
    start, spec, members = random_context(checkpoint.spec, 3), engine.spec, [0, 1, 2]
    assert spec.central and spec.noise_values == 4 * 3 * 5
    tau = float(np.quantile(engine.rollout(start, 9).uncertainty, 0.4)) * 1.001
    settings = {"frames": 8, "tau": tau, "short_windows": True}
    result = engine.rollout(start, members=members, **settings)
    assert len(np.unique(result.step)) > 1

    def network(context, x, level):
        return parity.predict(checkpoint.model, context, x, level)

    for row, member in enumerate(members):
        frames = oracle.rollout(network, spec, start[row], 8, tau, 2, 1, 0, row, member, True)[0]
        np.testing.assert_allclose(result.frames[row], frames, atol=1e-4)
    drift = result.frames.mean(axis=(3, 4), dtype=float) - start[:, -1:].mean(axis=(3, 4))
    assert np.abs(drift[..., 0]).max() < 2e-7 and np.abs(drift[..., 1]).max() > 1e-3

    other, order = open_engine(checkpoint, tmp_path, backend, threads=2), [2, 0, 1]
    for batch in (1, 3):
        again = other.rollout(start[order], ids=order, members=order, batch=batch, **settings)
        assert_same(again, result, order)


def test_an_fp16_engine_holds_its_checkpoint(tmp_path):
    checkpoint = random_checkpoint(**COMPACT)
    models.round_to_fp16(checkpoint)
    engine = open_engine(checkpoint, tmp_path, None)
    assert engine.backend == "ONNX Runtime fp32"
    assert engine.path.stat().st_size < 0.65 * checkpoint.size()
    again = models.load(engine.path).model.state_dict()
    assert all(again[name].equal(w) for name, w in checkpoint.model.state_dict().items())


def test_a_tiled_periodic_domain_gives_the_tiled_forecast_and_no_trust(tmp_path):
    fields = COMPACT | {"periodic": (True, True), "attention_every": 0}
    calibration = lenient(1, tau=1e3, tolerance=1e3, error_gain=1e-3)
    checkpoint = random_checkpoint(calibrations=[calibration], **fields)
    start = random_context(checkpoint.spec)
    small = open_engine(checkpoint, tmp_path).rollout(start, 5)
    command = "export", tmp_path / "dit.onnx", "--output", tmp_path / "large.onnx"
    assert "trusts no frame" in succeed(*command, "--grid", 24, 40).out
    engine = Engine(tmp_path / "large.onnx")
    large = engine.rollout(np.tile(start, (2, 2)), 5)
    np.testing.assert_allclose(large.frames, np.tile(small.frames, (2, 2)), atol=1e-5)
    assert small.trusted.all() and (large.withheld == Withheld.UNCALIBRATED).all()
    assert engine.spec.calibration(1).tau == 2e3
    assert "multiple of its patch size" in refusal(*command, "--overwrite", "--grid", 25, 40)
    assert "needs 2 numbers" in refusal(*command, "--overwrite", "--grid", 24)


def test_another_grid_must_have_the_spacing_and_a_region_cannot_move(tmp_path):
    def data(nx, ny, spacing):
        values = np.random.default_rng(0).standard_normal((2, nx, ny))
        fields = dict.fromkeys(("field_0", "field_1"), (("time", "x", "y"), values))
        return xr.Dataset(fields, {"x": spacing * np.arange(nx), "y": spacing * np.arange(ny)})

    checkpoint, learnt = random_checkpoint(**COMPACT), runtime.read(data(12, 20, 0.5))
    spec = dataclasses.replace(checkpoint.spec, meaning=learnt.meaning, spacing=learnt.spacing)
    engine = open_engine(
        grids.resized(dataclasses.replace(checkpoint, spec=spec), (28, 24)), tmp_path
    )
    engine.rollout(data(28, 24, 0.5), 1)
    with pytest.raises(InputError, match="spacing"):
        engine.rollout(data(28, 24, 0.25), 1)

    for name, problem in [("latitude", "one region"), ("x", "unevenly spaced")]:
        place = (Landmarks(name, "", (0, 9, 0, 1, 2, 4, 9)),)
        checkpoint.spec = dataclasses.replace(spec, meaning=Meaning(place=place))
        with pytest.raises(InputError, match=problem):
            grids.resized(checkpoint, (28, 24))
    with pytest.raises(InputError, match="only a compact model"):
        grids.resized(random_checkpoint(**SMALL), (28, 24))
