"""Time each Triton kernel of dit.kernels against the same work in PyTorch's fp16 libraries."""

import copy
import functools
import json
import warnings
from collections.abc import Callable
from typing import Any

from runtime import cli
from runtime.errors import EngineError

with cli.needs_extra("export"):
    import torch
    import torch.nn.functional as F
    import triton
    from torch import Tensor
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from export.kernels.engine import variants_for
    from export.kernels.running.interpret import Interpreter
    from export.kernels.running.trial import (
        REHEARSAL_ARCH,
        REHEARSAL_CONFIG,
        SAMPLES,
        Trial,
        gpu_arch,
    )
    from export.kernels.tiles import REFERENCE_CONFIGS, Settings
    from training.networks import lattice
    from training.networks.dit import LOGIT_SCALE, DiT, modulate, rotate

ROWS = (2, 16, 240)
SDPA_BACKENDS = {
    "SDPA flash": SDPBackend.FLASH_ATTENTION,
    "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
}
CHAIN = "cuBLAS chain"


class Library:
    """Each kernel's work as PyTorch operations, with the adaLN vectors known beforehand."""

    def __init__(self, trial: Trial, rows: int) -> None:
        config = self.config = trial.model.config
        self.model = DiT(config).to(trial.device)
        self.model.load_state_dict(trial.model.state_dict())
        self.cos, self.sin = self.model.cos, self.model.sin  # these stay float32
        self.block: Any = self.model.half().blocks[0]
        random = functools.partial(torch.randn, device=trial.device, dtype=torch.float16)
        self.x = trial.repeat(trial.x, rows)
        self.h, self.attended = random(2, rows, config.frames, config.frame_tokens, config.width)
        self.vector = random(config.frames, 1, config.width)
        qkv = random(3, rows, config.heads, config.tokens, config.head_size)
        q, self.k, self.v = F.normalize(qkv, dim=-1)
        # The frames that a step takes from the cache.
        self.cached = config.context if config.mask == "causal" else 0
        first = self.cached * config.frame_tokens
        self.q = q[:, :, first:].contiguous()
        self.mask = None if self.model.mask is None else self.model.mask[first:]

    def rivals(self, kind: str) -> dict[str, Callable[[], object]]:
        if kind == "attention":
            return {n: functools.partial(self.attention, b) for n, b in SDPA_BACKENDS.items()}
        return {CHAIN: getattr(self, f"{kind}_chain")}

    def attention(self, backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                self.q, self.k, self.v, self.mask, scale=LOGIT_SCALE
            )

    def embed_chain(self) -> object:
        skip = self.config.context
        h = self.model.embed(self.model.patchify(self.x.half())) + self.vector[skip:]
        return self._qkv(h, skip)

    def block_chain(self) -> object:
        return self._qkv(self._finish_block(self.cached), self.cached)

    def head_chain(self) -> Tensor:
        skip = self.config.context
        normed = modulate(self._finish_block(skip), self.vector[skip:], self.vector[skip:])
        return torch.add(0.9 * self.x, self.model.unpatchify(self.model.head(normed)), alpha=0.1)

    def _finish_block(self, skip: int) -> Tensor:
        vector = self.vector[skip:]
        h = self.h[:, skip:].addcmul(vector, self.block.projection(self.attended[:, skip:]))
        hidden = F.gelu(self.block.up(modulate(h, vector, vector)), approximate="tanh")
        return h.addcmul(vector, self.block.down(hidden))

    def _qkv(self, h: Tensor, skip: int) -> tuple[Tensor, Tensor]:
        first = skip * self.config.frame_tokens
        qkv = self.block.qkv(modulate(h, self.vector[skip:], self.vector[skip:])).flatten(1, 2)
        qkv = qkv.unflatten(-1, (3, self.config.heads, -1)).permute(2, 0, 3, 1, 4)
        return rotate(qkv[:2], self.cos[first:], self.sin[first:]), qkv[2]


class CompactLibrary:
    """The same for a compact model, in the layers of the model itself."""

    def __init__(self, trial: Trial, rows: int) -> None:
        self.model: Any = copy.deepcopy(trial.model).to(trial.device).half()
        config = self.config = self.model.config
        random = functools.partial(torch.randn, device=trial.device, dtype=torch.float16)
        self.fields = random(rows // SAMPLES, config.context * config.channels, *config.grid)
        self.h = random(rows // SAMPLES, *config.corners, config.width)
        self.noise = random(rows, *config.patches, config.noise)
        self.gate = random(rows, *config.patches, config.tail_width)
        self.central = random(rows, config.future, config.channels, *config.grid)

    def rivals(self, kind: str) -> dict[str, Callable[[], object]]:
        return {CHAIN: getattr(self, kind)}

    def stem(self) -> Tensor:
        patches = lattice.to_patches(self.fields, self.config.patch, self.config.periodic)
        return self.model.embed.to_corners(patches, self.config.periodic)

    def window_attention(self) -> Tensor:
        model, block = self.model, self.model.blocks[self.config.attention_every - 1]
        attended = block._attend(block.qkv(self.h), model.cos, model.sin, 0, self.config.periodic)
        return self.h + block.projection(attended)

    def conv_block(self) -> Tensor:
        block = self.model.blocks[0]
        hidden = block.up(block.mix.among_neighbours(self.h, self.config.periodic))
        return self.h + block.down(F.gelu(hidden, approximate="tanh"))

    def forecast(self) -> object:
        model, periodic = self.model, self.config.periodic
        hidden = F.gelu(model.tail_in.to_patches(self.h, periodic), approximate="tanh")
        return model.head.to_patches(self.h, periodic), model.tail_gate(hidden)

    def perturb(self) -> Tensor:
        return self.gate * self.model.tail_noise.among_neighbours(self.noise, self.config.periodic)

    def sample(self) -> Tensor:
        return self.central + self.model._frames(self.model.tail_out(self.gate), self.config.grid)


@torch.no_grad()
def measure(trial: Trial, variants: dict[int, Settings], rows: int) -> list[dict[str, Any]]:
    """Microseconds a launch. Off a GPU everything runs, and every time is reported as None."""
    runner = trial.runner(variants, rows)
    library = (CompactLibrary if trial.model.config.compact else Library)(trial, rows)
    if not trial.is_right(runner.predict()):
        raise EngineError(f"the kernels do not match PyTorch at {rows} rows")

    def reported(microseconds: float) -> float | None:
        return None if trial.device == "cpu" else round(microseconds, 2)

    results = []
    for kind in variants[1]:
        rivals = {
            name: reported(trial.time(work))
            for name, work in library.rivals(kind).items()
            if kind != "attention" or _is_available(work)
        }
        # The first launch, since the last attention has fewer queries than the library's.
        launches = (runner.launches(kind, ["step"]) or runner.launches(kind))[:1]
        # The library takes a causal model's context from the cache, as a later step does.
        ours = reported(trial.time_launches(runner, launches, first=False))
        results.append({"kernel": kind, "rows": rows, "triton_us": ours, "library_us": rivals})
    return results


def _is_available(sdpa: Callable[[], object]) -> bool:
    with warnings.catch_warnings(action="ignore"):
        try:
            sdpa()
        except RuntimeError:
            return False
    return True


def collect(rehearse: bool) -> dict[str, Any]:
    arch = REHEARSAL_ARCH if rehearse else gpu_arch()
    results = []
    for name, config in ({"tiny": REHEARSAL_CONFIG} if rehearse else REFERENCE_CONFIGS).items():
        trial = Trial(config, arch, "cpu" if rehearse else "cuda")
        variants = variants_for(trial.network, arch)
        trial.network.target(variants, arch, trial.compile)
        if rehearse:
            with Interpreter() as process:
                measured = process.call(measure, trial, variants, ROWS[0])
        else:
            measured = [result for rows in ROWS for result in measure(trial, variants, rows)]
        results += [{"shape": name, **result} for result in measured]
    gpu = None if rehearse else torch.cuda.get_device_name()
    return {
        "gpu": gpu,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "results": results,
    }


def as_table(report: dict[str, Any]) -> str:
    lines = [
        f"{report['gpu'] or 'A rehearsal on the CPU, which measures nothing'}; "
        f"torch {report['torch']}, Triton {report['triton']}",
        f"{'shape':18}{'rows':>5}  {'kernel':18}{'library':15}{'Triton µs':>10}"
        f"{'library µs':>11}{'ratio':>7}",
    ]
    for result in report["results"]:
        ours = result["triton_us"]
        for name, theirs in result["library_us"].items():
            times = f"{ours:10.1f}{theirs:11.1f}{theirs / ours:7.2f}" if ours else "not measured"
            lines.append(
                f"{result['shape']:18}{result['rows']:5}  {result['kernel']:18}{name:15}{times}"
            )
    return "\n".join(lines)


def main() -> None:
    parser = cli.parser("benchmarks.kernels", __doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--rehearse", action="store_true", help="run a tiny model on the CPU, and report no times"
    )
    args = parser.parse_args()
    report = collect(args.rehearse)
    print(json.dumps(report) if args.json else as_table(report))


if __name__ == "__main__":
    # By its own name, so that the interpreter's process can import `measure`.
    from benchmarks import kernels

    cli.run(kernels.main)
