"""Train a DiT on trajectories and write its checkpoint. For several GPUs, use torchrun."""

import argparse
import dataclasses

from runtime import cli
from runtime.errors import InputError
from training.presets import PRESETS, SYMMETRIES, SYSTEMS, Recipe

with cli.needs_extra("export"):
    from training import command
    from training.model import Config


def parse_arguments() -> argparse.Namespace:
    parser = cli.parser("training.train", __doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--preset", choices=PRESETS, default="tokens-640", help=default)
    add("--mask", choices=("full", "causal"), help="default: full, or causal in a system's preset")
    add("--loss", choices=("diffusion", "regression"), default="diffusion", help=default)
    add("--predict", choices=("state", "change"), help="default: state, or as the preset says")
    add("--context", type=cli.positive, default=Config.context, metavar="C", help=default)
    add("--future", type=cli.positive, default=Config.future, metavar="F", help=default)
    add("--channels", nargs="+", metavar="NAME", help="a name for each; default: the file's")
    add("--periodic", nargs="*", choices=("x", "y"), help="default: as the file or preset says")
    add("--symmetries", nargs="*", choices=SYMMETRIES, help="to augment scalar fields")
    return command.parse_arguments(parser, Recipe())


def main() -> None:
    args = parse_arguments()
    command.check_output(args)
    data = command.read_data(args)
    channels = tuple(
        args.channels or data.channels or (f"channel_{index}" for index in range(data.shape[2]))
    )
    if len(channels) != data.shape[2]:
        raise InputError(f"--channels gives {len(channels)} names for {data.shape[2]} channels")
    periodic = data.periodic
    if args.periodic is not None:
        periodic = "x" in args.periodic, "y" in args.periodic
    chosen = {"mask": args.mask, "periodic": periodic}
    config = Config(
        grid=(data.shape[3], data.shape[4]),
        channels=len(channels),
        context=args.context,
        future=args.future,
        **PRESETS[args.preset] | {name: value for name, value in chosen.items() if value},
    )
    recipe = SYSTEMS.get(args.preset, Recipe())
    recipe = dataclasses.replace(
        recipe,
        symmetries=recipe.symmetries if args.symmetries is None else tuple(args.symmetries),
        predict=args.predict or recipe.predict,
        objective=args.loss,
        ddim_steps=1 if args.loss == "regression" else None,
    )
    command.execute(
        args,
        data,
        config,
        recipe,
        channels,
        system=args.preset if args.preset in SYSTEMS else "",
        **command.sampling_of(args, data),
    )


if __name__ == "__main__":
    cli.run(main)
