"""Clocks for work that returns only when it is done."""

import statistics
import time
from collections.abc import Callable


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def repeat(work: Callable[[], object], seconds: float) -> list[float]:
    """Each run's seconds, until `seconds` are spent and two runs are made."""
    times = [seconds_for(work), seconds_for(work)]
    while sum(times) < seconds:
        times.append(seconds_for(work))
    return times


def typical(work: Callable[[], object], seconds: float = 0.3) -> float:
    """The median seconds, after a first run that may compile or allocate."""
    work()
    return statistics.median(repeat(work, seconds))
