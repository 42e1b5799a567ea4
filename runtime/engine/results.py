"""What a rollout returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from runtime.errors import InputError

if TYPE_CHECKING:
    import xarray

    from runtime.writers.labels import Labels


@dataclass(frozen=True)
class Settings:
    """How an engine samples, with every default filled in. Each is a keyword of its `rollout`."""

    tau: float | None  # None with fixed steps
    step: int | None  # None with τ
    samples: int
    ddim_steps: int
    short_windows: bool


def report_columns(reports: np.ndarray) -> dict[str, Any]:
    """The core's reports on frames, by their names in `Result`."""
    columns = {name: reports[name].copy() for name in reports.dtype.names or ()}
    return columns | {"trusted": columns["withheld"] == 0}


def window_steps(step: np.ndarray) -> list[int]:
    """Each window's step, from the step of each of a trajectory's frames."""
    steps, time = [], 0
    while time < len(step) and step[time]:
        steps.append(int(step[time]))
        time += steps[-1]
    return steps


@dataclass(frozen=True)
class Result:
    """Predicted frames, and for each (trajectory, time) what is known of them."""

    # (trajectory, time, channel, x, y), physical units: a NumPy array, or for a context on the GPU
    # an array there, to pass to any library's `from_dlpack`.
    frames: Any
    uncertainty: np.ndarray  # Eq. 4, normalised units
    step: np.ndarray  # the size of the step that accepted the frame
    trusted: np.ndarray
    gathered: np.ndarray  # uncertainty since the last real frame
    error_estimate: np.ndarray  # relative L2 of the worst field; NaN without a trust fit
    tau: float | None  # None with fixed steps
    windows: int  # summed over the trajectories
    ddim_steps: int
    samples: int
    short_windows: bool  # whether windows stopped short after small steps
    withheld: np.ndarray  # why the frame is not trusted, as the value of a `Withheld`; 0 if it is
    labels: "Labels" = field(repr=False, compare=False)  # the input's names, dates and grid

    def to_xarray(self) -> "xarray.Dataset":
        """What a `.nc` output holds, with a variable for each field. The frames are not copied."""
        from runtime.writers.contents import OF_ROLLOUTS
        from runtime.writers.datasets import to_dataset

        if not isinstance(self.frames, np.ndarray):
            raise InputError("the frames are on the GPU; to_xarray needs a context in host memory")
        return to_dataset({name: getattr(self, name) for name in OF_ROLLOUTS}, self.labels)

    @property
    def strayed(self) -> np.ndarray:
        """Whether the context had by then failed its hindcast, or left the training range."""
        return np.isposinf(self.gathered)

    @property
    def mean_step(self) -> float:
        """The mean over the windows, of which the last one counts in full."""
        return sum(sum(window_steps(row)) for row in self.step) / self.windows


@dataclass(frozen=True)
class Window:
    """One window of one trajectory, in host memory."""

    samples: np.ndarray  # (K, n, channel, x, y), physical units; n is F unless it stopped short
    uncertainty: np.ndarray  # (n,)
    step: int
    frames: np.ndarray  # the accepted ones: `step` of them, or fewer where the rollout ends
    trusted: np.ndarray  # for each of `frames`
    withheld: np.ndarray  # likewise
    gathered: np.ndarray  # likewise
