"""Building dit.plan: real TensorRT-RTX builds, refusals, crashes, and the choice of a plan."""

import dataclasses
import json
import os
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import triton

from export import models, parity, plan
from export.kernels.paper.plugins import cached_kernel
from export.plan import builder, choice, isolated, trial
from export.plan.ptx import compile_plugin
from runtime import Calibration, DeviceError, Engine, EngineError, InputError, _core
from runtime.backends import tensorrt
from runtime.backends.tensorrt import FULL, RTX, RTX_ARCHS, installed
from tests.support.models import CAUSAL_SHAPES, COMPACT, SMALL, random_checkpoint, random_context
from training.networks.dit import Config

needs_rtx = pytest.mark.skipif(not installed(RTX), reason="needs tensorrt-rtx")
GPU_SHAPES = {"full": {}, "ragged causal": {"grid": (37, 50), "mask": "causal"}, **CAUSAL_SHAPES}
GPU_SHAPES["compact"] = COMPACT


@pytest.fixture
def machine(monkeypatch):
    """Say which libraries and which GPU the exporter finds."""

    def pretend(*libraries, gpu=None, cuda=13):
        monkeypatch.setattr(choice, "installed", lambda name: name in libraries)
        monkeypatch.setattr(choice, "gpu_arch", lambda: gpu)
        monkeypatch.setattr(tensorrt, "driver_cuda_version", lambda: cuda)

    return pretend


@pytest.fixture(scope="module")
def causal():
    return random_checkpoint(**SMALL | {"mask": "causal"})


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
    assert ("For this GPU, export dit.kernels" in note) == (arch is None)
    assert stored["causal"] == (mask == "causal")
    assert "the plain plan" in note and b"past.1.values" not in data


@needs_rtx
def test_rtx_builds_a_plan_with_a_cache(causal, tmp_path):
    job = choice.Job(causal, tmp_path / "model.safetensors", RTX, "sm_120", 12)
    causal.save(job.source)
    assert job.candidates() == [choice.PLAIN, choice.Candidate(cached=True)]
    assert b"past.1.values" in job.build(job.candidates()[1], 600).path.read_bytes()


@needs_rtx
def test_rtx_builds_both_plans_of_a_compact_model(machine, tmp_path):
    machine(RTX)
    checkpoint = random_checkpoint(**COMPACT)
    stored = read_metadata(plan.build(checkpoint, "sm_120")[0], tmp_path)
    assert stored["central"] and stored["max_rows"] == 3 * 128
    job = choice.Job(checkpoint, tmp_path / "model.safetensors", FULL, "sm_120", 12)
    checkpoint.save(job.source)
    _, cached = job.candidates()
    assert (
        b"past.gate" in dataclasses.replace(job, library=RTX).build(cached, 600).path.read_bytes()
    )


@pytest.mark.parametrize("fields", [{}, {"depth": 1, "future": 1}, {"grid": (13, 18)}])
def test_the_plain_plan_has_one_profile_and_nothing_empty_or_custom(fields):
    checkpoint = random_checkpoint(**SMALL | {"mask": "causal"} | fields)
    graph = builder.standard_graph(checkpoint.model, cached=False)
    assert {node.domain for node in graph.graph.node} == {""}
    assert [each.name for each in graph.graph.input] == ["context", "x", "level"]
    (profile,) = builder.profiles(checkpoint.spec, builder.cache_of(graph), 12)
    assert [shape[:2] for shape in profile["context"]] == [(1, 2), (12, 2), (12, 2)]
    assert [shape[:2] for shape in profile["x"]] == [
        (n, fields.get("future", 3)) for n in (1, 12, 12)
    ]
    assert trial.check_graph(checkpoint.model).error < 1e-3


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
def test_our_list_of_rtx_targets_is_the_librarys():
    known = tensorrt.open_library(RTX).trt.ComputeCapability.__members__
    assert {f"sm_{name[2:]}" for name in known if name.startswith("SM")} == {"sm_75", *RTX_ARCHS}


@pytest.mark.parametrize(
    ("library", "gpu", "arch", "named"),
    [
        (RTX, None, "sm_75", {"dit.onnx", "tensorrt>="}),
        (RTX, None, "sm_90", {"dit.kernels", "tensorrt>="}),
        (RTX, "sm_100", "sm_100", {"dit.kernels", "tensorrt>="}),
        (RTX, "sm_70", "sm_70", {"dit.onnx"}),
        (FULL, "sm_70", None, {"dit.onnx"}),
        (FULL, "sm_75", None, {"dit.onnx"}),  # where every build fails
        (FULL, "sm_120", None, {"dit.kernels"}),
        (FULL, None, "sm_75", {"dit.onnx"}),
        (None, "sm_60", None, {"dit.onnx"}),
        (None, "sm_90", None, {"tensorrt>="}),
        (None, "sm_120", None, {"tensorrt>=", "tensorrt-rtx"}),
    ],
)
def test_a_refusal_names_only_what_works_on_that_gpu(
    library, gpu, arch, named, small, machine, children
):
    machine(library, gpu=gpu)
    children({"plain": "write_plan", "sm_80": "write_plan"})
    with pytest.raises((EngineError, DeviceError)) as refusal:
        plan.build(small, arch)
    remedies = ("dit.onnx", "dit.kernels", "tensorrt>=", "tensorrt-rtx")
    assert {remedy for remedy in remedies if remedy in str(refusal.value)} == named


@needs_rtx
def test_a_cuda_12_driver_is_told_the_package_for_it(small, machine):
    machine(RTX, gpu="sm_86", cuda=12)
    version = tensorrt.open_library(RTX).version
    with pytest.raises(EngineError, match=f"uninstall .*-cu13.* tensorrt-rtx-cu12=={version}$"):
        plan.build(small, None)


@pytest.mark.parametrize("gpu", ["sm_86", "sm_100", "sm_120"])
def test_the_plugins_ptx_assembles_for_the_gpu_that_it_is_chosen_for(gpu, tmp_path):
    (arch,) = choice.plugin_archs(gpu)
    source, cubin = tmp_path / "plugin.ptx", tmp_path / "plugin.cubin"
    source.write_text(compile_plugin(cached_kernel(30, 2, 32, 15), "Named", arch).ptx)
    subprocess.run(
        [triton.knobs.nvidia.ptxas.path, f"-arch={gpu}", source, "-o", cubin], check=True
    )
    assert b"Named" in cubin.read_bytes()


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
    with pytest.raises(isolated.TimedOut, match=r"the nap did not finish in 0\.2 s"):
        isolated.call("the nap", 0.2, time.sleep, 60)
    with pytest.raises(EngineError, match=r"crashed \(exit status 0\)"):
        isolated.call("it", 60, os._exit, 0)


@pytest.fixture
def children(monkeypatch):
    """Stand in for the child processes, and for the clock.

    A plan takes so many seconds a window, or fails in the function named, or hangs in its trial.
    """

    def script(outcomes, seconds_a_child=20):
        seen = SimpleNamespace(trajectories=[], now=0)

        def call(what, seconds, function, source, target, *arguments):
            name = Path(target).stem
            if (outcomes[name], function) == ("hang", trial.try_plan):
                seen.now += seconds
                raise isolated.TimedOut(f"{what} hung")
            seen.now += seconds_a_child
            if outcomes[name] == function.__name__:
                raise EngineError(f"{what} went wrong")
            if function is builder.write_plan:
                return Path(target).write_text(f"{name} for {arguments[-1]}")
            seen.trajectories.append(arguments[-1])
            return "small error", outcomes[name]

        monkeypatch.setattr(isolated, "call", call)
        monkeypatch.setattr(choice, "time", SimpleNamespace(monotonic=lambda: seen.now))
        return seen

    return script


@pytest.mark.parametrize(
    ("outcomes", "kept", "said"),
    [
        ({"sm_90": 0.001, "plain": 0.002}, "sm_90", "1.00 ms for a window of 16 rows, against 2"),
        ({"sm_90": 0.003, "plain": 0.002}, "plain", "3.00 ms with the Triton attention"),
        ({"sm_90": 0.003, "plain": "write_plan"}, "sm_90", "plain plan: TensorRT's builder"),
        ({"sm_90": 0.003, "plain": "hang"}, "sm_90", "plain plan: the plan's trial hung"),
        ({"sm_90": "try_plan", "sm_80": 0.001, "plain": 0.002}, "sm_80", "(sm_90 PTX): the plan"),
        ({"sm_90": "write_plan", "sm_80": "try_plan", "plain": 1.0}, "plain", "the only one"),
    ],
)
def test_the_fastest_plan_that_passes_is_kept(outcomes, kept, said, small, machine, children):
    machine(FULL, RTX, gpu="sm_90")
    children(outcomes)
    data, note = plan.build(small, None)
    assert data.decode() == f"{kept} for 256"
    assert said in note


@pytest.mark.parametrize(
    ("library", "outcomes", "kept"),
    [
        (FULL, {"plain": 3, "cached": 2, "sm_80": 1}, "sm_80"),
        (FULL, {"plain": 1, "cached": 2, "sm_80": 3}, "plain"),
        (FULL, {"plain": 3, "cached": "try_plan", "sm_80": "write_plan"}, "plain"),
        (RTX, {"plain": 3, "cached": 2}, "cached"),
        (RTX, {"plain": 3, "cached": "try_plan"}, "plain"),
        (RTX, {"plain": 3, "cached": "hang"}, "plain"),
    ],
)
def test_a_causal_models_plain_plan_competes(library, outcomes, kept, causal, machine, children):
    machine(library, gpu="sm_89")
    children(outcomes)
    assert plan.build(causal, None)[0].decode() == f"{kept} for 256"


@pytest.mark.parametrize(("seconds_a_child", "lost"), [(5, 120), (30, 240), (200, 600)])
def test_hanging_plans_keep_the_user_waiting_once(seconds_a_child, lost, causal, machine, children):
    machine(FULL, gpu="sm_90")
    hanging = dict.fromkeys(["cached", "sm_90", "sm_80"], "hang")
    seen = children({"plain": 1} | hanging, seconds_a_child)
    data, note = plan.build(causal, None)
    assert data.decode() == "plain for 256" and "were not tried" in note
    assert seen.now == 3 * seconds_a_child + lost  # two builds and a trial that ended


def test_every_failure_is_reported_when_no_plan_passes(small, machine, children):
    machine(FULL, gpu="sm_89")
    children({"plain": "write_plan", "sm_80": "try_plan"})
    with pytest.raises(EngineError, match=r"no plan worked.*builder went wrong.*trial went wrong"):
        plan.build(small, "sm_89")


@pytest.mark.parametrize(("grid", "trajectories"), [((128, 128), [5, 5]), ((256, 256), [8])])
def test_large_grids_lower_the_rows(grid, trajectories, machine, children):
    machine(FULL, gpu="sm_80")
    seen = children({"sm_80": 0.001, "plain": 0.002})
    data, note = plan.build(random_checkpoint(grid=grid, patch=4, depth=1), None)
    assert seen.trajectories == trajectories
    assert data.decode() == f"sm_80 for {256 if grid[0] == 128 else 102}"
    assert ("102 rows at most" in note) == ("too many for TensorRT" in note) == (grid[0] == 256)


def test_rtx_builds_for_other_gpus_beside_one_that_it_cannot_serve(small, machine, children):
    machine(RTX, gpu="sm_70")
    children({"plain": 1})
    data, note = plan.build(small, None)
    assert data.decode() == "plain for 256" and "For this GPU, export dit.onnx" in note


def test_an_rtx_plan_must_pass_on_a_gpu_that_it_suits(small, machine, children):
    machine(RTX, gpu="sm_89")
    children({"plain": "try_plan"})
    with pytest.raises(EngineError, match="trial went wrong"):
        plan.build(small, None)


@pytest.mark.gpu
@pytest.mark.skipif(not (installed(FULL) or installed(RTX)), reason="needs TensorRT")
@pytest.mark.parametrize("name", GPU_SHAPES)
def test_the_plan_matches_pytorch(name, tmp_path):
    if not installed(FULL) and choice.gpu_arch() not in RTX_ARCHS:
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
    for frames in range(1 if spec.causal else spec.future, spec.future + 1):
        x = rng.standard_normal((6, frames, *spec.frame_shape), np.float32)
        exact = parity.predict(checkpoint.model, context, x, 0.5)
        assert parity.relative_error(engine.denoise(context, x, 0.5), exact) < 5e-3

    # Five trajectories in batches of three replay the graphs of two sizes, twice over.
    context = random_context(checkpoint.spec, trajectories=5)
    settings = {"frames": 4, "step": 2, "ddim_steps": 1 if spec.central else 3, "batch": 3}
    plain = Engine(path, capture=False).rollout(context, **settings).frames
    for _ in range(2):
        np.testing.assert_allclose(engine.rollout(context, **settings).frames, plain, atol=5e-3)
