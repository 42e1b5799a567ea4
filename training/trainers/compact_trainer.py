"""Trains a compact model in one stage, on chains of its own windows, and keeps its best weights."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime import Spec, Trajectories
from runtime.scores import metrics
from training.examples import survey
from training.examples.chains import Batch, Chains
from training.losses import diffusion
from training.losses.compact import cosine_basis, field_rms, spread_loss
from training.networks.compact import CompactDiT, has_ends
from training.trainers import optimizers
from training.trainers.cuda_graph import Replayed
from training.trainers.trainer import Trainer, has_bf16

CHECKS = (0.2, 0.4, 0.6, 0.8, 0.9, 1.0)  # the shares of the budget after which it is rolled out
CHECKED_FRAMES, CHECKED_LENGTH = 100, 2**26  # the most frames, and values, in each trajectory
CHECKED_VALUES = {"cpu": 2**16, "cuda": 2**20}  # in one frame of all the trajectories checked
STEPS_PER_WAIT = 16  # a GPU is given so many steps before the host waits for their loss
SPREAD_RATE = 10  # the spread follows the error down through decades, so it learns faster


def power_of_two(values: np.ndarray) -> Tensor:
    """The nearest in fp16's normal range, so that rounding the weights leaves a gain as it is."""
    return torch.from_numpy(2 ** np.log2(np.clip(values, 2.0**-14, 2.0**14)).round())


class CompactTrainer(Trainer):
    model: CompactDiT
    average: CompactDiT
    LOSS_WEIGHT = 0.05

    def _prepare(self, seen: Trajectories, unseen: Trajectories | None) -> None:
        config, device = self.config, self.ranks.device
        mean, std = self.statistics.mean, self.statistics.std
        self.chains = Chains(seen, config, (mean, std), self.recipe, self.ranks)
        self.unseen = unseen
        self.bases = [cosine_basis(cells).to(device) for cells in self.chains.grid]
        # On a GPU, products are in TF32: bf16 is too coarse for the smallest errors.
        self.bf16 = self.bf16 and device.type == "cpu"

        self._set_gains(seen)
        bounded = self._spec(("",) * config.channels).nonnegative
        floor = [-mean[i] / std[i] if i in bounded else -math.inf for i in range(len(std))]
        self.floor = self.model.over_cells(torch.tensor(floor, device=device))

        # A factor on the tail's output for each frame and channel, which ends up in its weights.
        self.log_spread = torch.zeros_like(self.model.output_gain, requires_grad=True)
        self.weights = weights = dict[str, Tensor](self.model.named_parameters())
        weights["tail_log_spread"] = self.log_spread
        if not any(has_ends(config, axis) for axis in range(len(config.grid))):
            del weights["edges"]  # which then has no gradient
        self.trunk = [weight for name, weight in weights.items() if not name.startswith("tail")]
        self.tail = [weight for name, weight in weights.items() if name.startswith("tail")]
        self.best = copy.deepcopy(self.model).requires_grad_(False).eval()
        self.scores: dict[str, Any] = {}  # of `best`
        self.checks = 0
        self.rate, self.step_loss = torch.zeros((), device=device), torch.zeros((), device=device)
        self.update: Callable[[], None] = self._update
        if device.type == "cuda" and self.ranks.count == 1 and self.cuda_graph:
            self.update = Replayed(self._update)

    def _set_gains(self, seen: Trajectories) -> None:
        """So that each field's changes are of order 1 going into the network, and coming out."""
        config = self.config
        changes = survey.changes(seen, config.future) / self.statistics.std
        sizes = np.ones_like(changes)
        if self.recipe.predict == "change":
            self.change_scale = float(f"{math.sqrt(np.square(changes).mean()):.3g}") or 1.0
            sizes = changes / self.change_scale
        typical = changes[(config.future - 1) // 2]
        self.model.difference_gain.copy_(power_of_two(1 / np.where(typical > 0, typical, 1)))
        self.model.output_gain.copy_(power_of_two(sizes))
        self.model.output_gain[:, list(self._spec(("",) * config.channels).constant)] = 0

    def _make_optimizers(self) -> list[torch.optim.Optimizer]:
        weights = self.weights
        # Muon has the trunk's dense weights. `embed` and `head` learn far slower with AdamW.
        dense = [name for name in weights if name.endswith("weight") and ".mix." not in name]
        dense = [name for name in dense if not name.startswith("tail")]
        rest = [weight for name, weight in weights.items() if name not in dense]
        bf16 = has_bf16(self.ranks.device)
        return optimizers.make_optimizers([weights[n] for n in dense], rest, self.recipe, bf16)

    def step(self) -> None:
        self.chains.choose(self.steps)
        self.rate.fill_(self._rate())
        self.update()
        self._count_step()
        due = sum(self.progress >= share for share in CHECKS[:-1])
        if self.ranks.device.type == "cpu" or self.steps % STEPS_PER_WAIT == 1 or due > self.checks:
            self._record_loss(self.step_loss.item())
        if due > self.checks:
            self.checks = due
            self._check()

    def _update(self) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
            error, spread = self._losses(self.chains.batch())
        (error + spread).backward()
        self.ranks.average([weight.grad for weight in self.trunk + self.tail])
        norms = [torch.nn.utils.clip_grad_norm_(part, 1.0) for part in (self.trunk, self.tail)]
        optimizers.take_step(self.optimizers, self.rate)
        self.step_loss.copy_(error.detach() + 0 * (norms[0] + norms[1]))  # NaN if a gradient is

    def _losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The central forecasts' error, and the score of the samples around them.

        Each window but the first starts from the forecast before it, as in a rollout.
        """
        context, errors, gates = batch.context, [], []
        for window, truth in enumerate(batch.truth):
            cache = self.model.encode(context, batch.crop)
            frames = diffusion.to_frames(context, cache.central, self.change_scale)
            if batch.scored is not None:
                frames = torch.lerp(truth, frames, batch.scored)
            errors.append(truth - frames)
            gates.append(cache.gate)
            if window + 1 < len(batch.truth):
                context = self._advance(context, frames.detach(), batch.steps[window + 1])
        error = torch.stack(errors)
        # The tail needs fewer examples than the trunk. Each chain gives it one of its windows.
        rows = torch.arange(len(context), device=context.device)
        pick = (rows + batch.steps[-1]) % len(errors) * len(rows) + rows
        gate, noise, missed = (
            part.flatten(0, 1).index_select(0, pick)
            for part in (torch.stack(gates), batch.noise, error.detach())
        )
        deviation = self.model.deviation(gate, noise, self.chains.grid, batch.crop)
        deviation = deviation * self.model.over_cells(self._spread() * (self.change_scale or 1))
        if batch.scored is not None:
            deviation = deviation * batch.scored
        return field_rms(error.flatten(0, 1)).mean(), spread_loss(deviation, missed, self.bases)

    def _spread(self) -> Tensor:
        return (SPREAD_RATE * self.log_spread).exp()

    def _advance(self, context: Tensor, frames: Tensor, steps: Tensor) -> Tensor:
        """The context after each row has accepted so many `frames`, cut off as an engine does."""
        window = torch.cat([context, frames.maximum(self.floor)], dim=1)
        times = steps[:, None] + torch.arange(context.shape[1], device=steps.device)
        times = times.reshape(*times.shape, *[1] * (context.ndim - 2))
        return window.gather(1, times.expand_as(context))

    def validate(self) -> float | None:
        """The kept weights' error in a rollout of the held-out data."""
        return self.scores.get("validation_error")

    def _check(self) -> None:
        """Keep the averaged weights, if they roll out better than any before."""
        scores = self._roll_out(self.unseen) if self.unseen and self.ranks.rank == 0 else {}
        if scores and scores["validation_error"] > self.scores.get("validation_error", math.inf):
            return
        self.scores = scores | {"kept_step": self.steps}
        self.best.load_state_dict(self.average.state_dict())
        spread = self._spread().detach().reshape(-1, 1, 1)
        self.best.tail_out.weight.unflatten(0, (len(spread), -1)).mul_(spread)

    @torch.no_grad()
    def _roll_out(self, unseen: Trajectories) -> dict[str, Any]:
        config, device = self.config, self.ranks.device
        spec = self._spec(("",) * config.channels)
        frame_values = math.prod(unseen.shape[2:])
        rows = max(CHECKED_VALUES[device.type] // frame_values, 1)
        length = min(max(CHECKED_LENGTH // frame_values, config.future), CHECKED_FRAMES)
        data = unseen.view(slice(rows), slice(config.context + length))
        given, truth = data[:, : config.context], data[:, config.context :]
        context, step = self.chains.normalised(given).to(device), math.ceil(config.future / 2)
        steps, forecast = torch.full((len(context),), step, device=device), []
        for _ in range(0, truth.shape[1], step):
            central = self.average.encode(context).central
            frames = diffusion.to_frames(context, central, self.change_scale)
            forecast.append(frames[:, :step].maximum(self.floor))
            context = self._advance(context, frames, steps)
        std, mean = (values.astype(np.float32) for values in (self.chains.std, self.chains.mean))
        # A field that stands still, such as the sea floor, would flatter the mean.
        changed = (truth != given[:, -1:]).any(axis=(0, 1, *range(3, truth.ndim)))
        moving = changed | ~changed.any()
        with np.errstate(over="ignore", invalid="ignore"):  # a rollout may blow up
            predicted = torch.cat(forecast, 1)[:, : truth.shape[1]].cpu().numpy() * std + mean
            ours, persistence = (
                metrics.field_l2(frames, truth, spec)[:, moving].mean()
                for frames in (predicted, given[:, -1:])
            )
        return {
            "validation_error": float(ours) if np.isfinite(ours) else math.inf,
            "persistence_error": float(persistence),
            "validation_shape": truth.shape[:2],
        }

    def _spec(self, channels: tuple[str, ...], **facts: Any) -> Spec:
        # A cut-off at zero would change a conserved total.
        spec = super()._spec(channels, **facts)
        kept = tuple(index for index in spec.nonnegative if index not in self.config.conserved)
        return dataclasses.replace(spec, nonnegative=kept)

    def _result(self) -> tuple[CompactDiT, dict[str, Any]]:
        if self.ranks.device.type != "cpu":
            self._record_loss(self.step_loss.item())
        self._check()
        return self.best, self.scores

    def _tensors(self) -> dict[str, dict[str, Tensor]]:
        own = {"best": self.best.state_dict(), "tail": {"log_spread": self.log_spread.detach()}}
        return super()._tensors() | own

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"checks": self.checks, "scores": self.scores}

    def _restore(self, facts: dict[str, Any]) -> None:
        super()._restore(facts)
        self.checks, self.scores = facts["checks"], facts["scores"]
