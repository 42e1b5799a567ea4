"""Which plans to build on this machine, and which one to keep."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from export.plan import isolated
from export.plan.builder import TUNED_ROWS, fewest_rows, row_limit, write_plan
from export.plan.trial import check_graph, try_plan
from runtime import _core
from runtime.backends import tensorrt
from runtime.backends.tensorrt import FULL, INSTALL, RTX, RTX_ARCHS, installed, other_engine
from runtime.errors import DeviceError, EngineError, InputError
from training.checkpoint import Checkpoint

# A build or a trial is taken to hang after so many seconds. The plain plan goes first, and the
# others get `PATIENCE` times what it took, within these bounds.
PLAIN_SECONDS = 900
PATIENCE, LEAST_SECONDS, MOST_SECONDS = 4, 120, 600
TRAJECTORIES = 128  # that a plan has room for, unless its tensors would be too large


@dataclass(frozen=True)
class Candidate:
    """One way to make a plan of a model."""

    cached: bool = False  # whether a causal model's context has a pass and a profile of its own
    plugin_arch: str | None = None  # of our attention's PTX, or None for TensorRT's own attention

    @property
    def name(self) -> str:
        return self.plugin_arch or ("cached" if self.cached else "plain")

    @property
    def title(self) -> str:
        if self.plugin_arch:
            return f"the Triton attention plugin ({self.plugin_arch} PTX)"
        return "TensorRT's own attention and a cached context" if self.cached else "the plain plan"


# Standard operators, one profile and no empty tensor: it asks the least of TensorRT.
PLAIN = Candidate()


@dataclass(frozen=True)
class Plan:
    path: Path
    max_rows: int


@dataclass(frozen=True)
class Passed:
    """A plan that matched the model on the GPU."""

    plan: Plan
    parity: str
    rows: int
    seconds: float  # for a window of `rows` rows


@dataclass(frozen=True)
class Job:
    """What all the candidates share."""

    checkpoint: Checkpoint
    source: Path  # the checkpoint's file, in a folder for the plans too
    library: str
    arch: str | None
    max_rows: int

    def candidates(self) -> list[Candidate]:
        """Each asks more of TensorRT than those before it. TensorRT-RTX has no plugins."""
        config = self.checkpoint.model.config
        causal = config.mask == "causal"
        plugins = plugin_archs(self.arch) if self.library == FULL and not config.compact else ()
        own = [PLAIN, Candidate(cached=True)] if causal else [PLAIN]
        return own + [Candidate(causal, arch) for arch in plugins]

    @property
    def fewest_rows(self) -> int:
        return fewest_rows(self.checkpoint.model.config)

    def rows(self, plugin: bool) -> int:
        return min(self.max_rows, row_limit(self.checkpoint.model.config, plugin))

    def build(self, candidate: Candidate, seconds: float) -> Plan:
        rows = self.rows(plugin=candidate.plugin_arch is not None)
        if rows < self.fewest_rows:
            raise EngineError(
                f"at {self.fewest_rows} rows this model has a tensor of 2^31 elements, which is "
                f"too many for TensorRT; {other_engine(self.arch)}"
            )
        path = self.source.with_name(f"{candidate.name}.plan")
        arguments = (str(self.source), str(path), self.library, self.arch)
        form = (candidate.plugin_arch, candidate.cached, rows)
        isolated.call("TensorRT's builder", seconds, write_plan, *arguments, *form)
        return Plan(path, rows)

    def build_and_try(self, candidate: Candidate, seconds: float) -> Passed:
        """The build has `seconds`, and so has the trial."""
        plan = self.build(candidate, seconds)
        limits = (TUNED_ROWS, self.rows(plugin=True), self.rows(plugin=False))
        rows = min(
            limit for limit in limits if limit >= self.fewest_rows
        )  # the same for every plan
        trajectories = rows // self.fewest_rows
        arguments = (str(self.source), str(plan.path), candidate.cached, trajectories)
        parity, window = isolated.call("the plan's trial", seconds, try_plan, *arguments)
        return Passed(plan, parity, self.fewest_rows * trajectories, window)


def build(
    checkpoint: Checkpoint, arch: str | None, max_rows: int | None = None
) -> tuple[bytes, str]:
    """Return a plan for 1 to `max_rows` rows, and a note of what it holds and what was checked."""
    fewest = fewest_rows(checkpoint.model.config)
    max_rows = TRAJECTORIES * fewest if max_rows is None else max_rows
    if max_rows < fewest:
        raise InputError(f"a plan needs room for {fewest} rows or more, not {max_rows}")
    gpu = gpu_arch()
    library, arch = choose_library(arch, gpu)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(checkpoint, Path(folder, "model.safetensors"), library, arch, max_rows)
        checkpoint.save(job.source)
        plan, note = _compete(job, gpu) if library == FULL else _build_rtx(job, gpu)
        if plan.max_rows < max_rows:
            note += f" It takes {plan.max_rows} rows at most, to keep tensors under 2^31 elements."
        return plan.path.read_bytes(), note


def gpu_arch() -> str | None:
    """That of cuda:0, where TensorRT builds."""
    try:
        return tensorrt.arch_of(_core.open_gpu(0))
    except DeviceError:
        return None


def plugin_archs(gpu: str | None) -> tuple[str, ...]:
    """The PTX targets to try, until one works.

    A driver compiles sm_80 PTX for any later GPU. Hopper's own instructions exist on no other.
    """
    if gpu is None or not tensorrt.is_at_least(gpu, tensorrt.OLDEST_FOR_KERNELS):
        return ()
    return ("sm_90", "sm_80") if gpu == "sm_90" else ("sm_80",)


def choose_library(arch: str | None, gpu: str | None) -> tuple[str, str | None]:
    """The library that builds here, and the target to give it. `arch` is the one asked for."""
    library = next((name for name in (FULL, RTX) if installed(name)), None)
    target = arch if library == RTX else arch or gpu  # TensorRT-RTX builds for other GPUs too
    if target:
        tensorrt.check_arch(library or FULL, target)
    or_rtx = ""
    if target in (None, *RTX_ARCHS):
        or_rtx = f" TensorRT-RTX can take its place, and builds with no GPU: {INSTALL[RTX]}"
    if library is None:
        raise EngineError(f"dit.plan needs TensorRT: {INSTALL[FULL]}.{or_rtx}")
    if library == FULL and gpu is None:
        raise DeviceError(
            "TensorRT builds on the GPU that will run the plan, and there is none here. Build on "
            f"that machine, or {other_engine(arch)}.{or_rtx}"
        )
    if library == FULL and target != gpu:
        raise EngineError(
            f"TensorRT builds only for the GPU at hand, and cuda:0 is {gpu}, not {arch}. "
            "Leave out --arch, or choose another GPU with CUDA_VISIBLE_DEVICES"
        )
    return library, gpu if library == FULL else arch


def _compete(job: Job, gpu: str | None) -> tuple[Plan, str]:
    """Keep the fastest plan that passes."""
    tensorrt.check_driver(job.library)
    passed: dict[Candidate, Passed] = {}
    failures: list[str] = []
    seconds: float = PLAIN_SECONDS
    candidates = job.candidates()
    for candidate in candidates:
        if candidate.plugin_arch and any(other.plugin_arch for other in passed):
            break
        began = time.monotonic()
        try:
            passed[candidate] = job.build_and_try(candidate, seconds)
        except EngineError as error:
            failures.append(f"With {candidate.title}: {str(error).rstrip('.')}.")
            # The rest share what this one asked of TensorRT, and would keep the user waiting too.
            if isinstance(error, isolated.TimedOut) and candidate not in (PLAIN, candidates[-1]):
                failures.append("The remaining kinds of plan were not tried.")
                break
        if candidate == PLAIN:
            took = time.monotonic() - began if passed else MOST_SECONDS
            seconds = min(max(PATIENCE * took, LEAST_SECONDS), MOST_SECONDS)
    if not passed:
        raise EngineError(" ".join([f"no plan worked; {other_engine(gpu)}.", *failures]))

    (kept, best), *slower = sorted(passed.items(), key=lambda item: item[1].seconds)
    others = [f"{1e3 * result.seconds:.2f} ms with {other.title}" for other, result in slower]
    reason = f"against {' and '.join(others)}" if others else "the only one that passed"
    note = (
        f"Kept {kept.title}: {1e3 * best.seconds:.2f} ms for a window of {best.rows} rows, "
        f"{reason}. On this GPU ({gpu}) it has a {best.parity}."
    )
    return best.plan, " ".join([note, *failures])


def _build_rtx(job: Job, gpu: str | None) -> tuple[Plan, str]:
    archs = (job.arch,) if job.arch else RTX_ARCHS
    built = f"Built for {', '.join(archs)} with TensorRT-RTX."
    if gpu in archs:
        plan, note = _compete(job, gpu)
        return plan, f"{built} {note}"
    # With no GPU to try them on, the others cannot be shown to work.
    plan = job.build(PLAIN, PLAIN_SECONDS)
    why = f"this GPU is {gpu}" if gpu else "there is no GPU here"
    note = (
        f"{built} It is the plain plan, and has not been run, since {why}; "
        f"its ONNX graph, run on the CPU, has a {check_graph(job.checkpoint.model)}."
    )
    if gpu and not job.arch:
        note += f" For this GPU, {other_engine(gpu)}."
    return plan, note
