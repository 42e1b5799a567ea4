"""A compact model's launches and buffers."""

from collections.abc import Iterator
from dataclasses import dataclass

from triton import cdiv

from export.kernels.archs import HOPPER
from export.kernels.compact.shape import CompactShape
from export.kernels.paper.shape import round_up
from export.kernels.program import Args, Json, Launch, PackedModel
from export.kernels.tiles import Settings

_MODULES = {"window_attention": "windows", "perturb": "tail", "sample": "tail"}


@dataclass(frozen=True)
class PackedCompact(PackedModel[CompactShape]):
    shifts: tuple[int | None, ...]  # of each block's windows, or None if it has no attention
    fp16_buffers = ("buffer:last_h", "buffer:moves")

    def buffers(self) -> Json:
        shape = self.shape
        stream, part = shape.tokens * shape.width, shape.patch_slots * shape.columns
        return {
            # A block reads its neighbours' tokens, so the stream goes back and forth.
            "h_0": {"per_trajectory": 4 * stream},
            "h_1": {"per_trajectory": 4 * stream},
            "last_h": {"per_trajectory": 2 * stream},
            "cache": {"per_trajectory": 4 * (shape.parts + 1) * part},
            "moves": {"per_row": 2 * part},
            "sums": {"per_row": 4 * shape.parts * shape.part_planes * shape.groups},
        }

    def launches(self, settings: Settings, arch: str) -> Iterator[Launch]:
        shape = self.shape

        def launch(kind: str, args: Args, items: int, each: int | list[int] = 1) -> Launch:
            """`each` blocks for every tile of `items`. A list has a number for 1 to F frames."""
            tiles, module = settings[kind], _MODULES.get(kind, "trunk")
            size = max(tiles.tokens, shape.window) if module == "windows" else tiles.tokens
            options = {"SHAPE": shape, "TILE": size, "SLICE": tiles.slice}
            options |= {"STAGES": tiles.stages, "AHEAD": tiles.ahead, "EARLY": tiles.early}
            options["SWEEP"] = min(max(4 * 32 * tiles.warps // shape.width, 1), size // tiles.run)
            options["RUN"] = tiles.run
            if module == "windows":  # its weights wait in shared memory, so all must fit there
                options["AHEAD"] = (
                    tiles.ahead and shape.heads * shape.head_size * shape.width <= 2**14
                )
            kernel = self.kernel(f"compact.{module}.{kind}", args, tiles, OVERLAP=arch == HOPPER)
            kernel.constants.update(
                {name: options[name] for name in kernel.function.arg_names if name in options}
            )
            count = cdiv(items, size)
            grid: Json = (
                {"blocks": count * each}
                if isinstance(each, int)
                else {"blocks_by_frames": [count * n for n in each]}
            )
            name = f"last_{kind}" if args[1] == "buffer:last_h" else kind
            return Launch("step" if module == "tail" else "prepare", name, kernel, grid, args)

        h, other = "buffer:h_0", "buffer:h_1"
        stem = _tensors("stem_gains stem stem_ahead stem_bias places")
        yield launch("stem", ("context", h, *stem), shape.tokens)
        in_runs = round_up(shape.corners_x, settings["conv_block"].run) * shape.corners_y
        for index, shift in enumerate(self.shifts):
            if shift is not None:
                layers = _tensors("attention qkv_bias projection_bias", f"{index}.")
                slots = shape.windows_x * shape.windows_y * shape.window
                yield launch("window_attention", (h, other, "tensor:rotary", *layers, shift), slots)
                h, other = other, h
            other = other if index < len(self.shifts) - 1 else "buffer:last_h"
            layers = _tensors("mix up up_ahead up_bias down down_ahead down_bias", f"{index}.")
            yield launch("conv_block", (h, other, *layers), in_runs)
            h, other = other, h
        layers = _tensors("forecast forecast_ahead forecast_bias gate gate_bias")
        yield launch("forecast", (h, "buffer:cache", *layers), shape.patches, shape.parts + 1)

        frame = shape.channels * shape.side**2
        parts = [cdiv(n * frame, shape.columns) for n in range(1, shape.future + 1)]
        arrays, counts = ("x", "buffer:cache", "buffer:moves", "buffer:sums"), ("frames", "samples")
        args = (*arrays, *_tensors("noise tail"), *counts)
        yield launch("perturb", args, shape.patches, parts if shape.conserves else 1)
        args = (*arrays, *_tensors("tail gains shares"), "b", *counts)
        yield launch("sample", args, shape.patches, parts)


def _tensors(names: str, prefix: str = "") -> tuple[str, ...]:
    return tuple(f"tensor:{prefix}{name}" for name in names.split())
