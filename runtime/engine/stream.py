"""A rollout piece by piece, in memory that does not grow with its frames or trajectories."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime import _core
from runtime.engine.arguments import MAX_ID, MAX_MEMBER, read_contexts, whole_number
from runtime.engine.results import report_columns
from runtime.engine.spec import Spec
from runtime.engine.trust import Withheld
from runtime.errors import InputError


@dataclass(frozen=True)
class State:
    """All there is to a trajectory between two windows. The defaults start one from real frames."""

    context: Any  # (time, channel, x, y) in physical units, of which the last C frames count
    id: int
    member: int = 0  # of an ensemble
    done: int = 0  # frames predicted so far
    gathered: float = 0.0  # uncertainty since the last real frame, or 0 for real frames
    horizon: int = 0  # frames for the next window to predict, or 0 as after real frames
    withheld: int | None = None  # why trust has ended, or 0 if it has not; None if that is unknown


@dataclass(frozen=True)
class Piece:
    """What one window added to one trajectory, in host memory that is the receiver's to keep."""

    id: int
    member: int
    time: int  # how many frames came before
    frames: np.ndarray  # (time, channel, x, y). The next six are (time,), as in `Result`.
    uncertainty: np.ndarray
    step: np.ndarray
    trusted: np.ndarray
    gathered: np.ndarray
    error_estimate: np.ndarray
    withheld: np.ndarray
    state: State | None  # from which to go on, or None in a trajectory's last piece
    diverged: bool  # whether it ends early, ahead of a frame that is not finite


Sink = Callable[[list[Piece]], object]


class Stream:
    """Stands between the core's scheduler and a caller's states and sink."""

    def __init__(
        self, spec: Spec, device: _core.Device, states: Iterator[State], sink: Sink
    ) -> None:
        self.spec, self.device, self.states, self.sink = spec, device, enumerate(states), sink
        self.running: dict[int, tuple[int, int]] = {}  # the id and member of each start
        self.writer = ThreadPoolExecutor(1)
        # Its thread starts here, so as not to inherit the core's flushing of subnormals.
        self.written: Future[object] = self.writer.submit(lambda: None)

    def run(self, batch: _core.Batch, frames: int, rule: _core.StepRule, seed: int) -> int:
        with self.writer:  # which lets the sink finish, whatever stops the run
            windows = batch.stream(frames, rule, seed, self._next, self._deliver)
            self.written.result()
        return windows

    def _next(self) -> tuple[Any, ...] | None:
        index, state = next(self.states, (None, None))
        if index is None:
            return None
        if not isinstance(state, State):
            raise InputError(f"stream takes runtime.State objects, not {type(state).__name__}")
        try:
            contexts = read_contexts(state.context, self.spec, None, self.device)
            if contexts.count != 1:
                raise InputError(f"its context holds {contexts.count} trajectories")
            self.running[index] = names = (
                whole_number("id", state.id, 0, MAX_ID),
                whole_number("member", state.member, 0, MAX_MEMBER),
            )
            done = whole_number("done", state.done, 0)
            horizon = whole_number("horizon", state.horizon, 0)
            # Frames that are not real, and have no verdict, never had a hindcast.
            unknown = Withheld.OLD_RUN if state.gathered else Withheld.NONE
            given = unknown if state.withheld is None else state.withheld
            withheld = whole_number("withheld", given, 0, max(Withheld))
        except InputError as error:
            raise InputError(f"the state with id {state.id} cannot be used: {error}") from error
        progress = done, float(state.gathered), horizon, withheld
        return contexts.array, contexts.first_frame, *names, *progress

    def _deliver(self, deliveries: list[tuple[Any, ...]]) -> None:
        pieces, context = [], self.spec.context
        for index, time, history, reports, last, diverged, *carried in deliveries:
            names = self.running.pop(index) if last else self.running[index]
            state = State(history[-context:].copy(), *names, time + len(reports), *carried)
            columns = report_columns(reports)
            pieces.append(
                Piece(
                    *names,
                    time,
                    history[context:],
                    **columns,
                    state=None if last else state,
                    diverged=diverged,
                )
            )
        self.written.result()  # so a slow sink holds the run back, and a failed one stops it
        self.written = self.writer.submit(self.sink, pieces)
