"""Scores and times methods, and does neither twice."""

import functools
import hashlib
import sys
from collections.abc import Callable

import numpy as np

from benchmarks.accuracy.methods import Method
from benchmarks.accuracy.results_file import ResultsFile, digest
from benchmarks.harness.job import Json
from runtime import EngineError, cli
from runtime.scores.scoring import Scores, Task


class Data:
    """Trajectories that are simulated or read only once something needs them."""

    def __init__(self, source: str, load: Callable[[], Task]) -> None:
        self.source, self._load = source, load

    @functools.cached_property
    def task(self) -> Task:
        return self._load()

    @functools.cached_property
    def fingerprints(self) -> list[str]:
        frames = (np.concatenate(self.task.read([row]), axis=1) for row in self.task.rows)
        return [hashlib.sha256(each.tobytes()).hexdigest() for each in frames]


class Runner:
    """`only` is "scores" or "timing", or None for both. The other then comes from the store."""

    def __init__(self, store: ResultsFile, only: str | None, seconds: float, machine: Json) -> None:
        self.store, self.only, self.seconds = store, only, seconds
        self.hardware = {name: machine[name] for name in ("cpu", "gpu", "threads")}
        self.timed: set[str] = set()

    def scores(self, method: Method, data: Data, title: str) -> Scores | None:
        """None if they are not all stored, and this run only times."""
        task, stored = data.task, self.store.entries
        keys = [digest(method.key, task.given, *each) for each in enumerate(data.fingerprints)]
        if missing := [row for row in task.rows if keys[row] not in stored]:
            if self.only == "timing":
                return None
            with cli.progress_bar(len(missing), "trajectory", desc=title) as bar:
                for group in task.groups(missing, method.batch):
                    found = method.score(task, group)
                    each = ({n: v[i].tolist() for n, v in found.items()} for i in range(len(group)))
                    self.store.add(dict(zip((keys[row] for row in group), each, strict=True)))
                    bar.update(len(group))
        return {name: np.array([stored[key][name] for key in keys]) for name in stored[keys[0]]}

    def seconds_for_work(self, method: Method, data: Data, title: str) -> float | None:
        key = digest(method.key, self.hardware)
        if method.clock and self.only != "scores" and key not in self.timed:
            self.timed.add(key)
            print(f"timing {title}", file=sys.stderr, flush=True)
            try:
                self.store.add({key: method.clock(data.task, self.seconds)})
            except EngineError as error:  # a rival that cannot compile here costs no other row
                print(f"not timed: {error}", file=sys.stderr)
                return None
        return self.store.entries.get(key)
