"""Runs a command line in this process, as `python -m` would."""

import importlib
import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest import mock

from runtime import cli


def run(module, *arguments):
    is_package = hasattr(importlib.import_module(module), "__path__")
    main = importlib.import_module(f"{module}.__main__" if is_package else module).main
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", [module, *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            cli.run(main)
        except SystemExit as stop:
            status = stop.code
    if isinstance(status, str):
        status, _ = 1, err.write(status)
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def succeed(module, *arguments):
    result = run(module, *arguments)
    assert result.status == 0, result.err
    return result


def refusal(module, *arguments):
    result = run(module, *arguments)
    assert result.status != 0
    assert result.out == ""
    return result.err
