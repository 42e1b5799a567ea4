"""Times every contender on every case, one at a time."""

import dataclasses
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.common import machine
from benchmarks.harness import process, timed_model
from benchmarks.harness.contenders import Contender
from benchmarks.harness.job import Job, Json
from benchmarks.harness.timed_model import TimedModel
from benchmarks.rollout import targets
from export.plan import isolated
from runtime.errors import EngineError
from training.networks.dit import Config

MOST_WINDOWS = 16  # 96 frames at F = 6
# For sizing rollouts only: the share of the matrix rate that a good contender reaches.
EXPECTED_SHARE = 0.25


@dataclass(frozen=True)
class Settings:
    device: str
    threads: int
    counts: list[int]  # of trajectories
    skip_slow: bool  # leave out the larger counts whose window would overrun `seconds`
    seconds: float
    timeout: float
    parallel: bool  # build and compile side by side
    studies: bool


@dataclass(frozen=True)
class Case:
    model: TimedModel
    trajectories: int
    windows: int

    @property
    def key(self) -> Json:
        return {"shape": self.model.name, "trajectories": self.trajectories}


class Comparison:
    def __init__(self, settings: Settings, contenders: list[Contender], folder: Path) -> None:
        self.settings, self.contenders, self.folder = settings, contenders, folder
        self.began = time.monotonic()
        self.precisions = ["fp32", "bf16"] if settings.device == "cpu" else ["fp32", "tf32", "fp16"]
        self.rates: dict[str, float] = {}  # FLOP/s, by precision
        self.unbuilt: dict[Path, str] = {}  # why a file is missing
        self.skipped: list[str] = []

    def run(
        self,
        timed_models: list[TimedModel],
        progress: Callable[[Json], object] = lambda report: None,
    ) -> Json:
        """`progress` is given the report so far, whenever that has grown."""
        settings = self.settings
        torch.set_num_threads(settings.threads)
        for precision in self.precisions:
            self.rates[precision] = machine.matrix_rate(settings.device, precision)
        cases = [case for each in timed_models for case in self.cases(each)]
        for each in timed_models:
            self.say(f"{each.name}: making the inputs and the fp32 reference")
            most = max(case.trajectories for case in cases if case.model is each)
            each.write_inputs(self.folder / each.name, most, settings.device)
        torch.cuda.empty_cache()

        rows: list[Json] = []
        studies: list[Json] = []
        report = {
            "matrix_tflops": {precision: rate / 1e12 for precision, rate in self.rates.items()},
            "rows": rows,
            "studies": studies,
            "skipped": self.skipped,
        }
        pairs = [(case, contender) for case in cases for contender in self.contenders]
        with ExitStack() as stack:

            def launch(contender: Contender, job: Job) -> process.Process:
                return stack.enter_context(
                    closing(process.launch(contender, job, settings.timeout))
                )

            early = {}
            for index, (case, contender) in enumerate(pairs):
                if settings.parallel and contender.name in targets.COMPILED:
                    self.say(f"{self.title(case, contender)}: compiling")
                    early[index] = launch(contender, self.job(case, contender))
            self.build({self.file(case, contender) for case, contender in pairs})
            for started in early.values():
                started.wait_until_ready()

            for index, (case, contender) in enumerate(pairs):
                job = self.job(case, contender)
                if failure := self.unbuilt.get(Path(job.file)):
                    found = {"failure": failure}
                else:
                    found = (early.get(index) or launch(contender, job)).finish()
                rows.append(self.row(case, contender, found))
                outcome = found.get("failure") or f"{rows[-1]['median_ms']:.4g} ms per window"
                self.say(f"{self.title(case, contender)}: {outcome}")
                targets.add_speed_ups(rows)
                progress(report)
        for case in cases if settings.studies else ():
            if study := self.study(case, cases, rows):
                studies.append(study)
                progress(report)
        return report

    def cases(self, each: TimedModel) -> list[Case]:
        settings = self.settings
        cases: list[Case] = []
        flops = each.flops or timed_model.window_flops(Config())
        for count in settings.counts:
            least = count * flops / self.rates["fp32"]
            if cases and settings.skip_slow and least > settings.seconds:
                self.skipped.append(
                    f"{each.name} with {count} trajectories: a window takes {least:.0f} s or more "
                    "in fp32. Name the count in --trajectories to run it"
                )
                continue
            expected = count * flops / (EXPECTED_SHARE * max(self.rates.values()))
            windows = min(max(int(settings.seconds / 3 / expected), 1), MOST_WINDOWS)
            cases.append(Case(each, count, windows))
        return cases

    def file(self, case: Case, contender: Contender) -> Path:
        kind, path = case.model.engine or (None, None)
        return (
            path
            if path and kind == contender.file
            else self.folder / case.model.name / contender.file
        )

    def build(self, files: set[Path]) -> None:
        def build(path: Path) -> None:
            self.say(f"{path.parent.name}: building {path.name}")
            try:
                isolated.call(
                    f"building {path.name}", self.settings.timeout, timed_model.build, str(path)
                )
            except EngineError as error:
                self.unbuilt[path] = str(error)

        with ThreadPoolExecutor(self.settings.threads if self.settings.parallel else 1) as pool:
            list(pool.map(build, sorted(path for path in files if not path.exists())))

    def job(self, case: Case, contender: Contender) -> Job:
        settings = self.settings
        return Job(
            contender=contender.name,
            folder=str(self.folder / case.model.name),
            file=str(self.file(case, contender)),
            device=settings.device,
            threads=settings.threads,
            trajectories=case.trajectories,
            windows=case.windows,
            seconds=settings.seconds,
        )

    def row(self, case: Case, contender: Contender, found: Json) -> Json:
        row: Json = case.key | {
            "contender": contender.name,
            "ours": contender.ours,
            "windows": case.windows,
        }
        row |= found
        times = row.pop("window_ms", None)
        if "failure" in found:
            return row
        median, flops, rate = (
            statistics.median(times),
            case.model.flops,
            self.rates.get(found.get("precision", "")),
        )
        per_second = 1000 / median * case.trajectories  # windows of single trajectories
        quartiles = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
        return row | {
            "rollouts": len(times),
            "median_ms": median,
            "quartiles_ms": [quartiles[0], quartiles[2]],
            "range_ms": [min(times), max(times)],
            "frames_per_s": per_second * case.model.spec.future,
            "matrix_share": per_second * flops / rate if flops and rate else None,
        }

    def study(self, case: Case, cases: list[Case], rows: list[Json]) -> Json | None:
        """Of our fastest engine. Adaptive steps are tried on each shape's largest batch."""
        best = targets.our_fastest(targets.of_case(rows, **case.key))
        if best is None:
            return None
        contender = next(c for c in self.contenders if c.name == best["contender"])
        self.say(f"{self.title(case, contender)}: measuring overhead and adaptive steps")
        most = max(other.trajectories for other in cases if other.model is case.model)
        job = dataclasses.replace(
            self.job(case, contender), study=True, adaptive=1 < case.trajectories == most
        )
        with closing(process.Worker(job, self.settings.timeout)) as worker:
            found = worker.finish()
        found.pop("memory_mb", None)
        if "failure" not in found:
            found["no_network_share"] = found["no_network_ms"] / best["median_ms"]
        return case.key | {"contender": contender.name} | found

    def title(self, case: Case, contender: Contender) -> str:
        return f"{case.model.name} x {case.trajectories}, {contender.name}"

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.began:4.0f} s] {text}", file=sys.stderr, flush=True)
