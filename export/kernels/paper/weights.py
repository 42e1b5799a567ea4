"""The model's weights, padded and laid out for the kernels, with all that is exact folded in.

Matrices are fp16 and shaped (n, width), so that any slice of n is contiguous. The rest is float32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from export.kernels.paper.shape import Shape, round_up
from export.kernels.shared.fragments import to_fragments
from runtime.errors import EngineError
from training.networks.dit import LEVEL_FEATURES, Block, DiT


@torch.no_grad()
def pack(model: DiT, shape: Shape) -> dict[str, Tensor]:
    width = shape.width
    patch_size = round_up(shape.patch_size, shape.patch_slice)
    frame_bias = (model.frame_embedding + model.embed.bias).repeat_interleave(shape.frame_tokens, 0)
    table = _table_layer(model, shape)
    tensors = {
        "frequencies": model.frequencies,
        "level_in": pad(model.level_in.weight, width, LEVEL_FEATURES),
        "level_in_bias": pad(model.level_in.bias, width),
        "level_out": pad(model.level_out.weight, width, width),
        "level_out_bias": pad(model.level_out.bias, width),
        "modulation": pad(table[:, :-1], shape.table, width),
        "modulation_bias": table[:, -1],
        "rotary": _by_slot(interleave(model.cos, model.sin, dim=1), shape.head_size, shape),
        "embed": pad(model.embed.weight.T, patch_size, width).half(),
        "embed_bias": _by_slot(frame_bias, width, shape),
        "head": pad(model.head.weight, patch_size, width).half(),
        "head_bias": pad(model.head.bias, patch_size),
    }
    for index, block in enumerate(_blocks(model)):
        layers = pack_attention(block.qkv, block.projection, shape.heads, shape.head_size, width)
        layers |= pack_mlp(block.up, block.down, shape.hidden, width)
        tensors |= {f"{index}.{name}": value for name, value in layers.items()}
    return finish(tensors)


def finish(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, value in tensors.items():
        if not value.isfinite().all():
            raise EngineError(f"the weights {name} do not fit fp16; export dit.onnx instead")
    return {name: value.cpu().contiguous().clone() for name, value in tensors.items()}


def pack_attention(
    qkv: nn.Linear, projection: nn.Linear, heads: int, size: int, width: int
) -> dict[str, Tensor]:
    q_k, v = _with_bias(qkv).unflatten(0, (3 * heads, -1)).split(2 * heads)
    q_k = interleave(*q_k.chunk(2, dim=1), dim=1)
    rows = pad(torch.cat([q_k, v]), 3 * heads, size).flatten(0, 1)
    by_head = projection.weight.T.unflatten(0, (heads, -1))
    return {
        "qkv": pad(rows[:, :-1], len(rows), width).half(),
        "qkv_bias": rows[:, -1],
        "projection": pad(by_head, heads, size, width).flatten(0, 1).half(),
    }


def pack_mlp(up: nn.Linear, down: nn.Linear, hidden: int, width: int) -> dict[str, Tensor]:
    return {
        "up": pad(up.weight, hidden, width).half(),
        "up_bias": pad(up.bias, hidden),
        "down": pad(down.weight.T / 2, hidden, width).half(),
    }


def _table_layer(model: DiT, shape: Shape) -> Tensor:
    """One layer from the condition to a row of the table, with its bias as the last column.

    A norm is (1 + scale, shift) and a gate is (gate, gate * bias), paired column by column.
    """

    def affine(factor: Tensor, offset: Tensor) -> Tensor:
        return pad(interleave(factor, offset, dim=0), 2 * shape.width, factor.shape[1])

    def norm(shift: Tensor, scale: Tensor) -> Tensor:
        return affine(torch.cat([scale[:, :-1], 1 + scale[:, -1:]], dim=1), shift)

    parts = []
    for block in _blocks(model):
        halves = _with_bias(block.modulation).unflatten(0, (2, 3, -1))
        for (shift, scale, gate), layer in zip(halves, (block.projection, block.down), strict=True):
            parts += [norm(shift, scale), affine(gate, gate * layer.bias[:, None])]
    parts += [norm(*_with_bias(model.modulation).chunk(2)), _with_bias(model.bypass)]
    return pad(torch.cat(parts), shape.table, shape.true_width + 1)


def _blocks(model: DiT) -> list[Block]:
    return [module for module in model.modules() if isinstance(module, Block)]


def _by_slot(by_token: Tensor, columns: int, shape: Shape) -> Tensor:
    context = pad(by_token[: shape.context_tokens], shape.context_slots, columns)
    future = pad(by_token[shape.context_tokens :], shape.slots - shape.context_slots, columns)
    return to_fragments(torch.cat([context, future]))


def _with_bias(layer: nn.Linear) -> Tensor:
    return torch.cat([layer.weight, layer.bias[:, None]], dim=1)


def interleave(*parts: Tensor, dim: int) -> Tensor:
    return torch.stack(parts, dim + 1).flatten(dim, dim + 1)


def pad(tensor: Tensor, *sizes: int) -> Tensor:
    """The first axes, with zeros."""
    wanted = (*sizes, *tensor.shape[len(sizes) :])
    extra = [size - have for size, have in zip(wanted, tensor.shape, strict=True)]
    return F.pad(tensor.float(), [side for count in reversed(extra) for side in (0, count)])
