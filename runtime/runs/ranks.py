"""The processes that share a run. `launch` finds them, and deals with their failures."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from runtime.errors import RolloutError

T = TypeVar("T")


class Ranks:
    """Those of an mpi4py communicator, or this process alone. All must make the same calls."""

    def __init__(self, comm: Any = None, local_rank: int | None = None) -> None:
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.rank
        self.size: int = 1 if comm is None else comm.size
        self.local_rank = local_rank  # among a launcher's processes on this node
        self.leads = self.rank == 0

    def share(self, count: int) -> range:
        """This rank's items. They are dealt out in turn, so what is left of a run is shared too."""
        return range(self.rank, count, self.size)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        self.meet()
        return self.comm.allgather(value)

    def on_leader(self, work: Callable[[], T]) -> T:
        """The first rank does the work, and every rank gets its result or its refusal."""
        result: Any = None
        failure = None
        if self.leads:
            try:
                result = work()
            except (RolloutError, OSError) as error:
                failure = error
        result, theirs = self.gather((result, failure))[0]
        if failure := failure or theirs:
            raise failure
        return result

    def meet(self, seconds: float = float("inf")) -> bool:
        """Whether all came in time. MPI's own wait would hold a core, and be deaf to signals."""
        request, start = self.comm.Ibarrier(), time.monotonic()
        while not request.Test():
            if (waited := time.monotonic() - start) > seconds:
                return False
            time.sleep(min(waited / 10, 0.02))
        return True


ALONE = Ranks()
