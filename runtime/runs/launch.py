"""A command under mpiexec or srun: finding the other ranks, sharing a node, and failing as one."""

import argparse
import ctypes
import io
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, NoReturn

from runtime import _core, cli, extras
from runtime.errors import InputError
from runtime.runs.ranks import ALONE, Ranks

# An allocation alone sets none of these. The first that is set counts, since mpiexec may start its
# own helpers through srun.
SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")  # Open MPI's, and MPICH's and Intel MPI's
RANKS = ("PALS_RANKID", "PMIX_RANK")  # of HPE's PALS and of PMIx launchers, which give no size
SLURM_SIZE = "SLURM_STEP_NUM_TASKS"
MPI_LIBRARY = re.compile(rb"/libmpi(ch|_\w+)?[.-][^/\n]*$", re.MULTILINE)
OWN_FLAGS = ("device", "threads", "batch")  # which may differ among the ranks of a run
GRACE_SECONDS = 3.0  # for the other ranks to fail in the same way


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-mpi",
        action="store_true",
        help="do not share the work with the other processes that mpiexec or srun started",
    )


def launched_size() -> int | None:
    """How many ranks a launcher started on this command, at least; None if only MPI can tell."""
    names = (*SIZES, *RANKS, SLURM_SIZE)
    found = {name: int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()}
    name = next(iter(found), None)
    if name is None or (name not in SIZES and os.isatty(0)):  # typed under srun --pty
        return 1
    if _called_by_mpi_program(name):
        return 1
    if name not in RANKS:
        return found[name]
    on_node = os.environ.get("PALS_LOCAL_SIZE", "")
    least = max(
        found[name] + 1, found.get(SLURM_SIZE, 1), int(on_node) if on_node.isdecimal() else 1
    )
    return least if least > 1 else None


def _called_by_mpi_program(name: str) -> bool:
    """A script between the launcher and us passes its rank on. An MPI program keeps it."""
    process = Path(f"/proc/{os.getppid()}")
    try:
        while f"{name}={os.environ[name]}".encode() in _environment(process):
            if MPI_LIBRARY.search((process / "maps").read_bytes()):
                return True
            process = Path("/proc", (process / "stat").read_text().rpartition(")")[2].split()[1])
    except OSError:  # another user's, as a launcher's daemon is
        pass
    return False


def _environment(process: Path) -> list[bytes]:
    return (process / "environ").read_bytes().split(b"\0")


def share_of_cores(allowed: list[list[int]], local_rank: int) -> list[int]:
    """Ranks that the launcher has left on the same cores divide them."""
    cores = allowed[local_rank]
    place, count = allowed[:local_rank].count(cores), allowed.count(cores)
    first, end = (len(cores) * n // count for n in (place, place + 1))
    return cores[first : max(end, first + 1)]


def gpu_of(local_rank: int) -> str:
    """Among those that this process sees, which the launcher may have narrowed to its own."""
    count = ctypes.c_int(0)
    if _core.has_gpu():
        ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count))
    return f"cuda:{local_rank % max(count.value, 1)}"


@contextmanager
def joined(args: argparse.Namespace) -> Iterator[Ranks]:
    """The ranks with these arguments. Only the first prints, until one of them fails."""
    size = 1 if args.no_mpi else launched_size()
    ranks = ALONE if size in (0, 1) else _connect(size, args)
    failing = Ranks(ranks.comm.Dup()) if ranks.size > 1 else None
    try:
        with cli.stopping_on_sigterm(), ExitStack() as stack:
            if not ranks.leads:
                stack.enter_context(redirect_stderr(_Nowhere()))
            yield ranks
            ranks.gather(None)
    except BaseException as error:
        if failing:
            _end_job(failing, error)
        raise


def _connect(size: int | None, args: argparse.Namespace) -> Ranks:
    """A first rank that knows of no others may run alone: any others know better, and refuse."""
    alone = "or pass --no-mpi if each process has its own input and output"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second where it finds no MPI library
        if size is None:
            return ALONE
        remedy = "load the launcher's MPI library (on a cluster, with `module load`)"
        if isinstance(error, ImportError):
            remedy = f"run {extras.install_command('mpi')}"
        raise InputError(
            f"mpiexec or srun started {size} or more processes, which need mpi4py to share the "
            f"work ({str(error).partition(chr(10))[0]}); {remedy}, {alone}"
        ) from error
    world = MPI.COMM_WORLD
    if world.size == 1 and size is None:
        return ALONE
    if world.size == 1:
        raise InputError(
            f"mpiexec or srun started {size} or more processes, but MPI sees only this one. Use "
            f"the mpiexec of the MPI library that mpi4py loads, or srun --mpi=pmix or pmi2; {alone}"
        )
    node: Any = world.Split_type(MPI.COMM_TYPE_SHARED)
    allowed = node.allgather(sorted(os.sched_getaffinity(0)))
    if not args.threads:
        os.sched_setaffinity(0, share_of_cores(allowed, node.rank))
    # A script may give each rank a file of its own, and then they are separate runs.
    flags = {name: str(value) for name, value in vars(args).items() if name not in OWN_FLAGS}
    commands = world.allgather(command := (os.getcwd(), flags))
    return Ranks(world.Split(commands.index(command), world.rank), node.rank)


def _end_job(ranks: Ranks, error: BaseException) -> NoReturn:
    """A mistake that stops every rank is told once. Any other failure ends the others' work."""
    message, status = cli.explain(error)
    if ranks.meet(GRACE_SECONDS):
        messages = ranks.comm.allgather(message)
        if ranks.leads:
            first_lines = {text.partition("\n")[0]: text for text in reversed(messages)}
            print(*reversed(first_lines.values()), sep="\n", file=sys.stderr, flush=True)
        ranks.meet()  # or the launcher may end the first rank before it has spoken
        sys.exit(status)
    print(f"rank {ranks.rank} of {ranks.size}: {message}", file=sys.stderr, flush=True)
    time.sleep(0.2)  # for the launcher to pass that on
    ranks.comm.Abort(status)
    sys.exit(status)


class _Nowhere(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)
