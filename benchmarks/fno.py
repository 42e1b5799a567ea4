"""Train the accuracy benchmark's rival: neuraloperator's FNO, at about 3 million parameters."""

import dataclasses
import json
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from runtime import EngineError, InputError, cli, files, readers
from training.presets import SYMMETRIES

# neuralop imports wandb, which reports to a server, unless that import fails.
sys.modules.setdefault("wandb", None)  # type: ignore[arg-type]

with cli.needs_extra("benchmark"):
    import neuralop
    import safetensors
    import safetensors.torch
    import torch
    from torch import Tensor, nn

    from training.examples.windows import Examples, channel_statistics, check_symmetries, hold_out
    from training.networks.dit import Config
    from training.trainers import torchrun

KEY = "diffusion_rollout_fno"
BATCH = 4
RATE = 1e-2
WEIGHT_DECAY = 1e-4
WARMUP_STEPS = 50


@dataclass(frozen=True)
class Shape:
    grid: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    context: int = Config.context
    future: int = Config.future
    # 3.0 million real parameters, counting a complex one as two.
    modes: int = 26
    width: int = 32


class Fno(nn.Module):
    """Predicts each frame's change from the last of the context. The domain is periodic."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.minutes = shape, 0.0
        self.operator = neuralop.FNO(
            n_modes=(shape.modes, shape.modes),
            in_channels=shape.context * len(shape.mean),
            out_channels=shape.future * len(shape.mean),
            hidden_channels=shape.width,
            positional_embedding=None,
        )

    def forward(self, context: Tensor) -> Tensor:
        """Normalised (batch, C, channel, x, y) to (batch, F, channel, x, y)."""
        change = self.operator(context.flatten(1, 2)).unflatten(1, (self.shape.future, -1))
        return context[:, -1:] + change

    @torch.inference_mode()
    def rollout(self, observed: np.ndarray, frames: int, step: int) -> np.ndarray:
        """Fixed steps, in physical units."""
        shape, device = self.shape, next(self.parameters()).device
        mean, std = (np.array(v, np.float32).reshape(-1, 1, 1) for v in (shape.mean, shape.std))
        context = torch.from_numpy((observed[:, -shape.context :] - mean) / std).to(device)
        accepted = []
        for _ in range(0, frames, step):
            accepted.append(self(context)[:, :step])
            context = torch.cat([context, accepted[-1]], dim=1)[:, -shape.context :]
        with np.errstate(over="ignore"):
            return torch.cat(accepted, dim=1)[:, :frames].cpu().numpy() * std + mean

    def save(self, path: Path) -> None:
        weights = {
            name: torch.view_as_real(weight) if weight.is_complex() else weight
            for name, weight in self.named_parameters()
        }
        facts = {"shape": dataclasses.asdict(self.shape), "minutes_taken": self.minutes}
        with files.replacing(path) as partial:
            partial.write_bytes(safetensors.torch.save(weights, {KEY: json.dumps(facts)}))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "pt") as file, torch.no_grad():
                facts = json.loads((file.metadata() or {})[KEY])
                model = cls(Shape(**facts["shape"]))
                for name, weight in model.named_parameters():
                    stored = file.get_tensor(name)
                    weight.copy_(torch.view_as_complex(stored) if weight.is_complex() else stored)
                model.minutes = facts["minutes_taken"]
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as e:
            raise EngineError(f"{path} is not a model that benchmarks.fno wrote: {e}") from e
        return model.eval()


def train(model: Fno, examples: Examples, minutes: float, device: torch.device) -> int:
    """The authors' recipe: Adam, a relative L2 loss and a cosine decay. Returns the steps taken."""
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=WEIGHT_DECAY)
    relative_l2 = neuralop.LpLoss(d=2, p=2, reduction="mean")
    # On a CPU the budget is in core-minutes, which other processes cannot eat into.
    clock = time.process_time if device.type == "cpu" else time.monotonic
    began, steps, progress, average = clock(), 0, 0.0, 0.0
    layout = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    with cli.progress_bar(1, "run", bar_format=layout) as bar:
        while progress < 1:
            context, future, *_ = examples.batch(range(steps * BATCH, (steps + 1) * BATCH))
            loss = relative_l2(model(context.to(device)), future.to(device))
            loss.backward()
            if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                raise InputError(
                    f"the FNO diverged at training step {steps}; look for outliers in the data"
                )
            steps += 1
            decay = (1 + math.cos(math.pi * progress)) / 2
            optimizer.param_groups[0]["lr"] = RATE * min(steps / WARMUP_STEPS, 1) * decay
            optimizer.step()
            optimizer.zero_grad()
            average += (loss.item() - average) * max(1 / steps, 0.02)
            progress = (clock() - began) / 60 / minutes
            bar.set_postfix_str(f"step {steps}, loss {average:.4f}", False)
            bar.update(min(progress, 1) - bar.n)
    model.minutes = progress * minutes
    return steps


def main() -> None:
    parser = cli.parser("benchmarks.fno", __doc__)
    add = parser.add_argument
    add("--data", "--input", type=Path, required=True, help="trajectories of a periodic system")
    add("--output", type=Path, required=True, help="a .safetensors file")
    add("--minutes", type=float, required=True, help="how long to train; on a CPU, in core-minutes")
    add(
        "--symmetries",
        **cli.any_of(SYMMETRIES),
        default=SYMMETRIES,
        help="symmetries of the system, used to augment the data; default: all",
    )
    add("--seed", type=cli.natural, default=0, help="default: 0")
    add("--device", help="cpu or cuda:N; default: a GPU if there is one")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    args = parser.parse_args()
    if not 0 < args.minutes < math.inf:
        parser.error("--minutes must be positive")

    with files.claimed(args.output, [".safetensors"], args.overwrite, [args.data]) as draft:
        device = torchrun.choose_device(args.device)
        data = readers.read(args.data)
        config = Config(
            grid=(data.shape[3], data.shape[4]), channels=data.shape[2], periodic=(True, True)
        )
        check_symmetries(tuple(args.symmetries), config)
        data, _ = hold_out(data, 0, config.frames)
        mean, std, *_ = channel_statistics(data)
        examples = Examples(data, config, mean, std, tuple(args.symmetries), args.seed)
        torch.manual_seed(args.seed)
        model = Fno(Shape(config.grid, mean, std)).to(device)
        torch.set_flush_denormal(True)
        try:
            steps = train(model, examples, args.minutes, device)
        finally:
            torch.set_flush_denormal(False)
        model.cpu().save(draft)
    print(f"wrote {args.output} after {steps} steps")


if __name__ == "__main__":
    cli.run(main)
