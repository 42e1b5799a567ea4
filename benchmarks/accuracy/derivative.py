"""The ablation that takes Eq. 5's step from the change between frames (Eq. 10)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.rivals import window
from runtime import Engine, Spec
from runtime.scores import metrics, scoring, sweep
from runtime.scores.scoring import Scores, Task


def changes(frames: np.ndarray, spec: Spec) -> np.ndarray:
    """Eq. 10 for all but the first frame, in normalised units."""
    return metrics.frame_norms(np.diff(frames, axis=1) / window.normalisation(spec)[1]) ** 2


def thresholds(task: Task, spec: Spec) -> list[float]:
    """Those to try: the same quantiles as for τ, here of the true frames' changes."""
    trajectories = (np.concatenate(task.read([row]), axis=1) for row in task.rows)
    seen = [changes(frames[:, task.given - 1 :], spec) for frames in trajectories]
    return sorted(set(np.quantile(seen, sweep.QUANTILES).tolist()), reverse=True)


def score(
    engine: Engine, task: Task, rows: Sequence[int], threshold: float, **sampling: Any
) -> Scores:
    observed, true = task.read(rows)
    spec, given = engine.spec, task.given
    sampling |= {"step": spec.future}
    shape = (len(rows), given + task.frames + spec.future, *spec.frame_shape)
    frames = np.full(shape, np.nan, np.float32)
    frames[:, :given] = observed
    done, windows = np.zeros((2, len(rows)), int)
    running = np.arange(len(rows))
    while len(running):
        contexts = np.stack([frames[i, : given + done[i]][-spec.context :] for i in running])
        ids = [scoring.window_id(rows[i], int(done[i])) for i in running.tolist()]
        result = scoring.roll_out(engine, contexts, spec.future, ids=ids, **sampling)
        measure = changes(np.concatenate([contexts[:, -1:], result.frames], axis=1), spec)
        steps = window.choose_step(np, measure, threshold)
        for i, predicted, step in zip(running, result.frames, steps, strict=True):
            frames[i, given + done[i] :][:step] = predicted[:step]
        done[running] += steps
        windows[running] += 1
        alive = [np.isfinite(p[:step]).all() for p, step in zip(result.frames, steps, strict=True)]
        running = running[(done[running] < task.frames) & alive]
    predicted = frames[:, given : given + task.frames]
    return scoring.score_frames(predicted, observed, true) | {"windows": windows, "advance": done}
