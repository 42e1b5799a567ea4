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
from runtime.engine import model_files
from runtime.engine.spec import Spec, known_fields
from runtime.errors import EngineError
from training.examples.fingerprints import Fingerprints
from training.networks.compact import Model, build_model
from training.networks.dit import Config

KEY = model_files.CHECKPOINT_KEY
FORMAT = 4  # a reader of format 3 does not know compact models


@dataclass
class Checkpoint:
    model: Model
    spec: Spec
    recipe: dict[str, Any] = field(default_factory=dict)
    fingerprints: Fingerprints | None = None  # of the frames that it has learnt from

    def describe(self) -> str:
        """Everything but the weights, as JSON."""
        config = dataclasses.asdict(self.model.config)
        stored = {"format": FORMAT, "config": config, "spec": self.spec.to_dict()}
        fingerprints = self.fingerprints and self.fingerprints.to_dict()
        return json.dumps(stored | {"recipe": self.recipe, "fingerprints": fingerprints})

    def size(self) -> int:
        """Roughly the bytes of its file."""
        return 4 * sum(map(Tensor.numel, self.model.parameters())) + len(self.describe())

    def save(self, path: Path) -> None:
        with files.replacing(path) as partial:
            partial.write_bytes(
                safetensors.torch.save(self.model.state_dict(), {KEY: self.describe()})
            )

    @classmethod
    def restore(cls, description: str, weights: dict[str, Tensor]) -> Self:
        stored = json.loads(description)
        if stored["format"] not in range(1, FORMAT + 1):
            raise ValueError(
                f"it has format {stored['format']}, and this release reads 1 to {FORMAT}; "
                "upgrade diffusion-rollout"
            )
        model = build_model(Config(**known_fields(Config, stored["config"])))
        model.load_state_dict(weights)
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise ValueError("some of its weights are not finite")
        known = stored.get("fingerprints")
        fingerprints = Fingerprints.from_dict(known) if known else None
        return cls(model.eval(), Spec.from_dict(stored["spec"]), stored["recipe"], fingerprints)

    @classmethod
    def load(cls, path: Path) -> Self:
        if path.exists() and model_files.is_data(path):
            raise EngineError(
                f"{path} holds data, not a model; `diffusion-rollout train` makes a model from it"
            )
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
            if KEY not in metadata:
                raise ValueError("`diffusion-rollout train` did not write it")
            return cls.restore(metadata[KEY], safetensors.torch.load_file(path))
        except safetensors.SafetensorError as error:
            raise EngineError(
                f"{path} is not a usable checkpoint: it is cut short, or not a .safetensors file"
            ) from error
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise EngineError(f"{path} is not a usable checkpoint: {error}") from error
