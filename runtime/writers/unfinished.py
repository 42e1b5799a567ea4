"""The folder in which an output grows, and the rules for starting, resuming and ending a run."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runtime import files
from runtime.errors import InputError, RolloutError
from runtime.writers import journal, model_change, same_run
from runtime.writers.contents import OF_ROLLOUTS, Contents
from runtime.writers.formats import SUFFIXES, format_of
from runtime.writers.journal import Journal
from runtime.writers.labels import Labels
from runtime.writers.numpy_files import model_change_file
from runtime.writers.shared_file import sync

KEY = "diffusion_rollout_unfinished"
# Format 1 had no hindcasts, and read its input by names alone. Format 3 holds a copy of the engine,
# and can record a change of model. A run takes the newest format when it is resumed.
FORMAT = 3
SPARE_BYTES = 2**20  # for headers
START_AGAIN = "--overwrite to start again"


class Sources(NamedTuple):
    """What an unfinished run copies, so that it depends on nothing that an upgrade may replace."""

    engine: memoryview
    bundled_model: str | None  # the engine's name, if it is bundled
    start: Path | None  # the input, if it is a bundled start


class Unfinished:
    """`out.nc.unfinished`. One rank claims it, and calls all that follows."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.folder = Path(f"{output.resolve()}.unfinished")
        self.manifest = self.folder / "run.json"  # comes last and goes first
        self.data = self.folder / "output.partial"  # becomes the output
        self.rest = self.folder / "rest.partial"  # the arrays that the output has no place for
        self.journal = self.folder / "run.journal"
        self.engine_copy = self.folder / "engine.copy"
        self.start_copy = self.folder / "start.copy"
        self.structure_copy = self.folder / "structure.copy"  # while a model change is recorded
        self.lock = self.folder / "run.lock"
        self._begun = False

    def stored(self) -> dict[str, Any] | None:
        """What the run in the folder was begun with, if there is one."""
        if not self.manifest.exists():
            return None
        try:
            stored = json.loads(self.manifest.read_bytes())
            version = stored[KEY]
            whole = stored.keys() >= {"run", "offsets", "sizes", "overwrite"}
        except (ValueError, KeyError, TypeError):
            version, whole = FORMAT, False
        if version not in range(1, FORMAT + 1):
            raise InputError(
                f"{self.folder} is in format {version}, and this release resumes formats 1 to "
                f"{FORMAT}; upgrade diffusion-rollout, or pass {START_AGAIN}"
            )
        if not whole:
            raise InputError(f"{self.manifest} is damaged; pass {START_AGAIN}")
        return stored if self.data.exists() else None  # or it was published, and not tidied

    def first_format(self) -> int:
        """The format in which the run was begun, which decides how it reads and trusts."""
        stored = self.stored() or {}
        return stored.get("first_format", stored.get(KEY, FORMAT))

    def may_replace(self) -> bool:
        """Whether a run that is to be resumed was begun with --overwrite."""
        return bool((self.stored() or {}).get("overwrite"))

    def has_work(self) -> bool:
        """What cannot be read may be work."""
        try:
            return bool(self.stored()) and not Journal.is_blank(self.journal)
        except (InputError, OSError):
            return True

    @contextlib.contextmanager
    def claimed(
        self,
        contents: Contents,
        sources: Sources,
        overwrite: bool,
        resume: bool,
        inputs: Iterable[Path],
    ) -> Iterator[None]:
        """Keep other runs out, and refuse what cannot be done. Nothing is changed yet."""
        files.check_output(self.output, SUFFIXES, True, inputs)
        self.folder.mkdir(exist_ok=True)
        with self.lock.open("ab") as lock:
            files.lock(lock, self.output)
            if self.data.exists():
                with self.data.open("ab") as data:
                    files.lock(data, self.output)
            try:
                self._check_flags(overwrite, resume)
                self._check_room(contents, sources)
                yield
            except RolloutError:
                if self._begun and not self.has_work():  # a refusal, with nothing to resume
                    self.manifest.unlink(missing_ok=True)
                raise
            finally:
                if not self.manifest.exists():
                    self._remove()

    def begin(
        self,
        contents: Contents,
        labels: Labels,
        run: Mapping[str, Any],
        sources: Sources,
        overwrite: bool,
    ) -> None:
        """`run` is all that the frames depend on."""
        self.manifest.unlink(missing_ok=True)
        self._begun = True
        self.structure_copy.unlink(missing_ok=True)
        self.data.write_bytes(b"")
        offsets = format_of(self.output).create(self.data, contents, labels)
        rest, end = {}, 0
        for name, array in contents.arrays.items():
            if name not in offsets and name in OF_ROLLOUTS:
                rest[name], end = end, end + array.nbytes
        with self.rest.open("wb") as file:
            file.truncate(end)
        Journal.create(self.journal, contents.rows + contents.starts * (contents.members > 1))
        parts = (self.data, self.rest, self.journal)
        stored = {
            KEY: FORMAT,
            "first_format": FORMAT,
            "run": run,
            "overwrite": overwrite,
            "offsets": {self.data.name: offsets, self.rest.name: rest},
            "sizes": {part.name: part.stat().st_size for part in parts},
        }
        sync(*parts)
        self._store(stored, sources)

    def go_on(self, stored: Mapping[str, Any], sources: Sources) -> None:
        """Until `stored` replaces the manifest, the run is as its earlier attempt left it."""
        self._store({**stored, KEY: FORMAT, "first_format": self.first_format()}, sources)

    def _store(self, stored: dict[str, Any], sources: Sources) -> None:
        """The copies are on the disk before the manifest that relies on them."""
        _copy(sources.engine, self.engine_copy)
        if sources.start:
            _copy(sources.start.read_bytes(), self.start_copy)
        stored["bundled_model"] = sources.bundled_model or stored.get("bundled_model")
        stored["holds_start"] = bool(sources.start or stored.get("holds_start"))
        draft = self.manifest.with_suffix(".partial")
        draft.write_text(json.dumps(stored, indent=2))
        sync(draft)
        draft.replace(self.manifest)
        sync(self.folder, self.folder.parent)

    def check_resumable(self, stored: Mapping[str, Any], run: Mapping[str, Any]) -> None:
        if changes := same_run.differences(stored["run"], run):
            remedy = "Resume it with that" if len(changes) == 1 else "Resume it with those"
            if "another engine" in changes and "bundled_model" in stored:
                changes = ["another engine"]  # and with it other default settings
                remedy = "Leave out --engine to use the run's own copy of its engine"
            raise InputError(
                f"cannot resume {self.output}: it was begun with {', '.join(changes)}. "
                f"{remedy}, or choose another --output for a new forecast"
            )
        for name, size in stored["sizes"].items():
            if not (part := self.folder / name).exists() or part.stat().st_size < size:
                raise InputError(f"{part} is missing or cut short; pass {START_AGAIN}")

    def publish(self, contents: Contents, diverged: bool) -> Path:
        """Seal the whole output, and give it its name."""
        stored = self.stored()
        assert stored is not None
        # Under another name, so that nothing downstream takes it for a good forecast.
        name = files.unused_name(self.output, "diverged") if diverged else self.output
        if name.exists() and not stored["overwrite"]:
            raise InputError(
                f"{name} has appeared since the run began; move it away, and pass --resume"
            )
        self._seal(stored, contents, name)
        files.keep_permissions(name, self.data)
        shutil.move(self.data, name.resolve())  # a rename, but for a diverged run behind a link
        sync(name.resolve().parent)
        self.manifest.unlink()
        return name

    def _seal(self, stored: Mapping[str, Any], contents: Contents, name: Path) -> None:
        kind, offsets = format_of(self.output), stored["offsets"][self.data.name]
        if attributes := stored.get("model_change"):
            size = stored["sizes"][self.data.name]
            model_change.restore_structure(self.data, self.structure_copy, size, contents, offsets)
        with self.data.open("r+b") as file:
            # A run of an earlier format may have read its input otherwise, or changed its model.
            is_plain = self.first_format() == FORMAT and not attributes
            kind.seal(file, contents, offsets, stored["run"] if is_plain else None)
        model_change_file(name).unlink(missing_ok=True)  # that of an output which this replaces
        if attributes:
            records = Journal.records(self.journal, contents.rows)
            frames = np.fromiter((record.successor_from - 1 for record in records), np.int32)
            kind.add_model_change(self.data, model_change.ModelChange(frames, attributes), name)
        sync(self.data)

    def _check_flags(self, overwrite: bool, resume: bool) -> None:
        if resume and self.output.exists() and not self.may_replace():
            raise InputError(
                f"{self.output} has appeared since the run began; move it away, and pass --resume"
                if self.stored()
                else f"{self.output} exists, and has no unfinished run to resume; "
                "choose another output"
            )
        if not (overwrite or resume):
            if self.has_work():
                raise InputError(
                    f"{self.folder} holds an unfinished run; pass --resume to go on with it, "
                    f"or {START_AGAIN}"
                )
            files.check_output(self.output, SUFFIXES, False)

    def _check_room(self, contents: Contents, sources: Sources) -> None:
        needed = _bytes_needed(contents, self.output.suffix.lower() == ".npy")
        needed += sources.engine.nbytes
        held = sum(512 * part.stat().st_blocks for part in self.folder.iterdir())
        if needed > (room := shutil.disk_usage(self.folder).free + held):
            raise InputError(
                f"{self.output} would take {files.size_text(needed)}, and its disk has room for "
                f"{files.size_text(room)}; free some space, or ask for fewer frames"
            )

    def _remove(self) -> None:
        """Our own files alone."""
        copies = self.engine_copy, self.start_copy, self.structure_copy
        drafts = (path.with_suffix(".partial") for path in (self.manifest, self.structure_copy))
        for part in (self.data, self.rest, self.journal, *copies, *drafts, self.lock):
            part.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()


def _copy(data: bytes | memoryview, path: Path) -> None:
    """A copy that is whole is left alone, so a crash here cannot cost a run its only engine."""
    if path.exists():
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").digest() == hashlib.sha256(data).digest():
                return sync(path)
    path.write_bytes(data)
    sync(path)


def _bytes_needed(contents: Contents, members_only: bool) -> int:
    """With the journal, and coordinates of 8 bytes."""
    arrays = [a for name, a in contents.arrays.items() if name in OF_ROLLOUTS or not members_only]
    rest = (2 * journal.SIZE + 32) * contents.rows + 8 * contents.frames + SPARE_BYTES
    return sum(array.nbytes for array in arrays) + rest
