"""The `dit.plan` engine: the ONNX graph, built by TensorRT (docs/contributing/tensorrt.md)."""

from export.plan.choice import build

__all__ = ["build"]
