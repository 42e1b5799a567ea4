"""Find a checkpoint's τ, and fit which frames to trust, on training or validation data."""

import argparse
import dataclasses
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime import Calibration, Engine, InputError, Result, _core, cli, files, metrics, readers
from runtime.evaluate import add_data_arguments, split

with cli.needs_extra("export"):
    from export import engines
    from training.checkpoint import Checkpoint

# τ is tried at these quantiles of the uncertainty that steps of F meet. At 0 every step is 1.
QUANTILES = (0.95, 0.85, 0.7, 0.5, 0.25, 0.0)
# The share of trusted frames within the tolerance here, with a margin over 90% for unseen data.
PRECISION = 0.95


@dataclass(frozen=True)
class Trial:
    tau: float
    windows: int
    errors: np.ndarray  # (trajectory,)
    frame_errors: np.ndarray  # (trajectory, time)
    gathered: np.ndarray  # (trajectory, time)

    def worse_than(self, other: "Trial") -> bool:
        """By more than one standard error of the paired differences."""
        difference = self.errors - other.errors
        return bool(difference.mean() > (metrics.standard_error(difference) or 0))


def best(trials: list[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.errors.mean())


def choose(trials: list[Trial]) -> Trial:
    """The cheapest of those that the data cannot tell from the best."""
    return min((t for t in trials if not t.worse_than(best(trials))), key=lambda t: t.windows)


def search(
    engine: Engine, observed: np.ndarray, true: np.ndarray, ddim_steps: int, seed: int
) -> list[Trial]:
    """Lower τ from steps of F towards steps of 1, until it twice fails to help."""
    trials: list[Trial] = []

    def run(tau: float) -> Result:
        with cli.progress_bar(true.shape[0] * true.shape[1], "frame", desc=f"τ = {tau:.3g}") as bar:
            result = engine.rollout(
                observed,
                true.shape[1],
                tau=tau,
                ddim_steps=ddim_steps,
                seed=seed,
                progress=bar.update,
            )
        errors = metrics.relative_l2(result.frames, true)
        print(
            f"τ = {tau:<9.3g} mean step {result.mean_step:.2f}   relative L2 {errors.mean():.4f}",
            flush=True,
        )
        # An infinite τ is stored as one that passes all the uncertainty seen here.
        stored = min(tau, float(np.nextafter(result.uncertainty.max(), np.inf)))
        trials.append(
            Trial(
                stored,
                result.windows,
                errors,
                metrics.frame_errors(result.frames, true),
                result.gathered,
            )
        )
        return result

    uncertainty = run(np.inf).uncertainty
    for quantile in QUANTILES:
        run(float(np.quantile(uncertainty, quantile)) if quantile else 0.0)
        if len(trials) > 2 and all(trial is not best(trials) for trial in trials[-2:]):
            break
    return trials


def fit_error(gathered: np.ndarray, errors: np.ndarray, tolerance: float) -> tuple[float, float]:
    """Fit error ≈ gain·gathered^power, and raise the gain until trusted frames meet `PRECISION`."""
    order = np.argsort(gathered)[: np.isfinite(gathered).sum()]
    if not len(order):
        raise InputError("the input lies far outside the training data; check its units")
    x, y = (
        np.log(np.maximum(values[order], 1e-12), dtype=np.float64) for values in (gathered, errors)
    )
    power = float(np.clip(np.cov(x, y, bias=True)[0, 1] / max(x.var(), 1e-12), 0.25, 4))
    log_gain = np.mean(y - power * x)
    precise = np.cumsum(errors[order] <= tolerance) >= PRECISION * np.arange(1, len(x) + 1)
    # Trust ends at the last frame that keeps the precision, or well before the first if none does.
    limit = x[np.flatnonzero(precise)[-1]] if precise.any() else x[0] - np.log(10)
    return float(np.exp(max(log_gain, np.log(tolerance) - power * limit))), power


def calibrate(
    engine: Engine,
    observed: np.ndarray,
    true: np.ndarray,
    ddim_steps: int,
    tolerance: float,
    seed: int,
) -> Calibration:
    chosen = choose(search(engine, observed, true, ddim_steps, seed))
    gain, power = fit_error(chosen.gathered.ravel(), chosen.frame_errors.ravel(), tolerance)
    return Calibration(ddim_steps, chosen.tau, tolerance, gain, power)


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
    add("--tolerance", type=float, default=0.1, help="the relative L2 error to trust; default: 0.1")
    add("--ddim-steps", type=cli.positive, default=_core.DEFAULT_DDIM_STEPS, metavar="S")
    add("--seed", type=cli.natural, default=0, metavar="N")
    add("--device", default="cpu", help="cpu, or cuda:N to run dit.kernels")
    args = parser.parse_args()

    if not 0 < args.tolerance < np.inf:
        raise InputError(f"--tolerance must be positive, not {args.tolerance}")
    if args.model.suffix.lower() != ".safetensors":
        raise InputError(
            f"this needs a checkpoint: python -m export {args.model} --output model.safetensors"
        )
    files.check_output(args.model, [".safetensors"], overwrite=True)
    checkpoint = Checkpoint.load(args.model)
    spec = checkpoint.spec
    data = readers.from_arguments(args.input, args, spec).view(slice(args.trajectories))
    observed, true = split(data, args.given or spec.context, args.frames)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dit.onnx" if args.device == "cpu" else "dit.kernels")
        engines.write(checkpoint, path)
        found = calibrate(
            Engine(path, args.device), observed, true, args.ddim_steps, args.tolerance, args.seed
        )

    others = [entry for entry in spec.calibrations if entry.ddim_steps != found.ddim_steps]
    checkpoint.spec = dataclasses.replace(spec, calibrations=(*others, found))
    checkpoint.save(args.model)
    print(f"stored τ = {found.tau:.3g} for {found.ddim_steps} DDIM steps in {args.model}")


if __name__ == "__main__":
    cli.run(main)
