"""PyTorch as a rival: eager, and compiled as well as it can be."""

import copy
import fcntl
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common import timing
from benchmarks.harness.job import SAMPLES, Job, Started
from benchmarks.rivals import compact_rival, torch_loop, window
from benchmarks.rivals.compact_rival import CompactLoop
from benchmarks.rivals.torch_loop import TorchLoop
from runtime.errors import InputError
from training.checkpoint import Checkpoint
from training.networks import dit as dit
from training.networks.compact import CompactDiT
from training.networks.dit import LOGIT_SCALE, DiT, KeysValues

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.half, "bf16": torch.bfloat16}
GPU_ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
LARGEST_CPU_CHUNK = 16  # rows; explicit attention holds all their scores at once


def explicit_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    # Scaling q, not the logits, also keeps Inductor from turning this back into SDPA.
    logits = (q * LOGIT_SCALE) @ k.mT
    return (logits if mask is None else logits.masked_fill(~mask, -math.inf)).softmax(-1) @ v


CPU_ATTENTION = {"SDPA": dit.attend, "explicit": explicit_attention}


class TunedStep(nn.Module):
    """A DDIM step with its weights in `dtype`, and its adaLN vectors worked out beforehand."""

    def __init__(self, model: DiT, dtype: torch.dtype, depth: int | None = None) -> None:
        super().__init__()
        self.dtype = dtype
        self.model: Any = copy.deepcopy(model).requires_grad_(False)
        self.model.blocks = self.model.blocks[:depth]
        self.tables = [self._modulations(level) for level in window.LEVELS]
        # The context's part is the same in all. A copy, since freezing makes a constant of it.
        self.context_table = self.tables[0][0].clone()
        for block in self.model.blocks:
            block.modulation = nn.Identity()
        for parameter in self.model.parameters():  # the rotary tables are buffers, and stay fp32
            parameter.data = parameter.data.to(dtype)

    def _modulations(self, level: float) -> tuple[Tensor, ...]:
        model, config = self.model, self.model.config
        levels = model.frequencies.new_tensor([0] * config.context + [level] * config.future)
        condition = model.condition(levels[None])
        blocks = torch.stack([block.modulation(condition) for block in model.blocks])
        future = condition[:, config.context :]
        gain = window.A + window.B * model.bypass(future)[..., None]
        return blocks.to(self.dtype), model.modulation(future).to(self.dtype), gain

    def encode(self, context: Tensor) -> list[KeysValues]:
        """Under the causal mask, as `DiT.encode`."""
        return self._run_blocks(context, 0, self.context_table)[1]

    def forward(
        self, context: Any, x: Tensor, blocks: Tensor, last: Tensor, gain: Tensor
    ) -> Tensor:
        """Under the causal mask, `context` is what `encode` made of it."""
        model = self.model
        if model.config.mask == "causal":
            h, _ = self._run_blocks(x, model.config.context, blocks, context)
        else:
            h, _ = self._run_blocks(torch.cat([context, x], dim=1), 0, blocks)
        v = model.unpatchify(model.head(dit.modulate(h, *last.chunk(2, dim=-1))))
        return (gain * x + window.B * v).contiguous()

    def _run_blocks(
        self, frames: Tensor, first: int, blocks: Tensor, cache: list[KeysValues] | None = None
    ) -> tuple[Tensor, list[KeysValues]]:
        model, config = self.model, self.model.config
        span = slice(first, first + frames.shape[1])
        tokens = slice(first * config.frame_tokens, span.stop * config.frame_tokens)
        mask = model.mask[tokens] if cache else None
        h = model.embed(model.patchify(frames.to(self.dtype))) + model.frame_embedding[span, None]
        made = []
        for index, block in enumerate(model.blocks):
            skip = config.context - first if index == len(model.blocks) - 1 else 0
            table, past = blocks[index][:, span], cache[index] if cache else None
            h, own = block(h, table, model.cos[tokens], model.sin[tokens], mask, skip, past)
            made.append(own)
        return h, made


def compiled(
    function: Callable[..., Any], setting: Callable[[], AbstractContextManager[Any]], **options: Any
) -> Callable[..., Any]:
    fast = torch.compile(function, fullgraph=True, dynamic=False, **options)

    def call(*arguments: Any) -> Any:
        with torch.no_grad(), setting():
            return fast(*arguments)

    return call


def compile_step(
    step: TunedStep, attention: Callable[[], AbstractContextManager[Any]], **options: Any
) -> torch_loop.Update:
    """Inside `attention()` the model attends in the way to be compiled."""
    forward = compiled(step, attention, **options)

    def update(context: Any, x: Tensor, index: int) -> Tensor:
        return forward(context, x, *step.tables[index])

    causal = step.model.config.mask == "causal"
    return (
        torch_loop.with_cache(compiled(step.encode, attention, **options), update)
        if causal
        else update
    )


def load(job: Job) -> Checkpoint:
    torch.set_num_threads(job.threads)
    torch.set_flush_denormal(True)
    checkpoint = Checkpoint.load(Path(job.file))
    checkpoint.model.to(job.device).requires_grad_(False)
    return checkpoint


def eager_update(model: DiT, device: str) -> torch_loop.Update:
    causal = model.config.mask == "causal"
    network = model.denoise if causal else model
    update = torch_loop.update_with(lambda past, x, level: network(past, x, level[None]), device)
    return torch_loop.with_cache(model.encode, update) if causal else update


def eager(job: Job) -> Started:
    checkpoint = load(job)
    if job.on_gpu:
        torch.set_float32_matmul_precision("high")
    model, sizes = checkpoint.model, (checkpoint.spec, job.trajectories, job.device)
    if isinstance(model, CompactDiT):
        loop: TorchLoop = CompactLoop(*sizes, model)
    else:
        loop = TorchLoop(*sizes, eager_update(model, job.device))
    return Started(loop, "tf32" if job.on_gpu else "fp32", "the model as it is trained")


def compiled_cpu(job: Job, precision: str) -> Started:
    checkpoint = load(job)
    model, config = checkpoint.model, checkpoint.model.config
    if isinstance(model, CompactDiT):
        raise InputError("the compiled CPU rivals run the paper's model only")

    def build(attention: str, depth: int | None = None) -> torch_loop.Update:
        torch.compiler.reset()

        @contextmanager
        def setting() -> Iterator[None]:
            # Dynamo reads `freezing` too, so it cannot be one of the compiler's own options.
            with (
                mock.patch.object(dit, "attend", CPU_ATTENTION[attention]),
                torch._inductor.config.patch(freezing=True),
            ):
                yield

        return compile_step(TunedStep(model, DTYPES[precision], depth), setting)

    def row_seconds(choice: tuple[str, int]) -> float:
        """On one block, which compiles in a fraction of the time."""
        attention, rows = choice
        context, x = (
            torch.randn(rows, frames, *checkpoint.spec.frame_shape)
            for frames in (config.context, config.future)
        )
        return timing.typical(functools.partial(build(attention, depth=1), context, x, 0)) / rows

    most = window.largest_divisor(job.trajectories, LARGEST_CPU_CHUNK // SAMPLES)
    chunks = {SAMPLES, SAMPLES * most}  # a trajectory's samples stay together
    attention, rows = min(itertools.product(CPU_ATTENTION, sorted(chunks)), key=row_seconds)
    loop = TorchLoop(checkpoint.spec, job.trajectories, "cpu", build(attention), rows)
    return Started(loop, precision, f"frozen, {attention} attention, {rows} rows a call")


def compiled_gpu(job: Job) -> Started:
    from torch._inductor.runtime.benchmarking import benchmarker

    checkpoint = load(job)
    # Processes that compile side by side would spoil one another's autotuning.
    turn = functools.partial(_locked, Path(job.folder).parent / "gpu.lock")
    benchmarker.benchmark_gpu = turn()(benchmarker.benchmark_gpu)  # type: ignore[method-assign]
    options: dict[str, Any] = {"mode": "max-autotune-no-cudagraphs"}  # the loop does the capture
    model, sizes = checkpoint.model, (checkpoint.spec, job.trajectories, job.device)
    if isinstance(model, CompactDiT):
        optimise = functools.partial(compiled, setting=compact_rival.fusable, **options)
        half = compact_rival.in_precision(model, torch.half)
        loop: TorchLoop = CompactLoop(*sizes, half, optimise)
        attention = "SDPA"
    else:
        # A second race in this folder takes the same attention, and so finds its code in the cache.
        chosen = Path(job.folder, f"attention-{job.device}-{job.rows}.txt")
        if not chosen.exists():
            with turn():
                seconds = functools.partial(_sdpa_seconds, model, job.rows)
                # In a rehearsal there is no choice.
                chosen.write_text(min(GPU_ATTENTION, key=seconds) if job.on_gpu else "flash")
        attention = chosen.read_text()
        step = TunedStep(model, torch.half)
        update = compile_step(step, lambda: sdpa_kernel(GPU_ATTENTION[attention]), **options)
        conclude = torch.compile(torch_loop.conclude, fullgraph=True, dynamic=False, **options)
        loop = TorchLoop(*sizes, update, conclude=conclude)
    loop.context.normal_()  # kernels are tuned on these values, and zeros run faster than data
    loop.window(draw=True)
    if job.on_gpu:
        with turn():
            loop.capture()
    return Started(loop, "fp16", f"max-autotune, {attention} attention, one CUDA graph a window")


def _sdpa_seconds(model: DiT, rows: int, backend: str) -> float:
    """Inductor calls SDPA as it is, so the fastest alone is the fastest in the model."""
    config = model.config
    shape = (rows, config.tokens, 3, config.heads, config.head_size)  # as the model lays them out
    qkv = F.normalize(torch.randn(shape, device=model.cos.device), dim=-1).half()
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    q, k = q.contiguous(), k.contiguous()

    def attend() -> None:
        with sdpa_kernel(GPU_ATTENTION[backend]):
            for _ in range(config.depth):
                dit.attend(q, k, v, model.mask)

    try:
        with warnings.catch_warnings(action="ignore"):
            attend()
    except RuntimeError:  # not for this GPU, mask or head size
        return math.inf
    graph = torch_loop.capture(attend)

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return timing.typical(replay, seconds=0.1)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        yield
