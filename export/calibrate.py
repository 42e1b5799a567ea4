"""Find a checkpoint's S and τ, and fit which frames to trust, on data that it has not learnt."""

import argparse
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from runtime import Calibration, DivergedError, Engine, InputError, Spec, cli, files, readers
from runtime.scores.scoring import Task, add_data_arguments

with cli.needs_extra("export"):
    from export import engines
    from export.calibration import trust, unseen
    from export.calibration.search import LEAST_LOOK, Search
    from training.checkpoint import Checkpoint
    from training.data import channel_statistics

NOTHING_UNSEEN = (
    "Trust can only be fitted on data that the model has not learnt from, and here is none. Its "
    "engines will trust no frame until you calibrate it on other trajectories."
)


def choose_rule(
    engine: Engine, task: Task, ddim_steps: int | None, seed: int, say: Callable[[str], object]
) -> Calibration:
    """With no `ddim_steps` it chooses them too, unless the model was made for one S."""
    if ddim_steps is None and engine.spec.ddim_steps_fixed:
        ddim_steps = engine.spec.ddim_steps
    chosen, better = Search(engine, task, seed, say).run(ddim_steps)
    scores, sampling = (better or chosen).scores, chosen.sampling
    if scores["diverged"].all():
        raise DivergedError("every forecast turned non-finite; check the input's units and range")

    # An infinite τ is stored as one that passes all the uncertainty seen here.
    passes_all = 1.001 * float(np.nanmax(chosen.scores["uncertainty"])) + trust.LEAST_UNCERTAINTY
    tau = sampling["tau"] if np.isfinite(sampling["tau"]) else passes_all
    step = better.sampling["step"] if better else 0
    return Calibration(
        sampling["ddim_steps"], tau, short_windows=sampling["short_windows"], step=step
    )


def fit_trust(
    engine: Engine,
    task: Task,
    rule: Calibration,
    tolerance: float,
    seed: int,
    say: Callable[[str], object],
) -> Calibration:
    """For the steps that `rule` takes. The model must not have learnt from the task's frames."""
    steps = (
        {"step": rule.step} if rule.step else {"tau": rule.tau, "short_windows": rule.short_windows}
    )
    sampling = {"ddim_steps": rule.ddim_steps, "seed": seed, **steps}
    return trust.Fitter(engine, sampling, say).fit(task, without_trust(rule, tolerance))


def without_trust(rule: Calibration, tolerance: float) -> Calibration:
    return Calibration(
        rule.ddim_steps, rule.tau, tolerance, short_windows=rule.short_windows, step=rule.step
    )


def bounded(spec: Spec, data: readers.Trajectories) -> Spec:
    """A field is kept from going negative if it never did, in training or here."""
    spec, lowest = spec.with_bounds(), channel_statistics(data).minimum
    return dataclasses.replace(
        spec, nonnegative=tuple(c for c in spec.nonnegative if lowest[c] >= 0)
    )


def calibrate(checkpoint: Checkpoint, args: argparse.Namespace) -> Calibration:
    """It sets the bounds of the checkpoint's fields too."""
    spec, say = checkpoint.spec, functools.partial(print, flush=True)
    ddim_steps = args.ddim_steps or spec.ddim_steps
    kept = spec.calibration(ddim_steps)
    if args.keep_rule and not kept:
        raise InputError(
            f"{args.model} has no rule for {ddim_steps} DDIM steps; leave out --keep-rule"
        )
    kept = kept if args.keep_rule else None
    tolerance = args.tolerance or (kept and kept.tolerance) or trust.DEFAULT_TOLERANCE

    data = readers.from_arguments(args.input, args, spec)
    everything = Task.of(data, args.given or spec.context, args.frames)
    new = unseen.find(checkpoint, everything, args.trajectories, say)
    # Learnt trajectories can still rank the step rules, where too few others would not.
    first = dataclasses.replace(everything, data=data.view(slice(args.trajectories)))
    choosing = new if new and len(new.rows) >= min(LEAST_LOOK, len(data)) else first
    checkpoint.spec = bounded(spec, data)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dit.onnx" if args.device == "cpu" else "dit.kernels")
        bare = dataclasses.replace(checkpoint.spec, calibrations=())
        engines.write(dataclasses.replace(checkpoint, spec=bare), path)
        engine = Engine(path, args.device)
        rule = kept or choose_rule(engine, choosing, args.ddim_steps, args.seed, say)
        if new:
            return fit_trust(engine, new, rule, tolerance, args.seed, say)
    say(NOTHING_UNSEEN)
    return without_trust(rule, tolerance)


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
        help="use the first N that the model has not learnt from; default: 24",
    )
    add(
        "--tolerance",
        type=float,
        help=f"the relative L2 error to trust, in every field; default: {trust.DEFAULT_TOLERANCE}",
    )
    add(
        "--ddim-steps",
        type=cli.positive,
        metavar="S",
        help="calibrate this S; default: choose one, and make it the model's default",
    )
    add(
        "--keep-rule",
        action="store_true",
        help="keep the stored S, τ and tolerance; fit trust alone",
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
    with files.claimed(args.model, [".safetensors"], overwrite=True) as draft:
        checkpoint = Checkpoint.load(args.model)
        files.check_room(args.model, checkpoint.size())
        found, spec = calibrate(checkpoint, args), checkpoint.spec
        others = [entry for entry in spec.calibrations if entry.ddim_steps != found.ddim_steps]
        default = spec.ddim_steps if args.ddim_steps else found.ddim_steps
        checkpoint.spec = dataclasses.replace(
            spec, calibrations=(*others, found), ddim_steps=default
        )
        checkpoint.save(draft)
    print(f"stored {found.rule} for {found.ddim_steps} DDIM steps in {args.model}")
    if default != found.ddim_steps:
        print(f"Its default stays S = {default}; pass --ddim-steps {found.ddim_steps} to use this.")


if __name__ == "__main__":
    cli.run(main)
