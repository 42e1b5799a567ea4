"""The shapes of model that the benchmarks time."""

from typing import Any

from training.presets import PRESETS

REFERENCE_SHAPES = ("tokens-640", "tokens-2560")
# Fields of `Config`. Nothing was tuned for 48x96x3, and `tiny` is for trying the benchmark out.
SHAPES: dict[str, dict[str, Any]] = {
    **{name: PRESETS[name] for name in REFERENCE_SHAPES},
    "48x96x3": {"grid": (48, 96), "channels": 3},
    "tiny": {"grid": (8, 12), "channels": 2, "patch": 4, "width": 64, "depth": 2},
}
