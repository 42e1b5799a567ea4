"""Looks for the cheapest sampling settings that the data cannot tell from the most accurate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime import Engine, cli
from runtime.scores import estimates, scoring, summary, sweep
from runtime.scores.scoring import Scores, Task

ERROR = "field_l2"  # in which every field counts alike
DDIM_STEPS = (1, 2, 3, 5, 10)
# What an S must keep of the largest's uncertainty-error correlation, and of its spread.
CORRELATION_SLACK = 0.02
LEAST_SPREAD = 0.25
# Short windows cost a graph, or a compilation, for each length.
LEAST_SAVING = 0.1
# A setting that can only matter by being more accurate is given up at a look where it trails the
# best by this many standard errors. One that leads by two in the end is lost once in twenty.
LOOKS, LEAST_LOOK, TRAILING = 3, 8, 0.5
LEGEND = """Trying sampling settings, to find the cheapest that is as accurate as the best.
  S      the number of denoising (DDIM) steps
  τ      the uncertainty up to which predicted frames are accepted
  step   the number of frames accepted from each prediction
  work   the frames that the network processes for one trajectory
  error  the relative L2 error, averaged over the fields"""


@dataclass(frozen=True, eq=False)
class Trial:
    sampling: dict[str, Any]  # keywords of `Engine.rollout`
    scores: Scores  # of the first trajectories

    @property
    def errors(self) -> np.ndarray:
        return self.scores[ERROR]

    @property
    def work(self) -> float:
        return float(self.scores["work"].mean())

    def worse_than(self, other: "Trial", standard_errors: float = 1) -> bool:
        """By the paired differences."""
        theirs = other.errors[: len(self.errors)]
        if more := np.isnan(self.errors).sum() - np.isnan(theirs).sum():
            return bool(more > 0)
        difference, error, _ = estimates.mean(self.errors - theirs)
        return (difference or 0) > standard_errors * (error or 0)


def best(trials: Sequence[Trial]) -> Trial:
    return min(trials, key=lambda trial: summary.sort_key(trial.scores, ERROR))


def choose(trials: Sequence[Trial]) -> Trial:
    """The cheapest of those that the data cannot tell from the best."""
    leader = best(trials)
    return min((t for t in trials if not t.worse_than(leader)), key=lambda t: t.work)


def keeps_uncertainty(windows: Scores, reference: Scores) -> bool:
    """Whether the spread, beside the error, has neither collapsed nor stopped tracking it."""
    (correlation, spread), (full_correlation, full_spread) = map(spread_facts, (windows, reference))
    return (
        correlation >= full_correlation - CORRELATION_SLACK and spread >= LEAST_SPREAD * full_spread
    )


def spread_facts(windows: Scores) -> tuple[float, float]:
    """The uncertainty's correlation with the error, and its size as a share of it."""
    totals = (windows[name].sum(axis=1) for name in ("window_uncertainty", "window_error"))
    found = summary.uncertainty_error_correlation(windows), estimates.ratio(*totals)
    return found[0].value or 0, found[1].value or 0


class Search:
    def __init__(self, engine: Engine, task: Task, seed: int, say: Callable[[str], object]) -> None:
        self.engine, self.task, self.seed, self.say = engine, task, seed, say
        self.trials: list[Trial] = []  # those that ran on every trajectory

    def run(self, ddim_steps: int | None) -> tuple[Trial, Trial | None]:
        """The τ to store, and the fixed step that beats it, if any does.

        S is chosen at steps of F, where rollouts are cheapest, unless it is given.
        """
        spec = self.engine.spec
        if ddim_steps is None:
            for candidate in self.sound_ddim_steps():
                self.attempt(candidate, tau=math.inf)
            ddim_steps = choose(self.trials).sampling["ddim_steps"]
        # Short windows make the sweep cheap, and Eq. 5 then checks the τ that it finds.
        short = spec.causal and not spec.central  # a compact model's trunk makes all F frames
        sweep.over_tau(lambda **rule: self.attempt(ddim_steps, short, **rule).scores)
        adaptive = list(self.trials)
        sweep.over_steps(lambda **rule: self.attempt(ddim_steps, **rule).scores, spec.future)
        fixed = [t for t in self.trials if t.sampling.get("tau", 0) in (0, math.inf)]
        if level := [trial for trial in adaptive if not trial.worse_than(best(fixed))]:
            chosen = self.against_whole_windows(choose(level))
            if not chosen.worse_than(best(fixed)):
                return chosen, None
        winner = choose(fixed)
        if "step" not in winner.sampling:  # steps of 1 or F, which a τ gives
            return winner, None
        # One calibration holds both, so they must be of one S.
        return choose([t for t in adaptive if t.sampling["ddim_steps"] == ddim_steps]), winner

    def against_whole_windows(self, trial: Trial) -> Trial:
        """Eq. 5 at the same τ, unless short windows are no worse and save enough."""
        if not trial.sampling["short_windows"] or trial.sampling["tau"] == 0:
            return trial
        whole = self.attempt(trial.sampling["ddim_steps"], patient=True, tau=trial.sampling["tau"])
        pays = trial.work < (1 - LEAST_SAVING) * whole.work and not trial.worse_than(whole)
        return trial if pays else whole

    def sound_ddim_steps(self) -> list[int]:
        found = {}
        future, starts = scoring.window_starts(self.engine, self.task)
        for steps in DDIM_STEPS:
            total = len(self.task.rows) * len(starts) * future
            with cli.progress_bar(total, "frame", leave=False) as bar:
                found[steps] = scoring.score_windows(
                    self.engine, self.task, self.task.rows, bar.update, **self.common(steps)
                )
        sound = [s for s in DDIM_STEPS if keeps_uncertainty(found[s], found[DDIM_STEPS[-1]])]
        for steps, windows in found.items():
            text = "uncertainty: correlation with the error {:.3f}, ratio to the error {:.2g}"
            verdict = "" if steps in sound else " (left out: it no longer reflects the error)"
            self.say(f"S = {steps:<3}{text.format(*spread_facts(windows))}{verdict}")
        return sound or [DDIM_STEPS[-1]]

    def common(self, ddim_steps: int) -> dict[str, Any]:
        return {"ddim_steps": ddim_steps, "seed": self.seed}

    def attempt(
        self, ddim_steps: int, short: bool = False, patient: bool = False, **rule: Any
    ) -> Trial:
        """Roll out with a `tau` or a `step`, for as long as the setting may matter."""
        short = short and rule["tau"] < math.inf  # steps of F never stop short
        sampling = self.common(ddim_steps) | rule | {"short_windows": short}
        if known := [trial for trial in self.trials if trial.sampling == sampling]:
            return known[0]
        rows, parts = self.task.rows, []
        size = max(math.ceil(len(rows) / LOOKS), LEAST_LOOK)
        with cli.progress_bar(len(rows) * self.task.frames, "frame", leave=False) as bar:
            for first in rows[::size]:
                share = rows[first : first + size]
                parts.append(
                    scoring.score_rollouts(self.engine, self.task, share, bar.update, **sampling)
                )
                trial = Trial(sampling, scoring.concatenate(parts))
                if share.stop == rows.stop:
                    self.trials.append(trial)
                elif not patient and self.is_hopeless(trial):
                    break
        self.say(describe(trial, len(rows)))
        return trial

    def is_hopeless(self, trial: Trial) -> bool:
        if not self.trials:
            return False
        leader = best(self.trials)
        dearer = trial.work >= leader.scores["work"][: len(trial.errors)].mean()
        return (dearer or "step" in trial.sampling) and trial.worse_than(leader, TRAILING)


def describe(trial: Trial, trajectories: int) -> str:
    sampling, (diverged, error) = trial.sampling, summary.sort_key(trial.scores, ERROR)
    rule = f"fixed step {sampling['step']}" if "step" in sampling else f"τ = {sampling['tau']:.3g}"
    rule += ", short windows" if sampling["short_windows"] else ""
    text = (
        f"S = {sampling['ddim_steps']:<3}{rule:28}"
        f"mean step {summary.mean_step(trial.scores).value or 0:.2f}   work {trial.work:<7.0f}"
    )
    if len(trial.errors) < trajectories:  # its mean error could not be compared with the others
        text += f"stopped: less accurate on the first {len(trial.errors)} trajectories"
    elif diverged < trajectories:
        text += f"error {error:.4g}"
    return text + (f"   {diverged} forecasts became NaN or infinite" if diverged else "")
