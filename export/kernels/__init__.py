"""The `dit.kernels` engine: the network as fused Triton kernels (docs/contributing/kernels.md)."""

from export.kernels.archs import ARCHS
from export.kernels.engine import build

__all__ = ["ARCHS", "build"]
