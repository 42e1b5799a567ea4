"""Find the fastest tile settings for this GPU, and write them into export/kernels/tiles.json."""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
from triton.errors import TritonError

from export.kernels import tiles
from export.kernels.compiler import Compiled, Kernel, compile_kernel
from export.kernels.engine import variants_for
from export.kernels.interpret import Interpreter
from export.kernels.tiles import Settings, Tiles
from export.kernels.trial import REHEARSAL_ARCH, REHEARSAL_CONFIG, Trial, gpu_arch
from runtime import cli, files
from runtime.errors import EngineError

# The first and the last are tuned for. Those between place the change from one to the other.
ROWS = (2, 4, 8, 16, 32, 64, 240)
REHEARSAL_ROWS = (2, 4)

Choices = dict[str, list[Tiles]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m export.kernels.tune", description=__doc__)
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
        trial = Trial(REHEARSAL_CONFIG, REHEARSAL_ARCH, "cpu")
        start, choices = compile_choices(trial, args.jobs, most=1)
        with Interpreter() as process:
            variants = process.call(search, trial, start, choices, REHEARSAL_ROWS)
        print(tiles.table_text(tiles.table_entry(variants, trial.network.shape, "no GPU")), end="")
        _say("This was a rehearsal: these settings mean nothing, and the table is unchanged.")
        return

    arch, gpu = gpu_arch(), torch.cuda.get_device_name()
    for name, config in tiles.REFERENCE_CONFIGS.items():
        _say(f"{name} on {gpu}")
        trial = Trial(config, arch, "cuda")
        variants = search(trial, *compile_choices(trial, args.jobs), ROWS)
        table = json.loads(tiles.TABLE.read_text())
        table[arch][name] = tiles.table_entry(variants, trial.network.shape, gpu)
        with files.replacing(tiles.TABLE) as partial:
            partial.write_text(tiles.table_text(table))
    print(f"wrote the settings for {arch} to {tiles.TABLE}")


def compile_choices(trial: Trial, jobs: int, most: int | None = None) -> tuple[Settings, Choices]:
    """The settings in use, and for each kernel those that compile, fit and do not spill."""
    network, arch = trial.network, trial.arch
    variants = variants_for(network, arch)
    start = variants[max(variants)]
    trial.network.target({1: start}, arch, trial.compile)
    wanted = {
        (kind, choice): network.kernels(start | {kind: choice}, kind, arch)
        for kind in start
        for choice in (start[kind], *tiles.candidates(kind)[:most])
    }
    _say(f"compiling {len(wanted)} settings")
    choices: Choices = {kind: [] for kind in start}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(_compile_lean, wanted.values(), [arch] * len(wanted))
        for (kind, choice), compiled in zip(wanted, results, strict=True):
            if compiled:
                trial.compiled |= compiled
                choices[kind].append(choice)
    return start, choices


def _compile_lean(kernels: list[Kernel], arch: str) -> dict[str, Compiled]:
    try:
        compiled = {repr(kernel): compile_kernel(kernel, arch) for kernel in kernels}
    except (RuntimeError, TritonError) as error:
        _say(f"skipping {kernels[0]}: {error}")
        return {}
    return {} if any(code.excess(arch) for code in compiled.values()) else compiled


def search(
    trial: Trial, start: Settings, choices: Choices, rows: tuple[int, ...]
) -> dict[int, Settings]:
    """The settings for each least number of rows. All of them give the same bits."""
    many = _fastest(trial, start, choices, rows[-1], same_bits=False)
    few = _fastest(trial, many, choices, rows[0], same_bits=True)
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
    trial: Trial, start: Settings, choices: Choices, rows: int, same_bits: bool
) -> Settings:
    """Vary one kernel at a time, keeping only settings with which the whole network is right."""
    best = dict(start)
    bits = trial.runner({1: start}, rows).predict() if same_bits else None
    for kind, options in choices.items():
        times = {}
        for choice in options:
            runner = trial.runner({1: best | {kind: choice}}, rows)
            v = runner.predict()
            if not trial.is_right(v):
                _say(f"  wrong result from {kind} with {choice}")
            elif bits is None or torch.equal(v, bits):
                times[choice] = trial.time_launches(runner, runner.launches(kind))
        if not times:
            raise EngineError(f"no setting of the {kind} kernel matches PyTorch without spilling")
        best[kind] = min(times, key=times.__getitem__)
        if trial.device != "cpu":
            before, after = times.get(start[kind], math.nan), times[best[kind]]
            _say(f"  {rows} rows, {kind}: {before:.1f} to {after:.1f} µs with {best[kind]}")
    return best


def _step(trial: Trial, settings: Settings, rows: int) -> tuple[torch.Tensor, float]:
    runner = trial.runner({1: settings}, rows)
    return runner.predict().clone(), trial.time_launches(runner, runner.launches())


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    # By its own name, so that other processes can import the functions that they are sent.
    from export.kernels import tune

    cli.run(tune.main)
