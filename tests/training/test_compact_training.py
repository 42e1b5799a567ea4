"""Training the default model: its examples, its optimiser, and whole runs."""

import dataclasses
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.utils._python_dispatch import TorchDispatchMode

from runtime.readers import wrap
from tests.support.commands import refusal, succeed
from tests.training.test_compact_model import compact_model
from training.checkpoint import Checkpoint
from training.examples import chains, survey
from training.networks import sizing
from training.presets import COMPACT, SYMMETRIES
from training.trainers.compact_trainer import CompactTrainer
from training.trainers.optimizers import Muon
from training.trainers.torchrun import Ranks

CPU = Ranks(torch.device("cpu"))
TRAIN = "training.train", "--data=data.npy", "--output=model.safetensors", "--device=cpu"
SMALL = "--context=2", "--future=2", "--width=32", "--depth=1"


def spreading(modes=("wrap", "reflect"), grid=(16, 18), trajectories=6):
    """A tracer that diffuses and keeps its total, and a pressure in pascals that decays."""
    rng = np.random.default_rng(0)
    frame = ndimage.gaussian_filter(
        rng.normal(size=(trajectories, 2, *grid)), 1, mode=modes, axes=(2, 3)
    )
    frames = []
    for _ in range(10):
        frames.append(frame)
        frame = ndimage.gaussian_filter(frame, 0.6, mode=modes, axes=(2, 3)) * [[[1]], [[0.9]]]
    return (np.stack(frames, 1) * [[[1e-3]], [[500]]] + [[[1e-2]], [[1e5]]]).astype(np.float32)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("data.npy", values := spreading())
    return values


def trained():
    return Checkpoint.load(Path("model.safetensors"))


def trainer_of(data, **recipe):
    config = compact_model(data.shape[3:], context=2).config
    return CompactTrainer(data, config, dataclasses.replace(COMPACT, batch=2, **recipe), CPU)


def numbered_batch(config, frames=12, **recipe):
    """Every value of the data is its own index, plus 1."""
    shape = (3, frames, config.channels, *config.grid)
    data = wrap(np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape))
    recipe = dataclasses.replace(COMPACT, batch=24, unroll=3, **recipe)
    examples = chains.Chains(data, config, ((0, 0), (1, 1)), recipe, CPU)
    examples.choose(5)
    return examples.batch(), shape


@pytest.mark.parametrize("frames", [5, 6, 12])
def test_an_example_is_one_trajectory_moved_and_turned_as_a_whole(frames, monkeypatch):
    monkeypatch.setattr(chains, "ONE_FRAME_SHARE", 0.5)
    config = compact_model((6, 6), (True, True)).config
    batch, shape = numbered_batch(config, frames, symmetries=SYMMETRIES)
    firsts = batch.context[:, :1]
    later = (batch.truth - firsts) / np.prod(shape[2:])
    given = 1 + (batch.context[:, -1] - batch.context[:, 0])[:, 0, 0, 0] / np.prod(shape[2:])
    assert set(given.tolist()) == {1, config.context}
    times = (given + batch.steps.cumsum(0))[..., None] + torch.arange(config.future)
    assert later.equal(times[..., None, None, None].float().expand_as(later))
    assert batch.steps[1:].ge(1).all()
    rows = [
        np.unravel_index(part.int().numpy() - 1, shape)[0]
        for part in (firsts, batch.truth[-1, :, -1:])
    ]
    np.testing.assert_array_equal(*rows)
    # A step along the first axis is one cell either way, along either axis of the data.
    x, y = np.unravel_index(firsts[:, 0, 0].int().numpy() - 1, shape)[3:]
    moves = np.stack([np.diff(x, axis=1) % 6, np.diff(y, axis=1) % 6], -1).reshape(24, -1, 2)
    assert (moves == moves[:, :1]).all()
    assert set(map(tuple, moves[:, 0])) == {(1, 0), (5, 0), (0, 1), (0, 5)}


def test_data_that_does_not_fit_in_memory_gives_the_same_examples(monkeypatch):
    config = compact_model((6, 8)).config
    resident = numbered_batch(config, symmetries=("shift",))[0]
    monkeypatch.setattr(chains, "free_bytes", lambda device: 0)
    torch.testing.assert_close(numbered_batch(config, symmetries=("shift",))[0][:4], resident[:4])


@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize("cells", [176, 174])
def test_the_scored_part_of_a_crop_is_forecast_as_on_the_whole_grid(periodic, cells, monkeypatch):
    monkeypatch.setattr(chains, "ONE_FRAME_SHARE", 0)
    model = compact_model((cells, 4), (periodic, False), attention_every=0)
    batch, shape = numbered_batch(model.config)
    assert batch.context.shape[3] < cells
    data = torch.cat([torch.zeros(1), torch.randn(np.prod(shape))])
    cropped = model.encode(data[batch.context.long()], batch.crop).central
    seen = set()
    for index, scored in enumerate(batch.scored[:, 0, 0, :, 0].bool()):
        row, time, _, x, _ = np.unravel_index(
            batch.context[index, 0, 0, scored, 0].int().numpy() - 1, shape
        )
        whole = model.encode(data[1:].reshape(shape)[None, row[0], time[0] : time[0] + 3]).central
        torch.testing.assert_close(
            cropped[index, :, :, scored], whole[0, :, :, x], atol=1e-4, rtol=0
        )
        seen |= set(x)
    assert len(seen) == cells


def test_muon_agrees_with_that_of_pytorch():
    torch.manual_seed(0)
    ours = [torch.randn(shape) for shape in ((8, 24), (24, 8), (8, 24))]
    start, theirs = ([weight.clone() for weight in ours] for _ in range(2))
    reference = torch.optim.Muon(theirs, 0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    optimizers = Muon(ours, 0.1, 0.1, bf16=False), reference
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for optimizer in optimizers:
            optimizer.step()
    for first, one, other in zip(start, ours, theirs, strict=True):
        assert (one - other).norm() < 0.03 * (other - first).norm()


def test_every_step_is_the_same_work_and_reads_no_value_so_a_cuda_graph_can_replay_it():
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            plain = [
                a.shape if isinstance(a, torch.Tensor) else a
                for a in args
                if not isinstance(a, list)
            ]
            if "profiler" not in str(operation):
                calls[-1].append((str(operation), plain))
            return operation(*args, **kwargs or {})

    trainer, calls = trainer_of(spreading(grid=(170, 6), trajectories=2), symmetries=("shift",)), []
    trainer.step()

    def recorded():
        calls.append([])
        with Recording():
            trainer._update()

    trainer.update = recorded
    trainer.step()
    trainer.step()
    assert calls[0] == calls[1]
    names = " ".join(name for name, _ in calls[0])
    assert "convolution_backward" in names
    assert not any(word in names for word in ("_local_scalar", "nonzero", "lift_fresh", "rand"))


@pytest.mark.parametrize(
    "modes", [("wrap", "reflect"), ("constant", "wrap"), ("mirror", "nearest")]
)
def test_periodic_axes_are_told_from_walls(modes):
    values = spreading(modes, (24, 24))
    assert survey.periodic_axes(wrap(values)) == tuple(mode == "wrap" for mode in modes)
    mirrored = np.concatenate([values, values[..., ::-1, :]], axis=-2)
    assert not survey.periodic_axes(wrap(mirrored))[0]


@pytest.mark.parametrize("mode", ["edge", "wrap"])
def test_walls_are_found_when_the_whole_field_grows(mode):
    """Fisher-KPP from random starts."""
    u, frames = 0.2 + 0.1 * np.random.default_rng(1).standard_normal((48, 32, 24)), []
    for _ in range(30):
        frames.append(u)
        p = np.pad(u, ((0, 0), (1, 1), (1, 1)), mode)
        around = p[:, 2:, 1:-1] + p[:, :-2, 1:-1] + p[:, 1:-1, 2:] + p[:, 1:-1, :-2]
        u = u + 0.1 * (around - 4 * u) + 0.1 * u * (1 - u)
    values = np.stack(frames, axis=1)[:, :, None].astype(np.float32)
    assert survey.periodic_axes(wrap(values[:, 10:])) == (mode == "wrap",) * 2
    # The first frames are white noise, in which no neighbours are alike. Doubt must mean walls.
    assert mode == "wrap" or survey.periodic_axes(wrap(values)) == (False, False)


def test_the_sizes_follow_the_data_and_the_budget():
    def sizes(grid=(64, 64), channels=1, minutes=10, device="cpu"):
        chosen = sizing.choose_sizes(grid, channels, None, minutes, device)
        return chosen["patch"], chosen["width"]

    assert [sizes(), sizes(minutes=60), sizes(device="cuda")] == [(4, 64), (4, 128), (4, 128)]
    assert [sizes(channels=4), sizes(channels=30), sizes((12, 12))] == [(4, 128), (2, 128), (2, 64)]
    assert [sizes(channels=9, minutes=minutes)[1] for minutes in (2, 10, 60)] == [64, 128, 256]


def test_the_default_model_learns_keeps_a_total_and_states_its_error(data):
    # In longer chains the spread also covers the error that a window inherits from its context.
    brief = "--steps=100", "--batch=4", "--unroll=1"
    said = succeed(*TRAIN, *SMALL, *brief, "--channels", "tracer", "pressure", "--conserve=tracer")
    checkpoint = trained()
    config, spec, recipe = checkpoint.model.config, checkpoint.spec, checkpoint.recipe
    assert (config.compact, config.conserved, config.periodic) == (True, (0,), (True, False))
    assert (spec.ddim_steps, spec.ddim_steps_fixed, spec.nonnegative) == (1, True, (1,))
    assert recipe["validation_error"] < 0.4 * recipe["persistence_error"]
    assert f"error is {recipe['validation_error']:.3g}" in said.out
    assert f"scores {recipe['persistence_error']:.3g}" in said.out

    mean, std = (np.reshape(values, (2, 1, 1)) for values in (spec.mean, spec.std))
    frames = torch.from_numpy((data[:5, 2:6] - mean) / std).float()
    with torch.no_grad():
        cache = checkpoint.model.encode(frames[:, :2])
        noise = torch.randn(frames[:, 2:].shape, generator=torch.Generator().manual_seed(0))
        deviation = checkpoint.model.denoise(cache, noise, None) + cache.central
    error = (frames[:, 2:] - frames[:, 1:2]) / spec.change_scale - cache.central
    assert 0.5 < deviation.std() / error.std() < 2


def test_the_best_weights_are_kept(data):
    trainer = trainer_of(data, steps=10)
    errors = ({"validation_error": error} for error in (3, 1, 2, np.inf, 2, 2))
    with mock.patch.object(CompactTrainer, "_roll_out", side_effect=errors):
        while trainer.progress < 1:
            trainer.step()
            if trainer.steps == 4:
                best = trainer.average.head.weight.clone()
        checkpoint = trainer.checkpoint(("a", "b"))
    assert (checkpoint.recipe["kept_step"], checkpoint.recipe["validation_error"]) == (4, 1)
    assert checkpoint.model.head.weight.equal(best)


def test_a_run_on_a_grid_with_no_ends_resumes(data):
    config = compact_model((8, 8), (True, True), context=2).config
    recipe = dataclasses.replace(COMPACT, batch=2, steps=4)
    first, second = (CompactTrainer(data[..., :8, :8], config, recipe, CPU) for _ in range(2))
    first.step()
    first.save_state(Path("state"))
    second.load_state(Path("state"))
    for trainer in (first, second):
        trainer.step()
    weights = (trainer.checkpoint(("a", "b")).model.state_dict() for trainer in (first, second))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_kept_total_is_suggested_and_one_that_drifts_is_refused(data):
    said = succeed(*TRAIN, *SMALL, "--steps=1", "--validation=0")
    assert "pass --conserve channel_0\n" in said.err
    assert "No data was held out" in said.out
    assert "does not keep the total of channel_1" in refusal(
        *TRAIN, "--overwrite", "--conserve=channel_1"
    )
    assert "the channels are channel_0, channel_1" in refusal(*TRAIN, "--overwrite", "--conserve=u")
    distill = "training.distill", "model.safetensors", "--data=data.npy", "--output=b.safetensors"
    assert "samples in one step already" in refusal(*distill)


@pytest.mark.parametrize("flag", ["--mask=causal", "--loss=regression"])
def test_a_flag_of_the_papers_model_asks_for_that_model(data, flag):
    with mock.patch("training.trainers.command.execute") as execute:
        succeed(*TRAIN, flag)
    config, recipe = execute.call_args.args[2:4]
    assert (config.compact, config.patch, config.depth, config.periodic) == (
        False,
        8,
        10,
        (False, False),
    )
    assert (recipe.batch, recipe.predict, recipe.symmetries) == (8, "state", ())


def test_a_run_of_the_papers_model_resumes_as_one_with_no_preset(data):
    with (
        mock.patch("training.trainers.command.resumed_settings", return_value={"format": 2}),
        mock.patch("training.trainers.command.execute") as execute,
    ):
        succeed(*TRAIN, "--resume")
    assert not execute.call_args.args[2].compact
