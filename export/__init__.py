"""Turns checkpoints into engine files."""

from runtime import interrupts  # noqa: F401  (before the imports that take time)
