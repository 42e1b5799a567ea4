"""The errors that users are meant to read."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runtime.engine.results import Result


class RolloutError(Exception):
    """Base of the errors below. The message names the cause and, where there is one, the remedy."""


class InputError(RolloutError, ValueError):
    """An array, a data file or a setting cannot be used."""


class EngineError(RolloutError, RuntimeError):
    """An engine or checkpoint is damaged, cannot be built, or cannot run here."""


class DeviceError(RolloutError, RuntimeError):
    """The GPU or its driver is missing, or has failed."""


class DivergedError(RolloutError, ArithmeticError):
    """A forecast turned non-finite.

    From `Engine.rollout`, `result` holds every trajectory, with NaN from each failure onwards.
    """

    def __init__(self, message: str, result: "Result | None" = None) -> None:
        super().__init__(message)
        self.result = result
