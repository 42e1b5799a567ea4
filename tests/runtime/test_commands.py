"""The diffusion-rollout program, as it is installed."""

import importlib
import os
import re
import shlex
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import runtime
from runtime import cli, extras, subcommands
from tests.support.paths import ROOT, SCRIPT

FORMS = {"script": [SCRIPT, "rollout"], "module": [sys.executable, "-m", "runtime.rollout"]}
TABLE = {
    **{name: command.module for name, command in subcommands.COMMANDS.items()},
    **{f"benchmark {name}": command.module for name, command in subcommands.BENCHMARKS.items()},
}
QUICK = "--engine=anisotropic-diffusion", "--backend=onnxruntime"
in_both_forms = pytest.mark.parametrize("command", FORMS.values(), ids=FORMS)
pytestmark = pytest.mark.usefixtures("in_tmp_path")


def run(*words, stdout=subprocess.PIPE, **variables):
    options = {"stdout": stdout, "stderr": subprocess.PIPE, "text": True, "timeout": 300}
    return subprocess.run(words, env=os.environ | variables, **options)


def sources():
    folders = ("runtime", "training", "export", "benchmarks", "csrc", "examples")
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return {path: path.read_text() for path in paths if path.suffix in (".py", ".cpp", ".h")}


def test_help_lists_the_commands_in_the_order_of_use_and_imports_no_library():
    shown = run(SCRIPT, "--help", PYTHONPROFILEIMPORTTIME="1")
    assert re.findall(r"^  (\w+)  ", shown.stdout, re.MULTILINE) == [
        *("simulate", "info", "train", "distill", "calibrate", "export", "rollout", "evaluate"),
        "benchmark",
    ]
    imported = {line.split("|")[-1].strip() for line in shown.stderr.splitlines()}
    assert "runtime.subcommands" in imported
    assert not imported & {"numpy", "torch", "tqdm", "export", "training", "_diffusion_rollout"}
    assert run(SCRIPT).stdout == shown.stdout
    assert "accuracy" in run(SCRIPT, "benchmark").stdout


def test_the_version_and_a_mistyped_command():
    assert run(SCRIPT, "--version").stdout == f"diffusion-rollout {version('diffusion-rollout')}\n"
    mistake = run(SCRIPT, "rolout")
    assert mistake.returncode == 2
    assert "'rolout'" in mistake.stderr and "calibrate" in mistake.stderr


def test_every_module_with_a_command_line_has_a_subcommand():
    found = re.findall(r'cli\.parser\("([\w.]+)"', "".join(sources().values()))
    assert sorted(found) == sorted(TABLE.values())


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("words", TABLE)
def test_usage_names_the_command_as_it_was_typed(words, monkeypatch, capsys):
    pytest.importorskip(TABLE[words], exc_type=ImportError)
    assert subcommands.usage_name(TABLE[words]) == f"python -m {TABLE[words]}"
    monkeypatch.setattr(subcommands, "_typed", {})
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *words.split(), "--help"])
    with pytest.raises(SystemExit, match="0"):
        subcommands.main()
    assert capsys.readouterr().out.startswith(f"usage: diffusion-rollout {words} ")


def test_it_and_its_children_work_among_the_users_own_modules():
    for name in ("export.py", "runtime.py", "training/__init__.py", "benchmarks/__init__.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("raise SystemExit('not ours')")
    done = run(SCRIPT, "rollout", *QUICK, "--frames=1", "--output=a.npy")
    assert done.returncode == 0, done.stderr
    assert Path("a.npy").exists()
    # Python puts the current folder first in a child's path too, unless it is given -P.
    children = re.findall(r"sys\.executable, (\S+),", "".join(sources().values()))
    assert set(children) == {'"-P"'}


@in_both_forms
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_an_output_that_nobody_reads_ends_it_quietly(command, unbuffered):
    reading, writing = os.pipe()
    os.close(reading)
    flags = *QUICK, "--frames=1"
    done = run(*command, *flags, "--output=a.npy", stdout=writing, PYTHONUNBUFFERED=unbuffered)
    os.close(writing)
    assert done.returncode == 128 + signal.SIGPIPE
    assert "pipe" not in done.stderr.lower()
    assert Path("a.npy").exists()


def test_any_other_broken_pipe_is_an_error(capsys):
    def main():
        raise BrokenPipeError("to a worker")

    with pytest.raises(SystemExit, match=r"^1$"):
        cli.run(main)
    assert capsys.readouterr().err == "error: to a worker\n"


@in_both_forms
@pytest.mark.parametrize(
    ("number", "word"), [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "terminated")]
)
def test_a_signal_during_the_work_ends_in_a_word(command, number, word):
    with subprocess.Popen(
        [*command, *QUICK, "--frames=100000"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job's is off
    ) as child:
        assert "will not be saved" in child.stderr.readline()
        child.send_signal(number)
        assert child.communicate(timeout=60)[1].splitlines()[-1] == word
    assert child.returncode == 128 + number


def test_a_missing_extra_is_named_by_its_own_packages():
    message = r"absent is not installed.*: pip install matplotlib$"
    with pytest.raises(SystemExit, match=message), cli.needs_extra("plot"):
        importlib.import_module("absent")
    words = shlex.split(extras.install_command("benchmark"))
    assert {"torch>=2.11", "triton", "zarr>=3", "neuraloperator>=2.0"} <= {*words}
    assert len(words) == len({*words})
    assert not [word for word in words if re.match("diffusion|numpy|pytest", word)]


def test_no_message_needs_the_source_folder():
    assert not [path for path, text in sources().items() if "'.[" in text]


def test_the_public_names_are_found_on_first_use():
    assert {"Engine", "forecast", "read"} <= {*runtime.__all__} <= {*dir(runtime)}
    assert runtime.Engine.__name__ == "Engine"
    assert not hasattr(runtime, "absent")


IMPORT_EACH_FIRST = """
import importlib, pkgutil, sys, runtime
for module in [m.name for m in pkgutil.walk_packages(runtime.__path__, "runtime.")]:
    for name in [name for name in sys.modules if name.partition(".")[0] == "runtime"]:
        del sys.modules[name]
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        assert not error.name.startswith("runtime")
assert not {"torch", "export", "training", "benchmarks"} & sys.modules.keys()
"""


def test_any_module_of_runtime_may_be_imported_first_and_none_imports_torch():
    done = run(sys.executable, "-c", IMPORT_EACH_FIRST)
    assert done.returncode == 0, done.stderr
