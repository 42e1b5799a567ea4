"""Time every reader and writer, and measure the memory of long runs. No network is run."""

import argparse
import copy
import dataclasses
import json
import multiprocessing
import os
import re
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import runtime
from benchmarks.common import timing
from runtime import Engine, Piece, Spec, State, cli
from runtime.runs.run import Run
from runtime.writers import SUFFIXES

with cli.needs_extra("benchmark"):
    from benchmarks.common import no_network

SPEC = Spec((64, 64), ("u",), context=4, future=6, mean=(0.0,), std=(1.0,))
FRAMES, FRAME_BYTES = 97, 4 * 64 * 64
SAMPLING: dict[str, Any] = {"ddim_steps": 1, "batch": 8}
Row = dict[str, Any]


def draw(trajectories: int, frames: int) -> np.ndarray:
    shape = (trajectories, frames, *SPEC.frame_shape)
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def median_ms(work: Callable[[], object], runs: int, before: Callable[[], object]) -> float:
    def once() -> float:
        before()
        return timing.seconds_for(work)

    return 1e3 * statistics.median(once() for _ in range(runs))


def evict(path: Path) -> None:
    """From this machine's page cache, so that the next read goes to the disk."""
    for name in filter(Path.is_file, [path, *path.rglob("*")]):
        with name.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_reading(path: Path, frames: slice, expected: np.ndarray, runs: int) -> float:
    """Opening included. The first run, which imports the library, is checked and not timed."""
    assert np.array_equal(runtime.read(path, SPEC)[:, frames], expected), path
    return median_ms(lambda: runtime.read(path, SPEC)[:, frames], runs, lambda: evict(path))


def readers(args: argparse.Namespace) -> Iterator[Row]:
    with cli.needs_extra("benchmark"):  # not above, where it would count as the runs' memory
        from benchmarks.files.sample_files import FORMS

    for count in (1, args.trajectories):
        data, context = draw(count, SPEC.context + FRAMES), slice(SPEC.context)
        for name, (suffix, save) in FORMS.items():
            with tempfile.TemporaryDirectory(dir=args.folder) as folder:
                save(path := Path(folder, f"data{suffix}"), data)
                yield {
                    "reader": name,
                    "trajectories": count,
                    "MB": data.nbytes / 1e6,
                    "contexts, ms": time_reading(path, context, data[:, context], args.runs),
                    "everything, ms": time_reading(path, slice(None), data, 1),
                }


def large_files(args: argparse.Namespace) -> Iterator[Row]:
    """The contexts are real, and lie where they would. The frames that are not read are holes."""
    from benchmarks.files.sample_files import SPARSE

    total = args.gigabytes * 1e9 / FRAME_BYTES
    for frames in (10_000, SPEC.context + FRAMES):
        count, last = max(round(total / frames), 1), slice(frames - SPEC.context, frames)
        contexts = draw(count, SPEC.context)
        for name, empty in SPARSE.items():
            with tempfile.TemporaryDirectory(dir=args.folder) as folder:
                with empty(path := Path(folder, "data"), (count, frames, *SPEC.frame_shape)) as u:
                    u[:, last] = contexts
                del u  # or its pages stay mapped, and cached
                yield {
                    "sparse file": name,
                    "GB": count * frames * FRAME_BYTES / 1e9,
                    "trajectories": count,
                    "frames": frames,
                    "contexts, MB": contexts.nbytes / 1e6,
                    "contexts, ms": time_reading(path, last, contexts, args.runs),
                }


def replaying(engine: Engine) -> Engine:
    """One that computes nothing: each trajectory gets the pieces of a single real one."""
    pieces: list[Piece] = []
    engine.stream([State(draw(1, SPEC.context), 0)], pieces.extend, FRAMES, **SAMPLING)

    def stream(states: Iterable[State], sink: Any, *_: Any, **__: Any) -> None:
        for state in states:
            sink([dataclasses.replace(piece, id=state.id) for piece in pieces])

    replay: Any = copy.copy(engine)
    replay.stream = stream
    return replay


def writers(args: argparse.Namespace) -> Iterator[Row]:
    """Each time is that of a whole run, until its output is on the disk."""
    engine = no_network.open_engine(args.folder, SPEC, "cpu")

    def measure(count: int, path: Path) -> Row:
        start, frames, replay = draw(count, SPEC.context), draw(1, FRAMES), replaying(engine)

        def timed(work: Callable[[], object]) -> float:
            return median_ms(work, args.runs, lambda: path.unlink(missing_ok=True))

        def write_plainly() -> None:
            with path.open("wb", buffering=0) as file:
                file.writelines([frames.data] * count)
                os.fsync(file.fileno())

        row: Row = {"writer": path.suffix, "trajectories": count, "MB": count * frames.nbytes / 1e6}
        row["plain write, ms"] = timed(write_plainly)
        row["writing, ms"] = timed(lambda: runtime.forecast(replay, start, path, **SAMPLING))
        row["computing, ms"] = timed(lambda: Run(engine, start, FRAMES, **SAMPLING).roll_out())
        row["both, ms"] = timed(lambda: runtime.forecast(engine, start, path, **SAMPLING))
        path.unlink()
        return row

    runtime.forecast(engine, draw(1, SPEC.context), args.folder / "imports.nc", 1, **SAMPLING)
    for count in (1, args.trajectories):
        yield from (measure(count, args.folder / f"out{suffix}") for suffix in SUFFIXES)


def peak_of_run(folder: Path, frames: int, ensemble: int) -> float:
    """MB, in a process of its own."""
    engine, data = no_network.open_engine(folder, SPEC, "cpu"), runtime.read(folder / "start.npy")
    runtime.forecast(engine, data, folder / "out.nc", frames, ensemble=ensemble, **SAMPLING)
    found = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024 / 1e6


def memory(args: argparse.Namespace) -> Iterator[Row]:
    usual, spawn = args.trajectories, multiprocessing.get_context("spawn")
    cases = [(usual, FRAMES, 1), (10 * usual, FRAMES, 1), (1, FRAMES, usual)]
    for count, frames, ensemble in [*cases, (1, FRAMES, 1), (1, args.frames, 1)]:
        np.save(args.folder / "start.npy", draw(count, SPEC.context))
        with ProcessPoolExecutor(1, spawn) as process:
            peak = process.submit(peak_of_run, args.folder, frames, ensemble).result()
        output = args.folder / "out.nc"
        yield {
            "trajectories": count,
            "members": ensemble,
            "frames": frames,
            "output, MB": output.stat().st_size / 1e6,
            "peak memory, MB": peak,
        }
        output.unlink()


PARTS = {part.__name__: part for part in (readers, large_files, writers, memory)}


def markdown(rows: list[Row]) -> str:
    cells = [[f"{v:.1f}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    cells = [list(rows[0]), ["---"] * len(rows[0]), *cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.rjust, row, widths))} |" for row in cells)


def main() -> None:
    parser = cli.parser("benchmarks.files", __doc__)
    add, usual = parser.add_argument, "default: %(default)s"
    add(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=list(PARTS),
        help="what to measure; default: all",
    )
    add(
        "--folder",
        type=Path,
        default=Path(),
        help="a folder on the disk to measure; default: the current one",
    )
    add(
        "--trajectories",
        type=cli.positive,
        default=40,
        help=f"trajectories in each ordinary file; {usual}",
    )
    add("--frames", type=cli.positive, default=10_000, help=f"frames in the long run; {usual}")
    add("--gigabytes", type=float, default=10, help=f"the size of each large file; {usual}")
    add(
        "--runs",
        type=cli.positive,
        default=3,
        help=f"repeats, of which the median is reported; {usual}",
    )
    add("--json", action="store_true", help="print one JSON object")
    args, report = parser.parse_args(), {}
    with tempfile.TemporaryDirectory(dir=args.folder, prefix="benchmark-") as folder:
        args.folder = Path(folder)
        for name in args.parts:
            report[name] = list(PARTS[name](args))
            if not args.json:
                print(markdown(report[name]), end="\n\n", flush=True)
    if args.json:
        print(json.dumps(report))
