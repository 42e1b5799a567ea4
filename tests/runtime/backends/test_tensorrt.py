"""The TensorRT denoiser, driven by the real core on the CPU, over a stand-in for the library."""

import gc
import importlib
import json
from types import SimpleNamespace

import numpy as np
import pytest

from export import metadata, onnx_engine, parity
from export.plan import builder, trial
from export.plan.choice import gpu_arch
from runtime import Engine, EngineError, _core
from runtime.backends import tensorrt
from runtime.backends.tensorrt import FULL, RTX, TensorRT
from tests.support import fake_tensorrt
from tests.support.fake_tensorrt import (
    MAX_ROWS,
    ROW_BYTES,
    Device,
    ICudaEngine,
    IExecutionContext,
    IRuntimeConfig,
    Runtime,
    make_causal,
    real,
)
from tests.support.models import COMPACT, SMALL, random_checkpoint, random_context

world = fake_tensorrt.world  # a fixture


def binding(max_rows=6, stream=77):
    addresses = {"context": 256, "x": 512, "level": 768, "v": 1024}
    return SimpleNamespace(**addresses, stream=stream, max_rows=max_rows, samples=2)


def run(denoiser, *row_counts):
    for rows in row_counts:
        denoiser.prepare(rows)
        denoiser.velocity(rows)


@pytest.mark.parametrize("name", ["tensorrt_rtx", "tensorrt_lean"])
def test_the_real_bindings_have_every_member_of_the_stand_in(name):
    if not tensorrt.installed(name):
        pytest.skip(f"needs {name}")
    module, missing = importlib.import_module(name), set()
    for fake in (Runtime, ICudaEngine, IRuntimeConfig, IExecutionContext):
        members = {member for member in vars(fake) if not member.startswith("_")}
        missing |= members - set(dir(getattr(module, fake.__name__)))
    # The lean library has full TensorRT's runtime interface.
    rtx_only = {"get_engine_validity", "create_runtime_cache", "set_runtime_cache"}
    rtx_only |= {"cuda_graph_strategy", "dynamic_shapes_kernel_specialization_strategy"}
    assert missing <= (set() if name == RTX else rtx_only)


def test_the_core_rolls_out_and_the_trial_passes(world, small, small_onnx, monkeypatch, tmp_path):
    world.model = small.model
    path = world.write(arch=tensorrt.arch_of(_core.open_cpu()))
    engine = Engine(path, "cpu", backend=TensorRT, threads=1)
    assert engine.backend.endswith("9.9, Triton attention")
    context = random_context(small.spec, trajectories=3)
    settings = {"frames": 4, "step": 2, "ddim_steps": 2, "batch": 2}
    expected = (
        Engine(small_onnx, backend="onnxruntime", threads=1).rollout(context, **settings).frames
    )
    np.testing.assert_allclose(engine.rollout(context, **settings).frames, expected, atol=1e-3)

    monkeypatch.setattr(trial, "Engine", lambda path, device: engine)
    monkeypatch.setattr(trial, "WARM_WINDOWS", 1)
    monkeypatch.setattr(trial, "TIMED_WINDOWS", 1)
    small.save(tmp_path / "model.safetensors")
    match, seconds = trial.try_plan(str(tmp_path / "model.safetensors"), str(path), False, 3)
    assert "relative error" in match and seconds > 0 and world.runs[-1][1] == 2


@pytest.fixture
def causal(world):
    return make_causal(world, cached=True)


def test_a_causal_plan_encodes_each_context_once_a_window(causal, tmp_path):
    engine = Engine(causal.write(arch=tensorrt.arch_of(_core.open_cpu())), "cpu", backend=TensorRT)
    context = random_context(engine.spec, trajectories=3)
    settings = {"frames": 4, "step": 2, "ddim_steps": 2, "batch": 2}
    engine.rollout(context, **settings)  # which also warms up each size
    causal.passes.clear()
    frames = engine.rollout(context, **settings).frames
    # Contexts, rows and frames.
    pair, single = [(2, 0, 1), (0, 4, 2), (0, 4, 2)], [(1, 0, 1), (0, 2, 2), (0, 2, 2)]
    assert causal.passes == 2 * pair + 2 * single

    (tmp_path / "dit.onnx").write_bytes(onnx_engine.build(causal.checkpoint))
    plain = Engine(tmp_path / "dit.onnx", backend="onnxruntime", threads=1)
    assert parity.relative_error(frames, plain.rollout(context, **settings).frames) < 2e-3


def test_a_plain_causal_plan_takes_the_steps_of_the_other_back_ends(world, tmp_path):
    make_causal(world, cached=False)
    engine = Engine(world.write(arch=tensorrt.arch_of(_core.open_cpu())), "cpu", backend=TensorRT)
    assert engine.spec.causal and engine.backend.endswith("whole windows")
    (tmp_path / "dit.onnx").write_bytes(onnx_engine.build(world.checkpoint))
    other = Engine(tmp_path / "dit.onnx", backend="onnxruntime", threads=1)
    context, settings = random_context(engine.spec, 3), {"frames": 8, "ddim_steps": 2, "batch": 2}
    settings["tau"] = float(np.quantile(other.rollout(context, **settings).uncertainty, 0.3))
    whole_steps = other.rollout(context, **settings).step
    world.passes.clear()
    ours, theirs = (e.rollout(context, short_windows=True, **settings) for e in (engine, other))
    assert (theirs.step != whole_steps).any(), "short windows must matter here"
    np.testing.assert_array_equal(ours.step, theirs.step)
    assert parity.relative_error(ours.frames, theirs.frames) < 2e-3
    assert set(world.passes) == {(4, 4, 3), (2, 2, 3)}  # contexts, rows and frames
    x = np.random.default_rng(0).standard_normal((6, 2, *engine.spec.frame_shape), np.float32)
    assert parity.relative_error(*(e.denoise(context, x, 0.5) for e in (engine, other))) < 2e-3


@pytest.mark.parametrize("cached", [False, True])
def test_a_compact_plan_gives_the_members_of_dit_onnx(world, cached, tmp_path):
    path = make_causal(world, cached, **COMPACT).write(arch=tensorrt.arch_of(_core.open_cpu()))
    (tmp_path / "dit.onnx").write_bytes(onnx_engine.build(world.checkpoint))
    context = random_context(world.checkpoint.spec, 2)
    ours, theirs = (
        engine.rollout(context, 4, step=2, members=[0, 1], batch=2).frames - context[:, -1:]
        for engine in (Engine(path, "cpu", backend=TensorRT), Engine(tmp_path / "dit.onnx"))
    )
    assert parity.relative_error(ours, theirs) < 3e-3


@pytest.mark.parametrize("cached", [False, True])
def test_either_causal_plan_passes_its_trial(world, cached, monkeypatch, tmp_path):
    path = make_causal(world, cached).write(arch=tensorrt.arch_of(_core.open_cpu()))
    monkeypatch.setattr(trial, "Engine", lambda path, device: Engine(path, "cpu", backend=TensorRT))
    monkeypatch.setattr(trial, "WARM_WINDOWS", 1)
    monkeypatch.setattr(trial, "TIMED_WINDOWS", 1)
    world.checkpoint.save(tmp_path / "model.safetensors")
    match, _ = trial.try_plan(str(tmp_path / "model.safetensors"), str(path), cached, 2)
    assert "relative error" in match
    assert any(frames == 1 for _, rows, frames in world.passes if rows) == cached


@pytest.mark.parametrize(
    "changes",
    [
        {"cache.1.keys": (-1, 2, 31, 32)},
        {"cache.1.keys": (-1, 2, -1, 32), "past.1.keys": (-1, 2, -1, 32)},
        {"cache.2.keys": (-1, 2, 30, 32)},
    ],
)
def test_a_cache_that_does_not_fit_is_refused(causal, changes):
    assert causal.load().row_bytes == ROW_BYTES + 4 * 2 * 30 * 32
    causal.shapes |= changes
    with pytest.raises(EngineError, match="inputs and outputs do not match"):
        causal.load()


def test_a_causal_plan_of_format_1_takes_whole_windows(world):
    world.checkpoint = random_checkpoint(**SMALL | {"mask": "causal"})
    world.model = world.checkpoint.model
    built = {"library": world.library, "version": "9.9", "attention": "Triton"}
    built["arch"] = tensorrt.arch_of(_core.open_cpu())
    stored = json.loads(metadata.describe(world.checkpoint, max_rows=MAX_ROWS, tensorrt=built))
    del stored["causal"]
    text = json.dumps(stored | {"diffusion_rollout": 1}, separators=(",", ":"))
    path = world.write()
    path.write_bytes(b"ftrt" + metadata.seal(text.encode()) + b"\0")
    engine = Engine(path, "cpu", backend=TensorRT)
    assert engine.rollout(random_context(engine.spec), 1, step=1, ddim_steps=1).step.all()


def test_each_row_count_keeps_its_context_and_all_share_scratch(world):
    plan = world.load()
    assert plan.row_bytes == ROW_BYTES
    denoiser = plan.bind(binding())
    run(denoiser, 2, 6, 2, 4, 6)
    assert len({context for context, *_ in world.runs}) == 3
    assert [entry[1:] for entry in world.runs] == [(n, 77, 1 << 20, 6000) for n in (2, 6, 2, 4, 6)]

    # Another binding may run at the same time, so it shares neither.
    run(plan.bind(binding(max_rows=2, stream=78)), 2)
    assert world.runs[-1][0] != world.runs[0][0] and world.runs[-1][1:] == (2, 78, 2 << 20, 2000)


def test_scratch_grows_without_moving_under_a_graph(world):
    world.scratch_for = {6: 500, 4: 900, 2: 0}.get  # zero is TensorRT's "unknown"
    denoiser = world.load().bind(binding())
    run(denoiser, 4, 2, 6)
    assert world.allocated == [500, 900, ROW_BYTES * MAX_ROWS]
    assert world.runs[-1][3:] == (1 << 20, 500) and not world.events


def test_objects_go_in_order_with_the_device_current(world):
    denoiser = world.load().bind(binding())
    run(denoiser, 2)
    gc.collect()
    assert not world.events
    del denoiser
    order = ["IExecutionContext", "IExecutionContext", "Allocation"]
    order += ["IRuntimeConfig", "IRuntimeCache"] * (world.library == RTX) + [
        "ICudaEngine",
        "Runtime",
    ]
    assert world.events == [(name, True) for name in order]


@pytest.mark.parametrize(
    "call",
    [
        "deserialize_cuda_engine",
        "create_execution_context",
        "set_input_shape",
        "set_tensor_address",
        "execute_async_v3",
    ],
)
def test_a_failed_call_raises_with_the_log(call, world):
    world.failing = call
    with pytest.raises(EngineError, match=f"could not .*: trouble in {call}$"):
        run(world.load().bind(binding()), 2)


def test_another_library_version_or_gpu_is_refused_before_loading(world):
    world.failing = "deserialize_cuda_engine"
    other = RTX if world.library == FULL else FULL
    with pytest.raises(EngineError, match=r"needs TensorRT\S* 9\.9, which is missing"):
        world.load(library=other)
    with pytest.raises(EngineError, match=r"8\.1, and this is 9\.9.*pip install \S+==8\.1"):
        world.load(version="8.1")
    with pytest.raises(EngineError, match="does not say what built it"):
        world.load(library="another")
    world.diagnostics = int(real.EngineInvalidityDiagnostics.UNSUPPORTED_CC)
    with pytest.raises(EngineError, match="built for sm_120, and a test GPU is sm_89"):
        world.load(arch="sm_120")


def test_a_gpu_that_the_library_cannot_serve_is_not_told_to_build_with_it(world, monkeypatch):
    monkeypatch.setattr(Device, "capability", (7, 0))
    with pytest.raises(EngineError, match=r"or later, not sm_70; export dit\.onnx, [^.]*$"):
        world.load()
    monkeypatch.setattr(Device, "capability", (9, 0))
    remedy = "Build it here" if world.library == FULL else "dit.kernels, or .* full TensorRT"
    with pytest.raises(EngineError, match=remedy):
        world.load()


def test_tensors_that_differ_from_the_metadata_are_refused(world):
    world.shapes["v"] = (-1, 4, 2, 12, 20)
    with pytest.raises(EngineError, match="inputs and outputs do not match"):
        world.load()


def test_a_real_plan_is_refused_when_truncated_or_with_no_driver(small, tmp_path):
    source, path = tmp_path / "model.safetensors", tmp_path / "dit.plan"
    small.save(source)
    builder.write_plan(str(source), str(path), RTX, "sm_80", None, False, MAX_ROWS)
    whole = _core.EngineFile(bytes(path))
    assert json.loads(whole.metadata)["tensorrt"]["version"] == real.__version__
    path.write_bytes(whole.data[:-1])
    with pytest.raises(EngineError, match=f"damaged.*header says {len(whole.data)}"):
        TensorRT(_core.EngineFile(bytes(path)), _core.open_cpu())
    if gpu_arch() is None:
        with pytest.raises(EngineError, match=r"could not accept the plan.*driver"):
            TensorRT(whole, _core.open_cpu())
