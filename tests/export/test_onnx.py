"""dit.onnx against PyTorch, on each library that runs it."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from export import models, onnx_engine, parity
from runtime import Engine, EngineError, InputError, Spec, _core
from runtime.backends import ONNX_BACKENDS
from tests.support import oracle
from tests.support.commands import succeed
from tests.support.denoisers import assert_same
from tests.support.models import SMALL, random_checkpoint, random_context
from tests.support.paths import STORED

BACKENDS = list(ONNX_BACKENDS)


@pytest.fixture(params=BACKENDS)
def backend(request):
    pytest.importorskip(f"runtime.backends.{request.param}")
    return request.param


@pytest.fixture(scope="module")
def causal():
    return random_checkpoint(**SMALL | {"mask": "causal"})


@pytest.fixture(scope="module")
def causal_onnx(causal, tmp_path_factory):
    return open_built(causal, tmp_path_factory.mktemp("engine")).path


def open_built(checkpoint, tmp_path, **options):
    path = tmp_path / "dit.onnx"
    path.write_bytes(onnx_engine.build(checkpoint))
    return Engine(path, **{"backend": "onnxruntime"} | options)


def random_shape(seed):
    rng = np.random.default_rng(seed)
    return {
        "grid": tuple(int(n) for n in rng.integers(3, 23, 2)),
        "channels": int(rng.integers(1, 4)),
        "context": int(rng.integers(1, 4)),
        "future": int(rng.integers(1, 4)),
        "patch": int(rng.integers(3, 9)),
        "width": 48,
        "heads": int(rng.integers(1, 4)),
        "depth": int(rng.integers(1, 3)),
        "mask": ("full", "causal")[seed % 2],
        "periodic": (seed % 3 == 0, seed % 4 == 0),
    }


@pytest.mark.parametrize("seed", range(8))
def test_the_graph_matches_pytorch_at_any_shape(seed, tmp_path, backend):
    checkpoint = random_checkpoint(seed, **random_shape(seed))
    engine = open_built(checkpoint, tmp_path, backend=backend)
    onnx.checker.check_model(engine.path, full_check=True)
    spec, rng = checkpoint.spec, np.random.default_rng(seed)
    context, x = (
        rng.standard_normal((3, n, *spec.frame_shape), np.float32)
        for n in (spec.context, spec.future)
    )
    expected = parity.predict(checkpoint.model, context, x, 0.3, torch.float64)
    error = parity.relative_error(engine.denoise(context, x, 0.3), expected)
    assert error < (2**-7 if "bf16" in engine.backend else 1e-5)


def test_a_causal_engine_shares_contexts_and_takes_leading_frames(causal, causal_onnx, backend):
    engine, spec = Engine(causal_onnx, backend=backend), causal.spec
    rng = np.random.default_rng(0)
    context = rng.standard_normal((2, spec.context, *spec.frame_shape), np.float32)
    x = rng.standard_normal((6, spec.future, *spec.frame_shape), np.float32)
    expected = parity.predict(causal.model, context, x, 0.3, torch.float64)
    for n in range(1, spec.future + 1):
        error = parity.relative_error(engine.denoise(context, x[:, :n], 0.3), expected[:, :n])
        assert error < (2**-7 if "bf16" in engine.backend else 1e-5)


def test_the_causal_graph_runs_whole_and_as_two_batched_passes(causal, causal_onnx):
    """The passes as the CUDA provider gets them."""
    from runtime.backends.onnxruntime import ort

    file = _core.EngineFile(str(causal_onnx))
    whole, encode, denoise = (
        ort.InferenceSession(model)
        for model in (bytes(file.data), file.encode_pass(), file.denoise_pass())
    )
    context = random_context(causal.spec, 3)
    feed = {"x": random_context(causal.spec, 6, seed=1), "level": np.float32([0.3])}
    cache = dict(zip(file.cache, encode.run(list(file.cache), {"context": context}), strict=True))
    assert {name: tensor.shape[1:] for name, tensor in cache.items()} == file.cache
    expected = parity.predict(causal.model, context, feed["x"], 0.3, torch.float64)
    for v in (whole.run(None, feed | {"context": context}), denoise.run(None, feed | cache)):
        assert parity.relative_error(v[0], expected) < 1e-5
    stored = [tensor.name for tensor in onnx.load(causal_onnx).graph.initializer]
    assert stored == list(causal.model.state_dict())


def test_the_context_is_encoded_once_a_window_for_each_trajectory(causal, causal_onnx, monkeypatch):
    from runtime.backends.onnxruntime import ort

    engine, run, feeds = Engine(causal_onnx, backend="onnxruntime"), ort.InferenceSession.run, []
    monkeypatch.setattr(
        ort.InferenceSession, "run", lambda *given: feeds.append(given[2]) or run(*given)
    )
    engine.rollout(random_context(causal.spec, 2), 4, step=2, samples=3, ddim_steps=5)
    assert sum("context" in feed for feed in feeds) == 2 * 2
    assert [feed["x"].shape[:2] for feed in feeds if "x" in feed] == [(1, 2)] * (2 * 2 * 3 * 5)


def test_a_cache_of_unknown_size_is_refused(causal_onnx, tmp_path):
    model = onnx.load(causal_onnx)
    model.graph.value_info[0].type.tensor_type.shape.dim[2].dim_param = "tokens"
    spec = Engine(causal_onnx, backend="onnxruntime").spec
    onnx.helper.set_model_props(model, {"diffusion_rollout": spec.to_json()})
    onnx.save(model, tmp_path / "dit.onnx")
    with pytest.raises(EngineError, match=r"'cache\.0\.keys' must be float32, with a fixed size"):
        Engine(tmp_path / "dit.onnx")


def test_causal_files_of_format_1_give_the_frames_that_they_gave(tmp_path, backend):
    with np.load(STORED / "format_1_causal.npz") as stored:
        context, frames, uncertainty = (stored[n] for n in ("context", "frames", "uncertainty"))
    path = STORED / "format_1_causal.onnx"
    engines = [Engine(path, backend=backend)] + [
        open_built(models.load(path.with_suffix(suffix)), tmp_path, backend=backend)
        for suffix in (".onnx", ".safetensors")
    ]
    assert [engine.spec.causal for engine in engines] == [False, True, True]
    for engine in engines:
        result, tolerance = engine.rollout(context, 5, step=2), 1e-5
        if "bf16" in engine.backend:
            tolerance = 2**-6
        assert parity.relative_error(result.frames, frames) < tolerance
        assert parity.relative_error(result.uncertainty, uncertainty) < tolerance
        assert engine.settings().tau == 1e3


@pytest.mark.parametrize("rows", [1, 2, 3, 240])
def test_the_graph_takes_any_number_of_rows(small, small_onnx, rows):
    from runtime.backends.onnxruntime import ort

    session = ort.InferenceSession(small_onnx)

    def denoise(context, x, level):
        return session.run(None, {"context": context, "x": x, "level": np.float32([level])})[0]

    assert parity.check(small.model, denoise, half=False, rows=rows).error < 1e-5


def test_large_activations_do_not_overflow(small, small_onnx):
    context = random_context(small.spec) * 1e4
    x = np.ones((1, small.spec.future, *small.spec.frame_shape), np.float32)
    v = Engine(small_onnx, backend="onnxruntime").denoise(context, x, 1.0)
    assert (
        parity.relative_error(v, parity.predict(small.model, context, x, 1.0, torch.float64)) < 1e-4
    )


def test_a_whole_rollout_matches_the_oracle_around_pytorch(small, small_onnx):
    def network(context, x, level):
        return parity.predict(small.model, context, x, level, torch.float64)

    start = random_context(small.spec)
    result = Engine(small_onnx, backend="onnxruntime").rollout(start, 7, ddim_steps=3, seed=5)
    frames, uncertainty, step = oracle.rollout(network, small.spec, start[0], 7, 1e3, 2, 3, 5, 0)
    np.testing.assert_allclose(result.frames[0], frames, atol=1e-4)
    np.testing.assert_allclose(result.uncertainty[0], uncertainty, rtol=1e-4)
    np.testing.assert_array_equal(result.step[0], step)


def test_bits_do_not_depend_on_batch_order_or_threads(tmp_path, backend):
    checkpoint = random_checkpoint(depth=2)  # wide enough that a library splits it among threads
    start, rows = random_context(checkpoint.spec, 3), [2, 0, 2, 1]
    engine = open_built(checkpoint, tmp_path, backend=backend, threads=1)
    expected = engine.rollout(start, 7, ddim_steps=2)
    for threads, batch in [(2, 3), (4, 1), (7, 1)]:
        engine = Engine(engine.path, backend=backend, threads=threads)
        assert_same(
            engine.rollout(start[rows], 7, ddim_steps=2, batch=batch, ids=rows), expected, rows
        )


def test_nor_do_they_with_a_cache_and_short_windows(tmp_path, backend):
    checkpoint = random_checkpoint(depth=2, future=3, mask="causal")
    start, rows = random_context(checkpoint.spec, 3), [2, 0, 2, 1]
    engine = open_built(checkpoint, tmp_path, backend=backend, threads=1)
    tau = float(np.quantile(engine.rollout(start, 3, ddim_steps=1).uncertainty, 0.3))
    settings = {"frames": 8, "ddim_steps": 1, "tau": tau, "short_windows": True}
    expected = engine.rollout(start, **settings)
    assert len({tuple(steps) for steps in expected.step}) > 1 and (expected.step == 1).any()
    for threads, batch in [(2, 3), (4, 1)]:
        engine = Engine(engine.path, backend=backend, threads=threads)
        assert_same(engine.rollout(start[rows], batch=batch, ids=rows, **settings), expected, rows)


def test_each_block_has_one_attention_node_with_a_local_function(small, small_onnx):
    model = onnx.load(small_onnx)
    custom = [node.op_type for node in model.graph.node if node.domain]
    assert custom == [model.functions[0].name] * small.model.config.depth


def test_two_checkpoints_of_one_shape_stay_apart(small, small_onnx, tmp_path):
    other = random_checkpoint(seed=1, **SMALL)
    first, second = Engine(small_onnx, backend="onnxruntime"), open_built(other, tmp_path)
    parity.check(small.model, first.denoise, half=False)
    parity.check(other.model, second.denoise, half=False)
    with pytest.raises(EngineError, match="does not match"):
        parity.check(small.model, second.denoise, half=False)


def test_the_checkpoint_comes_back_out_of_the_engine(small, small_onnx):
    restored = models.load(small_onnx)
    assert (restored.spec, restored.model.config) == (small.spec, small.model.config)
    torch.testing.assert_close(
        restored.model.state_dict(), small.model.state_dict(), rtol=0, atol=0
    )


def test_a_graph_from_elsewhere_runs_with_the_documented_metadata(tmp_path, backend):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        mine (float[n, 1, 1, 4, 6] context, float[n, 2, 1, 4, 6] x, float[1] level)
            => (float[n, 2, 1, 4, 6] v)
        { scaled = Mul(x, level)  same = Sub(x, scaled)  v = Sub(same, context) }
    """)
    spec = Spec(grid=(4, 6), channels=("u",), context=1, future=2, mean=(0.0,), std=(1.0,))
    onnx.helper.set_model_props(model, {"diffusion_rollout": spec.to_json()})
    onnx.save(model, tmp_path / "mine")
    start = np.arange(24.0).reshape(1, 1, 4, 6)
    frames = Engine(tmp_path / "mine", backend=backend).rollout(start, 3, ddim_steps=1).frames
    np.testing.assert_allclose(frames[0], np.repeat(start, 3, axis=0), atol=1e-6)

    wrong = dataclasses.replace(spec, future=3)
    onnx.helper.set_model_props(model, {"diffusion_rollout": wrong.to_json()})
    onnx.save(model, tmp_path / "mine")
    with pytest.raises(EngineError, match="cannot run"):
        Engine(tmp_path / "mine", backend=backend).rollout(start, 3)


def test_an_unknown_back_end_is_refused(small_onnx):
    with pytest.raises(InputError, match="onnxruntime"):
        Engine(small_onnx, backend="tvm")


def test_it_runs_on_one_allowed_core_without_torch_or_telemetry(small_onnx, backend, tmp_path):
    program = f"""
import os, sys
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
import numpy as np, runtime
engine = runtime.Engine({str(small_onnx)!r}, backend={backend!r})
engine.rollout(np.zeros((2, *engine.spec.frame_shape)), 2)
assert engine.threads == 1 and "torch" not in sys.modules
assert not sys.modules.get("openvino_telemetry")
"""
    # Both libraries keep an identifier under the home folder when their telemetry is on.
    unset = ("CI", "ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME")
    environment = {k: v for k, v in os.environ.items() if k not in unset} | {"HOME": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert list(tmp_path.iterdir()) == []


def test_fp16_weights_halve_the_file_and_are_read_back(small_onnx, tmp_path):
    half = tmp_path / "half.onnx"
    succeed("export", small_onnx, "--output", half, "--fp16")
    assert half.stat().st_size < 0.65 * small_onnx.stat().st_size
    wide, narrow = (onnx_engine.read_checkpoint(p).model.head.weight for p in (small_onnx, half))
    assert narrow.equal(wide.half().float())
