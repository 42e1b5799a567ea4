"""The DiT as an ONNX graph, from which dit.onnx and dit.plan are made."""

from export.onnx_graph.assembly import build_graph

__all__ = ["build_graph"]
