"""As a program, this is runtime.rollout on a toy network, in a process to be stopped.

TOY_FAULT="rank window what" makes a rank, at that window, raise an error, send itself a signal, or
wait until it is stopped. TOY_COMMAND names another command.
"""

import importlib
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from runtime import DeviceError, Engine, Spec, cli, engine_flags
from runtime.backends import graph
from runtime.backends.cpu import view
from runtime.writers import writer
from tests.support.denoisers import backend, lenient, toy_network, write_bare_engine
from tests.support.paths import ROOT

SPEC = Spec(
    (5, 7),
    ("a", "b"),
    context=2,
    future=4,
    mean=(0.5, -3.0),
    std=(0.25, 2.0),
    ddim_steps=1,
    calibrations=(lenient(1, tau=5.0, tolerance=0.5, error_gain=0.1),),
)
POISON = 1000.0  # a start that has it in its first value diverges a few windows on


def network(context, x, level):
    """The first value of a frame counts up from the start's, so that a divergence can be timed."""
    v = toy_network(context, x, level)
    count = context[:, -1, 0, 0, 0]
    late = count > 100
    v[late, :, 0, 0, 0] = -(count[late, None] + 1)
    v[count > (POISON - 0.5) / 0.25 + 2.5] = np.nan
    return v


def open_engine(path, before_window=lambda: None):
    def velocity(file, io, rows):
        before_window()
        shapes = graph.shapes(Spec.of(file), rows).items()
        context, x, level, v = (view(getattr(io, name), shape) for name, shape in shapes)
        v[:] = network(context, x, level[0])

    return Engine(path, backend=backend(velocity), threads=1)


def prepare(folder, starts=3, frames=3):
    """Writes toy.onnx and start.npy, and returns the engine and the start."""
    start = np.random.default_rng(0).standard_normal((starts, frames, *SPEC.frame_shape), "f4")
    np.save(folder / "start.npy", start)
    return open_engine(write_bare_engine(folder / "toy.onnx", SPEC)), start


@contextmanager
def started(*arguments, launcher=(), **variables):
    """The process, which is ended if the test leaves it running."""
    command = [*launcher, sys.executable, "-m", "tests.support.toy_rollout", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def finished(*arguments, **options):
    with started(*arguments, **options) as process:
        out, err = process.communicate(timeout=120)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def open_faulty_engine(args, ranks):
    rank, window, what = os.environ.get("TOY_FAULT", "-1 0 none").split()
    windows = iter(range(2**31))

    def before_window():
        if next(windows) != int(window) or rank not in ("all", str(ranks.rank)):
            return
        journal = Path(f"{args.output}.unfinished/run.journal")
        while journal.exists() and not journal.read_bytes().strip(b"\0"):
            time.sleep(0.01)
        if what == "raise":
            raise DeviceError("the GPU has fallen off the bus")
        if what == "wait":
            Path(f"waiting-{ranks.rank}").touch()
        else:
            os.kill(os.getpid(), signal.Signals[what])
        time.sleep(100)

    Path(f"cores-{os.getpid()}").write_text(str(sorted(os.sched_getaffinity(0))))
    return open_engine(args.engine, before_window)


if __name__ == "__main__":
    writer.COMMIT_SECONDS, engine_flags.open_engine = 0.02, open_faulty_engine
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job ignores
    cli.run(importlib.import_module(os.environ.get("TOY_COMMAND", "runtime.rollout")).main)
