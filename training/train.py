"""Train a model on trajectories and write its checkpoint. For several GPUs, use torchrun."""

import argparse
import dataclasses
import os
import shlex
import sys
from typing import Any

from runtime import Trajectories, cli
from runtime.errors import InputError
from runtime.readers.layout.roles import split
from training import flags
from training.presets import COMPACT, COMPACT_PRESETS, PRESETS, SYSTEMS, Recipe

with cli.needs_extra("export", lambda: flags.train_parser(__doc__)):
    from training.examples import survey
    from training.examples.windows import hold_out
    from training.networks import footprint, sizing
    from training.networks.dit import Config
    from training.trainers import command, torchrun

SIZE_FLAGS = ("patch", "width", "depth", "attention_every")


def parse_arguments() -> argparse.Namespace:
    parser = flags.train_parser(__doc__)
    args = flags.parse(parser)

    # A run goes on as it began, also if the paper's model was the default then.
    resumed = command.resumed_settings(args)
    paper = args.mask or args.loss or (resumed and not resumed.get("compact"))
    args.preset = args.preset or (flags.PAPER_PRESET if paper else "compact")
    others = (
        ("conserve", *SIZE_FLAGS, "unroll", "rate") if args.preset in PRESETS else ("mask", "loss")
    )
    for name in others:
        if getattr(args, name) is not None:
            kind = "a compact model" if args.preset in PRESETS else "the paper's model"
            parser.error(
                f"--{name.replace('_', '-')} is for {kind}, and {args.preset} is not; leave it out"
            )
    if args.rate is not None and not 0 < args.rate <= 100:
        parser.error("--rate must be over 0 and at most 100")
    return args


def say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, file=sys.stderr)


def paper_model(args: argparse.Namespace, shape: dict[str, Any]) -> tuple[Config, Recipe]:
    config = Config(**PRESETS[args.preset] | shape | ({"mask": args.mask} if args.mask else {}))
    recipe = dataclasses.replace(
        SYSTEMS.get(args.preset, Recipe()),
        objective=args.loss or "diffusion",
        ddim_steps=1 if args.loss == "regression" else None,
    )
    return config, command.with_flags(recipe, args)


def compact_model(
    args: argparse.Namespace, shape: dict[str, Any], data: Trajectories, names: tuple[str, ...]
) -> tuple[Config, Recipe]:
    device, recipe = torchrun.choose_device(args.device).type, command.with_flags(COMPACT, args)
    seen = hold_out(data, recipe.validation, args.context + args.future)[0]
    grid, channels = shape["grid"], shape["channels"]
    sizes = sizing.choose_sizes(grid, channels, recipe.steps, recipe.minutes, device)
    resumed = command.resumed_settings(args)  # which keeps its sizes on another device
    sizes |= {name: resumed[name] for name in sizes if resumed.get("compact")}
    sizes |= COMPACT_PRESETS[args.preset] | shape
    sizes |= {name: getattr(args, name) for name in SIZE_FLAGS if getattr(args, name) is not None}
    sizes |= sizing.dependent_sizes(grid, channels, sizes["patch"], sizes["width"])
    if "periodic" not in sizes:
        sizes["periodic"] = survey.periodic_axes(seen)
        axes = [name for name, wraps in zip("xy", sizes["periodic"], strict=True) if wraps]
        found = f"looks periodic along {' and '.join(axes)}" if axes else "does not look periodic"
        say(f"The data {found}; --periodic overrides that.")
    sizes["conserved"] = conserved_channels(args, seen, names, sizes.get("conserved", ()))
    config = Config(**sizes, compact=True, mask="causal")

    count = int(os.environ.get("WORLD_SIZE", 1))
    rate = (args.rate or 1) * sizing.rate_factor(config)
    system = SYSTEMS.get(args.preset.removeprefix("compact-"))
    recipe = dataclasses.replace(
        recipe,
        batch=args.batch or resumed.get("batch") or sizing.choose_batch(config, device, count),
        # The model cannot tell one place on a periodic axis from another, so shifts cost nothing.
        symmetries=system.symmetries if system else ("shift",) * any(config.periodic),
        unroll=args.unroll or recipe.unroll,
        muon_rate=recipe.muon_rate * rate,
        adam_rate=recipe.adam_rate * rate,
    )
    say(
        f"A compact model of {footprint.weights(config) / 1e6:.2f} million weights: patch "
        f"{config.patch}, width {config.width}, depth {config.depth}, in batches of {recipe.batch}."
    )
    return config, recipe


def conserved_channels(
    args: argparse.Namespace, data: Trajectories, names: tuple[str, ...], preset: tuple[int, ...]
) -> tuple[int, ...]:
    """Those of the flag or the preset. Without any, those that the data keeps are suggested."""
    if unknown := [name for name in args.conserve or () if name not in names]:
        raise InputError(f"--conserve names {unknown[0]}, and the channels are {', '.join(names)}")
    chosen = preset if args.conserve is None else tuple(sorted({*map(names.index, args.conserve)}))
    if args.predict == "state":
        if chosen:
            raise InputError("--conserve needs --predict change")
        return ()
    drifts = survey.drifts(data)
    for index in chosen:
        if drifts[index] > survey.MOST_DRIFT:
            raise InputError(
                f"the data does not keep the total of {names[index]}: its mean moves by "
                f"{drifts[index]:.2g} standard deviations; pass --conserve without that name"
            )
    kept = [name for name, drift in zip(names, drifts, strict=True) if drift < survey.KEPT_DRIFT]
    if kept and not chosen and args.conserve is None:
        say(
            f"The data keeps the total of {' and '.join(kept)}. To make forecasts keep it too, "
            f"pass --conserve {shlex.join(kept)}"
        )
    return chosen


def channel_names(args: argparse.Namespace, data: Trajectories) -> tuple[str, ...]:
    """Commas part the names of --channels only if there are too few otherwise."""
    count = data.shape[2]
    names = args.channels or data.channels or [f"channel_{index}" for index in range(count)]
    if len(names) < count:
        names = split(",".join(names))
    if len(names) != count:
        raise InputError(
            f"--channels needs one name for each of the data's channels, which is {count}, and it "
            f"gives {len(names)}: {shlex.join(names)}"
        )
    return tuple(names)


def main() -> None:
    args = parse_arguments()
    command.check_output(args)
    data = command.read_data(args)
    channels = channel_names(args, data)
    if args.conserve:  # a comma parts two names, unless it is in one
        args.conserve = [
            name for word in args.conserve for name in ([word] if word in channels else split(word))
        ]
    if data.shape[1] < args.context + args.future:
        raise InputError(
            f"training needs {args.context + args.future} frames in a row (--context "
            f"{args.context} + --future {args.future}), and the data's trajectories have "
            f"{data.shape[1]}; lower those flags, or use longer trajectories"
        )
    shape = {
        "grid": data.shape[3:],
        "channels": len(channels),
        "context": args.context,
        "future": args.future,
    }
    if args.periodic is not None:
        shape["periodic"] = "x" in args.periodic, "y" in args.periodic
    elif data.periodic:
        shape["periodic"] = data.periodic
    if args.preset in PRESETS:
        config, recipe = paper_model(args, shape)
    else:
        config, recipe = compact_model(args, shape, data, channels)
    recipe = dataclasses.replace(
        recipe,
        symmetries=recipe.symmetries if args.symmetries is None else tuple(args.symmetries),
        predict=args.predict or recipe.predict,
    )
    system = args.preset.removeprefix("compact-")
    command.execute(
        args,
        data,
        config,
        recipe,
        channels,
        system=system if system in SYSTEMS else "",
        **command.sampling_of(args, data),
    )


if __name__ == "__main__":
    cli.run(main)
