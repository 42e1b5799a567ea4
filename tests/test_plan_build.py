"""Building dit.plan: real TensorRT-RTX builds, refusals, crashes, and the choice of a plan."""

import dataclasses
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest

from export import models, parity, plan
from export.plan import builder, choice, isolated
from runtime import Calibration, DeviceError, Engine, EngineError, InputError, _core
from runtime.backends.tensorrt import FULL, RTX, installed
from tests.models import CAUSAL_SHAPES, SMALL, random_checkpoint, random_context
from training.model import Config

needs_rtx = pytest.mark.skipif(not installed(RTX), reason="needs tensorrt-rtx")
GPU_SHAPES = {"full": {}, "ragged causal": {"grid": (37, 50), "mask": "causal"}, **CAUSAL_SHAPES}


@pytest.fixture
def machine(monkeypatch):
    """Say which libraries and which GPU the exporter finds."""

    def pretend(*libraries, gpu=None):
        monkeypatch.setattr(choice, "installed", lambda name: name in libraries)
        monkeypatch.setattr(choice, "gpu_arch", lambda: gpu)

    return pretend


def read_metadata(data, folder):
    """As the core finds it, checksum and all."""
    (folder / "dit.plan").write_bytes(data)
    file = _core.EngineFile(bytes(folder / "dit.plan"))
    assert file.kind == "plan"
    return json.loads(file.metadata)


@needs_rtx
@pytest.mark.parametrize(("mask", "arch"), [("full", None), ("causal", "sm_89")])
def test_rtx_builds_a_plan(mask, arch, machine, tmp_path):
    machine(RTX, gpu="sm_90")
    checkpoint = random_checkpoint(**SMALL | {"mask": mask, "grid": (13, 18)})
    data, note = plan.build(checkpoint, arch, max_rows=12)
    stored = read_metadata(data, tmp_path)
    assert (stored["grid"], stored["max_rows"]) == ([13, 18], 12)
    assert (stored["tensorrt"]["library"], stored["tensorrt"]["arch"]) == (RTX, arch)
    assert "has not been run, since this GPU is sm_90" in note and "relative error" in note
    assert ("sm_86" in note) == (arch is None)
    assert stored["causal"] == (b"past.1.values" in data) == (mask == "causal")


@needs_rtx
def test_rtx_builds_the_bundled_model_with_fused_attention(machine, tmp_path):
    machine(RTX)
    checkpoint = models.load("cahn-hilliard")
    data, note = plan.build(checkpoint, None)
    stored = read_metadata(data, tmp_path)
    assert stored["max_rows"] == 256 and stored["std"] == list(checkpoint.spec.std)
    assert b"_gemm_mha_" in data  # the name of TensorRT's fused attention kernels
    assert "no GPU" in note


@needs_rtx
@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_rtx_refuses_turing_and_hopper(arch, small, machine):
    machine(RTX)
    with pytest.raises(EngineError, match=rf"sm_89.*not for {arch}.*dit\.kernels"):
        plan.build(small, arch)


@pytest.mark.parametrize(
    ("libraries", "gpu", "settings", "error", "message"),
    [
        ((), "sm_90", (None,), EngineError, r"needs TensorRT: pip install"),
        ((FULL, RTX), None, (None,), DeviceError, r"there is none here.*tensorrt-rtx"),
        ((FULL,), "sm_89", ("sm_90",), EngineError, r"sm_89, not sm_90"),
        ((RTX,), None, (None, 1), InputError, r"2 rows or more"),
    ],
)
def test_refusals(libraries, gpu, settings, error, message, small, machine):
    machine(*libraries, gpu=gpu)
    with pytest.raises(error, match=message):
        plan.build(small, *settings)


def test_a_well_described_model_fits_the_name():
    """Four channels and ten calibrations, with every number at its longest."""
    long, checkpoint = -1.2345678901234567e-05, random_checkpoint(**SMALL | {"channels": 4})
    spec = dataclasses.replace(
        checkpoint.spec,
        channels=tuple(f"{name:_<24}" for name in "abcd"),
        **dict.fromkeys(("mean", "std", "minimum", "maximum"), (long,) * 4),
        calibrations=tuple(Calibration(steps, *[long] * 4) for steps in range(1, 11)),
        system="anisotropic-diffusion",
        time_step=long,
        time_units="seconds since 1970-01-01 00:00:00",
        spacing=(long, long),
    )
    built = {"library": RTX, "version": "11.10.10.1000", "arch": "sm_120", "attention": "built-in"}
    name = builder.network_name(dataclasses.replace(checkpoint, spec=spec), 256, built)
    assert 2500 < len(name) <= builder.NAME_LIMIT


def test_metadata_must_fit_the_name(small):
    spec = dataclasses.replace(small.spec, channels=("u" * 4000, "v"))
    with pytest.raises(EngineError, match="a plan holds 4095"):
        builder.network_name(dataclasses.replace(small, spec=spec), 2, {})


def test_rows_stop_short_of_2_to_the_31_elements():
    config = Config(patch=4)
    for plugin, per_row in [(False, 2 * 2560 * 2560), (True, 2560 * 512)]:
        rows = builder.row_limit(config, plugin)
        assert rows * per_row < 2**31 <= (rows + 1) * per_row


def test_a_crash_in_the_builder_is_an_error(small, machine, monkeypatch, tmp_path):
    crashing = "import os\nprint('bad kernel', flush=True)\nos.abort()\n"
    (tmp_path / "tensorrt_rtx.py").write_text(crashing)
    monkeypatch.syspath_prepend(tmp_path)
    machine(RTX)
    with pytest.raises(EngineError, match=r"builder crashed \(Aborted.*bad kernel"):
        plan.build(small, None)


def test_a_child_that_hangs_or_quits_is_an_error():
    with pytest.raises(EngineError, match=r"the nap did not finish in 0\.2 s"):
        isolated.call("the nap", 0.2, time.sleep, 60)
    with pytest.raises(EngineError, match=r"crashed \(exit status 0\)"):
        isolated.call("it", 60, os._exit, 0)


@pytest.fixture
def children(monkeypatch):
    """Stand in for the child processes. A plan takes so many seconds, or fails to build or pass."""

    def script(outcomes):
        trial_rows = []

        def call(what, seconds, function, source, target, *arguments):
            outcome = outcomes[Path(target).stem]
            if outcome == function.__name__:
                raise EngineError(f"{what} went wrong")
            if function is builder.write_plan:
                return Path(target).write_text(f"{Path(target).stem} for {arguments[-1]}")
            trial_rows.append(arguments[-1])
            return "small error", outcome

        monkeypatch.setattr(isolated, "call", call)
        return trial_rows

    return script


@pytest.mark.parametrize(
    ("outcomes", "kept", "said"),
    [
        (
            {"sm_90": 0.001, "built-in": 0.002},
            "sm_90",
            "1.00 ms for a window of 16 rows, against 2",
        ),
        ({"sm_90": 0.003, "built-in": 0.002}, "built-in", "3.00 ms with the Triton attention"),
        ({"sm_90": 0.003, "built-in": "write_plan"}, "sm_90", "own attention: TensorRT's builder"),
        (
            {"sm_90": "try_plan", "sm_80": 0.001, "built-in": 0.002},
            "sm_80",
            "(sm_90 PTX): the plan",
        ),
        ({"sm_90": "write_plan", "sm_80": "try_plan", "built-in": 1.0}, "built-in", "the only one"),
    ],
)
def test_the_fastest_plan_that_passes_is_kept(outcomes, kept, said, small, machine, children):
    machine(FULL, RTX, gpu="sm_90")
    children(outcomes)
    data, note = plan.build(small, None)
    assert data.decode() == f"{kept} for 256"
    assert said in note


def test_every_failure_is_reported_when_no_plan_passes(small, machine, children):
    machine(FULL, gpu="sm_89")
    children({"sm_80": "write_plan", "built-in": "try_plan"})
    with pytest.raises(EngineError, match=r"no plan worked.*builder went wrong.*trial went wrong"):
        plan.build(small, "sm_89")


@pytest.mark.parametrize(("grid", "timed_rows"), [((128, 128), [10, 10]), ((256, 256), [16])])
def test_large_grids_lower_the_rows(grid, timed_rows, machine, children):
    machine(FULL, gpu="sm_80")
    trial_rows = children({"sm_80": 0.001, "built-in": 0.002})
    data, note = plan.build(random_checkpoint(grid=grid, patch=4, depth=1), None)
    assert trial_rows == timed_rows
    assert data.decode() == f"sm_80 for {256 if grid[0] == 128 else 102}"
    assert ("102 rows at most" in note) == ("too many for TensorRT" in note) == (grid[0] == 256)


def test_an_rtx_plan_must_pass_on_a_gpu_that_it_suits(small, machine, children):
    machine(RTX, gpu="sm_89")
    children({"built-in": "try_plan"})
    with pytest.raises(EngineError, match="trial went wrong"):
        plan.build(small, None)


@pytest.mark.gpu
@pytest.mark.skipif(not (installed(FULL) or installed(RTX)), reason="needs TensorRT")
@pytest.mark.parametrize("name", GPU_SHAPES)
def test_the_plan_matches_pytorch(name, tmp_path):
    if not installed(FULL) and choice.gpu_arch() not in choice.RTX_DEFAULT_ARCHS:
        pytest.skip("TensorRT-RTX does not support this GPU")
    checkpoint, path = random_checkpoint(**GPU_SHAPES[name] | {"depth": 2}), tmp_path / "dit.plan"
    data, note = plan.build(checkpoint, None, max_rows=16)
    assert "With " not in note  # which starts the account of a candidate that failed
    path.write_bytes(data)
    engine = Engine(path)
    for rows in (1, 3, 16):
        parity.check(checkpoint.model, engine.denoise, half=True, rows=rows)
    spec, rng = engine.spec, np.random.default_rng(0)
    context = rng.standard_normal((2, spec.context, *spec.frame_shape), np.float32)
    for frames in range(1, spec.future + 1) if spec.causal else ():
        x = rng.standard_normal((6, frames, *spec.frame_shape), np.float32)
        exact = parity.predict(checkpoint.model, context, x, 0.5)
        assert parity.relative_error(engine.denoise(context, x, 0.5), exact) < 5e-3

    # Five trajectories in batches of three replay the graphs of two sizes, twice over.
    context = random_context(checkpoint.spec, trajectories=5)
    settings = {"frames": 4, "step": 2, "ddim_steps": 3, "batch": 3}
    plain = Engine(path, capture=False).rollout(context, **settings).frames
    for _ in range(2):
        np.testing.assert_allclose(engine.rollout(context, **settings).frames, plain, atol=5e-3)
