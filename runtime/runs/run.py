"""A run from an input to an output file: in flat memory, on any number of ranks, and resumable."""

import dataclasses
import functools
import hashlib
import json
import math
import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from runtime import bundled, readers
from runtime.engine import error_bars
from runtime.engine.arguments import first_frame, read_frames_and_seed, whole_number
from runtime.engine.controller import DEFAULT_FRAMES, Engine, describe_divergence
from runtime.engine.spec import Spec
from runtime.engine.trust import Withheld
from runtime.errors import DivergedError, InputError
from runtime.readers import Trajectories
from runtime.runs import engine_choice, ensembles
from runtime.runs.rank_work import RankWork, Watcher
from runtime.runs.ranks import ALONE, Ranks
from runtime.runs.tally import Tally
from runtime.writers import Contents, Labels, Sources, Unfinished, Writer, same_run
from runtime.writers.contents import BLOCK_VALUES, OF_ROLLOUTS
from runtime.writers.journal import Journal
from runtime.writers.numpy_files import model_change_file
from runtime.writers.unfinished import FORMAT

OLD_RUN = (
    "An earlier release began {output}, and did not check that the input suits the model. The "
    "frames that are added now are not trusted. Do not rely on `trusted` for the earlier ones."
)
MODEL_CHANGED = (
    "{output} was begun with the bundled model {old} of an earlier release, which has since been "
    "replaced. Its frames so far are kept, and today's {new} predicts the rest. No frame that "
    "follows one from the old model is trusted. For each trajectory, `model_changed_at` in "
    "{record} gives the first frame from the new model."
)
# What must be as before when a successor takes over. The other settings depend on the model.
KEPT_BY_SUCCESSOR = ("input", "given", "frames", "ensemble", "seed")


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
    """Write what `diffusion-rollout rollout` would, with keywords that mirror its flags.

    `data` is anything in host memory or in files that `Engine.rollout` takes. The ranks of `comm`,
    an mpi4py communicator, share the work, and all must make this call.
    """
    ranks, path, found = Ranks(comm), Path(output), engine_choice.EngineChoice(engine.path)
    if resume:
        found = ranks.on_leader(
            lambda: engine_choice.for_resuming(path, engine.path, engine.sha256)
        )
    if found.note:  # a bundled model has been replaced, and the run has a copy of the old one
        engine = engine.with_file(found.engine)
        warnings.warn(found.note, stacklevel=2)
    run = Run(engine, data, frames, ranks=ranks, replaced=found.replaced, **keywords)
    if resume and not overwrite and run.has_written(path):
        raise InputError(f"{path} is already complete, from the same engine, input and settings")
    with run.writing(path, overwrite, resume) as note:
        if found.replaced:
            warnings.warn(note, stacklevel=2)
        tally = run.roll_out(progress)
    check_finite(tally)
    return tally


def check_finite(tally: Tally) -> None:
    if tally.diverged.count:
        rest = f"\nThe forecasts are in {tally.output}, with NaN from each failure onwards"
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
        replaced: bundled.ReleasedModel | None = None,
        **sampling: Any,
    ) -> None:
        """`replaced` is the model that began the run, if `engine` is its successor."""
        self._replaced = replaced
        self._input_spec = spec = engine_choice.input_spec(engine.spec, replaced)
        data = readers.read(data, spec) if readers.is_xarray(data) else data
        if np.ma.is_masked(data):
            raise InputError("the input has masked values; the model needs one in every cell")
        data = data if isinstance(data, Trajectories) else np.asarray(data)
        first_frame(data.shape, spec, given)
        self.engine, self.ranks, self.batch, self.sampling = engine, ranks, batch, sampling
        self._frames, self.seed = read_frames_and_seed(frames, seed)
        self.settings = engine.settings(**sampling)
        self._members = whole_number("ensemble", ensemble, 1, ensembles.MAX_MEMBERS)
        self._given = given
        self._unfinished: Unfinished | None = None
        self._take(readers.wrap(data if data.ndim == 5 else data[None]).matched_to(spec))

    def _take(self, data: Trajectories) -> None:
        spec = self._input_spec
        self.data, self.given = data, first_frame(data.shape, spec, self._given) + spec.context
        calibrated = error_bars.is_calibrated(self.engine.spec, self.settings.ddim_steps)
        sizes = len(data), self._members, self._frames, spec.frame_shape
        self.contents = Contents(*sizes, calibrated)
        self.rows = self.ranks.share(self.contents.rows)
        choices = self.given, self._frames, self._members, self.seed, self.settings
        run = self.engine.describe_run(data, *choices)
        self.labels = Labels.of(data.view(time=slice(self.given)), spec, run)

    def _contexts(self, spec: Spec) -> Trajectories:
        return self.data.view(time=slice(max(self.given - spec.context, 0), self.given))

    def observed(self, row: int) -> np.ndarray:
        """The frames (time, channel, x, y) that a trajectory's forecast starts from."""
        return self._contexts(self.engine.spec)[row // self._members]

    def has_written(self, output: Path) -> bool:
        """Whether `output` is finished. One that another run may have written is refused."""
        if not self.ranks.on_leader(lambda: output.is_file() and not Unfinished(output).stored()):
            return False
        identity = self._identity(self._digest_contexts(self._input_spec), FORMAT)
        self.ranks.on_leader(lambda: same_run.check_finished(output, identity))
        return True

    @contextmanager
    def writing(self, output: Path, overwrite: bool, resume: bool) -> Iterator[str]:
        """Begin or resume an output. Yields what became of an earlier run, for the user."""
        if overwrite and resume:
            raise InputError("a run is either resumed or overwritten; choose one")
        unfinished, inputs = Unfinished(output), [*self.data.paths, self.engine.path]
        start = next((path for path in self.data.paths if bundled.name_of(path)), None)
        released = bundled.released(self.engine.sha256)
        name = bundled.name_of(self.engine.path) or (released.successor if released else None)
        sources = Sources(self.engine.file_bytes, name, start)

        version = self.ranks.on_leader(unfinished.first_format) if resume else FORMAT
        if version == 1:
            self._take(self.data.as_release_0_3())

        def prepare(contexts: int) -> str:
            identity = self._identity(contexts, version)
            if stored := resume and unfinished.stored():
                return self._go_on(unfinished, stored, identity, sources)
            discarded = unfinished.has_work()
            recorded = {**self.labels.run, "input_sha256": identity["input"]}
            labels = dataclasses.replace(self.labels, run=recorded)
            unfinished.begin(self.contents, labels, identity, sources, overwrite)
            if resume:
                return f"{output} has no unfinished run, so this one starts from the beginning."
            return f"The unfinished run of {output} is discarded." if discarded else ""

        with ExitStack() as stack:
            claim = unfinished.claimed(self.contents, sources, overwrite, resume, inputs)
            self.ranks.on_leader(lambda: stack.enter_context(claim))
            contexts = self._digest_contexts(self._input_spec)
            if self._replaced:  # a successor may read more frames, which must have no bad values
                self._digest_contexts(self.engine.spec)
            note = self.ranks.on_leader(lambda: prepare(contexts))
            self._unfinished = unfinished
            try:
                yield note
            except BaseException as error:
                if unfinished.has_work():
                    error.add_note(
                        f"{unfinished.folder.name} holds the work so far; "
                        "repeat the command with --resume to go on"
                    )
                raise
            finally:
                self._unfinished = None

    def _go_on(
        self,
        unfinished: Unfinished,
        stored: Mapping[str, Any],
        identity: dict[str, Any],
        sources: Sources,
    ) -> str:
        """Refuse an unfinished run that differs from this one. Returns a note for the user."""
        output, replaced = unfinished.output, self._replaced
        if replaced and "model_change" not in stored:
            unfinished.check_resumable(stored, {key: identity[key] for key in KEPT_BY_SUCCESSOR})
            self._check_successors_context(unfinished)
            change = {"replaced_engine_sha256": stored["run"]["engine"]} | {
                f"successor_{key}": value
                for key, value in self.labels.run.items()
                if key not in ("source", *KEPT_BY_SUCCESSOR)
            }
            stored = {**stored, "run": identity, "model_change": change}
        unfinished.check_resumable(stored, identity)
        unfinished.go_on(stored, sources)
        notes = [OLD_RUN.format(output=output)] if unfinished.first_format() == 1 else []
        if replaced:
            record = model_change_file(output) if output.suffix.lower() == ".npy" else output
            names = {"old": replaced.name, "new": replaced.successor}
            notes.insert(0, MODEL_CHANGED.format(output=output, record=record, **names))
        return "\n".join(notes)

    def _check_successors_context(self, unfinished: Unfinished) -> None:
        needed, frames = self.engine.spec.context, self.contents.frames
        records = Journal.records(unfinished.journal, self.contents.rows)
        least = min((record.done for record in records if record.done < frames), default=needed)
        if self.given + least < needed:
            raise InputError(
                f"cannot resume {unfinished.output}: the bundled model that began it has been "
                f"replaced by one that forecasts from {needed} frames, and some trajectories have "
                f"only {self.given + least}. Pass the old model's file as --engine (CHANGELOG.md "
                "says how to get it)"
            )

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
            self._digest_contexts(self.engine.spec)  # which finds bad values before the work
        with Writer(unfinished, contents) if unfinished else nullcontext() as writer:
            live = None if writer else watch
            spec, withheld = self.engine.spec, Withheld.NONE
            if unfinished and unfinished.first_format() == 1:
                withheld = Withheld.MODEL_CHANGED if self._replaced else Withheld.OLD_RUN
            work = RankWork(
                self._contexts(spec),
                spec.context,
                contents,
                self.rows,
                writer,
                live,
                progress or int,
                withheld,
                is_successor=bool(self._replaced),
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
            self._add_ensembles_and_plot(unfinished, watch)
            diverged = bool(tally.diverged.count)
            tally.output = ranks.on_leader(lambda: unfinished.publish(contents, diverged))
        return tally

    def _add_ensembles_and_plot(self, unfinished: Unfinished, watch: Watcher | None) -> None:
        """These need frames that other ranks or earlier attempts may have written."""
        with Writer(unfinished, self.contents) as writer:
            if "ensemble_mean" in writer.places:
                for start in self.ranks.share(self.contents.starts):
                    ensembles.summarise(writer, start, self.engine.spec, self.settings.ddim_steps)
            if watch and self.ranks.leads:
                for times in self.contents.blocks():
                    watch(times.start, {name: writer.read(name, 0, times) for name in OF_ROLLOUTS})
        self.ranks.gather(None)

    def _identity(self, contexts: int, version: int) -> dict[str, Any]:
        """All that the output depends on. Files count by content, so they may be moved."""
        read = json.dumps([contexts, self.labels.of_input(version)], sort_keys=True)
        found = {**self.labels.run, "input": hashlib.sha256(read.encode()).hexdigest()}
        del found["source"]
        found["engine"] = found.pop("engine_sha256")
        return found

    def _digest_contexts(self, spec: Spec) -> int:
        """The ranks share the reading, and the sum does not depend on their number."""
        contexts = self._contexts(spec)
        size = max(BLOCK_VALUES // math.prod(contexts.shape[1:]), 1)
        total = 0
        for block in self.ranks.share(math.ceil(len(contexts) / size)):
            digest = hashlib.sha256(block.to_bytes(8))
            digest.update(contexts[block * size : (block + 1) * size].data)
            total ^= int.from_bytes(digest.digest())
        return functools.reduce(operator.xor, self.ranks.gather(total))
