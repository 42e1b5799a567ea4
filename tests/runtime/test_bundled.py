"""The trained models that ship with the package."""

import json
import tarfile

import numpy as np
import onnx
import pytest
import xarray as xr

from export import models
from runtime import Engine, Spec, Withheld, _core, bundled
from runtime.scores import metrics
from tests.support.commands import refusal, succeed
from tests.support.paths import STORED
from training.networks.dit import Config
from training.presets import PRESETS, SYSTEMS
from training.simulate import simulate
from training.simulators import anisotropic_diffusion

pytestmark = pytest.mark.usefixtures("in_tmp_path")

PAPER = "cahn-hilliard-paper"


def test_with_no_flags_it_forecasts_the_bundled_start():
    summary = json.loads(succeed("runtime.rollout", "--json", "--output=out.npy").out)
    frames = np.load("out.npy")
    assert frames.shape == (1, 97, 1, 64, 64)
    assert summary["tau"] == Engine().spec.calibrations[0].tau
    assert frames[0, -1].mean() == pytest.approx(
        np.load(bundled.start("cahn-hilliard")).mean(), abs=0.03
    )


def test_input_in_other_units_is_named_and_not_trusted():
    np.save("signed.npy", 2 * np.load(bundled.start("cahn-hilliard")) - 1)
    run = succeed("runtime.rollout", "--input=signed.npy", "--frames=2", "--json")
    assert "far outside the training data" in run.err
    low = np.load("signed.npy")[0, -4:].min()
    assert f"have concentration from {low:.3g} to" in run.err
    assert f"trained on concentration from {Engine().spec.minimum[0]:.3g} to" in run.err
    assert json.loads(run.out)["trusted_fraction"] == 0


@pytest.mark.parametrize(
    ("name", "given", "share"),
    [
        ("anisotropic-diffusion", 4, 0.01),
        ("cahn-hilliard", 7, 0.25),
        ("gray-scott", 4, 0.9),
        ("turbulent-layer", 7, 0.8),
    ],
)
def test_each_model_is_ahead_of_persistence_on_unseen_trajectories(name, given, share):
    data = simulate(name, trajectories=3, seed=2027, frames=50)
    result = Engine(name).rollout(data, 50 - given, given=given)
    ours, persistence = (
        metrics.relative_l2(frames, data[:, given:]).mean()
        for frames in (result.frames, data[:, given - 1 : given])
    )
    assert ours < share * persistence
    assert not result.strayed.any()


@pytest.mark.parametrize("name", SYSTEMS)
def test_each_model_is_its_presets_and_runs_its_own_start(name):
    checkpoint = models.load(name)
    spec = checkpoint.spec
    assert checkpoint.model.config == Config(spec.grid, len(spec.channels), **PRESETS[name])
    assert bool(spec.change_scale) == (SYSTEMS[name].predict == "change")
    summary = json.loads(succeed("runtime.rollout", f"--engine={name}", "--frames=2", "--json").out)
    assert name in summary["input"]
    assert summary["ddim_steps"] == spec.calibrations[0].ddim_steps == 1


@pytest.mark.parametrize(
    ("name", "time_step", "spacing"),
    [
        ("anisotropic-diffusion", 0.1, 1 / 64),
        ("cahn-hilliard", 1, 0.5),
        (PAPER, 1, 0.5),
        ("gray-scott", 100, 1 / 32),
        ("turbulent-layer", 0.2, 1 / 32),
    ],
)
def test_each_model_has_a_hindcast_and_states_its_time_step_and_spacing(name, time_step, spacing):
    spec = Spec.of(_core.EngineFile(str(bundled.resolve(name))))
    assert (spec.time_step, spec.spacing) == (time_step, (spacing, spacing))
    assert all(entry.hindcast_limits for entry in spec.calibrations)


@pytest.mark.parametrize(
    ("time_step", "spacing", "words"), [(2, 0.5, "time step"), (1, 0.25, "spacing")]
)
def test_a_file_with_another_time_step_or_spacing_is_refused(time_step, spacing, words):
    start, cells = np.load(bundled.start("cahn-hilliard"))[0, :, 0], spacing * np.arange(64)
    coordinates = {"time": time_step * np.arange(len(start)), "x": cells, "y": cells}
    xr.Dataset({"concentration": (("time", "x", "y"), start)}, coordinates).to_netcdf("in.nc")
    assert words in refusal("runtime.rollout", "--input=in.nc")


def test_other_physics_is_not_trusted_and_the_models_own_is():
    engine = Engine("anisotropic-diffusion", backend="onnxruntime")
    own = simulate("anisotropic-diffusion", trajectories=3, seed=2027, frames=8)
    assert engine.rollout(own, 4, given=4).trusted.all()
    faster = np.stack([anisotropic_diffusion.evolve(own[:, 0], 0.12 * t) for t in range(4)], 1)
    noisy = own + np.random.default_rng(0).normal(0, 0.01 * own.std(), own.shape)
    for other in (faster, own.swapaxes(3, 4), own[:, ::-1], own[:, ::2], noisy):
        assert (engine.rollout(other, 1, given=4).withheld == Withheld.HINDCAST).all()


def test_a_faint_field_that_passes_the_hindcast_loses_trust_in_time():
    engine = Engine("anisotropic-diffusion", backend="onnxruntime")
    faint = 0.3 * simulate("anisotropic-diffusion", trajectories=3, seed=2027, frames=64)
    result = engine.rollout(faint, 60, given=4)
    errors = metrics.frame_errors(result.frames, faint[:, 4:])
    assert np.mean(errors <= 0.02) < 0.9 <= np.mean(errors[result.trusted] <= 0.02)


def test_density_and_pressure_are_never_negative():
    frames = Engine("turbulent-layer").rollout(np.load(bundled.start("turbulent-layer"))).frames
    assert frames[:, :, :2].min() == 0 > frames[:, :, 2:].min()


def test_a_run_that_release_0_3_began_on_a_bundled_model_goes_on_untrusted():
    with tarfile.open(STORED / "format_1_run.tar.xz") as archive:
        archive.extractall(filter="data")
    flags = (
        "runtime.rollout",
        "--engine=anisotropic-diffusion",
        "--backend=onnxruntime",
        "--frames=6",
    )
    run = succeed(*flags, "--output=out.npy", "--resume", "--json")
    summary = json.loads(run.out)
    assert (summary["resumed_frames"], summary["withheld"]) == (4, {"model_changed": 1})
    assert "An earlier release began" in run.err
    succeed(*flags, "--output=new.npy")
    assert metrics.relative_l2(np.load("out.npy"), np.load("new.npy")) < 0.01


def test_the_models_stay_small():
    assert sum(path.stat().st_size for path in bundled.FOLDER.iterdir()) < 24e6


def test_the_first_releases_model_still_runs_the_papers_recipe():
    data = simulate("cahn-hilliard", trajectories=1, seed=2027, frames=19)
    result = Engine(PAPER).rollout(data, 12, given=7)
    assert (result.ddim_steps, result.short_windows, round(result.tau, 2)) == (10, False, 2.41)
    assert metrics.relative_l2(result.frames, data[:, 7:]) < 0.1
    assert models.load(PAPER).model.config.mask == "full"


def test_the_gray_scott_model_keeps_the_spectrum_that_plain_distillation_loses():
    data = simulate("gray-scott", trajectories=3, seed=2027, frames=34)
    frames = Engine("gray-scott").rollout(data, 30, given=4).frames
    # A model that was distilled plainly gives 0.535 here.
    assert metrics.spectrum_distance(frames, data[:, 4:], data[:, :4]).mean() < 0.4


def test_openvino_keeps_the_frames_and_the_uncertainty_of_fp32():
    pytest.importorskip("runtime.backends.openvino")
    # Late frames change slowly, so their small uncertainty shows rounding the most.
    late = simulate("cahn-hilliard", trajectories=1, seed=2027, frames=80)
    fast, exact = (Engine(backend=b).rollout(late, 6, step=6) for b in ("openvino", "onnxruntime"))
    assert metrics.relative_l2(fast.frames, exact.frames) < 2e-3
    np.testing.assert_allclose(fast.uncertainty, exact.uncertainty, rtol=0.05)


@pytest.mark.parametrize("name", ["cahn-hilliard", PAPER])
def test_the_bundled_engine_is_what_export_builds_today(name):
    succeed("export", name, "--output=dit.onnx")
    fresh, shipped = (onnx.load(path) for path in ("dit.onnx", bundled.resolve(name)))
    assert [node.op_type for node in fresh.graph.node] == [
        node.op_type for node in shipped.graph.node
    ]
    assert fresh.graph.initializer == shipped.graph.initializer
