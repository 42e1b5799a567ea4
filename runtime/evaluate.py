"""Score an engine's forecasts against the frames that follow the given ones."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from runtime import Engine, InputError, cli, metrics, options, readers

WINDOWS_PER_TRAJECTORY = 4


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that name the trajectories to score, and say where to split them."""
    add = parser.add_argument
    add("--input", type=Path, required=True, metavar="FILE", help=readers.HELP)
    add("--given", type=cli.positive, metavar="N", help="how many frames are observed; default: C")
    add("--frames", type=cli.positive, metavar="N", help="how many to score; default: all the rest")
    readers.add_arguments(parser)


def split(
    data: readers.Trajectories, given: int, frames: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The given frames, and the true ones that follow."""
    if data.shape[1] < given + (frames or 1):
        raise InputError(
            f"the input holds {data.shape[1]} frames, "
            f"too few for {given} given and {frames or 1} more"
        )
    return data[:, :given], data[:, given : given + frames if frames else None]


def uncertainty_error_correlation(
    engine: Engine, observed: np.ndarray, true: np.ndarray, sampling: dict[str, Any]
) -> float:
    """Over the frames of single windows, started from true context at evenly spaced times."""
    spec = engine.spec
    data = np.concatenate([observed[:, -spec.context :], true], axis=1)
    future = min(spec.future, true.shape[1])
    starts = np.unique(np.linspace(0, true.shape[1] - future, WINDOWS_PER_TRAJECTORY).astype(int))
    windows = np.concatenate([data[:, start : start + spec.context + future] for start in starts])
    sampling = sampling | {"tau": None, "step": future}
    result = engine.rollout(windows, future, given=spec.context, **sampling)
    error = (result.frames - windows[:, spec.context :]) / np.reshape(spec.std, (-1, 1, 1))
    return float(metrics.pearson(result.uncertainty.ravel(), metrics.frame_norms(error).ravel()))


def scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, Any]:
    """Means over the trajectories, with their standard errors."""
    r = metrics.correlations(predicted, true)
    found: dict[str, Any] = {}
    for name, values in {
        "rel_l2": metrics.relative_l2(predicted, true),
        "vrmse": metrics.vrmse(predicted, true),
        "t_above_0_9": metrics.time_above(r),
    }.items():
        found[name] = float(values.mean())
        found[f"{name}_standard_error"] = metrics.standard_error(values)
    return found | {"correlation_by_frame": r.mean(axis=0).tolist()}


def evaluate(
    engine: Engine, observed: np.ndarray, true: np.ndarray, sampling: dict[str, Any]
) -> dict[str, Any]:
    with cli.progress_bar(true.shape[0] * true.shape[1], "frame") as bar:
        result = engine.rollout(observed, true.shape[1], progress=bar.update, **sampling)
    persistence = scores(np.broadcast_to(observed[:, -1:], true.shape), true)
    trusted_errors = metrics.frame_errors(result.frames, true)[result.trusted]
    tolerances = {entry.ddim_steps: entry.tolerance for entry in engine.spec.calibrations}
    within = trusted_errors <= tolerances.get(result.ddim_steps, 0)
    return options.describe(engine) | {
        "trajectories": true.shape[0],
        "frames": true.shape[1],
        **scores(result.frames, true),
        **{f"persistence_{name}": value for name, value in persistence.items()},
        "mean_step": result.mean_step,
        "mean_uncertainty": float(result.uncertainty.mean()),
        "uncertainty_error_correlation": uncertainty_error_correlation(
            engine, observed, true, sampling
        ),
        "trusted_fraction": float(result.trusted.mean()),
        "trusted_within_tolerance": float(within.mean()) if within.size else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m runtime.evaluate", description=__doc__)
    add_data_arguments(parser)
    options.add_arguments(parser)
    args = parser.parse_args()

    engine = options.open_engine(args)
    data = readers.from_arguments(args.input, args, engine.spec)
    report = evaluate(
        engine, *split(data, args.given or engine.spec.context, args.frames), options.sampling(args)
    )
    if args.json:
        print(json.dumps(report))
        return
    for name, value in report.items():
        if isinstance(value, list) or name.endswith("_standard_error"):
            continue
        text = f"{value:.4g}" if isinstance(value, float) else value
        error = report.get(f"{name}_standard_error")
        print(f"{name:31}{text}" + ("" if error is None else f" ± {error:.2g}"))


if __name__ == "__main__":
    cli.run(main)
