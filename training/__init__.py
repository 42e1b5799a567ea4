"""The PyTorch model, its training, and simulators to make data for it."""

from runtime import interrupts  # noqa: F401  (before the imports that take time)
