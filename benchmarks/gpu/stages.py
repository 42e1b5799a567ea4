"""The stages in order of value. As a program, this runs one of them."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.gpu import parity, repeats, sanitizer, session, speed
from benchmarks.gpu.results import NOT_RUN
from benchmarks.gpu.stage import NotRun, Stage


@dataclass(frozen=True)
class Definition:
    run: Callable[[Stage], None]
    seconds: int  # in a whole run of the default length
    log: str


# The race has enough for a slow compilation of its rival. The tuner takes all that is left over.
STAGES = {
    "parity": Definition(parity.run, 65, "checks.log"),
    "repeats": Definition(repeats.run, 20, "checks.log"),
    "sanitizer": Definition(sanitizer.run, 35, "checks.log"),
    "race": Definition(speed.race, 260, "race.log"),
    "tune": Definition(speed.tune, 30, "tune.log"),
    "race-again": Definition(speed.race_again, 100, "race.log"),
}


def main() -> None:
    session.end_with_parent()
    stage, status = Stage(**json.loads(sys.argv[1])), 0
    try:
        STAGES[stage.name].run(stage)
    except NotRun as reason:
        stage.record("the whole stage", NOT_RUN, str(reason))
    except Exception:
        traceback.print_exc()
        status = 1
    os._exit(status)  # a library that crashes or hangs while it unloads must not spoil the stage


if __name__ == "__main__":
    main()
