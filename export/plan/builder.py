"""TensorRT's builder, from a checkpoint to one plan. It runs in a child process."""

from pathlib import Path
from typing import Any

import onnx.inliner

from export import metadata
from export.onnx_graph import build_graph
from runtime.backends.tensorrt import (
    DENOISE,
    ENCODE,
    PAST,
    RTX,
    Library,
    Shapes,
    open_library,
    other_engine,
    profile_shapes,
)
from runtime.engine.spec import Spec
from runtime.errors import EngineError
from training.checkpoint import Checkpoint
from training.networks.compact import Model
from training.networks.dit import Config, DiT

NAME_LIMIT = 4095  # bytes in a network's name
ELEMENT_LIMIT = 2**31 - 1  # in a tensor
GRID_LIMIT = 65535  # blocks along y, where the plugin has its rows
# The rows that TensorRT tunes for: between one trajectory's two and a full batch.
TUNED_ROWS = 16


def fewest_rows(config: Config) -> int:
    """Those of one trajectory: two samples, and a compact model's central forecast."""
    return 2 + config.compact


def row_limit(config: Config, plugin: bool) -> int:
    """The most rows at which every tensor keeps within TensorRT's limit."""
    per_token = max(3 * config.width, config.mlp_ratio * config.width, config.patch_size)
    if config.compact:
        slots = config.attention_window ** len(config.grid)
        # Windows at a wall have empty slots, at most as many again along each axis.
        scores = config.heads * slots * 2 ** len(config.grid)
        per_token = max(per_token, config.frames * config.patch_size, scores)
    elif not plugin:
        # The scores count as a tensor even where TensorRT fuses them away.
        per_token = max(per_token, config.heads * config.tokens)
    return min(ELEMENT_LIMIT // (config.tokens * per_token), GRID_LIMIT)


def standard_graph(model: Model, cached: bool) -> onnx.ModelProto:
    """Standard operators alone. TensorRT finds the attention among them and fuses it."""
    graph = build_graph(model, half=True, apart=True, whole=not cached)
    # TensorRT's parser reads functions too, but their nodes' names then clash with the graph's.
    return onnx.inliner.inline_local_functions(graph)


def cache_of(graph: onnx.ModelProto) -> Shapes:
    """One trajectory's shape of each cached tensor, by its name after the prefix."""
    return {
        each.name.removeprefix(PAST): tuple(
            d.dim_value for d in each.type.tensor_type.shape.dim[1:]
        )
        for each in graph.graph.input
        if each.name.startswith(PAST)
    }


def profiles(
    spec: Spec, cache: Shapes, max_rows: int, each: int = 2
) -> list[dict[str, list[tuple[int, ...]]]]:
    """For each of a plan's profiles, every dynamic input's least, usual and largest shape.

    A trajectory usually has `each` rows.
    """
    usual = min(TUNED_ROWS, max_rows) // each
    # Trajectories, rows and frames.
    sizes = [(1, 1, 1), (usual, each * usual, spec.future), (max_rows, max_rows, spec.future)]
    found = []
    for index in (ENCODE, DENOISE) if cache else (None,):
        bounds = [profile_shapes(spec, cache, index, *size) for size in sizes]
        found.append(
            {name: [bound[name] for bound in bounds] for name in bounds[0] if name != "level"}
        )
    return found


def network_name(checkpoint: Checkpoint, max_rows: int, built: dict[str, Any]) -> bytes:
    """The engine's metadata. The name is the one text that TensorRT keeps in a plan."""
    name = metadata.seal(metadata.describe(checkpoint, max_rows=max_rows, tensorrt=built).encode())
    if len(name) > NAME_LIMIT:
        raise EngineError(
            f"this model's metadata takes {len(name)} bytes, and a plan holds {NAME_LIMIT}. "
            f"Shorten its channel names, or {other_engine(built.get('arch'))}"
        )
    return name


def write_plan(
    source: str,
    target: str,
    name: str,
    arch: str | None,
    plugin_arch: str | None,
    cached: bool,
    max_rows: int,
) -> None:
    """Build the checkpoint `source` into `target` with the library `name`.

    The attention is our plugin compiled for `plugin_arch`, or TensorRT's own if that is None.
    With `cached`, a causal model's context and future are two passes, each with its own profile.
    """
    library, checkpoint = open_library(name), Checkpoint.load(Path(source))
    trt, check = library.trt, library.check
    built = {
        "library": name,
        "version": library.version,
        "arch": arch,
        "attention": "Triton" if plugin_arch else "built-in",
    }
    text = network_name(checkpoint, max_rows, built)
    if plugin_arch:
        from export.plan import plugin  # Triton, which only the plugin needs, is for Linux alone

        assert isinstance(checkpoint.model, DiT)
        graph = plugin.plugin_graph(checkpoint.model, plugin_arch)
    else:
        graph = standard_graph(checkpoint.model, cached)

    builder = library.create("Builder")
    config = check(builder.create_builder_config(), "create a configuration")
    config.max_aux_streams = 0  # the network is one chain, and each context would own the streams
    if name == RTX:
        _configure_rtx(library, config, arch)
    each = fewest_rows(checkpoint.model.config)
    for bounds in profiles(checkpoint.spec, cache_of(graph), max_rows, each):
        profile = check(builder.create_optimization_profile(), "create a profile")
        for tensor, shapes in bounds.items():
            profile.set_shape(tensor, *shapes)
        check(config.add_optimization_profile(profile) >= 0, f"plan for 1 to {max_rows} rows")

    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = check(builder.create_network(flags), "create a network")
    parser = trt.OnnxParser(network, library.logger)  # owns the weights until the build ends
    if not parser.parse(graph.SerializeToString()):
        errors = "; ".join(parser.get_error(i).desc() for i in range(parser.num_errors))
        raise EngineError(f"{library.title} could not parse the ONNX graph: {errors}")
    network.name = text.decode()
    plan = bytes(check(builder.build_serialized_network(network, config), "build the plan"))
    check(text in plan, "keep the metadata in the plan")
    Path(target).write_bytes(plan)


def _configure_rtx(library: Library, config: Any, arch: str | None) -> None:
    trt = library.trt
    # Otherwise large batches allocate while they run, which a CUDA graph cannot capture.
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if arch is None:
        return
    target = library.check(
        trt.ComputeCapability.__members__.get(f"SM{arch.removeprefix('sm_')}"), f"target {arch}"
    )
    config.num_compute_capabilities = 1
    library.check(config.set_compute_capability(target, 0), f"target {arch}")
