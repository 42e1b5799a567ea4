"""Runs the stages one after another, each in its own process and within its own time."""

import dataclasses
import datetime
import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from benchmarks.gpu import report, results, session
from benchmarks.gpu.results import FAILED, NOT_RUN, PASSED, UNFINISHED
from benchmarks.gpu.stage import Stage
from benchmarks.gpu.stage_order import STAGES
from benchmarks.harness.job import Json
from export.plan import isolated
from runtime import cli

COMMAND = [sys.executable, "-P", "-u", "-m", "benchmarks.gpu.stage_order"]
SECOND_CTRL_C_SECONDS = 2
LOG_BYTES = 20_000  # from each end of a child's own log


@dataclass(frozen=True)
class Run:
    output: Path
    work: Path
    machine: Json
    rehearsal: bool
    arch: str | None
    shapes: list[str]

    def stages(self, shares: dict[str, float], began: float) -> list[str]:
        """Each gets its share of the time, and what those before it left. Return how they ended."""
        deadline, statuses = began, []
        for name, share in shares.items():
            deadline += share
            stage = Stage(
                name=name,
                output=str(self.output),
                work=str(self.work),
                rehearsal=self.rehearsal,
                arch=self.arch,
                shapes=self.shapes,
                threads=self.machine["threads"],
                share=share,
                deadline=deadline,
            )
            try:
                statuses.append(self.stage(stage))
            except cli.Terminated:
                raise
            except KeyboardInterrupt:
                statuses.append(UNFINISHED)
                _say(f"{name} was interrupted. Press Ctrl-C again now to end the whole run.")
                time.sleep(SECOND_CTRL_C_SECONDS)
        return statuses

    def stage(self, stage: Stage) -> str:
        began, path = time.monotonic(), self.output / STAGES[stage.name].log
        limit = max(stage.deadline - began, 0)
        date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        # This stands if we are killed ourselves.
        record = {"status": UNFINISHED, "detail": "", "seconds": 0, "limit": round(limit, 1)}
        self.save(stage.name, record | {"date": date, "machine": self.machine})
        _say(f"{stage.name}: up to {limit:.0f} s, with its log in {path}")

        command = [*COMMAND, json.dumps(dataclasses.asdict(stage))]
        environment = isolated.environment() | {
            "OMP_NUM_THREADS": str(max(stage.threads // 4, 1)),  # several checks run at once
            "TMPDIR": stage.work,  # so that a killed stage leaves nothing behind
        }
        status, detail = UNFINISHED, "interrupted"
        with path.open("a", encoding="utf-8") as log:
            where = "a rehearsal on the CPU" if self.rehearsal else f"on the {self.machine['gpu']}"
            print(f"\n==== {stage.name}, {where}, {date}", file=log, flush=True)
            try:
                code = session.run(command, environment, log, limit)
                status, detail = self.outcome(stage.name, code, path)
            finally:
                self.gather_logs(log)
                results.remove_partial_files(self.output)
                record = results.load(self.output)["stages"][stage.name]
                seconds = round(time.monotonic() - began, 1)
                self.save(
                    stage.name, record | {"status": status, "detail": detail, "seconds": seconds}
                )
        _say(f"{stage.name}: {status} after {seconds:.0f} s. {detail}")
        return status

    def outcome(self, name: str, code: int | None, log: Path) -> tuple[str, str]:
        checks = results.load(self.output)["stages"][name].get("checks", {})
        statuses = [check["status"] for check in checks.values()]
        if code:
            return FAILED, f"crashed ({isolated.ending(code, log.read_text(errors='replace'))})"
        if FAILED in statuses:
            return FAILED, f"{statuses.count(FAILED)} of {len(statuses)} checks failed"
        if code is None or UNFINISHED in statuses:
            return UNFINISHED, f"out of time; give it longer with --stages {name}"
        if PASSED not in statuses:
            return NOT_RUN, "; ".join(dict.fromkeys(check["detail"] for check in checks.values()))
        return PASSED, f"{statuses.count(NOT_RUN)} not run" if NOT_RUN in statuses else ""

    def gather_logs(self, log: IO[str]) -> None:
        for path in sorted([*self.work.glob("*.log"), *self.work.glob("race/*/*.log")]):
            text = path.read_text(errors="replace")
            if len(text) > 2 * LOG_BYTES:
                text = f"{text[:LOG_BYTES]}\n[...]\n{text[-LOG_BYTES:]}"
            if text:
                print(f"---- {path.relative_to(self.work)}\n{text}", file=log)
            path.unlink()

    def save(self, name: str, record: Json) -> None:
        found = results.load(self.output)
        found["stages"][name] = record
        results.save(self.output, found)
        text = report.render(found, STAGES, results.tiles_checksum(self.output))
        results.write(self.output / results.REPORT, text)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
