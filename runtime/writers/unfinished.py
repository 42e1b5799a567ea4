"""The folder in which an output grows, and the rules for starting, resuming and ending a run."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from runtime import files
from runtime.errors import InputError, RolloutError
from runtime.writers import journal
from runtime.writers.contents import OF_ROLLOUTS, Contents
from runtime.writers.formats import SUFFIXES, format_of
from runtime.writers.journal import Journal
from runtime.writers.labels import Labels

KEY, FORMAT = (
    "diffusion_rollout_unfinished",
    2,
)  # format 1 had no hindcasts, and read by names alone
SPARE_BYTES = 2**20  # for headers
START_AGAIN = "--overwrite to start again"


class Unfinished:
    """`out.nc.unfinished`. One rank claims it, and calls all that follows."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.folder = Path(f"{output.resolve()}.unfinished")
        self.manifest = self.folder / "run.json"  # comes last and goes first
        self.data = self.folder / "output.partial"  # becomes the output
        self.rest = self.folder / "rest.partial"  # the arrays that the output has no place for
        self.journal = self.folder / "run.journal"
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
        if version not in (1, FORMAT):
            raise InputError(
                f"{self.folder} is in format {version}, and this version resumes 1 to {FORMAT}; "
                f"use the version that began it, or pass {START_AGAIN}"
            )
        if not whole:
            raise InputError(f"{self.manifest} is damaged; pass {START_AGAIN}")
        return stored if self.data.exists() else None  # or it was published, and not tidied

    def has_hindcasts(self) -> bool:
        """False for a run that an earlier release began."""
        return (self.stored() or {}).get(KEY) != 1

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
        self, contents: Contents, overwrite: bool, resume: bool, inputs: Iterable[Path]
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
                self._check_room(contents)
                yield
            except RolloutError:
                if self._begun and not self.has_work():  # a refusal, with nothing to resume
                    self.manifest.unlink(missing_ok=True)
                raise
            finally:
                if not self.manifest.exists():
                    self._remove()

    def begin(
        self, contents: Contents, labels: Labels, run: Mapping[str, Any], overwrite: bool
    ) -> None:
        """`run` is all that the frames depend on."""
        self.manifest.unlink(missing_ok=True)
        self._begun = True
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
            "run": run,
            "overwrite": overwrite,
            "offsets": {self.data.name: offsets, self.rest.name: rest},
            "sizes": {part.name: part.stat().st_size for part in parts},
        }
        draft = self.manifest.with_suffix(".partial")
        draft.write_text(json.dumps(stored, indent=2))
        _sync(*parts, draft)
        draft.replace(self.manifest)
        _sync(self.folder, self.folder.parent)

    def check_resumable(self, stored: Mapping[str, Any], run: Mapping[str, Any]) -> None:
        changes = [
            f"the {key} has changed"
            if key in ("engine", "input")
            else f"{key.replace('_', '-')} was {stored['run'].get(key)} and is now {value}"
            for key, value in run.items()
            if stored["run"].get(key) != value
        ]
        if changes:
            raise InputError(
                f"cannot resume {self.output}: {', '.join(changes)}. "
                f"Repeat the first command with --resume, or pass {START_AGAIN}"
            )
        for name, size in stored["sizes"].items():
            if not (part := self.folder / name).exists() or part.stat().st_size < size:
                raise InputError(f"{part} is missing or cut short; pass {START_AGAIN}")

    def publish(self, contents: Contents, diverged: bool) -> Path:
        """Seal the whole output, and give it its name."""
        stored = self.stored()
        assert stored is not None
        with self.data.open("r+b") as file:
            format_of(self.output).seal(file, contents, stored["offsets"][self.data.name])
        _sync(self.data)
        # Under another name, so that nothing downstream takes it for a good forecast.
        name = files.unused_name(self.output, "diverged") if diverged else self.output
        if name.exists() and not stored["overwrite"]:
            raise InputError(f"{name} has appeared since the run began; move it, and pass --resume")
        files.keep_permissions(name, self.data)
        shutil.move(self.data, name.resolve())  # a rename, but for a diverged run behind a link
        _sync(name.resolve().parent)
        self.manifest.unlink()
        return name

    def _check_flags(self, overwrite: bool, resume: bool) -> None:
        if resume and self.output.exists() and not self.may_replace():
            raise InputError(
                f"{self.output} has appeared since the run began; move it, and pass --resume"
                if self.stored()
                else f"{self.output} exists, and has no unfinished run to resume; "
                "pass --overwrite to replace it"
            )
        if not (overwrite or resume):
            if self.has_work():
                raise InputError(
                    f"{self.folder} holds an unfinished run; pass --resume to go on with it, "
                    f"or {START_AGAIN}"
                )
            files.check_output(self.output, SUFFIXES, False)

    def _check_room(self, contents: Contents) -> None:
        needed = _bytes_needed(contents, self.output.suffix.lower() == ".npy")
        held = sum(512 * part.stat().st_blocks for part in self.folder.iterdir())
        if needed > (room := shutil.disk_usage(self.folder).free + held):
            raise InputError(
                f"{self.output} would take {files.size_text(needed)}, and its disk has room for "
                f"{files.size_text(room)}; free some, or ask for fewer frames"
            )

    def _remove(self) -> None:
        """Our own files alone."""
        draft = self.manifest.with_suffix(".partial")
        for part in (self.data, self.rest, self.journal, draft, self.lock):
            part.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()


def _bytes_needed(contents: Contents, members_only: bool) -> int:
    """With the journal, and coordinates of 8 bytes."""
    arrays = [a for name, a in contents.arrays.items() if name in OF_ROLLOUTS or not members_only]
    rest = (2 * journal.SIZE + 32) * contents.rows + 8 * contents.frames + SPARE_BYTES
    return sum(array.nbytes for array in arrays) + rest


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
