"""A file of finished work, so that a long run can be split, stopped and resumed."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from runtime import InputError

# Raise the number when a score changes its meaning.
HEADER = b'{"diffusion_rollout_accuracy": 2}'


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class ResultsFile:
    """Lines of JSON that are only ever appended, so several runs may share one file."""

    def __init__(self, path: Path) -> None:
        self.path, self.entries = path, dict[str, Any]()
        with contextlib.suppress(FileExistsError), path.open("xb") as file:
            file.write(HEADER)
        with path.open("rb") as file:
            if file.read(len(HEADER)) != HEADER:
                raise InputError(
                    f"{path} is not a results file of this release; pass another file to --results"
                )
            for line in file:
                with contextlib.suppress(ValueError):  # a run was killed while it wrote this one
                    self.entries |= json.loads(line)

    def add(self, entries: dict[str, Any]) -> None:
        self.entries |= entries
        with self.path.open("ab") as file:
            file.write(b"\n" + json.dumps(entries, separators=(",", ":")).encode())
