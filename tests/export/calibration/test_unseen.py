"""Calibration fits trust on unseen data alone, and training checks the data that it is given."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from export.calibration import unseen
from runtime import Engine, InputError, Withheld, readers
from runtime.scores.scoring import Task
from tests.support import drifting_system
from tests.support.commands import refusal, succeed
from training.checkpoint import Checkpoint
from training.examples import fingerprints
from training.examples.outliers import Extremes
from training.examples.windows import channel_statistics
from training.networks.dit import Config
from training.presets import Recipe
from training.trainers.torchrun import Ranks, choose_device
from training.trainers.trainer import Trainer

pytestmark = pytest.mark.usefixtures("in_tmp_path")

DATA, OTHER = drifting_system.data(6)[:, :20], drifting_system.data(3, seed=1)[:, :20]
CONFIG = Config(drifting_system.GRID, channels=2, context=2, future=2, width=16, depth=1)
TRAIN = "training.train", "--preset=tiny", "--context=2", "--future=2", "--steps=2"
DISTILL = "training.distill", "model.safetensors", "--steps=1", "--output=next.safetensors"


def trained(data, start=CONFIG, validation=0.0):
    trainer = Trainer(data, start, Recipe(validation=validation), Ranks(choose_device("cpu")))
    trainer.checkpoint(("p", "u")).save(Path("model.safetensors"))
    return Checkpoint.load(Path("model.safetensors"))


def places(checkpoint, data):
    found = unseen.find(checkpoint, Task.of(data, 2), 24, print)
    return found and (list(found.places), found.frames)


@pytest.mark.parametrize("usual_count", [1000, 16])
@pytest.mark.parametrize(
    "copy",
    [lambda d: d, lambda d: d[::-2, 3:15], lambda d: d.astype(np.float16), lambda d: d[:, ::-1]],
    ids=["the same", "a part", "rounded", "reversed"],
)
def test_training_data_is_known_in_any_form(copy, usual_count, monkeypatch):
    monkeypatch.setattr(fingerprints, "USUAL_COUNT", usual_count)
    assert places(trained(DATA), copy(DATA)) is None


def test_what_was_held_out_or_never_given_counts_as_unseen():
    mixed = np.stack([DATA[0], OTHER[0], DATA[5], DATA[2]])
    assert places(trained(DATA, validation=0.1), mixed) == ([(1, 0), (2, 0)], 18)
    assert places(trained(DATA[:1], validation=0.3), DATA[:1]) == ([(0, 14)], 4)
    child = trained(OTHER, start=trained(DATA))
    assert places(child, mixed) is None


def test_flat_frames_that_any_trajectory_may_have_tell_nothing():
    ours, theirs = DATA.copy(), OTHER.copy()
    ours[:, 10:], theirs[:, 10:] = 0, 0
    assert places(trained(ours), ours) is None
    assert places(trained(ours), theirs) == ([(0, 0), (1, 0), (2, 0)], 18)


def test_a_checkpoint_without_fingerprints_knows_its_data_by_the_statistics(capsys):
    new = trained(DATA, validation=0.1)
    old = Checkpoint(new.model, new.spec, new.recipe | {"fingerprinted": False})
    assert places(old, DATA) == ([(5, 0)], 18)
    assert places(old, DATA[::-1, :19]) is None
    assert places(old, OTHER)[0] == [(0, 0), (1, 0), (2, 0)]
    assert "kept no record" in capsys.readouterr().out


def test_calibrated_on_its_training_data_an_engine_trusts_nothing():
    np.save("data.npy", DATA[:, :8])
    np.save("other.npy", OTHER[:, :8])
    succeed(*TRAIN, "--data=data.npy", "--output=model.safetensors", "--validation=0")
    calibrate = "export.calibrate", "model.safetensors", "--tolerance=100"
    assert "never been calibrated" in refusal(*calibrate, "--input=other.npy", "--keep-rule")
    assert "trust no frame" in succeed(*calibrate, "--input=data.npy", "--ddim-steps=1").out
    (first,) = Checkpoint.load(Path("model.safetensors")).spec.calibrations
    succeed(*calibrate, "--input=other.npy", "--ddim-steps=1", "--keep-rule")
    (second,) = Checkpoint.load(Path("model.safetensors")).spec.calibrations
    assert first.error_gain == 0 < second.error_gain and second.hindcast_limits
    assert first.rule == second.rule


def test_a_constant_field_comes_back_as_it_is_and_rain_is_marked_as_never_negative():
    data = np.stack([DATA[:, :, 0].clip(0), np.full_like(DATA[:, :, 1], 1e-5)], axis=2)
    np.save("data.npy", data)
    succeed(*TRAIN, "--data=data.npy", "--output=model.safetensors")
    succeed("export", "model.safetensors", "--output=dit.onnx")
    engine = Engine("dit.onnx", backend="onnxruntime")
    result = engine.rollout(data[:1], 5, ddim_steps=1)
    assert (result.frames[:, :, 1] == np.float32(1e-5)).all()
    assert 0 in engine.spec.nonnegative and result.frames[:, :, 0].std() > 0
    assert (result.withheld == Withheld.UNCALIBRATED).all()


def check_outliers(data):
    data = readers.wrap(data.astype(np.float32))
    extremes = Extremes(data.shape[2])
    channel_statistics(data, extremes.add)
    extremes.check(data)


@pytest.mark.parametrize(
    ("offset", "size", "marks"),
    [(0, 1, [-9999]), (280, 10, [-999]), (1e5, 1e3, [-9999, 1e20]), (0, 1, [-4321, -1234, 777])],
)
def test_marks_of_missing_data_are_refused_by_their_cell(offset, size, marks):
    data = offset + size * DATA
    for index, mark in enumerate(marks):
        data[3:, 7 + index :: 5, 1, 2:4, 5] = mark
    with pytest.raises(
        InputError, match=f"1 holds {marks[0]} in trajectory 3, frame 7, at x=2, y=5"
    ):
        check_outliers(data)


def test_zeros_inside_an_obstacle_are_not_outliers_and_hide_none():
    data = 1 + 0.002 * DATA
    data[..., 3:6, 3:6] = 0
    check_outliers(data)
    data[2, 3, 1, 8, 8] = -999
    with pytest.raises(InputError, match="holds -999 in trajectory 2"):
        check_outliers(data)


@pytest.mark.parametrize("seed", range(5))
def test_heavy_tails_masks_and_parameters_are_not_outliers(seed):
    rng, shape = np.random.default_rng(seed), (4, 10, 12, 12)
    fields = [
        rng.lognormal(0, 2, shape) * (rng.random(shape) < 0.1),
        rng.pareto(3, shape),
        rng.standard_t(3, shape),
        rng.random(shape) < 0.01,
        rng.choice([1e-4, 2e-4, 1.0], shape),
        np.minimum(rng.lognormal(5, 1, shape), 999),
    ]
    check_outliers(np.stack(fields, axis=2))


def test_an_outlier_that_is_real_can_be_kept():
    data = DATA.copy()
    data[3, 7, 0, 2, 2] = -9999
    np.save("data.npy", data)
    command = *TRAIN, "--data=data.npy", "--output=model.safetensors"
    assert "-9999 in trajectory 3, frame 7, at x=2, y=2" in refusal(*command)
    succeed(*command, "--keep-outliers")


def write_field(path, name, values, step):
    coordinates = {"time": step * np.arange(values.shape[1])}
    xr.Dataset({name: (("run", "time", "x", "y"), values)}, coordinates).to_netcdf(path)


def distilled(*flags):
    run = succeed(*DISTILL, "--overwrite", *flags)
    return Checkpoint.load(Path("next.safetensors")).spec, run.err


def test_distilling_on_other_data_checks_and_restates_what_the_model_says():
    depth = np.abs(DATA[:, :, :1])
    np.save("depth.npy", depth)
    flags = "--channels", "depth", "--time-step=2", "--spacing", "3", "4"
    succeed(*TRAIN, "--data=depth.npy", "--output=model.safetensors", *flags)
    parent = Checkpoint.load(Path("model.safetensors")).spec
    same, _ = distilled("--data=depth.npy")
    assert same == dataclasses.replace(parent, ddim_steps=1, ddim_steps_fixed=True)
    assert (same.time_step, same.spacing, same.nonnegative) == (2, (3, 4), (0,))

    np.save("wider.npy", wider := 2 * OTHER[:, :, :1])
    spec, notes = distilled("--data=wider.npy")
    assert (spec.minimum, spec.maximum) == ((wider.min(),), (wider.max(),))
    assert (spec.time_step, spec.spacing, spec.nonnegative) == (None, (), ())
    assert "--time-step" in notes

    for factor, offset in ((1000, 0), (0.001, 0), (1, 273)):
        np.save("units.npy", factor * depth + offset)
        assert "the model's units" in refusal(*DISTILL, "--overwrite", "--data=units.npy")
    write_field("speed.nc", "speed", depth[:, :, 0], 2)
    assert "trained on depth" in refusal(*DISTILL, "--overwrite", "--data=speed.nc")
    assert distilled("--data=speed.nc", "--fields=speed")[0].channels == ("speed",)
    write_field("slow.nc", "depth", depth[:, :, 0], 5)
    assert "time step is 5" in refusal(*DISTILL, "--overwrite", "--data=slow.nc")
    assert distilled("--data=slow.nc", "--ignore-coordinates")[0].time_step == 5
