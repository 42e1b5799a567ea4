"""Which engine goes on with an unfinished run.

The engine that began it does, whether the user names it or the run's own copy is needed. Only a run
from an earlier release has no copy. If its bundled model has been replaced, the successor goes on.
"""

import dataclasses
import hashlib
from dataclasses import dataclass
from pathlib import Path

from runtime import bundled
from runtime.engine.spec import Spec
from runtime.writers import Unfinished

USES_COPY = "Going on with the copy of the engine that began this run, in {folder}."


@dataclass(frozen=True)
class EngineChoice:
    engine: str | Path  # to open
    replaced: bundled.ReleasedModel | None = None  # which began the run, if `engine` did not
    start: Path | None = None  # in place of the bundled start, if no input is given
    note: str = ""  # for the user


def input_spec(spec: Spec, replaced: bundled.ReleasedModel | None) -> Spec:
    """A successor gets the input just as the model that began the run read it."""
    return dataclasses.replace(spec, **replaced.input_spec) if replaced else spec


def for_resuming(output: Path, asked: str | Path | None, sha256: str | None = None) -> EngineChoice:
    """`asked` is the engine that the user names, if any, and `sha256` its checksum if it is open.

    An engine that may not go on is returned as it is, for the run to refuse.
    """
    unfinished, engine = Unfinished(output), asked or bundled.DEFAULT
    if not (stored := unfinished.stored()):
        return EngineChoice(engine)
    path, needed = bundled.resolve(engine), stored["run"].get("engine")
    sha256, released = sha256 or _checksum(path), bundled.released(needed)
    replaced = bundled.released(stored.get("model_change", {}).get("replaced_engine_sha256"))
    start = unfinished.start_copy if stored.get("holds_start") else None
    if not start and released and released.start:
        start = bundled.start(released.start)

    name = bundled.name_of(path)
    if sha256 != needed and "bundled_model" in stored:
        is_meant = not asked or not sha256 or (name and name == stored["bundled_model"])
        if is_meant and unfinished.engine_copy.exists():
            note = USES_COPY.format(folder=unfinished.folder.name)
            return EngineChoice(unfinished.engine_copy, replaced, start, note)
    elif sha256 != needed and released:
        is_meant = not asked or (not sha256 and asked == released.name)
        if is_meant or name == released.successor:
            is_unchanged = _checksum(bundled.resolve(released.successor)) == needed
            return EngineChoice(released.successor, None if is_unchanged else released, start)
    return EngineChoice(engine, replaced, start)


def _checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
