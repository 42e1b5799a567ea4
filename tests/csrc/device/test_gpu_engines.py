"""Whole engines on a GPU. test_fake_cuda.py also runs the small cases on emulated ones."""

import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from export import kernels, models, onnx_engine, parity
from export.kernels.archs import archs_for
from export.kernels.tiles import REFERENCE_CONFIGS
from runtime import Engine, EngineError, _core
from tests.support.denoisers import assert_same
from tests.support.gpu import FAKE
from tests.support.models import (
    CAUSAL_SHAPES,
    COMPACT,
    SMALL,
    edited,
    random_checkpoint,
    random_context,
)

pytestmark = pytest.mark.gpu
real_gpu = pytest.mark.skipif(bool(FAKE), reason="needs a real GPU")

CASES = {
    "small": lambda: random_checkpoint(**SMALL),
    "small causal": lambda: random_checkpoint(**SMALL | {"mask": "causal"}),
    "small compact": lambda: random_checkpoint(**COMPACT),
    "compact": lambda: random_checkpoint(**vars(REFERENCE_CONFIGS["compact"])),
    "awkward compact": lambda: random_checkpoint(
        **COMPACT | dict(grid=(45, 94), channels=3, periodic=(True, False), width=128)
    ),
    "bundled": lambda: models.load("cahn-hilliard"),
    "tokens-2560": lambda: random_checkpoint(patch=4),
    "awkward": lambda: random_checkpoint(grid=(45, 94), channels=3, mask="causal", depth=3),
    **{name: partial(random_checkpoint, **fields) for name, fields in CAUSAL_SHAPES.items()},
}


def few_steps(spec):
    return spec.ddim_steps if spec.ddim_steps_fixed else 2


def arch_here():
    return archs_for(*_core.open_gpu(0).capability)[-1]


@pytest.fixture(scope="module", params=[os.environ.get("FAKE_CUDA_CASE")] if FAKE else CASES)
def built(request, tmp_path_factory):
    """A checkpoint and its dit.kernels."""
    checkpoint = CASES[request.param]()
    path = tmp_path_factory.mktemp("engine") / "dit.kernels"
    path.write_bytes(kernels.build(checkpoint, [arch_here()]))
    return checkpoint, path


@pytest.mark.parametrize("rows", [1, 3])
def test_kernels_are_within_twice_pytorchs_fp16_error(built, rows):
    checkpoint, path = built
    result = parity.check(checkpoint.model, Engine(path).denoise, half=True, rows=rows)
    assert 0 < result.error <= result.allowed


def test_a_causal_frame_has_the_same_bits_in_any_window_and_batch(built):
    checkpoint, engine = built[0], Engine(built[1])
    spec, rng = checkpoint.spec, np.random.default_rng(0)
    if checkpoint.model.config.mask != "causal":
        pytest.skip("needs the causal mask")
    # 120 trajectories take the kernels for many rows.
    count = 2 if FAKE else 120
    context = rng.standard_normal((count, spec.context, *spec.frame_shape), np.float32)
    x = rng.standard_normal((2 * count, spec.future, *spec.frame_shape), np.float32)
    whole = engine.denoise(context, x, 0.5)
    exact = parity.predict(checkpoint.model, context[-2:], x[-4:], 0.5)
    assert parity.relative_error(whole[-4:], exact) < 3e-3
    for frames in range(1, spec.future + 1):
        alone = engine.denoise(context[-1:], x[-1:, :frames], 0.5)
        np.testing.assert_array_equal(alone, whole[-1:, :frames])
        if not FAKE:
            together = engine.denoise(context, x[:, :frames], 0.5)
            np.testing.assert_array_equal(together, whole[:, :frames])


def test_kernels_roll_out_as_the_cpu_does_with_and_without_the_graph(built, tmp_path):
    checkpoint, path = built
    onnx = tmp_path / "dit.onnx"
    onnx.write_bytes(onnx_engine.build(checkpoint))
    start, settings = random_context(checkpoint.spec), {"frames": 4, "step": 2}
    settings["ddim_steps"] = few_steps(checkpoint.spec)
    graph, plain = (
        Engine(path, capture=capture).rollout(start, **settings) for capture in (True, False)
    )
    assert_same(graph, plain)
    cpu = Engine(onnx, backend="onnxruntime").rollout(start, **settings)
    assert parity.relative_error(graph.frames, cpu.frames) < 5e-3
    np.testing.assert_allclose(graph.uncertainty, cpu.uncertainty, rtol=2e-2)


@pytest.mark.skipif(not FAKE, reason="only the stand-in driver counts launches")
def test_a_causal_windows_context_takes_no_launch_of_its_own(built):
    checkpoint, engine = built[0], Engine(built[1], capture=False)
    config, start = checkpoint.model.config, random_context(checkpoint.spec)
    for _ in range(2):  # the first also fills the adaLN table
        before = FAKE["launches"]
        engine.rollout(start, frames=1, step=1, ddim_steps=1)
    # The core itself begins, measures and advances.
    others = 4 if config.compact else 1 + (config.mask == "full")
    assert FAKE["launches"] - before == 3 + 2 * config.depth + others


@pytest.mark.skipif(not FAKE, reason="only the stand-in driver shows the grids")
def test_only_the_first_step_takes_the_context_along(built, monkeypatch):
    checkpoint, engine, grids = built[0], Engine(built[1], capture=False), []
    config, start = checkpoint.model.config, random_context(checkpoint.spec, 2)
    monkeypatch.setattr(FAKE, "execute", lambda kernel, launch, *_: grids.append(launch.grid[:2]))
    if config.compact:  # the trunk has a row for each trajectory, and the tail one for each row
        engine.rollout(start, 3, step=3, samples=3)
        assert [height for _, height in grids[-8:]] == [2] * 6 + [8] * 2
        return
    engine.rollout(start, 3, step=3, samples=3, ddim_steps=2)
    first, second = np.reshape(grids[-2 * (2 * config.depth + 1) :], (2, -1, 2))
    if config.mask == "causal":  # a tile for the context, and one for each of three samples
        assert first.tolist() == [[4, 2], [8, 2], [4, 2], [6, 2], [3, 2]]
        assert second.tolist() == [[3, 2], [6, 2], [3, 2], [6, 2], [3, 2]]
    else:
        assert first.tolist() == second.tolist() and set(first[:, 1]) == {6}


def test_an_engine_for_another_gpu_is_refused(built, tmp_path):
    path, ours = tmp_path / "other.kernels", arch_here().encode()
    other = b"sm_" + b"6" * (len(ours) - 3)
    path.write_bytes(edited(built[1].read_bytes(), ours, other))
    with pytest.raises(EngineError, match=r"built for sm_66+, and the .* is sm_.*--arch sm_"):
        Engine(path)


@real_gpu
@pytest.mark.parametrize("batch", [1, 2, 3, 240])
def test_kernels_do_not_depend_on_batch_or_order(built, batch):
    engine, start = Engine(built[1]), random_context(built[0].spec, 5)
    settings = {"frames": 7, "ddim_steps": few_steps(engine.spec)}
    settings["tau"] = float(np.median(engine.rollout(start, **settings).uncertainty))
    settings["short_windows"] = engine.spec.causal
    rows = np.random.default_rng(batch).integers(5, size=max(batch + 3, 7))
    shuffled = engine.rollout(start[rows], ids=rows, batch=batch, **settings)
    assert_same(shuffled, engine.rollout(start, **settings), rows)


@real_gpu
def test_a_thousand_repeats_are_identical(built):
    engine, start = Engine(built[1]), random_context(built[0].spec, 3)
    settings = {"frames": 2, "step": 1, "ddim_steps": few_steps(engine.spec)}
    first = engine.rollout(start, **settings)
    for _ in range(1000):
        assert_same(engine.rollout(start, **settings), first)


@real_gpu
def test_onnx_runtimes_cuda_provider_matches(small, small_onnx):
    from runtime.backends.onnxruntime import CUDA, ort

    if CUDA not in ort.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    gpu, cpu = (Engine(small_onnx, device, backend="onnxruntime") for device in ("cuda:0", "cpu"))
    parity.check(small.model, gpu.denoise, half=False)
    one, other = (e.rollout(random_context(small.spec, 3), 5, step=2, batch=2) for e in (gpu, cpu))
    assert parity.relative_error(one.frames, other.frames) < 1e-4


@real_gpu
@pytest.mark.parametrize("tool", ["memcheck", "initcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(built, tool, tmp_path):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer on the PATH")
    checkpoint, path = built
    if checkpoint.model.config.depth > 3 and tool != "memcheck":
        pytest.skip("the slow tools run on the shallow models")
    np.save(tmp_path / "start.npy", random_context(checkpoint.spec, 3))
    flags = [
        "--engine",
        path,
        "--input",
        tmp_path / "start.npy",
        "--frames=3",
        "--step=2",
        f"--ddim-steps={few_steps(checkpoint.spec)}",
        "--batch=2",
    ]
    command = [
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=9",
        sys.executable,
        "-m",
        "runtime.rollout",
        *flags,
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    if "Device not supported" in run.stdout + run.stderr:
        pytest.skip("compute-sanitizer does not support this GPU")
    assert run.returncode == 0, run.stdout + run.stderr
