"""Putting our attention into a graph as an ahead-of-time plugin, whose PTX the plan embeds."""

import onnx

from export.onnx_attention import ATTENTION, DOMAIN
from export.onnx_graph import build_graph
from export.plan.ptx import Attention, Launch, compile_attention
from training.model import Config, DiT


def substitute(graph: onnx.ModelProto, config: Config) -> dict[str, Attention]:
    """Make each attention node a plugin node, and return the plugins that the graph then needs.

    A kernel is compiled for fixed sizes, so each set of sizes is a plugin with no attributes.
    """
    names: dict[Attention, str] = {}
    for node in graph.graph.node:
        if node.op_type != ATTENTION:
            continue
        sizes = {attribute.name: attribute.i for attribute in node.attribute}
        attention = Attention(tokens=config.tokens, head_size=config.head_size, **sizes)
        node.op_type = names.setdefault(attention, f"{ATTENTION}{len(names)}")
        del node.attribute[:]
        node.attribute.append(onnx.helper.make_attribute("plugin_namespace", DOMAIN))
        node.attribute.append(onnx.helper.make_attribute("aot", 1))
    del graph.functions[:]  # so that the parser has nothing to fall back on in silence
    return {name: attention for attention, name in names.items()}


def plugin_graph(model: DiT, arch: str) -> onnx.ModelProto:
    """The graph with plugins compiled for `arch`. They can be registered once in a process."""
    graph = build_graph(model, half=True)
    for name, attention in substitute(graph, model.config).items():
        register(name, attention, compile_attention(attention, arch))
    return graph


def register(name: str, attention: Attention, launch: Launch) -> None:
    import tensorrt.plugin as trtp

    # TensorRT reads these two signatures: their names and annotations are part of the plugin.
    @trtp.register(f"{DOMAIN}::{name}")
    def describe(
        qkv: trtp.TensorDesc, cos: trtp.TensorDesc, sin: trtp.TensorDesc
    ) -> trtp.TensorDesc:
        queries = attention.tokens - attention.first_query
        shape = (qkv.shape_expr[0], queries, attention.heads * attention.head_size)
        return trtp.from_shape_expr(shape, qkv.dtype)

    @trtp.aot_impl(f"{DOMAIN}::{name}")
    def implement(
        qkv: trtp.TensorDesc,
        cos: trtp.TensorDesc,
        sin: trtp.TensorDesc,
        outputs: tuple[trtp.TensorDesc],
        tactic: int,
    ) -> tuple[str, str, trtp.KernelLaunchParams, trtp.SymExprs]:
        parameters = trtp.KernelLaunchParams(
            grid_x=launch.blocks,
            grid_y=qkv.shape_expr[0],
            block_x=launch.threads,
            shared_mem=launch.shared,
        )
        return launch.symbol, launch.ptx, parameters, trtp.SymIntExprs(0)
