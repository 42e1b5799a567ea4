"""The graphs that a user would get from the PyTorch model, for the rivals that take one."""

import copy
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn

from runtime.backends import graph
from training.checkpoint import Checkpoint
from training.networks.dit import DiT


def unflatten(tensor: Tensor, axis: int, sizes: tuple[int, ...]) -> Tensor:
    """The exporter's own form of this freezes the number of rows."""
    axis %= tensor.ndim
    return tensor.reshape(*tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :])


class Exported(nn.Module):
    """The model with the inputs and output of dit.onnx, and its weights in `dtype`."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        super().__init__()
        assert isinstance(checkpoint.model, DiT), "these rivals take ten DDIM steps"
        self.model, self.dtype = copy.deepcopy(checkpoint.model).requires_grad_(False), dtype
        for parameter in self.model.parameters():  # the rotary tables are buffers, and stay fp32
            parameter.data = parameter.data.to(dtype)
        self.model.level_in.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
        spec = checkpoint.spec
        frames = (torch.randn(1, n, *spec.frame_shape) for n in (spec.context, spec.future))
        self.example = (*frames, torch.tensor([0.5]))

    def forward(self, context: Tensor, x: Tensor, level: Tensor) -> Tensor:
        def layer_norm(h: Tensor, shape: object, eps: float) -> Tensor:
            # A traced shape is no constant, and the exporter needs one.
            return torch.layer_norm(h, [self.model.config.width], eps=eps)

        with (
            mock.patch.object(nn.functional, "layer_norm", layer_norm),
            mock.patch.object(Tensor, "unflatten", unflatten),
        ):
            return self.model(context.to(self.dtype), x.to(self.dtype), level[None]).float()


def write_onnx(checkpoint: Checkpoint, path: Path, dtype: torch.dtype = torch.half) -> None:
    module = Exported(checkpoint, dtype).eval()
    torch.onnx.export(
        module,
        module.example,
        str(path),
        input_names=list(graph.INPUTS),
        output_names=[graph.OUTPUT],
        dynamic_axes={name: {0: "rows"} for name in ("context", "x", graph.OUTPUT)},
        opset_version=20,
        dynamo=False,
    )


def write_openvino(checkpoint: Checkpoint, path: Path) -> None:
    """Two forms: OpenVINO's converter keeps SDPA as one node, and ONNX spells it out."""
    from runtime.backends.openvino import ov

    write_onnx(checkpoint, path.with_suffix(".onnx"), torch.float32)
    module = Exported(checkpoint, torch.float32).eval()
    converted = ov.convert_model(module, example_input=module.example)
    ov.save_model(converted, path, compress_to_fp16=False)
