"""What `train` and `distill` share: a run that can be stopped and resumed."""

import argparse
import dataclasses
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from runtime import Spec, cli, files, readers
from runtime.engine import model_files
from runtime.errors import DeviceError, InputError
from training.checkpoint import Checkpoint
from training.networks import footprint
from training.networks.dit import Config
from training.presets import Recipe
from training.trainers import same_run, torchrun
from training.trainers.compact_trainer import CompactTrainer
from training.trainers.trainer import Trainer, has_bf16, state_facts

SAVE_SECONDS = 60
SUFFIXES = (".safetensors",)


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that the step under way can end and be saved."""
    received: list[int] = []
    signals = (signal.SIGINT, signal.SIGTERM)
    before = [
        signal.signal(number, lambda number, _: received.append(number)) for number in signals
    ]
    try:
        yield received
    finally:
        for number, handler in zip(signals, before, strict=True):
            signal.signal(number, handler)


def run(trainer: Trainer, state: Path) -> bool:
    """Train until the budget is spent or a signal comes, and return whether it is spent."""
    first_rank = trainer.ranks.rank == 0
    saved_at, validation = trainer.seconds, None
    layout = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    bar = cli.progress_bar(
        1, "run", initial=trainer.progress, bar_format=layout, disable=not first_rank
    )
    with bar, stop_requests() as requests:
        clock = time.monotonic()
        while trainer.progress < 1:
            trainer.step()
            clock, before = time.monotonic(), clock
            # All ranks go by the first one's clock, and stop together.
            seconds, stop = trainer.ranks.total((clock - before) * first_rank, len(requests))
            trainer.seconds += seconds
            if first_rank and (stop or trainer.seconds - saved_at >= SAVE_SECONDS):
                trainer.save_state(state)
                saved_at, validation = trainer.seconds, validation if stop else trainer.validate()
            if stop:
                return False
            validation = trainer.validate() if trainer.config.compact else validation
            text = f"step {trainer.steps}, loss {trainer.loss:.4f}"
            bar.set_postfix_str(
                text + (f", validation {validation:.4f}" if validation else ""), False
            )
            bar.update(trainer.progress - bar.n)
    return True


def describe(checkpoint: Checkpoint, output: Path) -> str:
    record = checkpoint.recipe
    text = f"wrote {output} after {record['steps_taken']} steps: loss {record['loss']:.4f}"
    if not checkpoint.model.config.compact:
        return text + (
            f", validation {record['validation_loss']:.4f}" if record["validation"] else ""
        )
    if not record["validation"]:
        return f"{text}\nNo data was held out, so its error in a rollout is not known."
    (rows, frames), ours = record["validation_shape"], record["validation_error"]
    text += (
        f"\nOver {frames} frames of {rows} held-out trajector{'y' if rows == 1 else 'ies'}, its "
        f"relative L2 error is {ours:.3g}. Repeating the last given frame (persistence) scores "
        f"{record['persistence_error']:.3g}."
    )
    if record["kept_step"] < record["steps_taken"]:
        text += f"\nThese are the weights of step {record['kept_step']}, which scored best."
    if ours >= record["persistence_error"]:
        text += "\nThe model is no better than persistence. Train for longer, or on more data."
    return text


def sampling_of(args: argparse.Namespace, data: readers.Trajectories) -> dict[str, Any]:
    """The fields of a spec that the file or the flags give."""
    if (args.time_step and data.time_step) or (args.spacing and data.spacing):
        flag = "--time-step" if args.time_step and data.time_step else "--spacing"
        raise InputError(f"{args.data} has its own coordinates, so leave out {flag}")
    return {
        "time_step": data.time_step or args.time_step,
        "time_units": data.time_units,
        "spacing": data.spacing or tuple(args.spacing or ()),
        "meaning": data.meaning,
    }


def read_data(args: argparse.Namespace, spec: Spec | None = None) -> readers.Trajectories:
    """A run that an earlier release began goes on with the data as that release read it."""
    earlier = resumed_settings(args).get("format") == 1
    return readers.from_arguments(args.data, args, spec, as_release_0_3=earlier)


def resumed_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Those of the run that this command goes on with, or that finished its output."""
    if finds_output(args):
        header = model_files.checkpoint_header(args.output) or {}
        return header.get("config", {}) | header.get("recipe", {})
    state = state_path(args)
    return state_facts(state)["settings"] if args.resume and state.exists() else {}


def finds_output(args: argparse.Namespace) -> bool:
    """Whether --resume meets a finished output, other than one that its run is to replace."""
    replaces = args.overwrite and state_path(args).exists()
    return args.resume and args.output.is_file() and not replaces


def with_flags(recipe: Recipe, args: argparse.Namespace) -> Recipe:
    return dataclasses.replace(
        recipe,
        steps=args.steps or (None if args.minutes else recipe.steps),
        batch=args.batch or recipe.batch,
        **{name: getattr(args, name) for name in ("minutes", "ema", "validation", "seed")},
    )


def state_path(args: argparse.Namespace) -> Path:
    return args.output.with_name(f"{args.output.name}.unfinished")


def check_output(args: argparse.Namespace, *inputs: Path) -> None:
    """Before the data is read."""
    if not finds_output(args):
        files.check_output(args.output, SUFFIXES, args.overwrite, [args.data, *inputs])


def check_state(args: argparse.Namespace) -> None:
    """Once the output is claimed, so that the state is not that of a run under way."""
    state = state_path(args)
    if args.resume and not state.exists() and args.output.exists():
        raise InputError(f"another run has just finished {args.output}; repeat the command")
    if args.resume and not state.exists():
        note = f"{args.output} has no unfinished run, so this one starts from the beginning."
        print(note, file=sys.stderr)
    if state.exists() and not (args.resume or args.overwrite):
        raise InputError(
            f"{state} holds an unfinished run; pass --resume, or --overwrite to start anew"
        )


def execute(
    args: argparse.Namespace,
    data: readers.Trajectories,
    start: Config | Checkpoint,
    recipe: Recipe,
    channels: tuple[str, ...],
    **facts: Any,
) -> None:
    """Train by `recipe`, and write the checkpoint."""
    device, state = torchrun.choose_device(args.device), state_path(args)
    config = start.model.config if isinstance(start, Checkpoint) else start
    kind = CompactTrainer if config.compact else Trainer

    def confirm(place: torchrun.Ranks) -> None:
        trainer = kind(data, start, recipe, place, keep_outliers=True, cuda_graph=False)
        same_run.check_finished(args.output, trainer, channels, facts)
        if place.rank == 0:
            print(f"{args.output} is already complete, from the same data and settings.")

    def train(place: torchrun.Ranks) -> None:
        leads, claim = place.rank == 0, files.claimed(args.output, SUFFIXES, args.overwrite)
        with claim if leads else nullcontext() as draft:
            if leads:
                check_state(args)
                files.check_room(args.output, footprint.disk_bytes(config))
                sizes = "{} trajectories of {} frames, {} channels, a {}×{} grid"
                print(f"{sizes.format(*data.shape)}, on {device}", file=sys.stderr)
            if device.type == "cpu":
                on_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
                footprint.check_training(config, recipe, on_machine / place.count, has_bf16(device))
            resumes = args.resume and state.exists()
            # An earlier release may have begun it, on data with outliers.
            trainer = kind(
                data,
                start,
                recipe,
                place,
                args.compile,
                args.keep_outliers or resumes,
                not args.no_cuda_graph,
            )
            if resumes:
                trainer.load_state(state)
            finished = run(trainer, state)
            if draft and finished:
                checkpoint = trainer.checkpoint(channels, **facts)
                checkpoint.save(draft)
        if leads and finished:
            state.unlink(missing_ok=True)
            print(describe(checkpoint, args.output))
        place.total(0)  # torchrun ends every rank when one fails, so none leaves before the write
        if not finished:
            sys.exit(f"stopped after {trainer.steps} steps; repeat the command with --resume")

    if device.type == "cuda" and config.compact:
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
    torch.set_flush_denormal(True)
    try:
        with torchrun.join(device) as place:
            (confirm if finds_output(args) else train)(place)
    except torch.OutOfMemoryError as error:
        raise DeviceError(f"{device} is out of memory; lower --batch") from error
    finally:
        torch.set_flush_denormal(False)
