"""The models that the stages use, and their engines.

No compiled kernel can run in a rehearsal. There dit.kernels is built and checked in Triton's
interpreter, and dit.onnx stands in for it in every rollout.
"""

import dataclasses
import functools
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.gpu.results import FAILED, UNFINISHED
from benchmarks.gpu.stage import NotRun, Stage
from benchmarks.harness.job import Json
from export import kernels, models, onnx_engine, parity
from export.kernels import tiles
from export.kernels.running import interpret
from export.kernels.running.trial import REHEARSAL_CONFIG
from export.plan import isolated
from export.random_models import random_checkpoint, random_context
from runtime import Engine, Spec, _core, bundled, files
from runtime.errors import EngineError
from training.checkpoint import Checkpoint
from training.networks.dit import Config

# Few launches, so that the slowest checks can afford them. The ragged have no whole tile.
SHALLOW = {
    "shallow": Config(depth=2),
    "ragged-causal": Config(grid=(45, 94), channels=3, depth=3, mask="causal"),
    "ragged-compact": dataclasses.replace(
        tiles.REFERENCE_CONFIGS["compact"],
        grid=(45, 94),
        channels=3,
        periodic=(True, False),
        conserved=(1,),
        depth=2,
        attention_every=1,
    ),
}
REHEARSAL_MODEL = "tiny"
CONFIGS = tiles.REFERENCE_CONFIGS | SHALLOW | {REHEARSAL_MODEL: REHEARSAL_CONFIG}
TRAJECTORIES, REHEARSAL_TRAJECTORIES = 120, 2  # a full batch
ROLLOUT_TOLERANCE = 5e-3  # relative L2, against fp32


def model_names(stage: Stage) -> list[str]:
    return stage.shapes if stage.rehearsal else [bundled.DEFAULT, *stage.shapes, *SHALLOW]


def load(model: str) -> Checkpoint:
    if model in CONFIGS:
        return random_checkpoint(**dataclasses.asdict(CONFIGS[model]))
    return models.load(model)


def full_batch(stage: Stage) -> int:
    return REHEARSAL_TRAJECTORIES if stage.rehearsal else TRAJECTORIES


def short_rollout(spec: Spec) -> dict[str, Any]:
    """Two windows, so that the second starts from the first one's frames."""
    return {"frames": 4, "step": 2, "ddim_steps": spec.ddim_steps if spec.ddim_steps_fixed else 2}


def need_kernels(stage: Stage) -> str:
    if stage.arch is None:
        raise NotRun("dit.kernels needs a GPU of sm_80 or later")
    return stage.arch


def kernels_path(stage: Stage, model: str, tuned: bool = False) -> Path:
    return Path(stage.work, "tuned" if tuned else "engines", f"{model}.kernels")


def runnable(stage: Stage, model: str, tuned: bool = False) -> Path:
    """The engine to roll out."""
    path = kernels_path(stage, model, tuned)
    return path.with_suffix(".onnx") if stage.rehearsal else path


def build_missing(stage: Stage, names: list[str]) -> list[str]:
    """Build, side by side, what no earlier stage has. Return the models that have an engine."""
    arch = need_kernels(stage)

    def has_engine(model: str) -> bool:
        path = kernels_path(stage, model)
        try:
            if not path.exists():
                stage.call("the build", build, model, str(path), arch, None)
        except EngineError as error:
            status = UNFINISHED if isinstance(error, isolated.TimedOut) else FAILED
            stage.record(f"building {model}", status, str(error))
        return path.exists()

    with ThreadPoolExecutor(stage.threads) as pool:
        return list(itertools.compress(names, pool.map(has_engine, names)))


def open_engine(path: Path) -> Engine:
    return Engine(path, backend="onnxruntime" if path.suffix == ".onnx" else None, threads=1)


def target(stage: Stage, model: str, tuned: bool = False) -> Json:
    """The kernels and the launches that the model's dit.kernels holds for this GPU."""
    file = _core.EngineFile(bytes(kernels_path(stage, model, tuned)))
    return json.loads(file.metadata)["program"]["targets"][stage.arch]


def check_kernels(stage: Stage, model: str, table: Path | None = None) -> str:
    """Build the engine, with the tile settings in `table` if given, and compare it."""
    path = kernels_path(stage, model, tuned=table is not None)
    arguments = (model, str(path), need_kernels(stage), table and str(table))
    return stage.call(
        "the check", build_and_compare, *arguments, stage.rehearsal, full_batch(stage)
    )


# These run in child processes.


def build(model: str, file: str, arch: str, table: str | None) -> None:
    """Write dit.kernels, and beside it dit.onnx. A wrong engine is kept, for the sanitizer."""
    checkpoint, path = load(model), Path(file)
    if table:
        tiles.TABLE = Path(table)
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".onnx").write_bytes(onnx_engine.build(checkpoint))
    with files.replacing(path) as partial:
        partial.write_bytes(kernels.build(checkpoint, [arch]))


def build_and_compare(
    model: str, file: str, arch: str, table: str | None, rehearsal: bool, trajectories: int
) -> str:
    """One network call takes the kernels for few rows, and the rollout those for many."""
    build(model, file, arch, table)
    checkpoint, path = load(model), Path(file)
    cpu = open_engine(path.with_suffix(".onnx"))
    engine = cpu if rehearsal else open_engine(path)
    denoise = functools.partial(interpret.denoise, path, arch) if rehearsal else engine.denoise
    match = parity.check(checkpoint.model, denoise, half=True)

    start, settings = random_context(engine.spec, trajectories), short_rollout(engine.spec)
    ends = [0, trajectories - 1]
    error = parity.relative_error(
        engine.rollout(start, **settings).frames[ends],
        cpu.rollout(start[ends], ids=ends, **settings).frames,
    )
    found = f"{match}; {error:.1e} against the CPU in a rollout of {trajectories} trajectories"
    if not error < ROLLOUT_TOLERANCE:
        raise EngineError(f"{found}, where at most {ROLLOUT_TOLERANCE:.0e} is allowed")
    return f"in Triton's interpreter, {match}" if rehearsal else found
