"""Putting our attention into a graph as an ahead-of-time plugin, whose PTX the plan embeds."""

import onnx

from export.kernels.compiler import Kernel
from export.kernels.paper.plugins import cached_kernel, full_kernel
from export.onnx_graph import build_graph
from export.onnx_graph.attention import ATTENTION, DOMAIN
from export.plan.ptx import Launch, compile_plugin
from training.networks.dit import Config, DiT


def substitute(graph: onnx.ModelProto, config: Config) -> dict[str, Kernel]:
    """Make each attention node a plugin node, and return the plugins that the graph then needs.

    A kernel is compiled for fixed sizes, so each set of sizes is a plugin with no attributes.
    """
    kernels, heads = {}, (config.heads, config.head_size)
    for node in graph.graph.node:
        if node.domain != DOMAIN:
            continue
        sizes = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type == ATTENTION:
            node.op_type += f"From{sizes['first_query']}"
            kernels[node.op_type] = full_kernel(config.tokens, *heads, sizes["first_query"])
        else:
            past = config.context * config.frame_tokens
            kernels[node.op_type] = cached_kernel(past, *heads, sizes.get("frame_tokens", 0))
        del node.attribute[:]
        node.attribute.append(onnx.helper.make_attribute("plugin_namespace", DOMAIN))
        node.attribute.append(onnx.helper.make_attribute("aot", 1))
    del graph.functions[:]  # so that the parser has nothing to fall back on in silence
    return kernels


def plugin_graph(model: DiT, arch: str) -> onnx.ModelProto:
    """The graph with plugins compiled for `arch`. They can be registered once in a process."""
    graph = build_graph(model, half=True, apart=True)
    register = _register_cached if model.config.mask == "causal" else _register_full
    for name, kernel in substitute(graph, model.config).items():
        register(f"{DOMAIN}::{name}", kernel.constants, compile_plugin(kernel, name, arch))
    return graph


# TensorRT reads the signatures below: their names and annotations are part of the plugin.


def _register_full(name: str, sizes: dict[str, int], launch: Launch) -> None:
    import tensorrt.plugin as trtp

    queries = sizes["TOKENS"] - sizes["FIRST_QUERY"]

    @trtp.register(name)
    def describe(
        qkv: trtp.TensorDesc, cos: trtp.TensorDesc, sin: trtp.TensorDesc
    ) -> trtp.TensorDesc:
        shape = (qkv.shape_expr[0], queries, sizes["HEADS"] * sizes["HEAD_SIZE"])
        return trtp.from_shape_expr(shape, qkv.dtype)

    @trtp.aot_impl(name)
    def implement(
        qkv: trtp.TensorDesc,
        cos: trtp.TensorDesc,
        sin: trtp.TensorDesc,
        outputs: tuple[trtp.TensorDesc],
        tactic: int,
    ) -> tuple[str, str, trtp.KernelLaunchParams, trtp.SymExprs]:
        parameters = trtp.KernelLaunchParams(
            grid_x=-(-queries // sizes["TILE"]) * sizes["HEADS"],
            grid_y=qkv.shape_expr[0],
            block_x=launch.threads,
            shared_mem=launch.shared,
        )
        return launch.symbol, launch.ptx, parameters, trtp.SymIntExprs(0)


def _register_cached(name: str, sizes: dict[str, int], launch: Launch) -> None:
    import tensorrt.plugin as trtp

    @trtp.register(name)
    def describe(
        qkv: trtp.TensorDesc,
        cos: trtp.TensorDesc,
        sin: trtp.TensorDesc,
        keys: trtp.TensorDesc,
        values: trtp.TensorDesc,
    ) -> trtp.TensorDesc:
        shape = (qkv.shape_expr[0], qkv.shape_expr[1], sizes["HEADS"] * sizes["HEAD_SIZE"])
        return trtp.from_shape_expr(shape, qkv.dtype)

    @trtp.aot_impl(name)
    def implement(
        qkv: trtp.TensorDesc,
        cos: trtp.TensorDesc,
        sin: trtp.TensorDesc,
        keys: trtp.TensorDesc,
        values: trtp.TensorDesc,
        outputs: tuple[trtp.TensorDesc],
        tactic: int,
    ) -> tuple[str, str, trtp.KernelLaunchParams, trtp.SymExprs]:
        rows, tokens = qkv.shape_expr[0], qkv.shape_expr[1]
        parameters = trtp.KernelLaunchParams(
            grid_x=trtp.cdiv(tokens, sizes["TILE"]) * sizes["HEADS"],
            grid_y=trtp.max(rows, 1),
            block_x=launch.threads,
            shared_mem=launch.shared,
        )
        scalars = trtp.SymIntExprs(3)
        for index, size in enumerate((rows, tokens, keys.shape_expr[0])):
            scalars[index] = trtp.SymInt32(size)
        return launch.symbol, launch.ptx, parameters, scalars
