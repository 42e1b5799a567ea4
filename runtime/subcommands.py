"""The `diffusion-rollout` program. Each subcommand runs one module, as `python -m` would.

Unlike `python -m`, it does not look for modules in the current folder, so a user's own `export.py`
or `training/` cannot take the place of ours. Only the module that is asked for is imported.
"""

import argparse
import runpy
import sys
from typing import NamedTuple

from runtime import interrupts

PROGRAM = "diffusion-rollout"


class Command(NamedTuple):
    module: str
    summary: str


# In the order of use.
COMMANDS = {
    "simulate": Command("training.simulate", "simulate a built-in PDE, to get data to learn from"),
    "info": Command("runtime.info", "describe a data file, an engine, or this machine"),
    "train": Command("training.train", "train a model on trajectories"),
    "distill": Command("training.distill", "optional: make a trained model faster to sample"),
    "calibrate": Command("export.calibrate", "choose sampling settings, and which frames to trust"),
    "export": Command("export", "build an engine, the file that makes forecasts"),
    "rollout": Command("runtime.rollout", "forecast with an engine or a bundled model"),
    "evaluate": Command("runtime.evaluate", "score forecasts against the true frames"),
}
BENCHMARKS = {
    "rollout": Command("benchmarks.rollout", "time rollouts beside other runtimes"),
    "accuracy": Command("benchmarks.accuracy", "measure error against time, as in the paper"),
    "fno": Command("benchmarks.fno", "train the neural operator that `accuracy` compares with"),
    "files": Command("benchmarks.files", "time the reading and writing of files"),
    "gpu": Command("benchmarks.gpu", "check, time and tune the engines on this GPU"),
    "kernels": Command("benchmarks.kernels", "time each GPU kernel against PyTorch"),
    "tune": Command("export.kernels.tune", "find the kernels' fastest tile sizes for this GPU"),
}
BENCHMARK = "benchmark"
DESCRIPTION = "Forecast physical fields with a diffusion model, and know which frames to trust."

_typed: dict[str, str] = {}  # the words that started a module, if this program did


def usage_name(module: str) -> str:
    """The command for a usage line, in the form that the user typed."""
    return _typed.get(module, f"python -m {module}")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version  # which takes as long to import as all the rest

        print(PROGRAM, version(PROGRAM))
        parser.exit()


def _menu(prog: str, description: str, summaries: dict[str, str]) -> argparse.ArgumentParser:
    listing = "".join(f"\n  {name:11}{summary}" for name, summary in summaries.items())
    parser = argparse.ArgumentParser(
        prog,
        usage="%(prog)s COMMAND [options]",
        description=f"{description}\n\ncommands:{listing}",
        epilog="For a command's options, run: %(prog)s COMMAND --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", metavar="COMMAND", choices=summaries, help=argparse.SUPPRESS)
    return parser


def _choose(words: list[str]) -> tuple[str, int]:
    """The module to run, and how many of the words name it."""
    in_benchmarks = words[:1] == [BENCHMARK]
    table, count = (BENCHMARKS, 2) if in_benchmarks else (COMMANDS, 1)
    summaries = {name: command.summary for name, command in table.items()}
    if in_benchmarks:
        parser = _menu(f"{PROGRAM} {BENCHMARK}", "Measure speed and accuracy.", summaries)
    else:
        parser = _menu(PROGRAM, DESCRIPTION, summaries | {BENCHMARK: "measure speed and accuracy"})
        parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version")
    name = parser.parse_args(words[count - 1 : count] or ["--help"]).command
    return table[name].module, count


def main() -> None:
    interrupts.leave_at_once_on_ctrl_c()
    with interrupts.quiet_if_output_closes():
        module, count = _choose(sys.argv[1:])
    _typed[module] = " ".join([PROGRAM, *sys.argv[1 : 1 + count]])
    del sys.argv[1 : 1 + count]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
