"""Writing and reading the `dit.kernels` file."""

import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.torch
import torch

from export import metadata
from export.kernels import tiles
from export.kernels.archs import ARCHS
from export.kernels.compact import weights as compact_weights
from export.kernels.compact.program import PackedCompact
from export.kernels.compact.shape import CompactShape
from export.kernels.compiler import RegisterRace, compile_kernel
from export.kernels.paper import weights
from export.kernels.paper.chain import PackedPaper
from export.kernels.paper.shape import Shape
from export.kernels.program import Json
from runtime.backends import default_threads
from runtime.engine.spec import KEY
from runtime.errors import EngineError
from training.checkpoint import Checkpoint
from training.networks.compact import CompactDiT, Model, window_shift

Network = PackedPaper | PackedCompact

# Rows are the second axis of the grid.
MAX_ROWS = 65535


def build(checkpoint: Checkpoint, archs: Sequence[str] = ARCHS) -> bytes:
    """Compile the model for each of `archs`, which needs no GPU, and return the engine file."""
    if not archs or set(archs) - set(ARCHS):
        raise EngineError(f"dit.kernels is built for some of {list(ARCHS)}, not {list(archs)}")
    network = network_of(checkpoint.model)
    tensors, targets = dict(network.tensors), {}

    def compile_target(arch: str) -> tuple[Json, dict[str, bytes]]:
        return network.target(variants_for(network, arch), arch, compile_kernel)

    with ThreadPoolExecutor(default_threads()) as pool:  # each waits for its own assemblers
        for arch, (target, images) in zip(archs, pool.map(compile_target, archs), strict=True):
            targets[arch] = target
            for name, image in images.items():
                tensors[name] = torch.frombuffer(bytearray(image), dtype=torch.uint8)
    program = {"buffers": network.buffers(), "targets": targets}
    description = metadata.describe(checkpoint, program=program, max_rows=MAX_ROWS)
    return metadata.seal(safetensors.torch.save(tensors, {KEY: description}))


def read(engine: bytes | Path) -> tuple[Json, dict[str, torch.Tensor]]:
    """The program and the tensors of an engine file."""
    data = engine if isinstance(engine, bytes) else Path(engine).read_bytes()
    try:
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return json.loads(header["__metadata__"][KEY])["program"], safetensors.torch.load(data)
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise EngineError("this is not a whole dit.kernels engine; export it again") from error


def network_of(model: Model) -> Network:
    if isinstance(model, CompactDiT):
        sizes = CompactShape.of(model.config)
        shifts = tuple(window_shift(model.config, index) for index in range(model.config.depth))
        return PackedCompact(sizes, compact_weights.pack(model, sizes), shifts)
    shape = Shape.of(model.config)
    return PackedPaper(shape, weights.pack(model, shape))


def variants_for(network: Network, arch: str) -> dict[int, tiles.Settings]:
    """The table's settings, made to fit this model, have no race and give any batch its bits."""
    variants, checked = tiles.look_up(network.shape, arch)
    if checked:
        return variants
    few, many = variants[1], variants[max(variants)]
    races: dict[str, RegisterRace] = {}

    def excess(kind: str, choice: tiles.Tiles) -> float:
        kernels = network.kernels(many | {kind: choice}, kind, arch)
        try:
            return max((compile_kernel(each, arch).excess(arch) for each in kernels), default=0)
        except RegisterRace as race:
            races[kind] = race
            return math.inf

    for kind in many:
        tried = {}
        for choice in tiles.fallbacks(kind, many[kind], network.shape):
            tried[choice] = excess(kind, choice)
            if tried[choice] == 0:
                break
        many[kind] = min(tried, key=tried.__getitem__)
        if tried[many[kind]] == math.inf:
            cause = f"this model's {kind} kernel does not fit the shared memory of {arch}"
            raise EngineError(
                f"{races.get(kind, cause)}. If your GPU is another, name it with --arch; "
                "otherwise export dit.onnx or dit.plan"
            )
        # No setting changes the order of a compact model's sums: see compact/trunk.py.
        alike = isinstance(network, PackedCompact) or tiles.same_order(few[kind], many[kind])
        if not alike or excess(kind, few[kind]):
            few[kind] = many[kind]
    return {1: many} if few == many else variants
