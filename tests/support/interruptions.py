"""Stops a rollout command part of the way, and checks that it goes on to the same result."""

import itertools
import json
from pathlib import Path

from tests.support.commands import run, succeed

ROLLOUT = "runtime.rollout"


def interrupted(toy, windows, *flags):
    """Ctrl-C, after so many windows. Hindcasts count too."""
    count = itertools.count()

    def stop():
        if next(count) == windows:
            raise KeyboardInterrupt

    toy.before_window = stop
    result = run(ROLLOUT, *toy.flags, *flags)
    toy.before_window = lambda: None
    return result


def assert_resumes(toy, path, *flags):
    unbroken = f"unbroken{Path(path).suffix}"
    expected = json.loads(succeed(ROLLOUT, *toy.flags, *flags, "--output", unbroken, "--json").out)
    flags += ("--output", path, "--resume", "--json", "--batch=3")
    summary = json.loads(succeed(ROLLOUT, *toy.flags, *flags).out)
    assert Path(path).read_bytes() == Path(unbroken).read_bytes()
    assert not Path(f"{path}.unfinished").exists()
    for name in ("windows", "mean_step", "trusted_fraction"):
        assert summary[name] == expected[name]
    return summary["resumed_frames"]
