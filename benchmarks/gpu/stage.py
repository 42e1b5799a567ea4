"""What a stage is told, and how it saves what it finds."""

import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu import results
from benchmarks.gpu.results import FAILED, NOT_RUN, PASSED, UNFINISHED
from benchmarks.harness.job import Json
from export.plan import isolated
from runtime.errors import RolloutError

# A stage gives up on its own children so long before its limit, to have time to say so.
SPARE_SECONDS = 2

# Returns what it found. It raises if that is wrong.
Check = Callable[[], str]

_saving = threading.Lock()


class NotRun(Exception):
    """A check or a stage cannot run here. The message says why."""


@dataclass(frozen=True)
class Stage:
    name: str
    output: str  # the user's folder
    work: str  # a folder that the stages of one run share. Its *.log files go into the stage's log
    rehearsal: bool
    arch: str | None  # the target of dit.kernels that this GPU runs, if there is one
    shapes: list[str]  # the models to race and to tune for
    threads: int
    share: float  # its own seconds, without those that earlier stages left over
    deadline: float  # when it is killed, as a `time.monotonic` value

    def seconds_left(self) -> float:
        return max(self.deadline - SPARE_SECONDS - time.monotonic(), 0)

    def call(self, what: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """In a child process, which may take the rest of the stage's time."""
        return isolated.call(what, self.seconds_left(), function, *arguments)

    def save(self, section: str, entries: Json) -> None:
        """Add to a section of this stage's results."""
        with _saving:
            found = results.load(Path(self.output))
            found["stages"][self.name].setdefault(section, {}).update(entries)
            results.save(Path(self.output), found)

    def record(self, title: str, status: str, detail: str) -> None:
        print(f"{title}: {status}. {detail}", flush=True)
        self.save("checks", {title: {"status": status, "detail": detail}})

    def check(self, title: str, check: Check) -> bool:
        """Run it, record how it ended, and return whether it passed."""
        try:
            status, detail = PASSED, check()
        except NotRun as reason:
            status, detail = NOT_RUN, str(reason)
        except isolated.TimedOut as error:
            status, detail = UNFINISHED, str(error)
        except Exception as error:  # of any library: it must not cost the other checks
            print(error.output if isinstance(error, isolated.Crashed) else traceback.format_exc())
            kind = "" if isinstance(error, RolloutError) else f"{type(error).__name__}: "
            status, detail = FAILED, " ".join(f"{kind}{error}".split())[:600]
        self.record(title, status, detail)
        return status == PASSED

    def check_all(self, checks: dict[str, Check], at_once: int) -> None:
        self.save("checks", {title: {"status": UNFINISHED, "detail": ""} for title in checks})
        with ThreadPoolExecutor(max(at_once, 1)) as pool:
            list(pool.map(self.check, checks, checks.values()))
