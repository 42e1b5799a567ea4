"""Finds the model that a command line names."""

from pathlib import Path

from export import onnx_engine
from runtime import bundled
from runtime.engine import model_files
from runtime.errors import InputError
from training.checkpoint import Checkpoint


def load(model: str | Path) -> Checkpoint:
    """Load a checkpoint, a bundled model, or the checkpoint inside one of our ONNX engines."""
    path = bundled.resolve(model)
    if not path.is_file():
        raise InputError(model_files.describe_missing(model))
    return (
        onnx_engine.read_checkpoint(path)
        if path.suffix.lower() == ".onnx"
        else Checkpoint.load(path)
    )


def round_to_fp16(checkpoint: Checkpoint) -> None:
    """The weights alone. The rotary tables and the arithmetic keep their precision."""
    for name, weight in checkpoint.model.state_dict().items():
        if not weight.copy_(weight.half()).isfinite().all():
            raise InputError(f"{name} does not fit fp16; leave out --fp16")
