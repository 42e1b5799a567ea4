"""Find a checkpoint's S and τ, and fit which frames to trust, on training or validation data."""

import argparse
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from runtime import Calibration, DivergedError, Engine, InputError, cli, files, readers, summary
from runtime.scoring import Task, add_data_arguments

with cli.needs_extra("export"):
    from export import engines, trust
    from export.search import Search
    from training.checkpoint import Checkpoint


def calibrate(
    engine: Engine,
    task: Task,
    ddim_steps: int | None,
    tolerance: float,
    seed: int,
    say: Callable[[str], object] = print,
) -> Calibration:
    """With no `ddim_steps` it chooses them too, unless the model was made for one S."""
    if ddim_steps is None and engine.spec.ddim_steps_fixed:
        ddim_steps = engine.spec.ddim_steps
    chosen, better = Search(engine, task, seed, say).run(ddim_steps)
    scores, sampling = (better or chosen).scores, chosen.sampling
    if scores["diverged"].all():
        raise DivergedError("every forecast turned non-finite; check the input's units and range")

    gathered, errors = scores["gathered"], scores["error_by_frame"]
    gain, power = trust.fit_error(gathered, errors, tolerance)
    trusted = gain * gathered.astype(np.float64) ** power < tolerance if gain else gathered < 0
    shares = (share.value for share in summary.of_trust(trusted, errors, tolerance).values())
    text = "Here {} of the frames are trusted, {} of those rightly, and {} of those well within."
    say(f"The tolerance is a relative L2 error of {tolerance:g}.")
    say(text.format(*("none" if share is None else f"{share:.0%}" for share in shares)))
    # An infinite τ is stored as one that passes all the uncertainty seen here.
    passes_all = 1.001 * float(np.nanmax(chosen.scores["uncertainty"])) + trust.LEAST_GATHERED
    tau = sampling["tau"] if np.isfinite(sampling["tau"]) else passes_all
    step = better.sampling["step"] if better else 0
    return Calibration(
        sampling["ddim_steps"], tau, tolerance, gain, power, sampling["short_windows"], step
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m export.calibrate", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a checkpoint, in which the result is stored")
    add_data_arguments(parser)
    add(
        "--trajectories",
        type=cli.positive,
        default=24,
        metavar="N",
        help="use the first N; default: 24",
    )
    add(
        "--tolerance",
        type=float,
        help="the relative L2 error to trust; default: 0.1, or less for fields with a large offset",
    )
    add(
        "--ddim-steps",
        type=cli.positive,
        metavar="S",
        help="calibrate this S; default: choose one, and make it the model's default",
    )
    add("--seed", type=cli.natural, default=0, metavar="N")
    add("--device", default="cpu", help="cpu, or cuda:N to run dit.kernels")
    args = parser.parse_args()

    if args.tolerance is not None and not 0 < args.tolerance < np.inf:
        raise InputError(f"--tolerance must be positive, not {args.tolerance}")
    if args.model.suffix.lower() != ".safetensors":
        raise InputError(
            f"this needs a checkpoint: python -m export {args.model} --output model.safetensors"
        )
    files.check_output(args.model, [".safetensors"], overwrite=True)
    checkpoint = Checkpoint.load(args.model)
    spec = checkpoint.spec
    data = readers.from_arguments(args.input, args, spec).view(slice(args.trajectories))
    task = Task.of(data, args.given or spec.context, args.frames)
    tolerance = args.tolerance or trust.default_tolerance(spec)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dit.onnx" if args.device == "cpu" else "dit.kernels")
        engines.write(checkpoint, path)
        engine, say = Engine(path, args.device), functools.partial(print, flush=True)
        found = calibrate(engine, task, args.ddim_steps, tolerance, args.seed, say)

    others = [entry for entry in spec.calibrations if entry.ddim_steps != found.ddim_steps]
    default = spec.ddim_steps if args.ddim_steps else found.ddim_steps
    checkpoint.spec = dataclasses.replace(spec, calibrations=(*others, found), ddim_steps=default)
    checkpoint.save(args.model)
    print(f"stored {found.rule} for {found.ddim_steps} DDIM steps in {args.model}")
    if default != found.ddim_steps:
        print(f"Its default stays S = {default}; pass --ddim-steps {found.ddim_steps} to use this.")


if __name__ == "__main__":
    cli.run(main)
