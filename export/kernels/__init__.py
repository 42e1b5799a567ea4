"""The `dit.kernels` engine: the whole network as fused Triton kernels. See docs/kernels.md."""

from export.kernels.archs import ARCHS
from export.kernels.engine import build

__all__ = ["ARCHS", "build"]
