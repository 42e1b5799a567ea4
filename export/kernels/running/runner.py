"""A stored program on PyTorch's memory, for checks and for timing single kernels.

Rollouts do not come this way: the core launches the same program itself.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from export.kernels.program import Json

# Takes a kernel's entry, the grid, the raw arguments, and whether the launch may overlap.
Launcher = Callable[[Json, tuple[int, int], Sequence[int | float], bool], None]


class Runner:
    """Runs on the device of the arguments. `x` is a copy of the one given, updated by each step.

    Each context serves so many consecutive rows of x. A causal model's x may have under F frames.
    """

    def __init__(
        self,
        launcher: Launcher,
        buffers: Json,
        target: Json,
        tensors: dict[str, Tensor],
        context: Tensor,
        x: Tensor,
        levels: Sequence[float],
    ) -> None:
        self.launcher, self.kernels = launcher, target["kernels"]
        rows, samples, frames = len(x), len(x) // len(context), x.shape[1]
        self.scalars = {"steps": len(levels) - 1, "rows": rows, "samples": samples}
        self.scalars |= {"frames": frames, "null": 0}
        self.contexts = len(context) if target.get("causal") else rows
        self.phases = {
            "setup": target["setup"],
            "prepare": _variant(target, self.contexts, context.shape[1])["prepare"],
            "step": _variant(target, rows, frames)["step"],
        }
        self.first = True  # whether the next step is a window's first, and takes the context along
        self.x = x.float().contiguous().clone()
        self.memory = {f"tensor:{name}": value.to(x.device) for name, value in tensors.items()}
        copies = context.float().repeat_interleave(self.contexts // len(context), dim=0)
        self.memory["context"], self.memory["x"] = copies.contiguous(), self.x
        self.memory["levels"] = torch.tensor(levels, dtype=torch.float32, device=x.device)
        counts = {"per_row": rows, "per_trajectory": len(context), "per_level": len(levels)}
        for name, sizes in buffers.items():
            length = sum(size * counts[unit] for unit, size in sizes.items())
            # These bytes are NaN in both precisions, so a value that is never written shows.
            self.memory[f"buffer:{name}"] = x.new_full((length,), 0xFF, dtype=torch.uint8)

    def launch(self, launch: Json, step: int = 0, a: float = 0.0, b: float = 1.0) -> None:
        scalars = {**self.scalars, "step": step, "a": a, "b": b}
        width = launch.get("blocks") or launch["blocks_by_frames"][self.scalars["frames"] - 1]
        scalars["blocks"], height = width, self.scalars["rows"]
        if launch in self.phases["setup"]:
            height = self.scalars["steps"] + 1
        elif launch in self.phases["prepare"]:
            height = self.contexts
        elif "context_blocks" in launch:
            width = width * self.scalars["samples"] + self.first * launch["context_blocks"]
            height = self.contexts
        values = [
            self.memory[arg].data_ptr() if arg in self.memory else scalars.get(arg, arg)
            for arg in launch["args"]
        ]
        self.launcher(self.kernels[launch["kernel"]], (width, height), values, launch["overlap"])

    def run(self, phase: str, step: int = 0, a: float = 0.0, b: float = 1.0) -> None:
        for launch in self.phases[phase]:
            self.launch(launch, step, a, b)
        self.first = phase != "step"

    def predict(self) -> Tensor:
        """v at the first level."""
        for phase in ("setup", "prepare", "step"):
            self.run(phase)
        return self.x

    def launches(self, kind: str = "", phases: Sequence[str] = ("prepare", "step")) -> list[Json]:
        """The launches of one kind of kernel, in a window of one DDIM step."""
        names = [name for name, entry in self.kernels.items() if entry["source"].endswith(kind)]
        return [each for phase in phases for each in self.phases[phase] if each["kernel"] in names]


def _variant(target: Json, rows: int, frames: int) -> Json:
    return next(
        variant
        for variant in reversed(target["variants"])
        if variant["min_rows"] <= rows and variant.get("min_frames", 1) <= frames
    )
