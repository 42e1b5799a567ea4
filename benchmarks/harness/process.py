"""Runs a contender in a process of its own, where a crash or a hang costs only its row."""

import contextlib
import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks.common import memory
from benchmarks.harness.contenders import CONTENDERS, Contender
from benchmarks.harness.job import Job, Json
from export.plan import isolated

# Rivals allocate as they go. By default glibc hands large blocks back, and faults them in anew.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
MORE_TIME = "raise --timeout"


class Process:
    """A process group that is killed once it has kept us waiting for `timeout` seconds."""

    def __init__(self, command: list[str], job: Job, timeout: float) -> None:
        self.job, self.timeout, self.timed_out = job, timeout, False
        self.found: Json = {}
        self.began = time.monotonic()
        self.log = Path(job.folder, f"{job.contender.replace('/', '-')}-{job.trajectories}.log")
        cache = Path(job.folder).parent / "cache"  # so that no run profits from an earlier one
        environment = isolated.environment() | {
            "OMP_NUM_THREADS": str(job.threads),
            "OPENBLAS_NUM_THREADS": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": str(job.threads),
            "TRITON_CACHE_DIR": str(cache / "triton"),
        }
        if job.contender in CONTENDERS and not CONTENDERS[job.contender].ours:
            environment |= KEEP_FREED_MEMORY
        with self.log.open("w") as log:
            self.child: Any = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                errors="replace",
                process_group=0,
            )

    def wait_until_ready(self) -> None:
        """Return once the process has stopped using the machine, and can be timed."""

    def finish(self) -> Json:
        """Time it, end it, and return all that was found."""
        self.wait_until_ready()
        if "failure" not in self.found:
            with memory.watching(self.job.device, self.child.pid) as readings:
                self.measure()
        self.close()
        if "failure" not in self.found:
            self.found["memory_mb"] = (max(readings) - memory.in_use(self.job.device, None)) / 1e6
        return self.found

    def measure(self) -> None:
        raise NotImplementedError

    def read(self, seconds: float, everything: bool = False) -> str:
        def give_up() -> None:
            self.timed_out = True
            self.kill()

        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            text = self.child.stdout.read() if everything else self.child.stdout.readline()
            if everything or not text:
                self.child.wait()
            return text
        finally:
            timer.cancel()

    def ending(self) -> str:
        status = self.child.returncode
        if self.timed_out:
            return f"stopped after {self.timeout:g} s; {MORE_TIME}"
        if status == -signal.SIGKILL:
            return "killed, perhaps because it ran out of memory"
        return isolated.ending(status, self.log.read_text(errors="replace"))

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)  # with its compilers

    def close(self) -> None:
        if not self.child.stdout.closed:
            self.kill()
            with contextlib.suppress(BrokenPipeError), self.child:
                pass


class Worker(Process):
    def __init__(self, job: Job, timeout: float) -> None:
        request = json.dumps(dataclasses.asdict(job))
        command = [sys.executable, "-P", "-m", "benchmarks.harness.worker", request]
        super().__init__(command, job, timeout)
        self.ready = False

    def wait_until_ready(self) -> None:
        if not self.ready:
            self.ready = True
            # Its start-up has been running while we waited for others. A second reads its answer.
            self.receive(max(self.began + self.timeout - time.monotonic(), 1))

    def measure(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            print("go", file=self.child.stdin, flush=True)
        self.receive(self.timeout)

    def receive(self, seconds: float) -> None:
        line = self.read(seconds)
        self.found |= json.loads(line) if line else {"failure": self.ending()}


class External(Process):
    """A program that prints milliseconds per window, one measurement to a line."""

    def __init__(self, command: tuple[str, ...], job: Job, timeout: float) -> None:
        fields = {
            "engine": job.file,
            "device": job.device,
            "threads": job.threads,
            "trajectories": job.trajectories,
            "frames": job.windows * job.spec().future,
            "seconds": job.seconds,
        }
        words = list(command)
        for name, value in fields.items():
            words = [word.replace(f"{{{name}}}", str(value)) for word in words]
        super().__init__(words, job, timeout)

    def measure(self) -> None:
        text = self.read(self.timeout, everything=True)
        try:
            times = [float(word) for word in text.split()]
        except ValueError:
            times = []
        if self.child.returncode:
            self.found["failure"] = self.ending()
        elif not times or not all(0 < time < math.inf for time in times):
            self.found["failure"] = (
                f"it printed {text[:80]!r} where milliseconds per window were expected"
            )
        else:
            self.found["window_ms"] = times


def launch(contender: Contender, job: Job, timeout: float) -> Process:
    return External(contender.command, job, timeout) if contender.command else Worker(job, timeout)
