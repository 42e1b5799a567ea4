"""The mean of an ensemble's members and its error bar, once they are written."""

from collections.abc import Iterator

import numpy as np

from runtime.engine.error_bars import spread_factors
from runtime.engine.spec import Spec
from runtime.writers import Writer
from runtime.writers.contents import OF_ENSEMBLES

MAX_MEMBERS = 2**16


def mean_and_spread(members: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """By Welford's method in float64, with one member in memory at a time."""
    first = next(members)
    mean, squares, count = first.astype(np.float64), np.zeros(first.shape), 1
    for member in members:
        count += 1
        change = member - mean
        mean += change / count
        squares += change * (member - mean)
    return mean.astype(np.float32), np.sqrt(squares / (count - 1)).astype(np.float32)


def summarise(writer: Writer, start: int, spec: Spec, ddim_steps: int) -> None:
    """The members go in order, so the result does not depend on who wrote them, or when."""
    contents = writer.contents
    rows = range(start * contents.members, (start + 1) * contents.members)
    record = writer.journal[contents.rows + start]
    for times in contents.blocks(record.done):
        with np.errstate(all="ignore"):  # a member may have diverged
            mean, spread = mean_and_spread(writer.read("frames", row, times) for row in rows)
            found = mean, spread * spread_factors(spec, ddim_steps, contents.members, times)
        writer.write(start, times.start, dict(zip(OF_ENSEMBLES, found, strict=True)))
        writer.record_progress(contents.rows + start, record._replace(done=times.stop))
