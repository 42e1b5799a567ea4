"""A method's figures, and its paired differences from another's."""

import numpy as np
from scipy import stats

from benchmarks.harness.job import Json
from runtime.engine.results import window_steps
from runtime.scores import estimates, scoring, summary
from runtime.scores.estimates import Estimate
from runtime.scores.scoring import Scores

CORRELATION = "uncertainty_error_correlation"


def interval(estimate: Estimate) -> Json:
    """Student's, at 95%."""
    value, error, count = estimate
    if value is None or error is None:
        return {"mean": value, "low": None, "high": None}
    half = float(stats.t.ppf(0.975, count - 1)) * error
    return {"mean": value, "low": value - half, "high": value + half}


def figures(scores: Scores, reference: Scores | None) -> Json:
    """Differences are these scores less the reference's, where neither diverged."""
    found = {name: estimates.mean(scores[name]) for name in summary.AVERAGED_SCORES}
    differences = {}
    if reference is not None:
        differences = {name: estimates.mean(scores[name] - reference[name]) for name in found}
    if "windows" in scores:
        found["mean_step"] = summary.mean_step(scores)
    if "window_error" in scores:
        found[CORRELATION] = summary.uncertainty_error_correlation(scores)
        if reference is not None and "window_error" in reference:
            sums = np.hstack([summary.window_moments(each) for each in (scores, reference)])
            differences[CORRELATION] = estimates.pooled(correlation_difference, sums)
    intervals = {f"{name}_difference": interval(each) for name, each in differences.items()}
    return summary.flattened(found) | intervals | {"diverged": int(scores["diverged"].sum())}


def correlation_difference(totals: np.ndarray) -> np.ndarray:
    one, other = np.split(totals, 2)
    return estimates.pearson(one) - estimates.pearson(other)


def departures(exact: Scores, short: Scores, future: int) -> Json:
    """How often short windows depart from Eq. 5, and what they save.

    The two rules agree on a window unless Eq. 5's step lies past the short horizon. That is
    counted along Eq. 5's own rollouts, since after a departure the two no longer share a context.
    """
    steps = [window_steps(row) for row in exact["step"]]
    beyond = [np.greater(each, scoring.short_horizons(each, future)).sum() for each in steps]
    return summary.flattened(
        {
            "windows_departing": estimates.ratio(np.array(beyond), exact["windows"]),
            "trajectories_departing": estimates.mean((exact["step"] != short["step"]).any(axis=1)),
            "work_saved": estimates.ratio(exact["work"] - short["work"], exact["work"]),
        }
    )
