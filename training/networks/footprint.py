"""Roughly what a model takes of the CPU's memory and of the disk, known before it is built.

The figures lean low, so that a job that would fit is not refused.
"""

import math

import torch

from runtime import memory
from training.examples.chains import example_grid
from training.networks.compact import build_model
from training.networks.dit import Config
from training.presets import Recipe

# For each token, in multiples of the width: what a block keeps for the backward pass, in float32,
# and the most that a forward pass holds at once.
KEPT_BY_BLOCK, KEPT_BY_COMPACT_BLOCK, HELD_AT_ONCE = 20, 6, 12
SMALLER_MODEL = "use a preset with larger patches, a smaller grid, or a machine with more"


def weights(config: Config) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build_model(config).parameters())


def disk_bytes(config: Config) -> int:
    """A training state has the weights, their average and the optimisers' moments.

    Each is written while the last one still exists.
    """
    return 2 * 4 * 4 * weights(config)


def training_bytes(config: Config, recipe: Recipe, value_bytes: float) -> float:
    if config.compact:
        patches = math.prod(example_grid(config)) / config.patch ** len(config.grid)
        per_patch = KEPT_BY_COMPACT_BLOCK * config.width * config.depth
        per_patch += 4 * config.frames * config.patch_size
        return value_bytes * recipe.batch * recipe.unroll * patches * per_patch
    passes = 2 * (recipe.ddim_steps or 1) if recipe.objective == "distillation" else 1
    per_token = KEPT_BY_BLOCK * config.width * config.depth + 4 * config.patch_size
    return value_bytes * recipe.batch * passes * config.tokens * per_token


def check_training(config: Config, recipe: Recipe, share: float, half: bool) -> None:
    """`share` is this machine's of each batch, and `half` says that products are in bf16."""
    needed = share * training_bytes(config, recipe, 3 if half else 4) + 5 * 4 * weights(config)
    memory.check_room(needed, "this training run", f"lower --batch, or {SMALLER_MODEL}")


def check_prediction(config: Config, rows: int, value_bytes: int) -> None:
    needed = value_bytes * (rows * config.tokens * HELD_AT_ONCE * config.width + weights(config))
    memory.check_room(needed, "checking the model in PyTorch", SMALLER_MODEL)
