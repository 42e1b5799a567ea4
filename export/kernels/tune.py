"""Find the fastest tile settings for this GPU, and write them into export/kernels/tiles.json."""

import itertools
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from triton.errors import TritonError

from export.kernels import tiles
from export.kernels.compiler import Compiled, Kernel, compile_kernel
from export.kernels.engine import variants_for
from export.kernels.running.interpret import Interpreter
from export.kernels.running.trial import REHEARSAL_ARCH, REHEARSAL_CONFIG, SAMPLES, Trial, gpu_arch
from export.kernels.tiles import Settings, Tiles
from runtime import cli
from runtime.errors import EngineError, RolloutError

# The first and the last are tuned for. Those between place the change from one to the other.
ROWS = (2, 4, 8, 16, 32, 64, 240)
REHEARSAL_ROWS = (2, 4)
# If no compiler has answered for so long, those still awaited have crashed or hang.
COMPILER_SECONDS = 180

Choices = dict[str, list[Tiles]]
Key = tuple[str, Tiles]  # a kind of kernel, and a setting for it


@dataclass(frozen=True)
class Tuned:
    entry: dict[str, Any]  # for the table
    new: int  # how many settings were timed, beside those in use
    candidates: int

    def __str__(self) -> str:
        return f"timed {self.new} new settings, of about {self.candidates}"


class Timings:
    """What a search has found. It is kept in a file, since a faulty kernel ends the process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # By setting, and then by rows. A setting has None from its launch until it has ended.
        self.found: dict[str, dict[str, float] | None]
        self.found = json.loads(path.read_text()) if path.exists() else {}

    def keep(self, setting: str, times: dict[str, float] | None) -> None:
        self.found[setting] = times
        self.path.write_text(json.dumps(self.found))

    def crashed(self) -> set[str]:
        return {setting for setting, times in self.found.items() if times is None}


def main() -> None:
    parser = cli.parser("export.kernels.tune", __doc__)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="try a few settings on a tiny model in the interpreter, and write nothing",
    )
    parser.add_argument(
        "--jobs",
        type=cli.positive,
        default=min(len(os.sched_getaffinity(0)), 16),
        help="compilers to run at once",
    )
    args = parser.parse_args()
    if args.rehearse:
        entry = tune(Trial(REHEARSAL_CONFIG, REHEARSAL_ARCH, "cpu"), args.jobs).entry
        print(tiles.table_text(entry), end="")
        _say("This was a rehearsal: these settings mean nothing, and the table is unchanged.")
        return

    arch = gpu_arch()
    for name, config in tiles.REFERENCE_CONFIGS.items():
        _say(f"{name} on {torch.cuda.get_device_name()}")
        tuned = tune(Trial(config, arch, "cuda"), args.jobs)
        tiles.save_entry(tiles.TABLE, arch, name, tuned.entry)
        _say(f"  {tuned}")
    print(f"wrote the settings for {arch} to {tiles.TABLE}")


def tune(trial: Trial, jobs: int, deadline: float = math.inf) -> Tuned:
    """The best settings found by `deadline`, a `time.monotonic` value."""
    rehearsal = trial.device == "cpu"
    start, choices = compile_choices(trial, jobs, 3 if rehearsal else None, _part(deadline, 2))
    rows = REHEARSAL_ROWS if rehearsal else ROWS
    variants, timings = search_apart(trial, start, choices, rows, deadline)
    if trial.model.config.compact:  # its trunk, which takes the time, counts trajectories
        variants = {max(count // SAMPLES, 1): each for count, each in variants.items()}
    gpu = None if rehearsal else torch.cuda.get_device_name()
    in_use = variants_for(trial.network, trial.arch).values()
    old = {_title(*pair) for settings in in_use for pair in settings.items()}
    return Tuned(
        tiles.table_entry(variants, trial.network.shape, gpu),
        len(timings.found.keys() - timings.crashed() - old),
        sum(len(tiles.candidates(kind)) for kind in start),
    )


def search_apart(
    trial: Trial, start: Settings, choices: Choices, rows: tuple[int, ...], deadline: float
) -> tuple[dict[int, Settings], Timings]:
    """`search` in a process of its own, which begins again after each setting that crashes it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "timings.json")
        while True:
            before = Timings(path)
            try:
                # All is compiled by now, so this process serves a GPU as well as a rehearsal.
                with Interpreter() as process:
                    variants = process.call(search, trial, start, choices, rows, before, deadline)
                return variants, Timings(path)
            except RolloutError:
                if not (culprits := Timings(path).crashed() - before.crashed()):
                    raise
                _say(f"  going on without {culprits.pop()}, which crashed")


def compile_choices(
    trial: Trial, jobs: int, most: int | None = None, deadline: float = math.inf
) -> tuple[Settings, Choices]:
    """The settings in use for many rows, and for each kernel up to `most` choices.

    Those in use come first. The others compiled in time, fit, and do not spill.
    """
    network, arch = trial.network, trial.arch
    variants = variants_for(network, arch)
    start = variants[max(variants)]
    network.target(variants, arch, trial.compile)
    in_use = {kind: [start[kind], variants[1][kind]] for kind in start}
    usable = {(kind, choice) for kind in start for choice in in_use[kind]}
    ranked = {kind: tiles.nearest_first(kind, in_use[kind])[:most] for kind in start}
    # The kinds take turns, so that each has had its share if the time runs out.
    wanted = [
        (kind, choice) for kind in start for choice in ranked[kind] if (kind, choice) not in usable
    ]
    wanted.sort(key=lambda pair: ranked[pair[0]].index(pair[1]))
    tasks = [(pair, network.kernels(start | dict([pair]), pair[0], arch), arch) for pair in wanted]

    _say(f"compiling {len(wanted)} settings")
    waiting = set(wanted)
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        results = pool.imap_unordered(_compile, tasks)
        while waiting:
            try:
                seconds = min(max(deadline - time.monotonic(), 0), COMPILER_SECONDS)
                (kind, choice), compiled = results.next(seconds)
            except multiprocessing.TimeoutError:
                _say(f"leaving out {len(waiting)} settings that were not compiled in time")
                break
            waiting.remove((kind, choice))
            if isinstance(compiled, str):
                _say(f"skipping {kind} with {choice}: {compiled}")
            elif compiled:
                trial.compiled |= compiled
                usable.add((kind, choice))
    return start, {kind: [c for c in ranked[kind] if (kind, c) in usable] for kind in start}


def _compile(task: tuple[Key, list[Kernel], str]) -> tuple[Key, dict[str, Compiled] | str]:
    """A setting's code, or none if it spills or does not fit, or why the compiler refused it."""
    key, kernels, arch = task
    try:
        compiled = {repr(kernel): compile_kernel(kernel, arch) for kernel in kernels}
    except (EngineError, RuntimeError, TritonError) as error:
        return key, " ".join(str(error).split())[-300:]
    return key, {} if any(code.excess(arch) for code in compiled.values()) else compiled


def search(
    trial: Trial,
    start: Settings,
    choices: Choices,
    rows: tuple[int, ...],
    timings: Timings,
    deadline: float = math.inf,
) -> dict[int, Settings]:
    """The settings for each least number of rows. All of them give the same bits.

    The comparison of the two winners comes after the deadline, and takes two timings a batch size.
    """
    many = _fastest(trial, start, choices, rows[-1], timings, _part(deadline, 2), same_bits=False)
    few = _fastest(trial, many, choices, rows[0], timings, deadline, same_bits=True)
    # The change comes at the least batch from which the settings for many rows always win.
    threshold = 1
    for count, larger in itertools.pairwise(rows):
        (few_v, few_time), (many_v, many_time) = (_step(trial, s, count) for s in (few, many))
        if not torch.equal(few_v, many_v):
            return {1: many}
        if few != many and few_time < many_time:
            threshold = larger
    return {1: few, threshold: many}


def _fastest(
    trial: Trial,
    start: Settings,
    choices: Choices,
    rows: int,
    timings: Timings,
    deadline: float,
    same_bits: bool,
) -> Settings:
    """Vary one kernel at a time, keeping only settings with which the whole network is right."""
    best = dict(start)
    bits, _ = _step(trial, start, rows)  # which also raises an idle GPU's clocks

    def measure(kind: str, choice: Tiles) -> float:
        runner = trial.runner({1: best | {kind: choice}}, rows)
        v = runner.predict().clone()
        if not trial.is_right(v):
            _say(f"  wrong result from {_title(kind, choice)}")
            return math.inf
        taken, same = trial.time_launches(runner, runner.launches(kind)), torch.equal(v, bits)
        if trial.device != "cpu":
            note = "" if same else ", with other bits"
            _say(f"    {rows} rows, {_title(kind, choice)}: {taken:.1f} µs{note}")
        return taken if same or not same_bits else math.inf

    for index, (kind, options) in enumerate(choices.items()):
        times: dict[Tiles, float] = {}
        until = _part(deadline, len(choices) - index)
        for choice in dict.fromkeys([start[kind], *options]):
            title = _title(kind, choice)
            known = timings.found.get(title, {})
            # The first two include the settings in use, so a late search loses nothing.
            late = bool(times) and choice not in options[:2] and time.monotonic() > until
            if known is not None and str(rows) not in known and not late:
                timings.keep(title, None)
                known[str(rows)] = measure(kind, choice)
                timings.keep(title, known)
            if known and known.get(str(rows), math.inf) < math.inf:
                times[choice] = known[str(rows)]
        if not times:
            raise EngineError(f"no setting of the {kind} kernel matches PyTorch")
        best[kind] = min(times, key=times.__getitem__)
        if trial.device != "cpu":
            before, after = times.get(start[kind], math.nan), times[best[kind]]
            _say(
                f"  {rows} rows, {kind}: {before:.1f} to {after:.1f} µs with {best[kind]}, "
                f"the best of {len(times)}"
            )
    return best


def _title(kind: str, choice: Tiles) -> str:
    return f"{kind} with {choice}"


def _part(deadline: float, parts: int) -> float:
    """When the first of so many equal parts of the time left will end."""
    now = time.monotonic()
    return now + (deadline - now) / parts


def _step(trial: Trial, settings: Settings, rows: int) -> tuple[torch.Tensor, float]:
    runner = trial.runner({1: settings}, rows)
    return runner.predict().clone(), trial.time_launches(runner, runner.launches())


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    # By its own name, so that other processes can import the functions that they are sent.
    from export.kernels import tune as module

    cli.run(module.main)
