"""Named model sizes, and the recipe that trains them."""

from dataclasses import dataclass
from typing import Any, Literal

# Fields of `training.networks.dit.Config`. The data gives the grid and the channels.
PRESETS: dict[str, dict[str, Any]] = {
    "tokens-640": {"patch": 8},
    "tokens-2560": {"patch": 4},
    "tiny": {"patch": 8, "width": 64, "depth": 2, "heads": 2},
    "anisotropic-diffusion": {"patch": 16, "depth": 4, "mask": "causal", "periodic": (True, True)},
    "cahn-hilliard": {"patch": 8, "mask": "causal", "periodic": (True, True)},
    "gray-scott": {"patch": 8, "depth": 6, "mask": "causal", "periodic": (True, True)},
    "turbulent-layer": {"patch": 8, "depth": 6, "mask": "causal", "periodic": (True, False)},
}

# The same for compact models. `training.networks.sizing` chooses the sizes that they leave out.
COMPACT_PRESETS: dict[str, dict[str, Any]] = {
    "compact": {},
    "compact-anisotropic-diffusion": {
        "patch": 4,
        "width": 64,
        "depth": 4,
        "attention_every": 0,
        "periodic": (True, True),
        "conserved": (0,),
    },
    "compact-cahn-hilliard": {
        "patch": 4,
        "width": 128,
        "depth": 9,
        "attention_every": 0,
        "periodic": (True, True),
        "conserved": (0,),
    },
    "compact-turbulent-layer": {"patch": 4, "width": 128, "depth": 6, "periodic": (True, False)},
}

SYMMETRIES = ("shift", "flip", "transpose")
DEFAULT_STEPS = 2000
DEFAULT_CONTEXT, DEFAULT_FUTURE = 4, 6


@dataclass(frozen=True)
class Recipe:
    # Training ends at whichever budget runs out first, and the rate decays towards that end.
    steps: int | None = DEFAULT_STEPS
    minutes: float | None = None
    batch: int = 8  # over all the ranks
    muon_rate: float = 4e-3
    adam_rate: float = 3e-3
    weight_decay: float = 0.01  # Muon's
    warmup_steps: int = 50
    cooldown: float = 0.5  # the last share of the budget, over which the rates fall to 0
    ema: float = 0.99  # the decay of the averaged weights, which are the ones kept
    validation: float = 0.05  # the share of the data that is held out
    seed: int = 0
    symmetries: tuple[str, ...] = ()
    predict: Literal["state", "change"] = "state"  # the change is from the last context frame
    objective: Literal["diffusion", "regression", "distillation", "compact"] = "diffusion"
    ddim_steps: int | None = None  # the one S that the other objectives train for
    unroll: int = 1  # the windows in a compact model's example, each from the one before
    # In distillation, the weights of keeping the truth's spectrum, and of staying in its range.
    spectrum: float = 0.0
    overshoot: float = 0.0


# The presets that are named after a system also know its symmetries, and what it best predicts.
SYSTEMS = {
    "anisotropic-diffusion": Recipe(symmetries=("shift",), predict="change"),
    "cahn-hilliard": Recipe(symmetries=SYMMETRIES),
    "gray-scott": Recipe(symmetries=SYMMETRIES, predict="change"),
    "turbulent-layer": Recipe(symmetries=("shift",)),
}

# The rates are for a width of 64: see `sizing.rate_factor`.
COMPACT = Recipe(
    muon_rate=6e-3,
    adam_rate=6e-3,
    weight_decay=0.1,
    cooldown=0.8,
    predict="change",
    objective="compact",
    ddim_steps=1,
    unroll=2,
)

# An example is two windows here. The model is trained already, so the rates are lower.
DISTILLATION = Recipe(batch=4, muon_rate=2e-3, adam_rate=1.5e-3, objective="distillation")
