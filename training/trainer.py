"""One training run: its steps, its validation, and all the state that resuming needs."""

import copy
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from runtime import files
from runtime.engine.spec import Spec
from runtime.errors import InputError
from runtime.readers import Trajectories, wrap
from training import diffusion, distillation
from training.checkpoint import Checkpoint
from training.data import Examples, channel_statistics, check_symmetries, hold_out
from training.fingerprints import Fingerprints
from training.model import Config, DiT
from training.outliers import Extremes
from training.parent import inherited_spec
from training.presets import Recipe
from training.ranks import Ranks

STATE_KEY = "diffusion_rollout_training"
STATE_FORMAT = 2  # format 1 read its data by names alone, and a run that it began goes on so
VALIDATION_EXAMPLES = 32


def make_optimizers(model: DiT, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Muon for the blocks' matrices, and AdamW for the rest."""
    matrices: list[Tensor] = []
    rest: list[Tensor] = []
    for name, parameter in model.named_parameters():
        hidden = name.startswith("blocks") and parameter.ndim == 2 and "modulation" not in name
        (matrices if hidden else rest).append(parameter)
    return [
        torch.optim.Muon(
            matrices, recipe.muon_rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(rest, recipe.adam_rate, betas=(0.9, 0.95), weight_decay=0, fused=True),
    ]


def has_bf16(device: torch.device) -> bool:
    """Where the hardware lacks it, bf16 is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" in Path("/proc/cpuinfo").read_text()


def state_facts(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            facts = json.loads((file.metadata() or {})[STATE_KEY])
        version = facts["settings"]["format"]
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a whole training state: {error}") from error
    if version not in range(1, STATE_FORMAT + 1):
        raise InputError(
            f"{path} is in format {version}, and this release resumes formats 1 to {STATE_FORMAT}; "
            "upgrade diffusion-rollout, or pass --overwrite without --resume to start again"
        )
    return facts


class Trainer:
    def __init__(
        self,
        data: np.ndarray | Trajectories,
        start: Config | Checkpoint,
        recipe: Recipe,
        ranks: Ranks,
        compiled: bool = False,
        keep_outliers: bool = False,
    ) -> None:
        """`start` is the shape of a new model, or a trained one, which keeps its normalisation."""
        self.parent = start if isinstance(start, Checkpoint) else None
        config = start.model.config if isinstance(start, Checkpoint) else start
        if recipe.batch % ranks.count:
            raise InputError(f"--batch {recipe.batch} does not divide among {ranks.count} ranks")
        check_symmetries(recipe.symmetries, config)
        seen, unseen = hold_out(data, recipe.validation, config.frames)
        extremes = Extremes(config.channels)
        self.statistics = channel_statistics(data, extremes.add)
        if not keep_outliers:
            extremes.check(wrap(data))
        self.inherited = self.parent and inherited_spec(self.parent.spec, self.statistics)
        source = self.parent.spec if self.parent else self.statistics
        scale = source.mean, source.std
        self.fingerprints = Fingerprints.of(seen, scale)
        self._format = STATE_FORMAT
        if self.parent and self.parent.fingerprints:
            self.fingerprints |= self.parent.fingerprints
        self.config, self.recipe, self.ranks, self.data_shape = config, recipe, ranks, data.shape
        self.examples = Examples(seen, config, *scale, recipe.symmetries, recipe.seed)
        self.held_out = None if unseen is None else Examples(unseen, config, *scale)
        self.change_scale = self.parent.spec.change_scale if self.parent else 0.0
        if recipe.predict == "change" and not self.parent:
            self.change_scale = self.examples.change_scale()

        torch.manual_seed(recipe.seed)
        self.model = copy.deepcopy(self.parent.model) if self.parent else DiT(config)
        self.model.to(ranks.device)
        self.average = copy.deepcopy(self.model).requires_grad_(False).eval()
        if compiled:
            for block in self.model.blocks:
                block.compile(dynamic=False)
        self.network: diffusion.Network = self.model
        if ranks.count > 1:
            self.network = DistributedDataParallel(self.model, broadcast_buffers=False)
        self.optimizers = make_optimizers(self.model, recipe)
        self.bf16 = has_bf16(ranks.device)
        self.steps, self.seconds, self.loss = 0, 0.0, 0.0

    @property
    def progress(self) -> float:
        """From 0 to 1, by whichever budget is further spent."""
        steps, minutes = self.recipe.steps or math.inf, self.recipe.minutes or math.inf
        return min(max(self.steps / steps, self.seconds / 60 / minutes), 1)

    def step(self) -> None:
        recipe, first = self.recipe, self.steps * self.recipe.batch
        loss = self._loss(
            self.network, self.examples, self.ranks.share(range(first, first + recipe.batch))
        )
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).isfinite():
            raise InputError(
                f"training diverged at step {self.steps}; look for outliers in the data"
            )
        rate = min((self.steps + 1) / recipe.warmup_steps, 1, 2 * (1 - self.progress))
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = rate * optimizer.defaults["lr"]
            optimizer.step()
            optimizer.zero_grad()
        self.steps += 1
        # Both averages are short at first, so that the start does not linger in them.
        early = self.steps / (self.steps + 9)
        for mean, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mean.lerp_(weight.detach(), 1 - min(recipe.ema, early))
        self.loss += (loss.item() - self.loss) * max(9 / (self.steps + 8), 0.01)

    def validate(self) -> float | None:
        """The averaged model's loss on the same held-out examples each time."""
        if self.held_out is None:
            return None
        numbers, size = range(VALIDATION_EXAMPLES), self.recipe.batch // self.ranks.count
        batches = [numbers[start : start + size] for start in numbers[::size]]
        return sum(
            self._loss(self.average, self.held_out, b).item() * len(b) for b in batches
        ) / len(numbers)

    def _loss(self, network: diffusion.Network, examples: Examples, numbers: range) -> Tensor:
        device, recipe = self.ranks.device, self.recipe
        with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
            if recipe.objective == "distillation":
                pairs = (t.to(device) for t in examples.pairs(numbers))
                return distillation.loss(
                    network,
                    recipe.ddim_steps or 1,
                    self.change_scale,
                    *pairs,
                    spectrum=recipe.spectrum,
                    overshoot=recipe.overshoot,
                )
            context, future, levels, noise = (t.to(device) for t in examples.batch(numbers))
            if recipe.objective == "regression":  # Eq. 2: at level 1, v is minus the future
                levels = torch.ones_like(levels)
            target = diffusion.to_target(context, future, self.change_scale)
            return diffusion.loss(network, context, target, levels, noise)

    def checkpoint(self, channels: tuple[str, ...], **facts: Any) -> Checkpoint:
        """`facts` are further fields of the spec."""
        config, parent = self.config, self.parent
        if self.inherited:
            spec = dataclasses.replace(self.inherited, channels=channels, **facts)
        else:
            facts["change_scale"] = self.change_scale
            spec = Spec(
                config.grid, channels, config.context, config.future, *self.statistics, **facts
            )
        if steps := self.recipe.ddim_steps:
            spec = dataclasses.replace(spec, ddim_steps=steps, ddim_steps_fixed=True)
        record = dataclasses.asdict(self.recipe) | {
            "data_shape": self.data_shape,
            "fingerprinted": True,
            "steps_taken": self.steps,
            "minutes_taken": round(self.seconds / 60, 1),
            "loss": self.loss,
            "validation_loss": self.validate(),
        }
        if parent:
            minutes = self.seconds / 60 + parent.recipe.get("minutes_taken", 0)
            record |= {"minutes_taken": round(minutes, 1), "parent": parent.recipe}
        return Checkpoint(
            copy.deepcopy(self.average).cpu(), spec.with_bounds(), record, self.fingerprints
        )

    def _settings(self) -> dict[str, Any]:
        """What a resumed run must share with the first, as JSON gives it back."""
        data = {
            "data": (self.data_shape, self.statistics),
            "model": self.parent and self.parent.recipe,
            "format": self._format,
        }
        return json.loads(
            json.dumps(dataclasses.asdict(self.config) | dataclasses.asdict(self.recipe) | data)
        )

    def save_state(self, path: Path) -> None:
        groups = {"model": self.model.state_dict(), "average": self.average.state_dict()}
        for index, optimizer in enumerate(self.optimizers):
            groups |= {
                f"optimizer/{index}/{n}": state
                for n, state in optimizer.state_dict()["state"].items()
            }
        tensors = {
            f"{group}/{name}": t for group, members in groups.items() for name, t in members.items()
        }
        facts = {"settings": self._settings(), "counters": (self.steps, self.seconds, self.loss)}
        with files.replacing(path) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, {STATE_KEY: json.dumps(facts)}))

    def load_state(self, path: Path) -> None:
        facts = state_facts(path)
        if facts["settings"].get("format") == 1:
            self._format = 1
        stored = dataclasses.asdict(Recipe()) | facts["settings"]
        if changed := [key for key, value in self._settings().items() if stored.get(key) != value]:
            raise InputError(
                f"{path} is from a run with another {' and '.join(changed)}; repeat its command"
            )

        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in safetensors.torch.load(path.read_bytes()).items():
            group, name = key.rsplit("/", 1)
            groups.setdefault(group, {})[name] = tensor.clone()
        self.model.load_state_dict(groups["model"])
        self.average.load_state_dict(groups["average"])
        for index, optimizer in enumerate(self.optimizers):
            numbers = range(len(optimizer.param_groups[0]["params"]))
            state = {n: groups[f"optimizer/{index}/{n}"] for n in numbers}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self.steps, self.seconds, self.loss = facts["counters"]
