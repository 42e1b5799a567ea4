"""Score an engine's forecasts against the frames that follow the given ones."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runtime import DivergedError, Engine, InputError, Withheld, cli, engine_flags, files, readers
from runtime.runs import launch
from runtime.runs.ranks import Ranks
from runtime.scores import ensembles, estimates, scoring, summary
from runtime.scores.scoring import Scores, Task

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
PERSISTENCE = "persistence_"
# What the printed report says beside a figure.
MEANINGS = {
    "rel_l2": "relative L2 error, with all fields pooled",
    "vrmse": "RMS error over each true field's standard deviation",
    "t_above_0_9": "share of the forecast up to its last frame with a correlation of 0.9 or more",
    "spectrum_distance": "mean error of the spectrum, in powers of ten",
    "persistence_rel_l2": "persistence repeats the last given frame",
    "field_l2": "relative L2 error, with each field counted alike",
    "mean_step": "frames accepted from each window",
    "mean_uncertainty": "how far the samples differ, in normalised units",
    "uncertainty_error_correlation": "1 if uncertainty tracks the error exactly",
    "trusted_fraction": "share of the frames that are trusted",
    "trusted_within_tolerance": "share of the trusted frames that are within the tolerance",
    "well_within_tolerance_trusted": "share of frames under half the tolerance that are trusted",
    "tolerance": "the relative L2 error that a trusted frame should stay under",
    "crps": "CRPS of the members, in normalised units; lower is better",
    "spread_over_error": "RMS of ensemble_spread over the RMS error of ensemble_mean",
    "coverage": "share of cells with the truth in the 80% band, mean ± 1.28 spread",
    "coverage_early": "the same in the first quarter of the frames",
    "coverage_late": "the same in the last quarter",
    "raw_coverage": "the same with the members' standard deviation, unscaled",
}


def measure(engine: Engine, task: Task, rows: Sequence[int], sampling: dict[str, Any]) -> Scores:
    """All that `report` needs of some of the trajectories, whichever others are beside them."""
    future, starts = scoring.window_starts(engine, task)
    with cli.progress_bar(len(rows) * (task.frames + len(starts) * future), "frame") as bar:
        scores = scoring.score_rollouts(engine, task, rows, bar.update, **sampling)
        scores |= scoring.score_windows(engine, task, rows, bar.update, **sampling)
    persistence = scoring.score_persistence(task, rows)
    return scores | {PERSISTENCE + name: values for name, values in persistence.items()}


def measure_ensembles(
    engine: Engine, task: Task, rows: Sequence[int], members: int, sampling: dict[str, Any]
) -> Scores:
    with cli.progress_bar(len(rows) * members * task.frames, "frame") as bar:
        return ensembles.score_ensembles(engine, task, rows, members, bar.update, **sampling)


def report(engine: Engine, scores: Scores, ddim_steps: int | None) -> dict[str, Any]:
    """Of every trajectory's scores, in the order of the input."""
    diverged = scores["diverged"]
    if diverged.all():
        raise DivergedError(
            "every forecast turned non-finite; "
            "check that the input has the units and range of the training data"
        )
    ddim_steps = ddim_steps or engine.spec.ddim_steps
    tolerance = engine.spec.tolerance(ddim_steps)
    found = engine_flags.describe(engine) | {
        "ddim_steps": ddim_steps,
        "trajectories": len(diverged),
        "frames": scores["step"].shape[1],
        "diverged": np.flatnonzero(diverged).tolist(),
    }
    for prefix in ("", PERSISTENCE):
        means = {name: estimates.mean(scores[prefix + name]) for name in summary.AVERAGED_SCORES}
        found |= summary.flattened(means, prefix)
        by_frame = [estimates.mean(r) for r in scores[f"{prefix}correlation_by_frame"].T]
        found[f"{prefix}correlation_by_frame"] = [r.value for r in by_frame]
        found[f"{prefix}correlation_by_frame_standard_error"] = [r.standard_error for r in by_frame]
    behaviour = {
        "field_l2": estimates.mean(scores["field_l2"]),
        "mean_step": summary.mean_step(scores),
        "mean_uncertainty": estimates.mean(scores["uncertainty"].mean(axis=1)),
        "uncertainty_error_correlation": summary.uncertainty_error_correlation(scores),
    }
    trust = summary.trust_shares(scores["trusted"], scores["error_by_frame"], tolerance or 0)
    return (
        found
        | summary.flattened(behaviour | trust)
        | {
            "tolerance": tolerance,
            "withheld": summary.count_withheld(scores["withheld"]),
            "fields": [
                {"name": name} | report_field(scores, index, tolerance or 0)
                for index, name in enumerate(engine.spec.channels)
            ],
        }
    )


def report_field(scores: Scores, index: int, tolerance: float) -> dict[str, Any]:
    errors = scores["error_by_frame_and_field"][..., index]
    within = summary.trust_shares(scores["trusted"], errors, tolerance)["trusted_within_tolerance"]
    error = estimates.mean(scores["l2_by_field"][:, index])
    return summary.flattened({"field_l2": error, "trusted_within_tolerance": within})


def figure(found: dict[str, Any], name: str) -> str:
    value, error = found[name], found.get(f"{name}_standard_error")
    text = f"{value:.4g}" if isinstance(value, float) else "-" if value is None else f"{value}"
    return text + ("" if error is None else f" ± {error:.2g}")


def print_figures(found: dict[str, Any]) -> None:
    for name, value in found.items():
        if not isinstance(value, list | dict) and not name.endswith("_standard_error"):
            print(f"{name:31}{figure(found, name):22} {MEANINGS.get(name, '')}".rstrip())


def print_report(found: dict[str, Any]) -> None:
    print_figures(found)
    for name, count in found["withheld"].items():
        print(f"{'withheld':31}in {count} of the trajectories, {Withheld[name.upper()].text}")
    print(f"\n{'field':31}{'field_l2':24}trusted_within_tolerance")
    for field in found["fields"]:
        error, within = (figure(field, name) for name in ("field_l2", "trusted_within_tolerance"))
        print(f"{field['name']:30} {error:24}{within}")
    if ensemble := found.get("ensemble"):
        print()
        print_figures(ensemble)
        if lost := len(ensemble["diverged"]):
            print(f"{'diverged':31}a member of {lost} ensembles, which are left out")
        shares = " ".join("-" if s is None else f"{s:.3f}" for s in ensemble["rank_histogram"])
        print(f"{'rank_histogram':31}{shares}")
        print(f"{'':31}share of cells with 0, 1, ... members under the truth; flat is ideal")


def parse_arguments() -> argparse.Namespace:
    parser = cli.parser("runtime.evaluate", __doc__)
    scoring.add_data_arguments(parser)
    engine_flags.add_arguments(parser)
    parser.add_argument(
        "--ensemble",
        type=cli.positive,
        metavar="M",
        help="also score ensembles of M members: CRPS, spread over error, coverage and ranks",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw how the error, the uncertainty and the step behave, which forecasts again "
        "with several thresholds τ: .png, .svg or .pdf",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the plot's file")
    return parser.parse_args()


def work(args: argparse.Namespace, ranks: Ranks) -> None:
    if args.ensemble == 1:
        raise InputError("an ensemble needs 2 members or more, and --ensemble is 1")
    engine = engine_flags.open_engine(args, ranks)
    sampling = engine_flags.sampling(args, engine.spec)
    data = readers.from_arguments(args.input, args, engine.spec)
    task = Task.of(data, args.given or engine.spec.context, args.frames)
    if args.plot:
        files.check_output(args.plot, PLOT_SUFFIXES, args.overwrite, [*data.paths, engine.path])
        with cli.needs_extra("plot"):
            from runtime.plots import paper_figures

    scores = scoring.score_on_ranks(ranks, task, lambda rows: measure(engine, task, rows, sampling))
    found = report(engine, scores, args.ddim_steps)
    if args.ensemble:
        members = scoring.score_on_ranks(
            ranks, task, lambda rows: measure_ensembles(engine, task, rows, args.ensemble, sampling)
        )
        found["ensemble"] = ensembles.report(engine, members, found["ddim_steps"])
    if diverged := found["diverged"]:
        first = ", ".join(map(str, diverged[:5])) + (", ..." if len(diverged) > 5 else "")
        print(
            f"warning: {len(diverged)} of {len(task.rows)} forecasts turned non-finite, and are "
            f"left out of the mean errors: trajectory {first}",
            file=sys.stderr,
        )
    if ranks.leads and args.json:
        print(json.dumps(found), flush=True)
    elif ranks.leads:
        print_report(found)
    if args.plot:
        paper_figures.write(engine, task, sampling, scores, args.plot, ranks)


def main() -> None:
    args = parse_arguments()
    with launch.joined(args) as ranks:
        work(args, ranks)


if __name__ == "__main__":
    cli.run(main)
