"""From the scores of single trajectories to the figures that are reported."""

from typing import Any

import numpy as np

from runtime.engine.trust import Withheld
from runtime.scores import estimates
from runtime.scores.estimates import Estimate
from runtime.scores.scoring import Scores

AVERAGED_SCORES = ("rel_l2", "vrmse", "t_above_0_9", "spectrum_distance")


def sort_key(scores: Scores, error: str = "rel_l2") -> tuple[int, float]:
    """Orders results from the best. No accuracy makes up for a trajectory that diverged."""
    return int(np.isnan(scores[error]).sum()), estimates.mean(scores[error]).value or 0


def mean_step(scores: Scores) -> Estimate:
    return estimates.ratio(scores["advance"], scores["windows"])


def window_moments(scores: Scores) -> np.ndarray:
    return estimates.moments(scores["window_uncertainty"], scores["window_error"])


def uncertainty_error_correlation(scores: Scores) -> Estimate:
    return estimates.pooled(estimates.pearson, window_moments(scores))


def trust_shares(trusted: np.ndarray, errors: np.ndarray, tolerance: float) -> dict[str, Estimate]:
    """Of frames (trajectory, time). Those well within the tolerance are under half of it."""
    within, well_within = errors <= tolerance, errors < tolerance / 2

    def share(among: np.ndarray, those: np.ndarray) -> Estimate:
        return estimates.ratio((among & those).sum(axis=1), among.sum(axis=1))

    return {
        "trusted_fraction": estimates.mean(trusted.mean(axis=1)),
        "trusted_within_tolerance": share(trusted, within),
        "well_within_tolerance_trusted": share(well_within, trusted),
    }


def count_withheld(withheld: np.ndarray) -> dict[str, int]:
    """From the reasons (trajectory, time), how many trajectories lost trust for each."""
    counts = np.bincount(withheld[:, -1], minlength=len(Withheld))
    return {why.name.lower(): int(counts[why]) for why in Withheld if why and counts[why]}


def flattened(found: dict[str, Estimate], prefix: str = "") -> dict[str, Any]:
    """Each value, and its standard error under a name of its own."""
    return {
        prefix + name + suffix: number
        for name, estimate in found.items()
        for suffix, number in [("", estimate.value), ("_standard_error", estimate.standard_error)]
    }
