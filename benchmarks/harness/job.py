"""What a contender's process is asked to do, and the files that it finds for it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runtime import Spec

Json = dict[str, Any]

SAMPLES = 2
DDIM_STEPS = 10  # but a compact model has one

# In a model's folder.
SPEC = "spec.json"
CHECKPOINT = "model.safetensors"
CONTEXTS = "contexts.npy"
NOISE = "noise.npy"  # the core's, for the first window of the first trajectory
REFERENCE = "reference.npy"  # the frames that fp32 PyTorch makes of it

# Takes contexts, a number of windows, and noise (window, row, F, channel, x, y) or None to draw
# its own. Returns the frames. All are host arrays, and every step is F.
Rollout = Callable[[np.ndarray, int, np.ndarray | None], np.ndarray]


@dataclass(frozen=True)
class Job:
    contender: str
    folder: str
    file: str  # the engine, graph or checkpoint to run
    device: str  # "cpu" or "cuda"
    threads: int
    trajectories: int
    windows: int  # in each timed rollout
    seconds: float  # to spend on timed rollouts
    study: bool = False  # whether to run `studies` in place of the timing
    adaptive: bool = False  # whether they include adaptive steps

    @property
    def rows(self) -> int:
        return self.trajectories * SAMPLES

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def spec(self) -> Spec:
        return Spec.from_dict(json.loads(Path(self.folder, SPEC).read_text()))

    def contexts(self) -> np.ndarray:
        return np.array(np.load(Path(self.folder, CONTEXTS), mmap_mode="r")[: self.trajectories])


@dataclass(frozen=True)
class Started:
    """A contender that is ready to run."""

    rollout: Rollout
    precision: str  # of its matrix products: fp32, tf32, fp16 or bf16
    settings: str  # what it runs on, or what it chose
