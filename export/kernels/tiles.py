"""Tile settings: the checked-in table for each architecture, and the settings worth trying."""

import dataclasses
import json
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import triton

from export.kernels.compact.shape import CompactShape
from export.kernels.paper.shape import Shape
from runtime import files
from training.networks.dit import Config, Mask
from training.presets import PRESETS

TABLE = Path(__file__).with_name("tiles.json")
# Its settings serve where the table has none. No other target has less shared memory.
STAND_IN_ARCH = "sm_89"
_MASKS: dict[str, Mask] = {"": "full", "-causal": "causal"}
REFERENCE_CONFIGS = {
    name + suffix: dataclasses.replace(Config(**PRESETS[name]), mask=mask)
    for suffix, mask in _MASKS.items()
    for name in ("tokens-640", "tokens-2560")
}
REFERENCE_CONFIGS["compact"] = Config(
    compact=True,
    mask="causal",
    patch=4,
    width=128,
    depth=6,
    heads=2,
    mlp_ratio=2,
    periodic=(True, True),
    conserved=(0,),
)
COMPACT_KINDS = ("stem", "window_attention", "conv_block", "forecast", "perturb", "sample")
AnyShape = Shape | CompactShape


@dataclass(frozen=True)
class Tiles:
    tokens: int  # for a block of threads
    slice: int = 0  # keys or hidden units in one product
    warps: int = 4
    stages: int = 3  # of the pipeline that loads each loop's operands
    park: bool = False  # free registers by keeping q in shared memory, or the stream in its buffer
    registers: int | None = None  # a cap that lets more blocks share a multiprocessor
    ahead: bool = False  # load the weights before the inputs are ready: compact/trunk.py
    early: bool = False  # let the next launch start as soon as this one has
    run: int = 1  # tokens along x that a thread convolves together


# Tiles for each of "embed", "attention", "block" and "head", or of COMPACT_KINDS.
Settings = dict[str, Tiles]


def same_order(one: Tiles, other: Tiles) -> bool:
    """Whether two settings must give the same bits.

    The source fixes every rounding and the order of every sum outside the products. Those use the
    same instructions in the same order if the slices are equal, and each of at least 4 warps has 16
    tokens or more. With less, Hopper multiplies with another instruction.
    """
    whole_groups = all(each.tokens >= 16 * each.warps >= 64 for each in (one, other))
    return one == other or (whole_groups and (one.slice, one.park) == (other.slice, other.park))


def candidates(kind: str) -> list[Tiles]:
    """What the tuner tries."""
    if kind in COMPACT_KINDS:
        return _compact_candidates(kind)
    blocks = [(16, 4), (16, 8), (32, 4), (32, 8), (64, 4), (128, 8)]
    if kind == "embed":
        return [Tiles(n, 0, warps, stages) for (n, warps), stages in product(blocks, (2, 3))]
    if kind == "attention":
        blocks = [(32, 2), (64, 4), (128, 4), (128, 8), (256, 8), (256, 16)]
    options = product(blocks, (32, 64, 128), (2, 3, 4), (False, True))
    found = [Tiles(n, size, warps, stages, park) for (n, warps), size, stages, park in options]
    # Small tiles have registers to spare, and nothing to gain from parking.
    found = [each for each in found if each.tokens >= 64 or not each.park]
    if kind == "attention":
        found += [dataclasses.replace(each, registers=128) for each in found if each.warps == 8]
    return found


def _compact_candidates(kind: str) -> list[Tiles]:
    if kind in ("perturb", "sample"):
        blocks = [(16, 4), (32, 4), (64, 4), (128, 4), (128, 8)]
        return [Tiles(n, 0, warps, 1, early=n < 64) for n, warps in blocks]
    small, large = [(16, 4), (16, 8), (16, 16), (32, 8)], [(64, 4), (64, 8), (128, 8)]
    slices, stages, runs = [32, 64], [1, 2, 3], [1]
    if kind == "window_attention":
        small, slices, stages = [(64, 4), (64, 8)], [0], [1, 2]
    elif kind == "stem":
        stages = [1]
    elif kind == "conv_block":
        runs = [2, 4, 8]
    return [
        Tiles(n, slices[-1], warps, 1, ahead=True, early=True, run=run)
        for (n, warps), run in product(small, {1, runs[0]})
    ] + [
        Tiles(n, size, warps, depth, run=run)
        for (n, warps), size, depth, run in product(large, slices, stages, runs)
    ]


def nearest_first(kind: str, in_use: list[Tiles]) -> list[Tiles]:
    """The settings in use, and then the candidates, by how many fields they change."""

    def distance(choice: Tiles) -> int:
        return min(sum(vars(choice)[f] != value for f, value in vars(t).items()) for t in in_use)

    return list(dict.fromkeys(in_use + sorted(candidates(kind), key=distance)))


def fallbacks(kind: str, first: Tiles, shape: AnyShape) -> list[Tiles]:
    """`first` and then ever leaner settings, for a model with which it spills or does not fit."""
    if isinstance(shape, CompactShape):
        found = _compact_fallbacks(kind, first)
        columns = shape.columns if kind in ("forecast", "perturb", "sample") else shape.width
    else:
        options = product([(128, 8), (64, 4), (64, 8), (32, 8)], [(64, 3), (32, 2), (32, 1)])
        found = [first] + [
            Tiles(n, 0 if kind == "embed" else size, warps, stages, park=kind != "embed")
            for (n, warps), (size, stages) in options
        ]
        columns = shape.head_size if kind == "attention" else shape.width
    # A thread that holds over 64 values of a float32 tile always spills, so spare the compiler.
    return [each for each in found if each.tokens * columns <= 64 * 32 * each.warps]


def _compact_fallbacks(kind: str, first: Tiles) -> list[Tiles]:
    sizes = [(64, 4), (64, 8)] + [(32, 8), (16, 8)] * (kind != "window_attention")
    leaner = [
        Tiles(n, min(size, first.slice), warps, min(stages, first.stages), run=min(first.run, 4))
        for (n, warps), (size, stages) in product(sizes, [(64, 2), (32, 2), (32, 1)])
        if n <= first.tokens
    ]
    return list(dict.fromkeys([first, *leaner]))


def shape_of(config: Config) -> AnyShape:
    return CompactShape.of(config) if config.compact else Shape.of(config)


def nearest_reference(shape: AnyShape) -> str:
    """The name of the table's entry that serves this shape."""
    family = isinstance(shape, CompactShape), shape.causal
    names = [n for n, c in REFERENCE_CONFIGS.items() if (c.compact, c.mask == "causal") == family]
    return min(names, key=lambda n: abs(REFERENCE_CONFIGS[n].tokens - shape.tokens))


def look_up(shape: AnyShape, arch: str) -> tuple[dict[int, Settings], bool]:
    """The settings for each least number of rows, from the nearest reference of that mask.

    The flag says whether a GPU has checked them with this very shape and compiler.
    """
    name, table = nearest_reference(shape), json.loads(TABLE.read_text())
    own = table.get(arch, {}).get(name)
    entry = own or table[STAND_IN_ARCH][name]
    few, many = (
        {kind: Tiles(**fields) for kind, fields in entry[key].items()}
        for key in ("few_rows", "many_rows")
    )
    tuned = own is not None and own["triton"] == triton.__version__
    checked = tuned and shape == shape_of(REFERENCE_CONFIGS[name])
    # With a threshold of one row, the second entry replaces the first.
    return {1: few, triton.cdiv(entry["many_from_tokens"], _step_tokens(shape)): many}, checked


def table_entry(variants: dict[int, Settings], shape: AnyShape, gpu: str | None) -> dict[str, Any]:
    """The inverse of `look_up`, for settings tuned on `gpu`, or with None in a rehearsal."""
    few, many = (
        {kind: dataclasses.asdict(tiles) for kind, tiles in variants[rows].items()}
        for rows in (1, max(variants))
    )
    return {
        "origin": f"tuned on {gpu}" if gpu else "a rehearsal on the CPU: not for use",
        "triton": triton.__version__ if gpu else None,
        "many_from_tokens": max(variants) * _step_tokens(shape),
        "few_rows": few,
        "many_rows": many,
    }


def save_entry(path: Path, arch: str, name: str, entry: dict[str, Any]) -> None:
    """Put an entry into the table at `path`, which starts as a copy of ours if it is new."""
    table = json.loads((path if path.exists() else TABLE).read_text())
    table.setdefault(arch, {})[name] = entry
    with files.replacing(path) as partial:
        partial.write_text(table_text(table))


def table_text(table: dict[str, Any]) -> str:
    """JSON with one line for each kernel."""
    text = json.dumps(table, indent=2)
    return re.sub(r"{\s+([^{}]+?)\s+}", lambda m: "{" + " ".join(m[1].split()) + "}", text) + "\n"


def _step_tokens(shape: AnyShape) -> int:
    """Those of one row that a step works on, or of one trajectory in a compact model's trunk."""
    if isinstance(shape, CompactShape):
        return shape.tokens
    return shape.tokens - shape.context_tokens if shape.causal else shape.tokens
