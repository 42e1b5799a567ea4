"""Benchmarks, each run as `diffusion-rollout benchmark NAME` or `python -m benchmarks.NAME`."""

from runtime import interrupts  # noqa: F401  (before the imports that take time)
