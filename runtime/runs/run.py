"""A run from an input to an output file: in flat memory, on any number of ranks, and resumable."""

import dataclasses
import functools
import hashlib
import json
import math
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from runtime import bundled, readers
from runtime.engine.arguments import first_frame, read_frames_and_seed, whole_number
from runtime.engine.controller import DEFAULT_FRAMES, Engine, describe_divergence
from runtime.engine.trust import Withheld
from runtime.errors import DivergedError, InputError
from runtime.readers import Trajectories
from runtime.runs import ensembles
from runtime.runs.rank_work import RankWork, Watcher
from runtime.runs.ranks import ALONE, Ranks
from runtime.runs.tally import Tally
from runtime.writers import Contents, Labels, Unfinished, Writer
from runtime.writers.contents import BLOCK_VALUES, OF_ROLLOUTS
from runtime.writers.unfinished import FORMAT

OLD_RUN = (
    "An earlier release began {output}, with no hindcast. The frames that are added now are not "
    "trusted, and do not rely on the `trusted` of those that it wrote."
)


def forecast(
    engine: Engine,
    data: Any,
    output: str | os.PathLike[str],
    frames: int = DEFAULT_FRAMES,
    *,
    overwrite: bool = False,
    resume: bool = False,
    comm: Any = None,
    progress: Callable[[int], object] | None = None,
    **keywords: Any,
) -> Tally:
    """Write what `python -m runtime.rollout` would, with keywords that mirror its flags.

    `data` is anything in host memory or in files that `Engine.rollout` takes. The ranks of `comm`,
    an mpi4py communicator, share the work, and all must make this call.
    """
    run = Run(engine, data, frames, ranks=Ranks(comm), **keywords)
    with run.writing(Path(output), overwrite, resume):
        tally = run.roll_out(progress)
    check_finite(tally)
    return tally


def check_finite(tally: Tally) -> None:
    if tally.diverged.count:
        rest = f"\n{tally.output} holds the rest, with NaN from each failure on"
        cause = describe_divergence(tally.diverged.first, tally.diverged.count)
        raise DivergedError(cause + (rest if tally.output else ""))


class Run:
    """It checks its settings as it is made. `roll_out` saves nothing unless inside `writing`."""

    def __init__(
        self,
        engine: Engine,
        data: Any,
        frames: int,
        *,
        given: int | None = None,
        ensemble: int = 1,
        seed: int = 0,
        batch: int | None = None,
        ranks: Ranks = ALONE,
        **sampling: Any,
    ) -> None:
        data = readers.read(data, engine.spec) if readers.is_xarray(data) else data
        if np.ma.is_masked(data):
            raise InputError("the input has masked values; the model needs one in every cell")
        data = data if isinstance(data, Trajectories) else np.asarray(data)
        first_frame(data.shape, engine.spec, given)
        self.engine, self.ranks, self.batch, self.sampling = engine, ranks, batch, sampling
        self._frames, self.seed = read_frames_and_seed(frames, seed)
        self.settings = engine.settings(**sampling)
        self._members = whole_number("ensemble", ensemble, 1, ensembles.MAX_MEMBERS)
        self._given = given
        self._unfinished: Unfinished | None = None
        self._take(readers.wrap(data if data.ndim == 5 else data[None]).matched_to(engine.spec))

    def _take(self, data: Trajectories) -> None:
        spec = self.engine.spec
        first = first_frame(data.shape, spec, self._given)
        self.data, self.given = data, first + spec.context
        self.contexts = data.view(time=slice(first, self.given))
        self.contents = Contents(len(data), self._members, self._frames, spec.frame_shape)
        self.rows = self.ranks.share(self.contents.rows)
        choices = self.given, self._frames, self._members, self.seed, self.settings
        run = self.engine.describe_run(data, *choices)
        self.labels = Labels.of(data.view(time=slice(self.given)), spec, run)

    @contextmanager
    def writing(self, output: Path, overwrite: bool, resume: bool) -> Iterator[str]:
        """Begin or resume an output. Yields what became of an earlier run, for the user."""
        if overwrite and resume:
            raise InputError("a run is either resumed or overwritten; choose one")
        unfinished, inputs = Unfinished(output), [*self.data.paths, self.engine.path]

        earlier = resume and not self.ranks.on_leader(unfinished.has_hindcasts)
        if earlier:
            self._take(self.data.as_release_0_3())

        def prepare(contexts: int) -> str:
            identity = self._identity(contexts, self.labels, 1 if earlier else FORMAT)
            if stored := resume and unfinished.stored():
                if bundled.replaces(self.engine.path, checksum := str(stored["run"].get("engine"))):
                    identity = self._earlier_identity(contexts, checksum)
                unfinished.check_resumable(stored, identity)
                return OLD_RUN.format(output=output) if earlier else ""
            discarded = unfinished.has_work()
            unfinished.begin(self.contents, self.labels, identity, overwrite)
            if resume:
                return f"{output} has no unfinished run, so this one starts from the beginning."
            return f"The unfinished run of {output} is discarded." if discarded else ""

        with ExitStack() as stack:
            claim = unfinished.claimed(self.contents, overwrite, resume, inputs)
            self.ranks.on_leader(lambda: stack.enter_context(claim))
            contexts = self._digest_contexts()
            note = self.ranks.on_leader(lambda: prepare(contexts))
            self._unfinished = unfinished
            try:
                yield note
            except BaseException as error:
                if unfinished.has_work():
                    error.add_note(
                        f"{unfinished.folder.name} keeps the work so far; "
                        "repeat the command with --resume to go on"
                    )
                raise
            finally:
                self._unfinished = None

    def roll_out(
        self,
        progress: Callable[[int], object] | None = None,
        watch: Watcher | None = None,
        resumed: Callable[[int], object] | None = None,
    ) -> Tally:
        """`progress` hears of this rank's frames, and `resumed` of those that it need not predict.

        `watch` sees the whole of the first trajectory, on the first rank.
        """
        unfinished, contents, ranks = self._unfinished, self.contents, self.ranks
        if not unfinished:
            self._digest_contexts()  # which finds bad values before the work
        with Writer(unfinished, contents) if unfinished else nullcontext() as writer:
            live = None if writer else watch
            old = unfinished and not unfinished.has_hindcasts()
            withheld = Withheld.OLD_RUN if old else Withheld.NONE
            work = RankWork(
                self.contexts, contents, self.rows, writer, live, progress or int, withheld
            )
            work.count_earlier_work()
            if resumed:
                resumed(work.tally.resumed_frames)
            keywords: dict[str, Any] = self.sampling | {"seed": self.seed, "batch": self.batch}
            self.engine.stream(work.states(), work.sink, contents.frames, **keywords)
        tally = Tally()
        for part in ranks.gather(work.tally):
            tally.add(part)
        if unfinished:
            self._go_over(unfinished, watch)
            diverged = bool(tally.diverged.count)
            tally.output = ranks.on_leader(lambda: unfinished.publish(contents, diverged))
        return tally

    def _go_over(self, unfinished: Unfinished, watch: Watcher | None) -> None:
        """What needs frames that other ranks or earlier attempts may have written."""
        with Writer(unfinished, self.contents) as writer:
            if "ensemble_mean" in writer.places:
                for start in self.ranks.share(self.contents.starts):
                    ensembles.summarise(writer, start)
            if watch and self.ranks.leads:
                for times in self.contents.blocks():
                    watch(times.start, {name: writer.read(name, 0, times) for name in OF_ROLLOUTS})
        self.ranks.gather(None)

    def _identity(self, contexts: int, labels: Labels, version: int) -> dict[str, Any]:
        """All that the output depends on. Files count by content, so they may be moved."""
        read = json.dumps([contexts, labels.of_input(version)], sort_keys=True)
        found = {**labels.run, "input": hashlib.sha256(read.encode()).hexdigest()}
        del found["source"]
        found["engine"] = found.pop("engine_sha256")
        return found

    def _earlier_identity(self, contexts: int, checksum: str) -> dict[str, Any]:
        """With a bundled model's earlier file, which stated no time step or spacing."""
        spec = dataclasses.replace(self.engine.spec, time_step=None, spacing=())
        given, run = (
            self.data.view(time=slice(self.given)),
            {**self.labels.run, "engine_sha256": checksum},
        )
        return self._identity(contexts, Labels.of(given, spec, run), 1)

    def _digest_contexts(self) -> int:
        """The ranks share the reading, and the sum does not depend on their number."""
        size = max(BLOCK_VALUES // math.prod(self.contexts.shape[1:]), 1)
        total = 0
        for block in self.ranks.share(math.ceil(len(self.contexts) / size)):
            digest = hashlib.sha256(block.to_bytes(8))
            digest.update(self.contexts[block * size : (block + 1) * size].data)
            total ^= int.from_bytes(digest.digest())
        return functools.reduce(operator.xor, self.ranks.gather(total))
