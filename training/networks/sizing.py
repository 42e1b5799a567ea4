"""A compact model's sizes and recipe, from the data and the budget."""

import math
from typing import Any

from training.examples.chains import example_grid
from training.networks.dit import Config

# A model needs a thousand steps or so, and on a CPU each doubling of its width triples their cost.
SHORT_MINUTES, LONG_MINUTES, LONG_STEPS = 10, 60, 10_000
PATCHES_PER_STEP = {"cpu": 1024, "cuda": 8192}  # in one window of all of a rank's examples
MOST_EXAMPLES = {"cpu": 16, "cuda": 64}
WIDEST = 256  # that dit.kernels takes


def choose_sizes(
    grid: tuple[int, ...], channels: int, steps: int | None, minutes: float | None, device: str
) -> dict[str, Any]:
    """Fields of `Config`. A token is twice as wide as a frame of its patch, budget allowing."""
    patch = 4 if max(grid) > 16 and channels * 4 ** len(grid) <= WIDEST else 2
    steps_allowed, minutes_allowed = steps or math.inf, minutes or math.inf
    if device == "cuda" or (steps_allowed >= LONG_STEPS and minutes_allowed >= LONG_MINUTES):
        least, most = 128, WIDEST
    else:
        least, most = 64, 64 if minutes_allowed < SHORT_MINUTES else 128
    width = min(max(2 ** math.ceil(math.log2(2 * channels * patch ** len(grid))), least), most)
    return {"patch": patch, "width": width, "depth": 6, "mlp_ratio": 2}


def dependent_sizes(grid: tuple[int, ...], channels: int, patch: int, width: int) -> dict[str, Any]:
    """The fields of `Config` that follow from the others."""
    values_in_patch = channels * math.prod(grid) // math.prod(-(-cells // patch) for cells in grid)
    return {"heads": max(width // 64, 2), "noise": min(Config.noise, values_in_patch)}


def rate_factor(config: Config) -> float:
    """At one rate, a step moves a layer's output in proportion to the square root of its width."""
    return math.sqrt(64 / config.width)


def choose_batch(config: Config, device: str, ranks: int) -> int:
    patches = math.prod(example_grid(config)) / config.patch ** len(config.grid)
    return ranks * min(max(round(PATCHES_PER_STEP[device] / patches), 2), MOST_EXAMPLES[device])
