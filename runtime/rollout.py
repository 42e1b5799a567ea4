"""Forecast trajectories. With no flags, run the bundled Cahn-Hilliard model and start."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from runtime import (
    DivergedError,
    Engine,
    InputError,
    Result,
    _core,
    bundled,
    cli,
    files,
    options,
    readers,
)
from runtime.engine import DEFAULT_FRAMES

FAST_ENGINE = """This machine has a GPU, and this run does not use it. For the fast engine:
  pip install '.[export]' && python -m export {model} --output dit.kernels
and then pass --engine dit.kernels"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m runtime.rollout", description=__doc__)
    add = parser.add_argument
    add("--input", type=Path, metavar="FILE", help=readers.HELP)
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help=".npy, or .npz to add uncertainty, step, trusted",
    )
    add(
        "--given", type=cli.positive, metavar="N", help="how many frames are observed; default: all"
    )
    add(
        "--frames",
        type=cli.positive,
        default=DEFAULT_FRAMES,
        metavar="N",
        help="default: %(default)s",
    )
    add("--overwrite", action="store_true", help="replace the output if it exists")
    readers.add_arguments(parser)
    options.add_arguments(parser)
    return parser.parse_args()


def read_input(args: argparse.Namespace, engine: Engine) -> readers.Trajectories:
    if args.input:
        return readers.from_arguments(args.input, args, engine.spec)
    start = readers.read(bundled.start(bundled.DEFAULT))
    if start.shape[2:] != engine.spec.frame_shape:
        raise InputError("the bundled start does not fit this engine; pass --input")
    return start


def advise(args: argparse.Namespace, engine: Engine) -> None:
    """Say, before the wait, what the user may not expect."""
    notes = []
    ddim_steps = engine.spec.ddim_steps if args.ddim_steps is None else args.ddim_steps
    if ddim_steps not in [entry.ddim_steps for entry in engine.spec.calibrations]:
        fixed = args.tau is None and args.step is None
        steps = f"it takes fixed steps of {engine.spec.future} and " if fixed else "it "
        notes.append(
            f"This engine is not calibrated for {ddim_steps} DDIM steps, so {steps}trusts no "
            "frame. To find τ, run python -m export.calibrate on its checkpoint."
        )
    if not args.output:
        notes.append("No --output is given, so the frames will not be saved.")
    if engine.device == "cpu" and not args.device and _core.has_gpu():
        notes.append(FAST_ENGINE.format(model=args.engine))
    for note in notes:
        print(note, file=sys.stderr)


def report_strays(engine: Engine, result: Result) -> None:
    if len(rows := np.flatnonzero(result.strayed.any(axis=1))):
        spec = engine.spec
        ranges = zip(spec.channels, spec.minimum, spec.maximum, strict=True)
        print(
            f"In {len(rows)} trajectories the context lies far outside the training data "
            f"({', '.join(f'{name} {low:.3g} to {high:.3g}' for name, low, high in ranges)}), "
            f"first in trajectory {rows[0]} before frame {result.strayed[rows[0]].argmax()}. "
            "Nothing from there on is trusted; check the input's units.",
            file=sys.stderr,
        )


def summarise(
    args: argparse.Namespace, engine: Engine, result: Result, seconds: float
) -> dict[str, Any]:
    trajectories, frames = result.step.shape
    return options.describe(engine) | {
        "input": str(args.input or f"the bundled {bundled.DEFAULT} start"),
        "output": args.output and str(args.output),
        "trajectories": trajectories,
        "frames": frames,
        "samples": args.samples,
        "ddim_steps": result.ddim_steps,
        "short_windows": result.short_windows,
        "seed": args.seed,
        "tau": result.tau if result.tau is None else min(result.tau, sys.float_info.max),
        "windows": result.windows,
        "mean_step": result.mean_step,
        "trusted_fraction": float(result.trusted.mean()),
        "seconds": seconds,
        "frames_per_second": result.step.size / seconds,
    }


def show(summary: dict[str, Any]) -> str:
    rule = "fixed" if summary["tau"] is None else f"τ = {summary['tau']:.3g}"
    return (
        "engine     {engine} ({backend})\n"
        "device     {device}\n"
        "input      {input}\n"
        "forecast   {trajectories} × {frames} frames, {trusted_fraction:.0%} of them trusted\n"
        "mean step  {mean_step:.2f} ({rule})\n"
        "speed      {frames_per_second:.1f} frames per second ({seconds:.2f} s)"
        + ("\noutput     {output}" if summary["output"] else "")
    ).format(rule=rule, **summary)


def save(path: Path, result: Result) -> None:
    extra = {name: getattr(result, name) for name in ("uncertainty", "step", "trusted")}
    files.write_arrays(path, result.frames, extra)


def main() -> None:
    args = parse_arguments()
    engine = options.open_engine(args)
    data = read_input(args, engine)
    if args.output:
        sources = [*data.paths, engine.path]
        files.check_output(args.output, files.ARRAY_SUFFIXES, args.overwrite, sources)
    advise(args, engine)

    started = time.perf_counter()
    try:
        with cli.progress_bar(len(data) * args.frames, "frame") as bar:
            result = engine.rollout(
                data, args.frames, given=args.given, progress=bar.update, **options.sampling(args)
            )
    except DivergedError as error:
        if not (args.output and error.result):
            raise
        # Under another name, so that nothing downstream takes it for a good forecast.
        kept = files.unused_name(args.output, "diverged")
        save(kept, error.result)
        raise DivergedError(
            f"{error}\n{kept} holds the rest, with NaN from each failure on"
        ) from error
    summary = summarise(args, engine, result, time.perf_counter() - started)
    report_strays(engine, result)
    if args.output:
        save(args.output, result)
    print(json.dumps(summary) if args.json else show(summary))


if __name__ == "__main__":
    cli.run(main)
