"""A model under test: its inputs, its fp32 reference, and the files that contenders run."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common import no_network
from benchmarks.harness import job
from benchmarks.harness.contenders import PLAIN_ONNX, PLAIN_OPENVINO
from benchmarks.rivals import plain_graphs, torch_loop, window
from benchmarks.rivals.torch_rivals import eager_update
from export import engines
from export.random_models import random_context
from runtime import Spec
from training.checkpoint import Checkpoint
from training.losses.diffusion import to_frames
from training.networks.compact import CompactDiT, window_shift
from training.networks.dit import Config, visible_tokens


@dataclass(frozen=True)
class TimedModel:
    name: str
    spec: Spec
    checkpoint: Checkpoint | None  # None for an engine that does not hold its own
    engine: tuple[str, Path] | None = None  # a user's: the name of its kind, and its file

    @property
    def flops(self) -> int | None:
        return window_flops(self.checkpoint.model.config) if self.checkpoint else None

    def write_inputs(self, folder: Path, trajectories: int, device: str) -> None:
        folder.mkdir(exist_ok=True)
        (folder / job.SPEC).write_text(self.spec.to_json())
        contexts = random_context(self.spec, trajectories)
        noise = no_network.core_noise(folder, self.spec, trajectories=1, windows=1)[0]
        np.save(folder / job.CONTEXTS, contexts)
        np.save(folder / job.NOISE, noise)
        if self.checkpoint:
            self.checkpoint.save(folder / job.CHECKPOINT)
            np.save(
                folder / job.REFERENCE, reference(self.checkpoint, contexts[0], noise[0], device)
            )


def window_flops(config: Config) -> int:
    """Of one trajectory's window: two for each multiply-add in the model's matrix products.

    The last block has no context queries, a mask's hidden scores are left out, and so are the
    adaLN layers, which are a table. A causal model's context counts once.
    """
    if config.compact:
        return _compact_flops(config)
    width, seen = config.width, visible_tokens(config)
    future = config.future * config.frame_tokens

    def block(queries: int) -> int:
        dense = 3 * config.tokens + (1 + 2 * config.mlp_ratio) * queries
        return dense * width**2 + 2 * width * int(seen[-queries:].sum())

    if config.mask == "causal":
        context, layers = config.tokens - future, (4 + 2 * config.mlp_ratio) * width**2
        once = (config.depth - 1) * (context * layers + 2 * width * context**2)
        once += context * width * (3 * width + config.patch_size)
        row = config.depth * (future * layers + 2 * width * int(seen[context:].sum()))
        row += 2 * future * config.patch_size * width
        return 2 * (once + row * job.SAMPLES * job.DDIM_STEPS)
    ends = (config.tokens + future) * config.patch_size * width
    row = (config.depth - 1) * block(config.tokens) + block(future) + ends
    return 2 * row * job.SAMPLES * job.DDIM_STEPS


def _compact_flops(config: Config) -> int:
    width, tail, outputs = config.width, config.tail_width, config.future * config.patch_size
    attentions = sum(window_shift(config, block) is not None for block in range(config.depth))
    token = 4 * config.context * config.patch_size + config.depth * 2 * config.mlp_ratio * width
    token += attentions * (4 * width + 2 * config.attention_window**2)
    patch = 4 * width * (outputs + tail) + tail**2
    patch += job.SAMPLES * tail * (9 * config.noise + outputs)
    return 2 * (config.tokens * token * width + config.frame_tokens * patch)


@torch.no_grad()
def reference(
    checkpoint: Checkpoint, context: np.ndarray, noise: np.ndarray, device: str
) -> np.ndarray:
    """The accepted frames of one window, in fp32."""
    mean, std = window.normalisation(checkpoint.spec)
    past, x = (torch.tensor(a[None], device=device) for a in ((context - mean) / std, noise))
    # On a GPU the fused attention kernels multiply fp32 in TF32 parts.
    with nullcontext() if device == "cpu" else sdpa_kernel(SDPBackend.MATH):
        model = checkpoint.model.to(device)
        if isinstance(model, CompactDiT):
            x = model.encode(past).central
        else:
            x = torch_loop.ddim(eager_update(model, device), past, x)
    checkpoint.model.cpu()
    return to_frames(past, x, checkpoint.spec.change_scale)[0].cpu().numpy() * std + mean


def build(file: str) -> None:
    """Make a contender's file from the checkpoint beside it."""
    path = Path(file)
    checkpoint = Checkpoint.load(path.with_name(job.CHECKPOINT))
    if path.name == PLAIN_ONNX:
        plain_graphs.write_onnx(checkpoint, path)
    elif path.name == PLAIN_OPENVINO:
        plain_graphs.write_openvino(checkpoint, path)
    elif path.suffix == ".kernels":
        from export.kernels.running.trial import gpu_arch  # Triton, which is for Linux alone

        engines.write(checkpoint, path, gpu_arch())
    else:
        engines.write(checkpoint, path)
