"""Adaptive rollouts of diffusion-model PDE surrogates."""

from runtime import interrupts  # noqa: F401  (first, since the other imports take time)
from runtime.engine import Engine
from runtime.errors import DeviceError, DivergedError, EngineError, InputError, RolloutError
from runtime.meaning import Meaning
from runtime.readers import Trajectories, read
from runtime.results import Result, Settings, Window
from runtime.runs import forecast
from runtime.spec import Calibration, Spec, probe_input
from runtime.stream import Piece, State
from runtime.tally import Tally
from runtime.trust import OldCalibrationWarning, Withheld

__all__ = [
    "Calibration",
    "DeviceError",
    "DivergedError",
    "Engine",
    "EngineError",
    "InputError",
    "Meaning",
    "OldCalibrationWarning",
    "Piece",
    "Result",
    "RolloutError",
    "Settings",
    "Spec",
    "State",
    "Tally",
    "Trajectories",
    "Window",
    "Withheld",
    "forecast",
    "probe_input",
    "read",
]
