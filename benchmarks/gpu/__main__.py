"""Check, time and tune the engines on this GPU, in under nine minutes."""

import argparse
import tempfile
import time
from pathlib import Path

from runtime import _core, backends, cli
from runtime.errors import DeviceError, EngineError

BEGAN = time.monotonic()  # the imports below take seconds, and count

with cli.needs_extra("export"):
    import torch

    from benchmarks.common import machine
    from benchmarks.gpu import engines, results
    from benchmarks.gpu.run import Run
    from benchmarks.gpu.stage_order import STAGES, shares
    from benchmarks.harness.job import Json
    from export.kernels.archs import archs_for
    from export.kernels.running.trial import REHEARSAL_ARCH
    from export.kernels.tiles import REFERENCE_CONFIGS

MINUTES = sum(stage.seconds for stage in STAGES.values()) / 60
REHEARSAL_MINUTES = 30  # a limit that a slow machine does not reach either


def minutes(text: str) -> float:
    if not 0 < float(text) <= 1e4:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 10,000, not {text}")
    return float(text)


def parse() -> argparse.Namespace:
    parser = cli.parser("benchmarks.gpu", __doc__)
    add = parser.add_argument
    add(
        "--output",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="new, or that of an earlier run",
    )
    add("--rehearse", action="store_true", help="run a tiny model on the CPU, and report no times")
    add(
        "--stages",
        nargs="+",
        choices=STAGES,
        metavar="NAME",
        help="run only these, and keep the others' results; among %(choices)s",
    )
    add("--minutes", type=minutes, help=f"the limit, shared by the stages; default: {MINUTES:g}")
    add(
        "--shapes",
        nargs="+",
        choices=REFERENCE_CONFIGS,
        metavar="NAME",
        help="to race and to tune for, among %(choices)s; default: tokens-640",
    )
    add("--threads", type=cli.positive, metavar="N", help="default: every core allowed, up to 16")
    add("--overwrite", action="store_true", help="replace the results of an earlier run")
    args = parser.parse_args()
    if args.rehearse and args.shapes:
        parser.error("a rehearsal has its own tiny model; leave out --shapes")
    return args


def find_gpu(threads: int) -> tuple[Json, str | None]:
    """The machine, and the target of dit.kernels that its GPU runs."""
    try:
        gpu = _core.open_gpu(0)
    except DeviceError as error:
        error.add_note("To try this command with no GPU, pass --rehearse.")
        raise
    described = machine.describe("cuda" if torch.cuda.is_available() else "cpu", threads)
    archs = archs_for(*gpu.capability)
    return described | {"device": "cuda", "gpu": gpu.name}, archs[-1] if archs else None


def main(began: float | None = None) -> None:
    args = parse()
    threads = args.threads or min(backends.default_threads(), 16)
    found, arch = (
        (machine.describe("cpu", threads), REHEARSAL_ARCH) if args.rehearse else find_gpu(threads)
    )
    shapes = [engines.REHEARSAL_MODEL] if args.rehearse else args.shapes or ["tokens-640"]
    names = [name for name in STAGES if name in (args.stages or STAGES)]
    seconds = 60 * (args.minutes or (REHEARSAL_MINUTES if args.rehearse else MINUTES))
    with (
        cli.stopping_on_sigterm(),
        results.claim(args.output, found, args.rehearse, args.overwrite or bool(args.stages)),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work,
    ):
        output, shapes = args.output.resolve(), list(dict.fromkeys(shapes))
        run = Run(output, Path(work), found, args.rehearse, arch, shapes)
        statuses = run.stages(shares(names, seconds, bool(args.stages)), began or time.monotonic())
    print((output / results.REPORT).read_text(encoding="utf-8"), end="")
    endings = zip(names, statuses, strict=True)
    if bad := [f"{n} {s}" for n, s in endings if s in (results.FAILED, results.UNFINISHED)]:
        raise EngineError(f"{', '.join(bad)}; see {args.output / results.REPORT}")


if __name__ == "__main__":
    cli.run(lambda: main(BEGAN))
