"""Whether a command is the one that began a model, and which flags would make it so."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.errors import EngineError, InputError
from training.checkpoint import Checkpoint
from training.networks.dit import Config
from training.presets import Recipe

if TYPE_CHECKING:
    from training.trainers.trainer import Trainer

# The settings that have a flag of the same name: for any model, and for a compact one alone.
FLAGS = (
    *("context", "future", "predict", "symmetries", "periodic", "steps", "minutes", "batch"),
    *("ema", "validation", "seed", "spectrum", "overshoot", "time_step", "spacing"),
)
COMPACT_FLAGS = ("patch", "width", "depth", "attention_every", "unroll")
WORDS = {
    **dict.fromkeys(("data", "data_sha256", "grid", "channels"), "other data"),
    **dict.fromkeys(("muon_rate", "adam_rate"), "other learning rates (--rate or --preset)"),
    "model": "another model to distill",
    "names": "other names for the channels",
    "conserved": "another --conserve",
    "objective": "another --loss or --preset",
}
ELSEWHERE = "It is left as it is. To train a new model, choose another --output"


def differences(earlier: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """What the earlier run had in place of these settings, in the words of the command line."""
    defaults = dataclasses.asdict(Config()) | dataclasses.asdict(Recipe())
    earlier, settings = json.loads(json.dumps([{**defaults, **earlier}, settings]))
    changed = [key for key in settings if earlier.get(key) != settings[key]]
    return ", ".join(dict.fromkeys(_words(key, earlier) for key in changed))


def _words(key: str, earlier: Mapping[str, Any]) -> str:
    flag, value = f"--{key.replace('_', '-')}", earlier.get(key)
    own = COMPACT_FLAGS if earlier["compact"] else ("mask",)
    own += ("ddim_steps",) * (earlier["objective"] == "distillation")
    if key not in (*FLAGS, *own):
        return WORDS.get(key, "another --preset")
    if key == "periodic":
        value = [axis for axis, wraps in zip("xy", value or (), strict=False) if wraps]
    if isinstance(value, list):
        return f"{flag} {' '.join(map(str, value)) or '(with no values)'}"
    return f"no {flag}" if value is None else f"{flag} {value}"


def check_finished(
    output: Path, trainer: "Trainer", channels: tuple[str, ...], facts: Mapping[str, Any]
) -> None:
    """Refuse a finished checkpoint unless it records the trainer's own settings and data."""
    try:
        done = Checkpoint.load(output)
    except EngineError:
        done = None
    if not (done and "data_sha256" in done.recipe):
        raise InputError(
            f"{output} exists and has no unfinished run, but it does not record which data and "
            f"settings made it. {ELSEWHERE}"
        )
    stated = [name for name in ("time_step", "spacing") if name in facts]
    earlier = dataclasses.asdict(done.model.config) | done.recipe
    earlier |= {"model": done.recipe.get("parent"), "names": done.spec.channels}
    earlier |= {name: getattr(done.spec, name) for name in stated}
    settings = dataclasses.asdict(trainer.config) | dataclasses.asdict(trainer.recipe)
    settings |= {"model": trainer.parent and trainer.parent.recipe, "names": channels}
    settings |= {name: facts[name] for name in stated} | {"data_sha256": trainer.data_sha256}
    if changes := differences(earlier, settings):
        raise InputError(f"{output} is complete, but it was trained with {changes}. {ELSEWHERE}")
