"""Adaptive rollouts of diffusion-model PDE surrogates."""

from runtime.engine import Engine
from runtime.errors import DeviceError, DivergedError, EngineError, InputError, RolloutError
from runtime.readers import Trajectories, read
from runtime.results import Result, Settings, Window
from runtime.runs import forecast
from runtime.spec import Calibration, Spec, probe_input
from runtime.stream import Piece, State
from runtime.tally import Tally

__all__ = [
    "Calibration",
    "DeviceError",
    "DivergedError",
    "Engine",
    "EngineError",
    "InputError",
    "Piece",
    "Result",
    "RolloutError",
    "Settings",
    "Spec",
    "State",
    "Tally",
    "Trajectories",
    "Window",
    "forecast",
    "probe_input",
    "read",
]
