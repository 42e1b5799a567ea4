"""Checks an engine's network against the PyTorch model."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from runtime.errors import EngineError
from training.networks import footprint
from training.networks.compact import CompactDiT, Model, build_model
from training.networks.dit import Config

Denoise = Callable[[np.ndarray, np.ndarray, float], np.ndarray]

FLOAT32_TOLERANCE = 1e-4
LEVEL = 0.7


@dataclass(frozen=True)
class Parity:
    error: float  # relative L2, against the model in float64
    allowed: float

    def __str__(self) -> str:
        return f"relative error {self.error:.1e} against PyTorch (at most {self.allowed:.1e})"


@torch.no_grad()
def predict(
    model: Model,
    context: np.ndarray,
    x: np.ndarray,
    level: float,
    dtype: torch.dtype = torch.float32,
) -> np.ndarray:
    """The model's v on the CPU. float16 means PyTorch's own mixed precision."""
    wide = torch.promote_types(dtype, torch.float32)
    footprint.check_prediction(model.config, len(x), wide.itemsize)
    model = copy.deepcopy(model).to("cpu", wide)
    inputs = (torch.tensor(array, dtype=wide) for array in (context, x, [[level]]))
    with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
        return model(*inputs).to(wide).numpy()


def relative_error(values: np.ndarray, reference: np.ndarray) -> float:
    return float(np.linalg.norm(values - reference)) / max(float(np.linalg.norm(reference)), 1e-30)


def check(model: Model, denoise: Denoise, half: bool, rows: int = 2) -> Parity:
    """Raise unless `denoise` matches: in half precision, within twice PyTorch's own fp16 error."""
    config, rng = model.config, np.random.default_rng(0)
    context, x = (
        rng.standard_normal((rows, frames, config.channels, *config.grid), np.float32)
        for frames in (config.context, config.future)
    )
    reference = predict(model, context, x, LEVEL, torch.float64)
    allowed = FLOAT32_TOLERANCE
    if half:
        allowed = 2 * relative_error(predict(model, context, x, LEVEL, torch.float16), reference)
        if not math.isfinite(allowed):
            raise EngineError("this model overflows fp16 in PyTorch itself; export dit.onnx")
    parity = Parity(relative_error(denoise(context, x, LEVEL), reference), allowed)
    if not parity.error <= allowed:
        raise EngineError(f"the engine does not match the model: {parity}")
    return parity


def random_model(config: Config, seed: int = 0) -> Model:
    """A model with no zero weights. With adaLN-Zero's zeros, any block would pass a check."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = build_model(config).eval()
        for parameter in model.parameters():
            if parameter.any():
                continue
            if config.compact and parameter.ndim > 1:  # it has no norm to keep values of order 1
                parameter.normal_(std=0.5 * parameter[0].numel() ** -0.5)
            else:
                parameter.normal_(std=config.width**-0.5 if parameter.ndim == 2 else 0.3)
        if isinstance(model, CompactDiT):
            for gain in (model.difference_gain, model.output_gain):
                gain.copy_(2.0 ** torch.randint(-1, 2, gain.shape))
    return model
