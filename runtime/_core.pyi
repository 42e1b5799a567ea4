from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, overload

import numpy as np

from runtime.backends import Backend

DEFAULT_SAMPLES: int
DEFAULT_DDIM_STEPS: int
MAX_FRAMES: int
MAX_ROWS: int
PROBE_LEVEL: float

class Allocation:
    address: int

class Device:
    ordinal: int
    name: str
    is_gpu: bool
    capability: tuple[int, int]
    def check_process(self) -> None: ...
    def free_memory(self) -> int: ...
    def allocate(self, nbytes: int, /) -> Allocation: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

def has_gpu() -> bool: ...
def open_cpu(threads: int = 1) -> Device: ...
def open_gpu(ordinal: int, /) -> Device: ...

class Array:
    shape: tuple[int, ...]
    @overload
    def __init__(self, array_or_capsule: object, /) -> None: ...
    @overload
    def __init__(self, device: Device, shape: Sequence[int], /) -> None: ...
    def __dlpack__(self, **options: object) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

class EngineFile:
    path: str
    kind: Literal["onnx", "kernels", "plan"]
    data: memoryview
    metadata: str
    cache: dict[str, tuple[int, ...]]  # of a causal ONNX graph: shapes for one trajectory
    def __init__(self, path: str | bytes, /) -> None: ...
    def encode_pass(self) -> bytes: ...
    def denoise_pass(self) -> bytes: ...

class Binding:
    context: int
    x: int
    level: int
    v: int
    stream: int
    horizons: int
    max_rows: int
    samples: int
    levels: list[float]

class StepRule:
    tau: float | None
    fixed_step: int
    withheld: int
    ddim_steps: int
    short_windows: bool

class Engine:
    backend: str
    def __init__(self, file: EngineFile, device: Device, backend: Backend | None, /) -> None: ...
    def step_rule(
        self,
        tau: float | None,
        step: int | None,
        ddim_steps: int | None,
        short_windows: bool | None,
        /,
    ) -> StepRule: ...
    def check_samples(self, samples: int, /) -> None: ...
    def largest_batch(self, samples: int, /) -> int: ...
    def denoise(self, context: np.ndarray, x: np.ndarray, level: float, /) -> np.ndarray: ...

def describe_withheld(reason: int, /) -> str: ...
def probe_input(size: int, /) -> np.ndarray: ...
def probe_index(i: int, size: int, /) -> int: ...

class Batch:
    def __init__(
        self, engine: Engine, capacity: int, samples: int, ddim_steps: int, capture: bool, /
    ) -> None: ...
    def roll_out(
        self,
        contexts: Array,
        first_frame: int,
        output: Array,
        frames: int,
        rule: StepRule,
        seed: int,
        ids: np.ndarray,
        members: np.ndarray,
        progress: Callable[[int], object] | None,
        /,
    ) -> tuple[np.ndarray, int]: ...
    def stream(
        self,
        frames: int,
        rule: StepRule,
        seed: int,
        next: Callable[[], tuple[Any, ...] | None],
        deliver: Callable[[list[tuple[Any, ...]]], None],
        /,
    ) -> int: ...

class Rollout:
    def __init__(
        self, batch: Batch, rule: StepRule, seed: int, id: int, member: int, /
    ) -> None: ...
    def set_context(self, frames: Array, first_frame: int, /) -> None: ...
    def hindcast_rates(self) -> list[float]: ...
    def hindcast(self, order: int, /) -> list[list[float]]: ...
    def next_window(
        self, most_frames: int, /
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]: ...
