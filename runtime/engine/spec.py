"""What an engine says about its model. docs/reference/formats.md describes the stored form."""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from runtime import _core
from runtime.engine.meaning import Meaning
from runtime.errors import EngineError

# The name of the metadata entry, and the first key in it, whose value is the format version.
KEY = "diffusion_rollout"
FORMAT = 4
LARGE_OFFSET = 2  # standard deviations, as in csrc/formats/spec.cpp
CONSTANT_RANGE = 8 * float(np.finfo(np.float32).eps)  # as a share of the value: round-off


@dataclass(frozen=True)
class Calibration:
    """τ for one number of DDIM steps, and the fit that decides which frames are trusted.

    The relative error of a frame's worst field is estimated as `error_gain * u ** error_power`,
    where u is the uncertainty gathered since the last real frame over the smallest field's size to
    the `size_power`. The frame is trusted while that is under `tolerance`, if the real frames
    passed their hindcast.
    """

    ddim_steps: int
    tau: float
    tolerance: float = 0.0
    error_gain: float = 0.0
    error_power: float = 1.0
    short_windows: bool = False  # whether windows stop short after small steps
    step: int = 0  # a fixed step that beat every τ, and is taken in its place; or 0
    # For each channel in turn, the most that a hindcast may miss by each of `HINDCAST_MEASURES`.
    hindcast_limits: tuple[float, ...] = ()
    hindcast_order: int = 0  # of the polynomial that extrapolates the frame before the context
    # For each channel in turn, the least and the most that `Engine.hindcast_rates` may give.
    rate_limits: tuple[float, ...] = ()
    size_power: float = 1.0  # over 1 for a model whose errors do not shrink with the field
    # Multiplies the estimate for the members that accept samples, where member 0 does not.
    member_gain: float = 1.0
    # How many times an ensemble's errors are as large as its members' scatter: for each channel in
    # turn, at each of `spread_frames` frames ahead. `error_bars` applies them.
    spread_frames: tuple[float, ...] = ()
    spread_gains: tuple[float, ...] = ()

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier release fitted its trust, with no hindcast. It then trusts nothing."""
        return self.error_gain > 0 and self.tolerance > 0 and not self.hindcast_limits

    def check_spread_gains(self, channels: int) -> None:
        frames, gains = self.spread_frames, self.spread_gains
        positive = all(isinstance(v, int | float) and v > 0 for v in (*frames, *gains))
        if not positive or len(gains) != channels * len(frames) or list(frames) != sorted(frames):
            raise EngineError(
                "its calibration needs ascending 'spread_frames', and positive 'spread_gains' for "
                "each of them in each channel"
            )

    @property
    def rule(self) -> str:
        """In words."""
        adaptive = f"τ = {self.tau:.3g}" + " with short windows" * self.short_windows
        return f"fixed steps of {self.step} (which beat {adaptive})" if self.step else adaptive


@dataclass(frozen=True)
class Spec:
    grid: tuple[int, int]
    channels: tuple[str, ...]
    context: int
    future: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    minimum: tuple[float, ...] = ()  # of the training data; empty if it is not known
    maximum: tuple[float, ...] = ()
    schedule: str = "cosine"
    calibrations: tuple[Calibration, ...] = ()
    probe: tuple[float, ...] = ()
    ddim_steps: int = _core.DEFAULT_DDIM_STEPS  # the default S
    ddim_steps_fixed: bool = False  # whether the model was made for that S alone
    causal: bool = False  # whether no frame depends on a later one; export sets it from the mask
    # Whether zero noise gives a central forecast, which member 0 then accepts. Export sets it.
    central: bool = False
    noise_values: int = 0  # how many of a row's first values the network reads; 0 for all
    # If positive, the network samples the change from the last context frame, divided by this.
    change_scale: float = 0.0
    system: str = ""  # the bundled system that it learnt, whose start it can run
    # Of the training data, where its file gave them.
    time_step: float | None = None
    time_units: str = ""
    spacing: tuple[float, ...] = ()  # along x and y
    # The indices of the channels that are carried on as they are, and of those kept from going
    # under zero.
    constant: tuple[int, ...] = ()
    nonnegative: tuple[int, ...] = ()
    # The data's units, levels and place. None for a model that an earlier release trained.
    meaning: Meaning | None = None

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        return len(self.channels), *self.grid

    @property
    def varying(self) -> list[int]:
        """The indices of the channels that are predicted."""
        return [index for index in range(len(self.channels)) if index not in self.constant]

    @property
    def origins(self) -> np.ndarray:
        """From where each field's size is measured: 0, or its mean if that lies far from 0.

        Beside an offset such as that of kelvin or pascals, any forecast would look accurate.
        """
        mean, std = np.array([self.mean, self.std], np.float32)
        return np.where(np.abs(mean) > LARGE_OFFSET * std, mean, 0)

    def rows_per_trajectory(self, samples: int) -> int:
        return samples + self.central

    def calibration(self, ddim_steps: int) -> Calibration | None:
        return next((entry for entry in self.calibrations if entry.ddim_steps == ddim_steps), None)

    def tolerance(self, ddim_steps: int) -> float | None:
        found = self.calibration(ddim_steps)
        return found.tolerance if found else None

    def with_bounds(self) -> Self:
        """With the channels that its training data show to be constant, or never negative."""
        ranges = list(enumerate(zip(self.minimum, self.maximum, strict=True)))
        return dataclasses.replace(
            self,
            constant=tuple(i for i, (low, high) in ranges if is_constant(low, high)),
            nonnegative=tuple(i for i, (low, _) in ranges if low >= 0),
        )

    def to_dict(self) -> dict[str, Any]:
        return {KEY: FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        entries = stored.get("calibrations", ())
        calibrations = [Calibration(**known_fields(Calibration, entry)) for entry in entries]
        for calibration in calibrations:
            calibration.check_spread_gains(len(stored["channels"]))
        recorded = stored.get("meaning", {} if stored.get(KEY, 1) >= 3 else None)
        meaning = None if recorded is None else Meaning.from_dict(recorded)
        if meaning and not {len(meaning.units), len(meaning.levels)} <= {
            0,
            len(stored["channels"]),
        }:
            raise EngineError("its 'meaning' needs units and levels for each channel, or for none")
        return cls(**known_fields(cls, stored | {"calibrations": calibrations, "meaning": meaning}))

    @classmethod
    def of(cls, file: _core.EngineFile) -> Self:
        return cls.from_dict(json.loads(file.metadata))

    def to_json(self, **extra: Any) -> str:
        """Without calibrations' unused keys, since a plan has little room for this text."""
        stored = self.to_dict() | extra
        stored["calibrations"] = [
            {k: v for k, v in entry.items() if v != () and (k, v) != ("member_gain", 1)}
            for entry in stored["calibrations"]
        ]
        return json.dumps(stored, separators=(",", ":"), allow_nan=False)


def is_constant(minimum: float, maximum: float) -> bool:
    return maximum - minimum <= CONSTANT_RANGE * abs(maximum)


def probe_input(spec: Spec) -> tuple[np.ndarray, np.ndarray]:
    """The one row of context and of x on which an engine is checked when it loads."""
    shape = (1, spec.context + spec.future, *spec.frame_shape)
    frames = _core.probe_input(math.prod(shape)).reshape(shape)
    return frames[:, : spec.context], frames[:, spec.context :]


def known_fields(cls: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """A dataclass's fields out of stored JSON, with the tuples that it turned into lists."""
    values = {f.name: stored[f.name] for f in dataclasses.fields(cls) if f.name in stored}
    return {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
