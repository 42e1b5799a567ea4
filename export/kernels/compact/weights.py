"""A compact model's weights, padded and laid out for the kernels.

Matrices are fp16 and shaped as `dense.py` says. The rest is float32.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from export.kernels.compact.shape import CompactShape
from export.kernels.compact.stream import to_stream_order
from export.kernels.paper.shape import MAX_TILE
from export.kernels.paper.weights import finish, interleave, pack_attention, pack_mlp, pad
from export.kernels.shared.fragments import to_fragments, to_right_operand
from training.networks.compact import CompactBlock, CompactDiT, Convolution


@torch.no_grad()
def pack(model: CompactDiT, shape: CompactShape) -> dict[str, Tensor]:
    tensors = _pack_stem(model, shape) | _pack_forecast(model, shape) | _pack_tail(model, shape)
    blocks = [module for module in model.modules() if isinstance(module, CompactBlock)]
    for index, block in enumerate(blocks):
        layers = _pack_block(block, shape)
        if block.shift is not None:
            layers |= _pack_attention(block, shape)
        tensors |= {f"{index}.{name}": value for name, value in layers.items()}
    if any(block.shift is not None for block in blocks):
        rotary = pad(interleave(model.cos, model.sin, dim=1), shape.window, shape.head_size)
        tensors["rotary"] = to_fragments(rotary.repeat(MAX_TILE // shape.window, 1))
    return finish(tensors)


def _pack_stem(model: CompactDiT, shape: CompactShape) -> dict[str, Tensor]:
    fields, side = shape.context * shape.given, shape.side
    # From (width, field, x, y, corner x, corner y) to (field, corner x, corner y, x, y, width).
    weight = model.embed.weight.unflatten(1, (fields, shape.patch, -1)).permute(1, 4, 5, 2, 3, 0)
    weight = pad(weight, fields, 2, 2, side, side, shape.width).flatten(0, 4)
    weight = to_stream_order(pad(weight, shape.features, shape.width)).half()
    gains = F.pad(model.difference_gain.repeat(shape.context - 1), (0, shape.given), value=1)
    places = torch.cat([model.places(0), model.places(1)])
    return {
        "stem_gains": pad(gains.repeat_interleave(4 * side**2), shape.features),
        "stem": weight,
        "stem_ahead": to_right_operand(weight[: shape.features_ahead]),
        "stem_bias": to_stream_order(pad(_bias(model.embed), shape.width)),
        "places": pad(places, len(places), shape.width),
    }


def _pack_block(block: CompactBlock, shape: CompactShape) -> dict[str, Tensor]:
    mlp = pack_mlp(block.up, block.down, shape.hidden, shape.width)
    mlp["down"] = to_stream_order(mlp["down"])
    return mlp | {
        "mix": pad(block.mix.weight.flatten(1).T, 9, shape.width),
        "up_ahead": to_right_operand(mlp["up"][: shape.hidden_ahead].T),
        "down_ahead": to_right_operand(mlp["down"][: shape.hidden_ahead]),
        "down_bias": to_stream_order(pad(block.down.bias, shape.width)),
    }


def _pack_attention(block: CompactBlock, shape: CompactShape) -> dict[str, Tensor]:
    layers = pack_attention(block.qkv, block.projection, shape.heads, shape.head_size, shape.width)
    return {
        "attention": torch.cat([layers["qkv"], to_stream_order(layers["projection"])]),
        "qkv_bias": layers["qkv_bias"],
        "projection_bias": to_stream_order(pad(block.projection.bias, shape.width)),
    }


def _pack_forecast(model: CompactDiT, shape: CompactShape) -> dict[str, Tensor]:
    """The head's parts and then the tail's first layer, each (2, 2, width, column)."""
    width, columns = shape.width, shape.columns
    layers = (_by_part(model.head.weight, shape), pad(model.tail_in.weight, columns))
    weight = torch.cat(layers).unflatten(0, (-1, columns)).permute(0, 3, 4, 2, 1)
    weight = pad(weight, shape.parts + 1, 2, 2, width, columns).flatten(1, 3).half()
    return {
        "forecast": weight,
        "forecast_ahead": torch.cat([to_right_operand(part) for part in weight]),
        "forecast_bias": torch.cat(
            [_by_part(_bias(model.head), shape), pad(_bias(model.tail_in), columns)]
        ),
        "gate": pad(model.tail_gate.weight.T / 2, columns, columns).half(),
        "gate_bias": pad(model.tail_gate.bias, columns),
    }


def _pack_tail(model: CompactDiT, shape: CompactShape) -> dict[str, Tensor]:
    columns, outputs = shape.columns, shape.parts * shape.columns
    shares = model.conserved.repeat(shape.future) / math.prod(model.config.grid)
    return {
        "noise": pad(model.tail_noise.weight.flatten(1).T, shape.noise_features, columns).half(),
        "tail": pad(_by_part(model.tail_out.weight, shape), outputs, columns).half(),
        "gains": pad(model.output_gain.flatten().repeat_interleave(shape.side**2), outputs),
        "shares": pad(shares.repeat_interleave(shape.side**2), outputs),
    }


def _by_part(outputs: Tensor, shape: CompactShape) -> Tensor:
    """Pad the first axis, which is (plane, patch, patch), to whole parts of padded patches."""
    planes = outputs.unflatten(0, (-1, shape.patch, shape.patch))
    planes = pad(planes, len(planes), shape.side, shape.side)
    return pad(planes.flatten(0, 2), shape.parts * shape.columns)


def _bias(layer: Convolution) -> Tensor:
    assert layer.bias is not None
    return layer.bias
