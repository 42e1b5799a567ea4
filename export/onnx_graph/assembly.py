"""Puts nodes, weights, inputs and outputs together as a model (docs/reference/formats.md).

The graph is written out rather than traced: its initializers are then the checkpoint's own
tensors, and its shape does not change with PyTorch's exporter.
"""

import onnx
from onnx import TensorProto, helper, numpy_helper

from export.onnx_graph import attention
from export.onnx_graph.attention import DOMAIN, OPSET
from export.onnx_graph.compact import CompactGraph
from export.onnx_graph.dit import DiTGraph
from training.networks.compact import CompactDiT, Model


def build_graph(
    model: Model, half: bool, apart: bool = False, whole: bool = False
) -> onnx.ModelProto:
    """With `half`, the blocks' products and the cache are in fp16. All else stays in fp32.

    With `apart`, a causal graph's two passes are not joined: the first ends in outputs `cache.*`,
    and the second starts from inputs `past.*`, whose first axis is `pasts`. Either pass's inputs
    may be empty along their first axis, which leaves it out.

    With `whole`, a causal model gets the graph of a `full` one with a mask in its attention: it has
    no cache, and takes a context for each row and all F frames.
    """
    config = model.config
    network = CompactGraph(model, half) if isinstance(model, CompactDiT) else DiTGraph(model, half)

    def frames(name: str, *axes: str | int) -> onnx.ValueInfoProto:
        shape = [*axes, config.channels, *config.grid]
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    def cached(prefix: str, axis: str) -> list[onnx.ValueInfoProto]:
        kind = TensorProto.FLOAT16 if half else TensorProto.FLOAT
        return [
            helper.make_tensor_value_info(f"{prefix}.{name}", kind, [axis, *shape])
            for name, shape in network.cache_shapes().items()
        ]

    causal = config.mask == "causal" and not whole
    future = "frames" if causal else config.future
    inputs = [
        frames("context", "trajectories" if causal else "rows", config.context),
        frames("x", "rows", future),
        helper.make_tensor_value_info("level", TensorProto.FLOAT, [1]),
    ]
    outputs = [frames("v", "rows", future)]
    inner: list[onnx.ValueInfoProto] = []
    if causal:
        cache, past = cached("cache", "trajectories"), cached("past", "pasts")
        network.write_encode([tensor.name for tensor in cache])
        network.write_denoise([tensor.name for tensor in (past if apart else cache)])
        (outputs if apart else inner).extend(cache)
        inputs += past if apart else []
        functions = [attention.context_attention, attention.future_attention]
    else:
        network.write_full()
        functions = [attention.full_attention]
    weights = [numpy_helper.from_array(weight, name) for name, weight in network.weights.items()]
    return helper.make_model(
        helper.make_graph(network.g.nodes, "dit", inputs, outputs, weights, value_info=inner),
        ir_version=9,
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)],
        functions=[function(config, half) for function in functions if not config.compact],
        producer_name="diffusion-rollout",
    )
