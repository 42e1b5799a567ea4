"""What a plot shows of the first trajectory, in memory that does not grow with the run."""

import contextlib
import math
from collections.abc import Mapping

import numpy as np

from runtime.engine.trust import Withheld
from runtime.errors import InputError
from runtime.runs.run import Run
from runtime.scores import metrics

MOST_FRAMES, MOST_POINTS, MOST_CHANNELS, MOST_CELLS_ALONG = 100, 1000, 4, 256
CURVES = ("uncertainty", "step", "trusted")


class PlotData:
    """Fields at even intervals, and curves averaged over short spans. What never came is NaN."""

    def __init__(self, run: Run) -> None:
        self.labels, self.tau, self.future = run.labels, run.settings.tau, run.engine.spec.future
        self.withheld = Withheld.NONE  # why trust ended, which is known once the run has
        self._spec = run.engine.spec
        self.frames = frames = run.contents.frames
        self._truth = run.data.view(time=slice(run.given, None))
        _, *grid = run.contents.frame_shape
        self.aspect = grid[1] / grid[0]
        strides = (math.ceil(length / MOST_CELLS_ALONG) for length in grid)
        self._shown = (slice(MOST_CHANNELS), *(slice(None, None, stride) for stride in strides))

        self.times = np.linspace(0, frames - 1, min(frames, MOST_FRAMES)).round().astype(int)
        shape = (len(self.times), *np.empty(run.contents.frame_shape, bool)[self._shown].shape)
        self.forecast = np.full(shape, np.nan, np.float32)  # (time, channel, x, y)
        self.truth = self.forecast.copy() if self._truth.shape[1] else None
        self.error = np.full(len(self.times), np.nan)  # relative L2, of the worst field

        self.span = math.ceil(frames / MOST_POINTS)
        self._sums = np.zeros((len(CURVES) + 1, math.ceil(frames / self.span)))

    def add(self, time: int, blocks: Mapping[str, np.ndarray]) -> None:
        finite = np.flatnonzero(blocks["step"])
        values = [*(blocks[name][finite] for name in CURVES), np.ones(len(finite))]
        for sums, value in zip(self._sums, values, strict=True):
            np.add.at(sums, (time + finite) // self.span, value)
        for index in range(*np.searchsorted(self.times, [time, time + len(finite)])):
            frame = blocks["frames"][self.times[index] - time]
            self.forecast[index] = frame[self._shown]
            if self.truth is not None and self.times[index] < self._truth.shape[1]:
                # A gap in the truth is no reason to lose a forecast.
                with contextlib.suppress(InputError), np.errstate(all="ignore"):
                    true = self._truth[0, self.times[index]]
                    self.truth[index] = true[self._shown]
                    errors = metrics.field_errors(frame[None, None], true[None, None], self._spec)
                    self.error[index] = errors.max()

    def curve(self, name: str) -> np.ndarray:
        """The mean over each `span` frames."""
        with np.errstate(invalid="ignore"):
            return self._sums[CURVES.index(name)] / self._sums[-1]
