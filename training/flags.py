"""The flags of `train` and `distill`. It imports no PyTorch, so that --help works without it."""

import argparse
import math
from pathlib import Path
from typing import Any

from runtime import cli, readers
from training import presets
from training.presets import COMPACT, Recipe

DEFAULT = "default: %(default)s"
PAPER_PRESET = "tokens-640"


def train_parser(description: str | None) -> argparse.ArgumentParser:
    parser = cli.parser("training.train", description)
    _add_shared(parser, Recipe(), "8, or for a compact model what suits the device")
    add = parser.add_argument_group("the model").add_argument
    add(
        "--preset",
        choices=[*presets.COMPACT_PRESETS, *presets.PRESETS],
        metavar="NAME",
        help="the kind and size of model: %(choices)s. Those named compact are small and fast, and "
        "the others are the paper's model. One named after a system suits that system. Default: "
        f"compact, or {PAPER_PRESET} if --mask or --loss is given",
    )
    add(
        "--predict",
        choices=("state", "change"),
        help="learn each future frame itself (state), or its difference from the last observed "
        "frame (change); default: change for a compact model, else as the preset says",
    )
    count = dict[str, Any](type=cli.positive, metavar="N")
    add(
        "--context",
        **count,
        default=presets.DEFAULT_CONTEXT,
        help=f"how many observed frames the model reads; {DEFAULT}",
    )
    add(
        "--future",
        **count,
        default=presets.DEFAULT_FUTURE,
        help=f"how many frames it predicts at once, which is a window; {DEFAULT}",
    )
    add("--channels", nargs="+", metavar="NAME", help="a name for each field; default: the file's")
    add(
        "--periodic",
        **cli.any_of(("x", "y")),
        help="the axes along which the domain wraps around, or nothing if none does; default: as "
        "the file, preset or data says",
    )
    add(
        "--symmetries",
        **cli.any_of(presets.SYMMETRIES),
        help="also learn from shifted, mirrored or transposed copies of the data, which is right "
        "only for scalar fields whose physics has that symmetry; default: as the preset says, or "
        "with no preset, shifts along periodic axes",
    )

    add = parser.add_argument_group(
        "a compact model", "By default its sizes suit the data and the time to train."
    ).add_argument
    add("--conserve", nargs="*", metavar="NAME", help="the fields whose totals must not change")
    add(
        "--patch",
        type=int,
        choices=(2, 4, 8),
        help="the model works on square patches of so many cells a side; smaller ones show finer "
        "detail, and are slower",
    )
    add(
        "--width",
        type=int,
        choices=(32, 64, 128, 256),
        help="how many numbers describe each patch; more can learn more, and are slower",
    )
    add("--depth", **count, help="how many layers; more see farther, and are slower")
    add(
        "--attention-every",
        type=cli.natural,
        metavar="N",
        help="let every Nth layer look at patches beyond its neighbours; 0 for none",
    )
    add(
        "--unroll",
        **count,
        help="train on N windows in a row, each from the forecast before it, so that the model "
        f"learns to live with its own errors; default: {COMPACT.unroll}",
    )
    add("--rate", type=float, metavar="FACTOR", help="multiplies the learning rates; default: 1")

    add = parser.add_argument_group("the paper's model").add_argument
    add(
        "--mask",
        choices=("full", "causal"),
        help="whether a predicted frame depends on the whole window (full), or on no later frame "
        "(causal), which allows shorter windows; default: full, or causal in a system's preset",
    )
    add(
        "--loss",
        choices=("diffusion", "regression"),
        help="learn to draw samples, whose spread is the uncertainty (diffusion), or to make one "
        "best guess (regression); default: diffusion",
    )
    return parser


def distill_parser(description: str | None) -> argparse.ArgumentParser:
    parser = cli.parser("training.distill", description)
    parser.add_argument("model", type=Path, help="a checkpoint, which is left as it is")
    _add_shared(parser, presets.DISTILLATION)
    add = parser.add_argument_group("the new model").add_argument
    add(
        "--ddim-steps",
        type=int,
        choices=(1, 2),
        default=1,
        help=f"its denoising steps for each sample; two take twice as long; {DEFAULT}",
    )
    weight: dict[str, Any] = {"type": float, "default": 0.0, "metavar": "WEIGHT"}
    add("--spectrum", **weight, help="keep the fine scales of fields that would blur; try 0.05")
    add("--overshoot", **weight, help="keep each field within the truth's range; try 0.1")
    return parser


def _add_shared(parser: argparse.ArgumentParser, recipe: Recipe, batch: str = "") -> None:
    """With the defaults of `recipe`. `batch` words its own."""
    add, file = parser.add_argument, dict[str, Any](type=Path, required=True, metavar="FILE")
    count = dict[str, Any](type=cli.positive, metavar="N")
    add("--data", "--input", **file, help=f"the trajectories to learn from: {readers.HELP}")
    add("--output", **file, help="the checkpoint to write: a .safetensors file")
    add(
        "--steps",
        **count,
        help="stop after N updates of the weights, each from one batch; default: "
        f"{presets.DEFAULT_STEPS}, unless --minutes is given",
    )
    add("--minutes", type=float, help="stop after training for this long")
    add(
        "--batch",
        **count,
        help=f"examples in each update, over all processes; default: {batch or recipe.batch}",
    )
    add(
        "--validation",
        type=float,
        default=recipe.validation,
        metavar="SHARE",
        help=f"the share of the data that is held out to check the model; {DEFAULT}",
    )
    add(
        "--ema",
        type=float,
        default=recipe.ema,
        metavar="DECAY",
        help="the weights that are kept are a running average, which keeps this share of itself at "
        f"each update; 0 keeps the last weights; {DEFAULT}",
    )
    add(
        "--seed",
        type=cli.natural,
        default=recipe.seed,
        metavar="N",
        help=f"the seed of the first weights, the choice of examples and the noise; {DEFAULT}",
    )
    add("--device", help="cpu, or cuda:N for GPU number N; default: a GPU if there is one")
    add("--compile", action="store_true", help="use torch.compile, which speeds up long runs")
    add(
        "--no-cuda-graph",
        action="store_true",
        help="do not record and replay a compact model's updates on a GPU; slower, for debugging",
    )
    add("--overwrite", action="store_true", help="replace the output, and any run left unfinished")
    add(
        "--resume",
        action="store_true",
        help="go on with the unfinished run, if there is one; do nothing if this command has "
        "already finished",
    )
    add(
        "--keep-outliers",
        action="store_true",
        help="train even if some values look like marks for missing data, such as -9999; by "
        "default such data is refused",
    )
    add(
        "--time-step",
        type=float,
        metavar="T",
        help="the time between frames, if the file gives none",
    )
    add(
        "--spacing",
        type=float,
        nargs=2,
        metavar=("X", "Y"),
        help="the size of a cell, if the file gives none",
    )
    readers.add_arguments(parser)


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """It checks the shared flags."""
    args = parser.parse_args()
    if not (0 <= args.validation < 1 and 0 <= args.ema < 1):
        parser.error("--validation and --ema must be at least 0 and under 1")
    if args.minutes is not None and not 0 < args.minutes < math.inf:
        parser.error("--minutes must be positive")
    stated = [*(args.spacing or ()), *([] if args.time_step is None else [args.time_step])]
    if not all(0 < step < math.inf for step in stated):
        parser.error("--time-step and --spacing must be positive")
    return args
