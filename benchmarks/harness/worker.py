"""A contender's own process. It starts up, says so, and is timed once it is told to go."""

import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.common import timing
from benchmarks.harness.contenders import CONTENDERS
from benchmarks.harness.job import NOISE, REFERENCE, Job, Json
from benchmarks.rivals import window


def start(job: Job) -> tuple[Json, Callable[[], Json]]:
    """What the first window shows, and the timing that is to follow."""
    contender, contexts = CONTENDERS[job.contender], job.contexts()
    pair = np.load(Path(job.folder, NOISE))
    noise = np.concatenate([pair] * (job.trajectories))[None]
    starter = contender.load()
    began = time.perf_counter()
    started = starter(job)
    frames = started.rollout(contexts, 1, noise)
    startup = time.perf_counter() - began
    if not np.isfinite(frames).all():
        raise ArithmeticError("its frames are not finite")

    def measure() -> Json:
        def rollout() -> None:
            started.rollout(contexts, job.windows, None)

        if job.on_gpu:
            rollout()  # raises the clocks, and fills the allocators' caches
        return {"window_ms": [1000 * t / job.windows for t in timing.repeat(rollout, job.seconds)]}

    facts = {"precision": started.precision, "settings": started.settings, "startup_s": startup}
    return facts | {"error": error_of(job, frames[0])}, measure


def start_study(job: Job) -> tuple[Json, Callable[[], Json]]:
    from benchmarks.rollout import studies

    return {}, lambda: studies.run(job)


def error_of(job: Job, frames: np.ndarray) -> float | None:
    """Relative L2 in normalised units, where a channel's offset cannot hide it."""
    path = Path(job.folder, REFERENCE)
    if not path.exists():
        return None
    reference, (mean, std) = np.load(path), window.normalisation(job.spec())
    return float(
        np.linalg.norm((frames - reference) / std) / np.linalg.norm((reference - mean) / std)
    )


def serve(job: Job, reply: Callable[[Json], None]) -> None:
    facts, measure = start_study(job) if job.study else start(job)
    reply(facts)
    if sys.stdin.readline():
        reply(measure())


def main() -> None:
    # Replies get standard output to themselves, since libraries print there too.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def reply(message: Json) -> None:
        print(json.dumps(message), file=replies)

    try:
        serve(Job(**json.loads(sys.argv[1])), reply)
    except Exception as error:
        traceback.print_exc()
        reply({"failure": " ".join(f"{type(error).__name__}: {error}".split())[:400]})


if __name__ == "__main__":
    main()
