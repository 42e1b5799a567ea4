"""A model with all that is needed to use it, stored as safetensors."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
from torch import Tensor

from runtime import files
from runtime.errors import EngineError
from runtime.spec import Spec, known_fields
from training.model import Config, DiT

KEY = "diffusion_rollout_checkpoint"
FORMAT = 2  # a reader of format 1 would drop what the spec says of DDIM steps and short windows


@dataclass
class Checkpoint:
    model: DiT
    spec: Spec
    recipe: dict[str, Any] = field(default_factory=dict)

    def describe(self) -> str:
        """Everything but the weights, as JSON."""
        config = dataclasses.asdict(self.model.config)
        return json.dumps(
            {"format": FORMAT, "config": config, "spec": self.spec.to_dict(), "recipe": self.recipe}
        )

    def save(self, path: Path) -> None:
        with files.replacing(path) as partial:
            partial.write_bytes(
                safetensors.torch.save(self.model.state_dict(), {KEY: self.describe()})
            )

    @classmethod
    def restore(cls, description: str, weights: dict[str, Tensor]) -> Self:
        stored = json.loads(description)
        if stored["format"] not in (1, FORMAT):
            raise ValueError(
                f"it has format {stored['format']}, and this release reads 1 to {FORMAT}"
            )
        model = DiT(Config(**known_fields(Config, stored["config"])))
        model.load_state_dict(weights)
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise ValueError("some of its weights are not finite")
        return cls(model.eval(), Spec.from_dict(stored["spec"]), stored["recipe"])

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
            if KEY not in metadata:
                raise ValueError("training.train did not write it")
            return cls.restore(metadata[KEY], safetensors.torch.load_file(path))
        except (
            safetensors.SafetensorError,
            KeyError,
            TypeError,
            ValueError,
            RuntimeError,
        ) as error:
            raise EngineError(f"{path} is not a usable checkpoint: {error}") from error
