"""Calling a function in a child process, so that a crash or a hang there is only an error here."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runtime.errors import EngineError, RolloutError


class TimedOut(EngineError):
    """A child was killed at its time limit."""


class Crashed(EngineError):
    """A child ended without an answer. `output` is all that it printed."""

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


def environment() -> dict[str, str]:
    """With this and Python's -P, a child finds its modules where this process does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def call(what: str, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`. The arguments and the result travel as JSON."""
    request = json.dumps([function.__module__, function.__name__, arguments])
    with tempfile.TemporaryDirectory() as folder:
        reply = Path(folder, "reply.json")
        try:
            child = subprocess.run(
                [sys.executable, "-P", __file__, request, reply],
                env=environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            raise TimedOut(f"{what} did not finish in {round(seconds, 1):g} s") from None
        if child.returncode or not reply.exists():
            cause = ending(child.returncode, child.stdout)
            raise Crashed(f"{what} crashed ({cause})", child.stdout)
        answer = json.loads(reply.read_text())
    if "error" in answer:
        raise EngineError(answer["error"])
    return answer["result"]


def ending(status: int, output: str) -> str:
    """How a child ended, with the last line that it printed."""
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    if status == -9:
        cause = f"{cause}, perhaps for want of memory"
    lines = output.strip().splitlines()
    return f"{cause}; its last output: {lines[-1].strip()[:300]}" if lines else f"{cause}"


def _serve(request: str, reply: str) -> None:
    module, name, arguments = json.loads(request)
    try:
        answer = {"result": getattr(importlib.import_module(module), name)(*arguments)}
    except RolloutError as error:
        answer = {"error": str(error)}
    Path(reply).write_text(json.dumps(answer))
    os._exit(0)  # a library that crashes while it unloads must not spoil finished work


if __name__ == "__main__":
    _serve(*sys.argv[1:])
