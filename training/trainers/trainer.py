"""One training run: its steps, its validation, and all the state that resuming needs."""

import copy
import dataclasses
import hashlib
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
from training.checkpoint import Checkpoint
from training.examples.fingerprints import Fingerprints
from training.examples.inherited_meaning import inherited_spec
from training.examples.outliers import Extremes
from training.examples.windows import Examples, channel_statistics, check_symmetries, hold_out
from training.losses import diffusion, distillation
from training.networks.compact import Model, build_model
from training.networks.dit import Config
from training.presets import Recipe
from training.trainers import optimizers, same_run
from training.trainers.torchrun import Ranks

STATE_KEY = "diffusion_rollout_training"
# Format 3 adds compact models. Format 1 read its data by names alone, and its runs go on so.
STATE_FORMAT = 3
VALIDATION_EXAMPLES = 32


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
        raise InputError(f"{path} is not a readable training state: {error}") from error
    if version not in range(1, STATE_FORMAT + 1):
        raise InputError(
            f"{path} is in format {version}, and this release resumes formats 1 to {STATE_FORMAT}; "
            "upgrade diffusion-rollout, or pass --overwrite without --resume to start again"
        )
    return facts


class Trainer:
    """Trains the paper's model. `CompactTrainer` replaces its examples, its loss and its result."""

    LOSS_WEIGHT = 0.01  # of the newest loss, in the average that is shown

    def __init__(
        self,
        data: np.ndarray | Trajectories,
        start: Config | Checkpoint,
        recipe: Recipe,
        ranks: Ranks,
        compiled: bool = False,
        keep_outliers: bool = False,
        cuda_graph: bool = True,
    ) -> None:
        """`start` is the shape of a new model, or a trained one, which keeps its normalisation."""
        self.parent = start if isinstance(start, Checkpoint) else None
        config = start.model.config if isinstance(start, Checkpoint) else start
        if recipe.batch % ranks.count:
            raise InputError(f"--batch {recipe.batch} does not divide among {ranks.count} ranks")
        check_symmetries(recipe.symmetries, config)
        seen, unseen = hold_out(data, recipe.validation, config.frames)
        extremes, digest = Extremes(config.channels), hashlib.sha256(str(data.shape).encode())

        def watch(frames: np.ndarray) -> None:
            extremes.add(frames)
            digest.update(np.ascontiguousarray(frames).data)

        self.statistics = channel_statistics(data, watch)
        self.data_sha256 = digest.hexdigest()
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
        self.change_scale = self.parent.spec.change_scale if self.parent else 0.0
        self.bf16, self.cuda_graph = has_bf16(ranks.device), cuda_graph
        self.steps, self.seconds, self.loss = 0, 0.0, 0.0

        torch.manual_seed(recipe.seed)
        self.model = copy.deepcopy(self.parent.model) if self.parent else build_model(config)
        self.model.to(ranks.device)
        self._prepare(seen, unseen)
        self.average = copy.deepcopy(self.model).requires_grad_(False).eval()
        if compiled:
            for block in self.model.blocks:
                block.compile(dynamic=False)
        self.optimizers = self._make_optimizers()

    def _prepare(self, seen: Trajectories, unseen: Trajectories | None) -> None:
        source, recipe = self.parent.spec if self.parent else self.statistics, self.recipe
        scale = source.mean, source.std
        self.examples = Examples(seen, self.config, *scale, recipe.symmetries, recipe.seed)
        self.held_out = None if unseen is None else Examples(unseen, self.config, *scale)
        if recipe.predict == "change" and not self.parent:
            self.change_scale = self.examples.change_scale()
        self.network: diffusion.Network = self.model
        if self.ranks.count > 1:
            self.network = DistributedDataParallel(self.model, broadcast_buffers=False)

    def _make_optimizers(self) -> list[torch.optim.Optimizer]:
        """Muon has the blocks' matrices."""
        matrices: list[Tensor] = []
        rest: list[Tensor] = []
        for name, parameter in self.model.named_parameters():
            hidden = name.startswith("blocks") and parameter.ndim == 2 and "modulation" not in name
            (matrices if hidden else rest).append(parameter)
        return optimizers.make_optimizers(matrices, rest, self.recipe, self.bf16)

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
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        optimizers.take_step(self.optimizers, self._rate())
        self._count_step()
        self._record_loss(loss.item() if norm.isfinite() else math.nan)

    def _rate(self) -> float:
        recipe = self.recipe
        return min((self.steps + 1) / recipe.warmup_steps, 1, (1 - self.progress) / recipe.cooldown)

    def _count_step(self) -> None:
        """Both averages, of the weights and of the loss, are short at first to forget the start."""
        self.steps += 1
        decay = min(self.recipe.ema, self.steps / (self.steps + 9))
        with torch.no_grad():
            torch._foreach_lerp_(
                [*self.average.parameters()], [*self.model.parameters()], 1 - decay
            )

    def _record_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise InputError(
                f"training diverged by step {self.steps}; look for outliers in the data. For a "
                "compact model, you can also start again with a lower --rate"
            )
        self.loss += (loss - self.loss) * max(9 / (self.steps + 8), self.LOSS_WEIGHT)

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
        model, scores = self._result()
        record = dataclasses.asdict(self.recipe) | scores
        record |= {
            "data_shape": self.data_shape,
            "data_sha256": self.data_sha256,
            "fingerprinted": True,
            "steps_taken": self.steps,
            "minutes_taken": round(self.seconds / 60, 1),
            "loss": self.loss,
        }
        if parent := self.parent:
            minutes = self.seconds / 60 + parent.recipe.get("minutes_taken", 0)
            record |= {"minutes_taken": round(minutes, 1), "parent": parent.recipe}
        spec = self._spec(channels, **facts)
        return Checkpoint(copy.deepcopy(model).cpu(), spec, record, self.fingerprints)

    def _result(self) -> tuple[Model, dict[str, Any]]:
        """The weights to keep, and their scores."""
        return self.average, {"validation_loss": self.validate()}

    def _spec(self, channels: tuple[str, ...], **facts: Any) -> Spec:
        config = self.config
        if self.inherited:
            spec = dataclasses.replace(self.inherited, channels=channels, **facts)
        else:
            facts["change_scale"] = self.change_scale
            spec = Spec(
                config.grid, channels, config.context, config.future, *self.statistics, **facts
            )
        if steps := self.recipe.ddim_steps:
            spec = dataclasses.replace(spec, ddim_steps=steps, ddim_steps_fixed=True)
        return spec.with_bounds()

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

    def _tensors(self) -> dict[str, dict[str, Tensor]]:
        """The run's own tensors, not copies, apart from the optimisers'."""
        return {"model": self.model.state_dict(), "average": self.average.state_dict()}

    def _facts(self) -> dict[str, Any]:
        return {"settings": self._settings(), "counters": (self.steps, self.seconds, self.loss)}

    def _restore(self, facts: dict[str, Any]) -> None:
        self.steps, self.seconds, self.loss = facts["counters"]

    def save_state(self, path: Path) -> None:
        groups = self._tensors()
        for index, optimizer in enumerate(self.optimizers):
            groups |= {
                f"optimizer/{index}/{n}": state
                for n, state in optimizer.state_dict()["state"].items()
            }
        tensors = {
            f"{group}/{name}": t for group, members in groups.items() for name, t in members.items()
        }
        facts = self._facts()
        with files.replacing(path) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, {STATE_KEY: json.dumps(facts)}))

    def load_state(self, path: Path) -> None:
        facts = state_facts(path)
        if facts["settings"].get("format") in range(1, STATE_FORMAT):
            self._format = facts["settings"]["format"]
        if changes := same_run.differences(facts["settings"], self._settings()):
            raise InputError(
                f"cannot resume {path}: it was begun with {changes}. Resume it so, or choose "
                "another --output for a new model"
            )

        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in safetensors.torch.load(path.read_bytes()).items():
            group, name = key.rsplit("/", 1)
            groups.setdefault(group, {})[name] = tensor.clone()
        for group, members in self._tensors().items():
            for name, tensor in members.items():
                tensor.copy_(groups[group][name])
        for index, optimizer in enumerate(self.optimizers):
            numbers = range(len(optimizer.param_groups[0]["params"]))
            state = {n: groups[f"optimizer/{index}/{n}"] for n in numbers}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self._restore(facts)
