"""Runs the tutorial's commands and code, taken from the page, in their order."""

import re
import shlex

import pytest

from runtime.subcommands import COMMANDS, PROGRAM
from tests.support.commands import succeed
from tests.support.paths import ROOT

# The only change to the page's commands: these flags are appended, and so override its own.
SMALLER = {
    "simulate": "--trajectories 3 --frames 16 --grid 16 16",
    "train": "--steps 2",
}


def test_the_tutorial_leads_from_simulated_data_to_a_plotted_forecast(in_tmp_path, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    page = (ROOT / "docs/tutorial.md").read_text()
    printed, names = {}, {}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(block, names)
        for line in block.splitlines() if language == "sh" else ():
            program, command, *flags = shlex.split(line)
            assert program == PROGRAM
            flags += SMALLER.get(command, "").split()
            printed[command] = succeed(COMMANDS[command].module, *flags).out

    assert printed.keys() >= {"simulate", "train", "calibrate", "export", "rollout", "evaluate"}
    assert names["forecast"].frames.shape == (3, 97, 1, 16, 16)
    assert names["forecast"].frames.notnull().all()
    assert image.imread(tmp_path / "forecast.png").std() > 0
    # The page quotes lines of two reports. Their numbers differ here, but their labels must not.
    reports = (printed["info"] + printed["evaluate"]).splitlines()
    shown = "".join(re.findall(r"^```text\n(.*?)^```", page, re.MULTILINE | re.DOTALL)).splitlines()
    assert shown
    assert {line.split("  ")[0] for line in shown} <= {line.split("  ")[0] for line in reports}
