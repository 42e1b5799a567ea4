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


# What a stage does not use passes on, and the tuner takes all that reaches it.
STAGES = {
    "parity": Definition(parity.run, 100, "checks.log"),
    "repeats": Definition(repeats.run, 20, "checks.log"),
    "sanitizer": Definition(sanitizer.run, 50, "checks.log"),
    "race": Definition(speed.race, 210, "race.log"),
    "tune": Definition(speed.tune, 45, "tune.log"),
    "race-again": Definition(speed.race_again, 85, "race.log"),
}


def shares(names: list[str], seconds: float, chosen: bool) -> dict[str, float]:
    """Each stage's part of `seconds`. If the tuner was `chosen` by name, it gets all the extra."""
    needs: dict[str, float] = {name: STAGES[name].seconds for name in names}
    if "race-again" in needs and "race" not in needs:  # it must then compile the rival itself
        needs["race-again"] += STAGES["race"].seconds
    if chosen and "tune" in needs:
        needs["tune"] += max(seconds - sum(needs.values()), 0)
    return {name: need * seconds / sum(needs.values()) for name, need in needs.items()}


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
