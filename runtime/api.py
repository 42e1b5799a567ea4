"""The public names of `runtime`."""

from runtime.engine.controller import Engine
from runtime.engine.meaning import Meaning
from runtime.engine.results import Result, Settings, Window
from runtime.engine.spec import Calibration, Spec, probe_input
from runtime.engine.stream import Piece, State
from runtime.engine.trust import OldCalibrationWarning, Withheld
from runtime.errors import DeviceError, DivergedError, EngineError, InputError, RolloutError
from runtime.readers import Trajectories, read
from runtime.runs.run import forecast
from runtime.runs.tally import Tally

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
