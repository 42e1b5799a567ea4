"""Choose a model's sampling settings (DDIM steps and the threshold τ), and fit which forecast
frames to trust. Give it trajectories that the model was not trained on.
"""

import argparse
import dataclasses
import functools
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from export.calibration import flags
from runtime import Calibration, DivergedError, Engine, InputError, Spec, cli, files, readers
from runtime.scores.scoring import Task

with cli.needs_extra("export", lambda: flags.make_parser(__doc__)):
    from export import engines
    from export.calibration import ensemble, trust, unseen
    from export.calibration.search import LEAST_LOOK, LEGEND, Search
    from training.checkpoint import Checkpoint
    from training.examples.windows import channel_statistics

NOTHING_UNSEEN = (
    "The model was trained on all of this data, so the data cannot show which forecasts to trust. "
    "The model will trust no frame until you calibrate it on other trajectories."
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
        raise DivergedError("every forecast became NaN or infinite; check the input's units")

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
    fitter = trust.Fitter(engine, sampling_of(rule, seed), say)
    return fitter.fit(task, without_trust(rule, tolerance))


def sampling_of(rule: Calibration, seed: int) -> dict[str, Any]:
    """The keywords of `Engine.rollout` that take the rule's steps."""
    steps = (
        {"step": rule.step} if rule.step else {"tau": rule.tau, "short_windows": rule.short_windows}
    )
    return {"ddim_steps": rule.ddim_steps, "seed": seed, **steps}


def without_trust(rule: Calibration, tolerance: float) -> Calibration:
    return Calibration(
        rule.ddim_steps, rule.tau, tolerance, short_windows=rule.short_windows, step=rule.step
    )


def bounded(spec: Spec, data: readers.Trajectories, conserved: Sequence[int] = ()) -> Spec:
    """A field is kept from going negative if it never did, in training or here.

    A conserved field is not, since cutting it off would change its total.
    """
    spec, lowest = spec.with_bounds(), channel_statistics(data).minimum
    return dataclasses.replace(
        spec,
        nonnegative=tuple(c for c in spec.nonnegative if lowest[c] >= 0 and c not in conserved),
    )


def calibrate(checkpoint: Checkpoint, args: argparse.Namespace) -> Calibration:
    """It sets the bounds of the checkpoint's fields too."""
    spec, say = checkpoint.spec, functools.partial(print, flush=True)
    ddim_steps = args.ddim_steps or spec.ddim_steps
    kept = spec.calibration(ddim_steps)
    if args.keep_rule and not kept:
        raise InputError(
            f"{args.model} has never been calibrated for {ddim_steps} DDIM steps, so there are no "
            "settings to keep; leave out --keep-rule"
        )
    kept = kept if args.keep_rule else None
    tolerance = args.tolerance or (kept and kept.tolerance) or trust.DEFAULT_TOLERANCE

    data = readers.from_arguments(args.input, args, spec)
    everything = Task.of(data, args.given or spec.context, args.frames)
    new = unseen.find(checkpoint, everything, args.trajectories, say)
    # Learnt trajectories can still rank the step rules, where too few others would not.
    first = dataclasses.replace(everything, data=data.view(slice(args.trajectories)))
    choosing = new if new and len(new.rows) >= min(LEAST_LOOK, len(data)) else first
    checkpoint.spec = bounded(spec, data, checkpoint.model.config.conserved)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dit.onnx" if args.device == "cpu" else "dit.kernels")
        bare = dataclasses.replace(checkpoint.spec, calibrations=())
        engines.write(dataclasses.replace(checkpoint, spec=bare), path)
        engine = Engine(path, args.device)
        if not kept:
            say(LEGEND)
        rule = kept or choose_rule(engine, choosing, args.ddim_steps, args.seed, say)
        if new:
            rule = fit_trust(engine, new, rule, tolerance, args.seed, say)
            return ensemble.fit(engine, new, rule, sampling_of(rule, args.seed), say)
    say(NOTHING_UNSEEN)
    return without_trust(rule, tolerance)


def main() -> None:
    args = flags.make_parser(__doc__).parse_args()

    if args.tolerance is not None and not 0 < args.tolerance < np.inf:
        raise InputError(f"--tolerance must be positive, not {args.tolerance}")
    if args.model.suffix.lower() != ".safetensors":
        raise InputError(
            f"calibration needs a checkpoint, and {args.model} is not a .safetensors file. To get "
            "one from a bundled model or a .onnx engine: "
            f"diffusion-rollout export {shlex.quote(str(args.model))} --output model.safetensors"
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
    print(f"stored the calibration in {args.model}: {found.ddim_steps} DDIM steps, {found.rule}")
    if default != found.ddim_steps:
        print(
            f"The model still takes {default} DDIM steps by default. To use this calibration, "
            f"pass --ddim-steps {found.ddim_steps} when you forecast."
        )


if __name__ == "__main__":
    cli.run(main)
