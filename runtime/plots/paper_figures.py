"""The paper's Figures 2, 3, 5 and 6 for one engine, on one page."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from runtime import Engine, cli, files
from runtime.runs.ranks import Ranks
from runtime.scores import estimates, scoring, summary, sweep
from runtime.scores.scoring import Scores, Task

ADAPTIVE, FIXED, EVALUATED = "#1f6fb4", "#8a8a8a", "#d1495b"
MOST_CHANNELS = 4
MOST_POINTS = 5000

# A τ or a step, as a keyword of `Engine.rollout`, and what it scored.
Run = tuple[dict[str, float], Scores]


def write(
    engine: Engine, task: Task, sampling: dict[str, Any], scores: Scores, path: Path, ranks: Ranks
) -> None:
    """`scores` are of `sampling`, as `evaluate.measure` gives them."""
    runs = run_sweep(engine, task, sampling, ranks)
    if not ranks.leads:
        return
    channels = min(len(engine.spec.channels), MOST_CHANNELS)
    # Names of files and channels are not formulas.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        heights = (3.8, 0.5 + 1.7 * channels, 2.8)
        figure = Figure(figsize=(13, sum(heights)), layout="constrained")
        top, middle, bottom = figure.subfigures(3, squeeze=False, height_ratios=heights).flat
        top.suptitle(f"{engine.path.name} on {len(task.rows)} trajectories")
        left, right = top.subplots(1, 2)
        draw_uncertainty(left, scores)
        draw_sweep(right, runs, scores, engine.spec.future)
        draw_fields(middle, engine, task, sampling, int(scores["diverged"].argmin()), channels)
        draw_steps(bottom, runs, scores, engine.spec.future)
        with files.replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=130)


def under(sampling: dict[str, Any], **rule: float) -> dict[str, Any]:
    return sampling | {"tau": None, "step": None} | rule


def run_sweep(engine: Engine, task: Task, sampling: dict[str, Any], ranks: Ranks) -> list[Run]:
    runs: list[Run] = []

    def run(**rule: float) -> Scores:
        title = ", ".join(f"{name} {value:.3g}" for name, value in rule.items())

        def score(rows: Sequence[int]) -> Scores:
            with cli.progress_bar(len(rows) * task.frames, "frame", desc=title) as bar:
                keywords = under(sampling, **rule)
                return scoring.score_rollouts(engine, task, rows, bar.update, **keywords)

        runs.append((rule, scores := scoring.score_on_ranks(ranks, task, score)))
        return scores

    sweep.over_tau(run)
    sweep.over_steps(run, engine.spec.future)
    return runs


def draw_uncertainty(panel: Axes, scores: Scores) -> None:
    pairs = np.stack([scores["window_uncertainty"].ravel(), scores["window_error"].ravel()])
    x, y = pairs[:, np.isfinite(pairs).all(axis=0)]
    shown = np.random.default_rng(0).permutation(len(x))[:MOST_POINTS]
    panel.scatter(x[shown], y[shown], s=6, alpha=0.4, color=ADAPTIVE, linewidths=0)
    if len(x) and np.ptp(x):
        ends = np.array([x.min(), x.max()])
        panel.plot(ends, np.polynomial.Polynomial.fit(x, y, 1)(ends), color=EVALUATED)
    correlation = summary.uncertainty_error_correlation(scores).value or 0
    panel.set(
        title=f"Figure 2: single windows from true context, correlation {correlation:.3f}",
        xlabel="uncertainty",
        ylabel="L2 error, normalised units",
    )


def draw_sweep(panel: Axes, runs: Sequence[Run], evaluated: Scores, future: int) -> None:
    def draw(series: Sequence[Scores], **style: Any) -> np.ndarray:
        rows = [(summary.mean_step(s).value, *estimates.mean(s["rel_l2"])[:2]) for s in series]
        step, error, spread = np.array(rows, float).T
        panel.errorbar(step, error, spread, elinewidth=0.6, **style)
        return np.stack([step, error], axis=1)

    taus = {rule["tau"]: scores for rule, scores in runs if "tau" in rule}
    steps = {1: taus[0], future: taus[math.inf]}
    steps |= {int(rule["step"]): scores for rule, scores in runs if "step" in rule}
    draw([steps[s] for s in sorted(steps)], fmt="s--", color=FIXED, label="fixed steps")
    points = draw(list(taus.values()), fmt="o-", color=ADAPTIVE, label="adaptive, with its τ")
    for tau, point in zip(taus, points, strict=True):
        text = f"{tau:.2g}".replace("inf", "∞")
        panel.annotate(text, point, (4, 5), textcoords="offset points", color=ADAPTIVE)
    draw([evaluated], fmt="*", markersize=13, color=EVALUATED, label="as evaluated")
    panel.set(
        title="Figure 5: error against step, with standard errors",
        xlabel="mean step",
        ylabel="relative L2",
    )
    panel.legend()


def draw_fields(
    figure: SubFigure, engine: Engine, task: Task, sampling: dict[str, Any], row: int, channels: int
) -> None:
    observed, true = task.read([row])
    time, future = math.ceil(task.frames / 2), engine.spec.future
    settings = {f"s = {step}": under(sampling, step=step) for step in (1, future)}
    forecasts = {"persistence": observed[0, -1]} | {
        name: scoring.roll_out(engine, observed, time, ids=[row], **keywords).frames[0, -1]
        for name, keywords in (settings | {"as evaluated": sampling}).items()
    }
    target = true[0, time - 1]
    fields = {"last given": observed[0, -1], "target": target}
    fields["forecast"] = forecasts["as evaluated"]
    errors = {f"error: {name}": np.abs(frame - target) for name, frame in forecasts.items()}
    figure.suptitle(f"Figure 3: trajectory {row}, predicted frame {time} of {task.frames}")
    grid = figure.subplots(channels, len(fields) + len(errors), squeeze=False)
    for channel, panels in enumerate(grid):
        known = np.stack([observed[0, -1, channel], target[channel]])
        # Persistence may saturate, so that the forecasts' errors can be seen.
        worst = np.nanmax([error[channel] for error in list(errors.values())[1:]])
        for images, group, style in (
            (fields, panels[: len(fields)], {"vmin": known.min(), "vmax": known.max()}),
            (errors, panels[len(fields) :], {"vmin": 0, "vmax": worst, "cmap": "inferno"}),
        ):
            for (name, frame), panel in zip(images.items(), group, strict=True):
                image = panel.imshow(frame[channel].T, origin="lower", **style)
                panel.set(xticks=[], yticks=[], title="" if channel else name)
            figure.colorbar(image, ax=group, shrink=0.8)
        panels[0].set_ylabel(engine.spec.channels[channel])


def draw_steps(figure: SubFigure, runs: Sequence[Run], evaluated: Scores, future: int) -> None:
    between = [(r["tau"], scores) for r, scores in runs if 0 < r.get("tau", 0) < math.inf]
    shown = [("as evaluated", evaluated)]
    shown += [(f"τ = {tau:.2g}", scores) for tau, scores in between[1::2]]
    figure.suptitle("Figure 6: the steps taken along the trajectories")
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for (title, scores), panel in zip(shown, panels, strict=True):
        shares = [(scores["step"] == step).mean(axis=0) for step in range(1, future + 1)]
        extent = (0.5, len(shares[0]) + 0.5, 0.5, future + 0.5)
        image = panel.imshow(
            shares, "Blues", vmin=0, vmax=1, origin="lower", aspect="auto", extent=extent
        )
        panel.set(title=title, xlabel="predicted frame")
    panels[0].set_ylabel("step")
    panels[0].yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, ax=panels, label="fraction of trajectories")
