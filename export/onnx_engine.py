"""dit.onnx: the graph with its metadata. It holds the whole checkpoint, which can be read back."""

from pathlib import Path

import onnx
import torch
from onnx import helper, numpy_helper

from export import metadata
from export.onnx_graph import build_graph
from runtime import _core, memory
from runtime.engine import spec
from runtime.errors import EngineError
from training import checkpoint as checkpoints
from training.checkpoint import Checkpoint
from training.networks import footprint
from training.networks.dit import Config


def floats_for_a_row(config: Config) -> int:
    """Unfused attention holds its logits and weights at once, and an arena rounds sizes up."""
    keys = config.attention_window ** len(config.grid) if config.compact else config.tokens
    return 4 * config.tokens * (config.heads * keys + 4 * config.width)


def build(checkpoint: Checkpoint) -> bytes:
    row_floats = floats_for_a_row(checkpoint.model.config)
    memory.check_room(2 * row_floats, "checking dit.onnx", footprint.SMALLER_MODEL)
    model = build_graph(checkpoint.model, half=False)
    text = metadata.describe(checkpoint, row_bytes=4 * row_floats)
    helper.set_model_props(model, {spec.KEY: text, checkpoints.KEY: checkpoint.describe()})
    return metadata.seal(model.SerializeToString())


def read_checkpoint(path: Path) -> Checkpoint:
    model = onnx.load_from_string(bytes(_core.EngineFile(bytes(path)).data))
    entries = {entry.key: entry.value for entry in model.metadata_props}
    if checkpoints.KEY not in entries:
        raise EngineError(
            f"{path} holds no checkpoint, since `diffusion-rollout export` did not write it"
        )
    weights = {t.name: torch.tensor(numpy_helper.to_array(t)) for t in model.graph.initializer}
    return Checkpoint.restore(entries[checkpoints.KEY], weights)
