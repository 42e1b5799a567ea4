"""Forecast trajectories from their observed frames. With no options, run a bundled example."""

import argparse
import json
import shlex
import sys
import time
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from runtime import InputError, Spec, _core, bundled, cli, engine_flags, extras, files, readers
from runtime.engine import error_bars
from runtime.engine.controller import DEFAULT_FRAMES
from runtime.engine.trust import Withheld
from runtime.plots import PlotData
from runtime.runs import engine_choice, launch
from runtime.runs.ranks import Ranks
from runtime.runs.run import Run, check_finite
from runtime.runs.tally import Tally
from runtime.writers import Unfinished

PLOT_SUFFIXES = (".png", ".gif", ".svg", ".pdf")
FAST_ENGINE = """This machine has a GPU, and this run does not use it. For the fast engine:
  {install}
  diffusion-rollout export {model} --output dit.kernels
and then pass --engine dit.kernels"""
OLD_CALIBRATION = """An earlier release calibrated this engine, so it trusts no frame.
To get trusted frames again, with the same forecasts, run diffusion-rollout calibrate --keep-rule
on its checkpoint, with data that it was not trained on. Then export it again."""


def parse_arguments() -> argparse.Namespace:
    parser = cli.parser("runtime.rollout", __doc__)
    add, file = parser.add_argument, dict[str, Any](type=Path, metavar="FILE")
    count = dict[str, Any](type=cli.positive, metavar="N")
    add(
        "--input",
        "--data",
        **file,
        help=f"the observed frames: {readers.HELP}; default: a bundled model's example",
    )
    add(
        "--output",
        **file,
        help=".npy for the frames alone; .npz, .h5 or .nc also hold each frame's uncertainty, "
        "step, and whether it is trusted",
    )
    add("--plot", **file, help="draw the first trajectory: .png, .svg, .pdf, or .gif to animate")
    add("--given", **count, help="forecast from the first N frames of the input; default: all")
    add(
        "--frames", **count, default=DEFAULT_FRAMES, help="frames to forecast; default: %(default)s"
    )
    add(
        "--ensemble",
        type=cli.positive,
        default=1,
        metavar="M",
        help="make M forecasts of each trajectory, and save their mean and spread too",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--overwrite", action="store_true", help="replace the output and the plot if they exist")
    add(
        "--resume",
        action="store_true",
        help="go on with a run that was stopped before it finished this output; do "
        "nothing if this command has already finished it",
    )
    readers.add_arguments(parser)
    engine_flags.add_arguments(parser)
    parser.set_defaults(engine=None)  # so that a resumed run can use its own
    args = parser.parse_args()
    if args.resume and not args.output:
        parser.error("--resume needs the --output of the run to go on with")
    return args


def read_input(
    args: argparse.Namespace, spec: Spec, own_start: Path | None
) -> tuple[readers.Trajectories, str]:
    """The data, and what to call it. `own_start` is that of an unfinished run."""
    if args.input:
        return readers.from_arguments(args.input, args, spec), str(args.input)
    if own_start:
        return readers.read(own_start, axes="NTCXY"), "the bundled start that began the run"
    system = bundled.system_of(spec)
    if system in bundled.names() and bundled.start(system).exists():
        start = readers.read(bundled.start(system), axes="NTCXY")
        if start.shape[2:] == spec.frame_shape and start.shape[1] >= spec.context:
            return start, f"the bundled {system} start"
    raise InputError("this engine has no bundled example; pass the observed frames with --input")


def prepare_plot(args: argparse.Namespace, run: Run) -> PlotData:
    overwrite = args.overwrite or (args.resume and Unfinished(args.output).may_replace())
    files.check_output(args.plot, PLOT_SUFFIXES, overwrite, [*run.data.paths, run.engine.path])
    with cli.needs_extra("plot"):
        import runtime.plots.figures  # noqa: F401
    return PlotData(run)


def advise(args: argparse.Namespace, run: Run, note: str) -> None:
    """Say, before the wait, what the user may not expect."""
    engine, ddim_steps, notes = run.engine, run.settings.ddim_steps, [note] if note else []
    if ddim_steps not in [entry.ddim_steps for entry in engine.spec.calibrations]:
        fixed = args.tau is None and args.step is None
        steps = f"takes fixed steps of {engine.spec.future} frames and " if fixed else ""
        notes.append(
            f"This engine is not calibrated for {ddim_steps} DDIM steps, so it {steps}trusts no "
            "frame. Run diffusion-rollout calibrate on its checkpoint, and export it again."
        )
    elif engine.withheld(ddim_steps) == Withheld.OLD_CALIBRATION:
        notes.append(OLD_CALIBRATION)
    if not args.output:
        notes.append("No --output is given, so the frames will not be saved.")
    elif args.ensemble > 1 and args.output.suffix.lower() == ".npy":
        notes.append(
            "A .npy file holds only the ensemble's members. For their mean and spread too, "
            "write .npz, .h5 or .nc."
        )
    elif args.ensemble > 1 and not error_bars.is_calibrated(engine.spec, ddim_steps):
        notes.append(
            "ensemble_spread will be the members' standard deviation, which is not an error bar: "
            "this engine's ensembles are not calibrated. Run diffusion-rollout calibrate on its "
            "checkpoint, and export it again."
        )
    if engine.device == "cpu" and not (args.device or args.resume) and _core.has_gpu():
        install = extras.install_command("export")
        notes.append(FAST_ENGINE.format(install=install, model=shlex.quote(args.engine)))
    for note in notes:
        print(note, file=sys.stderr)


def roll_out(args: argparse.Namespace, run: Run, plot_data: PlotData | None) -> Tally:
    output = run.writing(args.output, args.overwrite, args.resume) if args.output else None
    with output or nullcontext("") as note:
        advise(args, run, note)
        title = f"rank 0 of {run.ranks.size}" if run.ranks.size > 1 else None
        total = len(run.rows) * args.frames
        with cli.progress_bar(total, "frame", desc=title) as bar:

            def leave_out(frames: int) -> None:
                bar.total = total - frames

            return run.roll_out(bar.update, plot_data.add if plot_data else None, leave_out)


def trajectories(count: int) -> str:
    return f"{count} {'trajectory' if count == 1 else 'trajectories'}"


def warn_of_unfamiliar_frames(run: Run, tally: Tally) -> None:
    """Also in trajectories that had already lost trust for another reason."""
    if failed := tally.withheld.get(Withheld.HINDCAST):
        print(
            f"In {trajectories(failed.count)} (the first is number {failed.first[0][0]}), the "
            "model could not forecast the last observed frame from those before it, so no frame "
            "is trusted there. Check that the input has the time step, the order of axes, the "
            "units and the physics of the training data.",
            file=sys.stderr,
        )
    if count := tally.strayed.count - (failed.count if failed else 0):
        spec, others = run.engine.spec, failed.first if failed else []
        places = [place for place in tally.strayed.first if place not in others]
        where = " (first in trajectory {} before frame {})".format(*places[0]) if places else ""
        row = (places or tally.strayed.first)[0][0]
        seen = run.observed(row)
        print(
            f"In {trajectories(count)}{where}, values lie far outside the training data, so no "
            f"frame from there on is trusted. The observed frames of trajectory {row} have "
            f"{ranges(spec, seen.min(axis=(0, 2, 3)), seen.max(axis=(0, 2, 3)))}, and the model "
            f"was trained on {ranges(spec, spec.minimum, spec.maximum)}. If these differ much, "
            "check the input's units.",
            file=sys.stderr,
        )


def ranges(spec: Spec, lows: Iterable[float], highs: Iterable[float]) -> str:
    each = zip(spec.channels, lows, highs, strict=True)
    return ", ".join(f"{name} from {low:.3g} to {high:.3g}" for name, low, high in each)


def summarise(args: argparse.Namespace, run: Run, tally: Tally, seconds: float) -> dict[str, Any]:
    settings = run.settings
    return {
        "output": args.output and str(args.output),
        "plot": args.plot and str(args.plot),
        "trajectories": run.contents.starts,
        "ensemble": args.ensemble,
        "frames": args.frames,
        "samples": settings.samples,
        "ddim_steps": settings.ddim_steps,
        "short_windows": settings.short_windows,
        "seed": args.seed,
        "tau": settings.tau if settings.tau is None else min(settings.tau, sys.float_info.max),
        "windows": tally.windows,
        "mean_step": tally.mean_step,
        "trusted_fraction": tally.trusted_fraction,
        "withheld": {why.name.lower(): tally.withheld[why].count for why in sorted(tally.withheld)},
        "ranks": run.ranks.size,
        "resumed_frames": tally.resumed_frames,
        "model_changed": tally.model_changed.count,
        "seconds": seconds,
        "frames_per_second": (tally.frames - tally.resumed_frames) / seconds,
    }


def show(summary: dict[str, Any]) -> str:
    ranks = ", on {ranks} ranks" if summary["ranks"] > 1 else ""
    members = " × {ensemble} members" if summary["ensemble"] > 1 else ""
    rule = "fixed" if summary["tau"] is None else "adaptive, τ = {tau:.3g}"
    total = trajectories(summary["trajectories"] * summary["ensemble"])
    reasons = [
        f"trust ends in {count} of {total}: {Withheld[name.upper()].text}"
        for name, count in summary["withheld"].items()
    ]
    lines = {
        "engine": "{engine} ({backend})",
        "device": "{device}" + ranks,
        "input": "{input}",
        "forecast": trajectories(summary["trajectories"]) + members + " × {frames} frames",
        "trusted": f"\n{'':11}".join(["{trusted_fraction:.0%} of the frames", *reasons]),
        "resumed": summary["resumed_frames"]
        and "after {resumed_frames} frames"
        + ", with a new model in {model_changed} of the trajectories"
        * bool(summary["model_changed"]),
        "mean step": "{mean_step:.2f} frames accepted from each window (" + rule + ")",
        "speed": "{frames_per_second:.1f} frames per second ({seconds:.2f} s)",
        "output": summary["output"] and "{output}",
        "plot": summary["plot"] and "{plot}",
    }
    return "\n".join(f"{label:11}{text.format(**summary)}" for label, text in lines.items() if text)


def say_complete(args: argparse.Namespace) -> None:
    if args.plot and not args.plot.exists():
        print(f"{args.plot} is not drawn, since no forecast is made now.", file=sys.stderr)
    text = f"{args.output} is already complete, from the same engine, input and settings."
    print(json.dumps({"output": str(args.output), "already_complete": True}) if args.json else text)


def work(args: argparse.Namespace, ranks: Ranks) -> None:
    found = engine_choice.EngineChoice(args.engine or bundled.DEFAULT)
    if args.resume:
        found = ranks.on_leader(lambda: engine_choice.for_resuming(args.output, args.engine))
    if found.note:
        print(found.note, file=sys.stderr)
    args.engine = str(found.engine)
    engine = engine_flags.open_engine(args, ranks)
    data, source = read_input(
        args, engine_choice.input_spec(engine.spec, found.replaced), found.start
    )
    keywords = engine_flags.sampling(args, engine.spec)
    keywords |= {"given": args.given, "ensemble": args.ensemble}
    run = Run(engine, data, args.frames, ranks=ranks, replaced=found.replaced, **keywords)
    if args.resume and run.has_written(args.output):
        if ranks.leads:
            say_complete(args)
        return
    plot_data = prepare_plot(args, run) if args.plot else None

    started = time.perf_counter()
    tally = roll_out(args, run, plot_data)
    seconds = time.perf_counter() - started
    if plot_data and ranks.leads:
        from runtime.plots import figures

        plot_data.withheld = tally.withheld_from_first()
        figures.write(plot_data, args.plot)
    ranks.gather(None)  # so that a divergence fails all of them at once
    check_finite(tally)
    if ranks.leads:
        warn_of_unfamiliar_frames(run, tally)
        summary = (
            engine_flags.describe(engine) | {"input": source} | summarise(args, run, tally, seconds)
        )
        print(json.dumps(summary) if args.json else show(summary))


def main() -> None:
    args = parse_arguments()
    with launch.joined(args) as ranks:
        work(args, ranks)


if __name__ == "__main__":
    cli.run(main)
