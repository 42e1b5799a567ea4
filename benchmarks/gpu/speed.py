"""The stages that time things: the race, the tuning, and the race with the tuned tiles."""

import functools
import os
import time
from pathlib import Path

import torch

from benchmarks.gpu import engines, results
from benchmarks.gpu.results import FAILED, NOT_RUN, PASSED, UNFINISHED
from benchmarks.gpu.stage import Check, NotRun, Stage
from benchmarks.harness import process
from benchmarks.harness.comparison import Comparison, Settings
from benchmarks.harness.contenders import CONTENDERS
from benchmarks.harness.job import Json
from benchmarks.harness.timed_model import TimedModel
from benchmarks.rollout import targets
from benchmarks.rollout.table import case_name
from export.kernels import tiles
from export.kernels import tune as tuner
from export.kernels.running.trial import Trial
from export.plan import isolated

RIVAL = "compile-fp16"
TIMING_SECONDS = 2  # for each contender and case
# Kept free for each row of a race and each study: to start a process, and to time it.
ROW_SECONDS = 6
# Kept free after the tuner's search, for it to compare its two winners.
COMPARISON_SECONDS = 6
# A window's relative error, beyond which a contender is wrong and its time counts for nothing.
TOLERANCE = 1e-2
UNTIMED = ("shape", "trajectories", "contender", "ours", "windows", "error", "failure")


def race(stage: Stage) -> None:
    _device(stage)
    stage.record(
        "dit.plan", NOT_RUN, "it builds for minutes; diffusion-rollout benchmark rollout times it"
    )
    _race(stage, engines.build_missing(stage, stage.shapes), tuned=False)


def tune(stage: Stage) -> None:
    device, arch = _device(stage), engines.need_kernels(stage)

    def tune_one(shape: str, seconds: float) -> str:
        deadline = time.monotonic() + seconds - COMPARISON_SECONDS
        trial = Trial(engines.CONFIGS[shape], arch, device)
        tuned = tuner.tune(trial, stage.threads, deadline)
        if not tuned.new:
            raise isolated.TimedOut("there was no time to try any new setting")
        name = tiles.nearest_reference(trial.network.shape)
        tiles.save_entry(Path(stage.output, results.TILES), arch, name, tuned.entry)
        return f"{tuned}; saved as {name} for {arch}"

    for index, shape in enumerate(stage.shapes):
        seconds = stage.seconds_left() / (len(stage.shapes) - index)
        stage.check_all({shape: functools.partial(tune_one, shape, seconds)}, at_once=1)


def race_again(stage: Stage) -> None:
    _device(stage)
    table = Path(stage.output, results.TILES)
    if not table.exists():
        raise NotRun(f"there is no {results.TILES} in the folder; the tune stage writes it")
    stage.save("tiles", {"checksum": results.tiles_checksum(table.parent)})
    right = []

    def check(shape: str) -> str:
        found = engines.check_kernels(stage, shape, table)
        right.append(shape)
        return found

    checks: dict[str, Check] = {
        f"tuned dit.kernels, {s}": functools.partial(check, s) for s in stage.shapes
    }
    stage.check_all(checks, stage.threads)
    _race(stage, [shape for shape in stage.shapes if shape in right], tuned=True)


def _device(stage: Stage) -> str:
    engines.need_kernels(stage)
    if not stage.rehearsal and not torch.cuda.is_available():
        raise NotRun("this PyTorch cannot use the GPU; install a build for this driver's CUDA")
    return "cpu" if stage.rehearsal else "cuda"


def _race(stage: Stage, shapes: list[str], tuned: bool) -> None:
    if not shapes:  # the checks say why
        return
    ours, counts = "dit.kernels", [1, engines.TRAJECTORIES]
    if stage.rehearsal:
        ours, counts = "dit.onnx-onnxruntime", [engines.REHEARSAL_TRAJECTORIES]
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # compiling for a CPU would take minutes
    contenders = [CONTENDERS[name] for name in ([ours, RIVAL] if tuned else [ours, RIVAL, "eager"])]
    subjects = []
    for shape in shapes:
        checkpoint, path = engines.load(shape), engines.runnable(stage, shape, tuned)
        subjects.append(TimedModel(shape, checkpoint.spec, checkpoint, (contenders[0].file, path)))
        stage.save("kernels", {shape: _tile_sizes(engines.target(stage, shape, tuned))})

    # A rival that cannot compile in time is given up early enough for the others to be timed.
    timings = len(shapes) * len(counts) * (len(contenders) + (not tuned))
    left = stage.seconds_left()
    settings = Settings(
        device=_device(stage),
        threads=stage.threads,
        counts=counts,
        skip_slow=False,
        seconds=0.01 if stage.rehearsal else TIMING_SECONDS,
        timeout=round(max(left - timings * ROW_SECONDS, left / 2)),
        parallel=True,
        studies=not tuned,
    )
    stage.save("checks", {"all timings": {"status": UNFINISHED, "detail": ""}})
    # Both races use one folder, and so one cache of the rival's compiled code.
    folder = Path(stage.work, "race")
    folder.mkdir(exist_ok=True)
    contest = Comparison(settings, contenders, folder)
    if stage.rehearsal:
        contest.precisions = ["fp32"]  # some CPUs take many seconds for a large product in bf16
    report = contest.run(
        subjects, lambda so_far: stage.save("race", reportable(so_far, stage.rehearsal))
    )
    report = reportable(report, stage.rehearsal)
    entries = report["rows"] + report["studies"]
    failed = [
        f"{case_name(e)}, {e['contender']}: {e['failure']}" for e in entries if "failure" in e
    ]
    detail = "; ".join(failed) or "every contender's frames are right"
    stage.record("all timings", FAILED if failed else PASSED, detail)


def reportable(report: Json, rehearsal: bool) -> Json:
    """A race's report without the times that mean nothing: a wrong result's, or a rehearsal's."""

    def untimed(entry: Json) -> Json:
        return {key: entry[key] for key in UNTIMED if key in entry}

    rows = []
    for row in report["rows"]:
        row = {key: value for key, value in row.items() if key != "our_speed_up"}
        if "failure" in row:
            row["failure"] = row["failure"].replace(process.MORE_TIME, "raise --minutes")
        elif not row["error"] < TOLERANCE:
            row["failure"] = "its frames are not those of fp32 PyTorch"
        rows.append(untimed(row) if rehearsal or "failure" in row else row)
    targets.add_speed_ups(rows)
    if rehearsal:
        return {"rows": rows, "studies": [untimed(study) for study in report["studies"]]}
    return report | {"rows": rows}


def _tile_sizes(target: Json) -> Json:
    """As the engine that races holds them."""
    return {
        name: {"tokens": entry["constants"]["TILE"], "threads": entry["threads"]}
        for name, entry in target["kernels"].items()
        if "TILE" in entry["constants"]
    }
