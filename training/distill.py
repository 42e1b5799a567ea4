"""Make a trained model faster: one or two denoising steps a sample, with the same spread."""

import argparse
import dataclasses
import math
import sys
from typing import Any

from runtime import Spec, cli, readers
from runtime.errors import InputError
from runtime.readers.layout.fields import engine_names
from training import flags
from training.presets import DISTILLATION

with cli.needs_extra("export", lambda: flags.distill_parser(__doc__)):
    from training.checkpoint import Checkpoint
    from training.examples.inherited_meaning import is_its_data
    from training.trainers import command


def channels_of(
    args: argparse.Namespace, data: readers.Trajectories, spec: Spec
) -> tuple[str, ...]:
    """The data's own names, where it has any. Other fields than the model's must be asked for."""
    known, ours = engine_names(spec), data.channels
    if not ours or [name.casefold() for name in ours] == [name.casefold() for name in known]:
        return spec.channels
    if known and not args.fields:
        raise InputError(
            f"the data has {', '.join(ours)}, and the model was trained on {', '.join(known)}; "
            f"pass --fields {','.join(ours)} if the new model is to predict that"
        )
    return ours


def sampling_of(
    args: argparse.Namespace, data: readers.Trajectories, parent: Checkpoint
) -> dict[str, Any]:
    """The data's own steps and place. The model's hold only for the data that it knows."""
    found, spec = command.sampling_of(args, data), parent.spec
    if spec.meaning is None:  # so its data was read as it learnt it, and must go on being so
        found["meaning"] = None
    unstated = [
        name for name in ("time_step", "spacing") if getattr(spec, name) and not found[name]
    ]
    ours, theirs = found["meaning"], spec.meaning
    unplaced = theirs and theirs.place and not ours.place
    if (unstated or unplaced) and is_its_data(parent, data):
        if theirs:
            months = theirs.months if "time_step" in unstated else ours.months
            place = ours.place or theirs.place
            found["meaning"] = dataclasses.replace(ours, months=months, place=place)
        kept = [*unstated, *["time_units"] * ("time_step" in unstated)]
        return found | {name: getattr(spec, name) for name in kept}
    for name in unstated:
        print(
            f"This is not the model's training data, and it gives no {name.replace('_', ' ')}. The "
            f"new model will record none unless you pass --{name.replace('_', '-')}.",
            file=sys.stderr,
        )
    return found


def main() -> None:
    parser = flags.distill_parser(__doc__)
    args = flags.parse(parser)
    if not (0 <= args.spectrum < math.inf and 0 <= args.overshoot < math.inf):
        parser.error("--spectrum and --overshoot must be 0 or more")
    command.check_output(args, args.model)
    parent = Checkpoint.load(args.model)
    if parent.model.config.compact:
        raise InputError(
            f"{args.model} is a compact model, which samples in one step already; calibrate and "
            "export it as it is. To have a model to distill, train with --preset tokens-640"
        )
    if args.spectrum and min(parent.spec.grid) < 2:
        raise InputError("--spectrum needs at least two cells along each axis; leave it out")
    data = command.read_data(args, parent.spec)
    recipe = dataclasses.replace(
        DISTILLATION,
        symmetries=tuple(parent.recipe.get("symmetries", ())),
        predict="change" if parent.spec.change_scale else "state",
        ddim_steps=args.ddim_steps,
        spectrum=args.spectrum,
        overshoot=args.overshoot,
    )
    channels = channels_of(args, data, parent.spec)
    recipe = command.with_flags(recipe, args)
    command.execute(args, data, parent, recipe, channels, **sampling_of(args, data, parent))


if __name__ == "__main__":
    cli.run(main)
