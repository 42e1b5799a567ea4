"""Why a frame is not trusted, and what a hindcast measures (docs/reference/calibration.md)."""

import enum

from runtime import _core

# Of each field, in the order of `Engine.hindcast` and of a calibration's limits. `behind`,
# `mean_below` and `mean_fall` are the negatives of those before them, so all limits are upper ones.
HINDCAST_MEASURES = (
    *("over_size", "over_change", "over_spread", "ahead", "behind"),
    *("uneven", "mean_above", "mean_below", "mean_rise", "mean_fall"),
)


class Withheld(enum.IntEnum):
    """Why a frame is not trusted. The first reason to arise holds until real frames are given."""

    NONE = 0
    UNCERTAIN = 1
    HINDCAST = 2
    OUT_OF_RANGE = 3
    UNCALIBRATED = 4
    OLD_CALIBRATION = 5
    OLD_RUN = 6
    MODEL_CHANGED = 7

    @property
    def text(self) -> str:
        return _core.describe_withheld(self)


class OldCalibrationWarning(UserWarning):
    """An earlier release calibrated the engine, so it trusts no frame."""
