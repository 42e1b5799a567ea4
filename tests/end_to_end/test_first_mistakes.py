"""What a newcomer is likely to type, and what each command answers."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from runtime import Engine, backends, bundled, cli, readers
from tests.support.commands import refusal, succeed
from tests.support.interruptions import interrupted
from training import flags
from training.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("in_tmp_path")
ROLLOUT = "runtime.rollout --backend=onnxruntime"
TRAIN = "training.train --output=m.safetensors --device=cpu --steps=1"


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        (f"{ROLLOUT} --input=nope.nc", "error: nope.nc does not exist"),
        (f"{ROLLOUT} --engine=cahn_hilliard", "nor a bundled model (anisotropic-diffusion, cahn-"),
        (f"{ROLLOUT} --engine=ch.npy", "ch.npy is a data file, not an engine; pass it as --input"),
        (f"{ROLLOUT} --data=ch.npy", "from 4 observed frames, and the input holds only 1"),
        (f"{ROLLOUT} --given=1", "--given is 1; make it 4 or more"),
        (f"{ROLLOUT} --step=50", "pass --frames 50"),
        (f"{ROLLOUT} --ddim-steps=5", "leave out --ddim-steps"),
        (f"{ROLLOUT} --frames=ten", "--frames: must be a whole number, not 'ten'"),
        (f"{ROLLOUT} --tau=big", "--tau: must be a number"),
        (f"{ROLLOUT} stray", "unrecognized arguments: stray"),
        ("export ch.npy --output=a.onnx", "ch.npy holds data, not a model"),
        ("training.distill ch.npy --data=ch.npy --output=m.safetensors", "holds data, not a model"),
        (f"{TRAIN} --input=ch.npy", "10 frames in a row (--context 4 + --future 6)"),
        (f"{TRAIN} --data=ch.npy --channels u v", "which is 1, and it gives 2"),
        (f"{TRAIN} --data=ch.npy --periodic x,z", "takes x, y, not 'z'"),
    ],
)
def test_a_mistake_is_answered_in_two_lines(command, answer):
    np.save("ch.npy", np.load(bundled.start("cahn-hilliard"))[:, :1])
    message = refusal(*command.split())
    assert answer in message and len(message.splitlines()) <= 2


@pytest.mark.parametrize(
    "words",
    [
        "a.nc --fields u v",
        "--fields u,v a.nc",
        "a.nc --fields=u v --axes T X Y",
        "a.nc --fields u, v",
    ],
)
def test_fields_are_parted_by_commas_or_spaces_and_leave_a_files_name_alone(words):
    parser = cli.parser("test", None)
    parser.add_argument("file")
    readers.add_arguments(parser)
    args = parser.parse_args(words.split())
    assert (args.file, readers.roles.split(args.fields)) == ("a.nc", ["u", "v"])


@pytest.mark.parametrize(
    ("words", "names"), [(["u,v"], ("u", "v")), (["u, east", "v"], ("u, east", "v"))]
)
def test_commas_part_channels_unless_they_are_in_a_name(words, names):
    np.save("a.npy", np.random.default_rng(0).normal(size=(2, 3, 2, 8, 8)))
    sizes = "--preset=tiny", "--context=2", "--future=1", "--axes=NTCXY", "--periodic=x,y"
    succeed(*TRAIN.split(), "--input=a.npy", *sizes, "--channels", *words)
    trained = Checkpoint.load(Path("m.safetensors"))
    assert (trained.spec.channels, trained.model.config.periodic) == (names, (True, True))

    distill = "training.distill", "m.safetensors", "--data=a.npy", "--axes=NTCXY", "--steps=1"
    distill += "--output=d.safetensors", "--validation=0", "--resume"
    np.save("a.npy", np.random.default_rng(1).normal(size=(2, 5, 2, 8, 8)))
    succeed(*distill)
    assert "already complete" in succeed(*distill).out
    assert "with --ddim-steps 1." in refusal(*distill, "--ddim-steps=2")
    np.save("a.npy", np.load("a.npy")[::-1])
    assert "other data" in refusal(*distill)


def test_only_a_model_of_a_bundled_system_runs_without_an_input():
    paper = Engine("cahn-hilliard-paper", backend="onnxruntime").spec
    as_first_released = dataclasses.replace(paper, system="")
    assert bundled.system_of(as_first_released) == "cahn-hilliard"
    own = dataclasses.replace(as_first_released, mean=(0.5,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runtime.engine_flags.open_engine", lambda *_: SimpleNamespace(spec=own))
        assert "with --input" in refusal("runtime.rollout", "--engine=own.onnx")


WITHOUT_THE_EXTRA = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "triton", "safetensors"]))
for module in sys.argv[1:]:
    sys.argv[1:] = ["--help"]
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as stop:
        assert stop.code == 0, stop.code
"""


def test_help_needs_no_extra():
    modules = "training.simulate", "training.train", "training.distill", "export.calibrate"
    command = sys.executable, "-c", WITHOUT_THE_EXTRA, *modules
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.count("usage:") == len(modules), done.stderr


@pytest.mark.parametrize("make", [flags.train_parser, flags.distill_parser])
def test_every_flag_of_training_says_what_it_does(make):
    for action in make(None)._actions:
        assert not action.help.startswith("default") and "DiT" not in action.help


def test_info_on_data_a_checkpoint_and_an_unfinished_output(toy, small):
    assert "back end" not in succeed("runtime.info", "start.npy").out
    assert json.loads(succeed("runtime.info", "start.npy", "--json").out)["backends"]
    small.save(Path("m.safetensors"))
    assert "τ = 1e+03 at 3 DDIM steps" in succeed("runtime.info", "m.safetensors").out
    interrupted(toy, 5, "--output=f.nc")
    for name in ("f.nc", "f.nc.unfinished"):
        assert "f.nc is unfinished" in refusal("runtime.info", name)


def test_a_back_end_in_the_table_is_the_one_that_runs(small_onnx, monkeypatch):
    def load(file, device, threads):
        raise NotImplementedError("mine")

    monkeypatch.setitem(backends.ONNX_BACKENDS, "mine", load)
    with pytest.raises(NotImplementedError, match="mine"):
        Engine(small_onnx, backend="mine")
