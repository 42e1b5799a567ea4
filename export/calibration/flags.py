"""The flags of `calibrate`. It imports no PyTorch, so that --help works without it."""

import argparse
from pathlib import Path

from export.calibration import trust
from runtime import cli
from runtime.scores.scoring import add_data_arguments


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = cli.parser("export.calibrate", description)
    add = parser.add_argument
    add("model", type=Path, help="a .safetensors checkpoint; the calibration is written into it")
    add_data_arguments(parser)
    add(
        "--trajectories",
        type=cli.positive,
        default=24,
        metavar="N",
        help="use the first N trajectories that the model was not trained on; default: %(default)s",
    )
    add(
        "--tolerance",
        type=float,
        help="the largest relative L2 error that any field of a trusted frame should have; "
        f"default: {trust.DEFAULT_TOLERANCE}",
    )
    add(
        "--ddim-steps",
        type=cli.positive,
        metavar="S",
        help="calibrate for S denoising steps; default: choose S, and make it the model's default",
    )
    add(
        "--keep-rule",
        action="store_true",
        help="keep the stored DDIM steps, τ and tolerance, and only fit which frames to trust",
    )
    add(
        "--seed",
        type=cli.natural,
        default=0,
        metavar="N",
        help="the seed of the sampling noise; default: 0",
    )
    add("--device", default="cpu", help="cpu, or cuda:N for GPU number N; default: cpu")
    return parser
