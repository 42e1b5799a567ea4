"""The tuner's limits: settings that the compiler refuses, deadlines, and targets with no entry."""

import json
import math
import multiprocessing.dummy
import threading
from types import SimpleNamespace

import pytest

from export.kernels import tiles, tune
from export.kernels.engine import network_of
from export.kernels.shape import Shape
from export.kernels.tiles import Tiles
from export.kernels.trial import REHEARSAL_CONFIG
from export.parity import random_model
from runtime import EngineError
from tests.support.scripted_trial import ScriptedTrial

CODE = SimpleNamespace(excess=lambda arch: 0)


@pytest.fixture
def trial(monkeypatch):
    """A real network and table. The compilers are threads, so that a test can script them."""
    threads = {"get_context": lambda method: multiprocessing.dummy}
    module = SimpleNamespace(**vars(multiprocessing) | threads)
    monkeypatch.setattr(tune, "multiprocessing", module)
    monkeypatch.setattr(tune, "variants_for", lambda net, arch: tiles.look_up(net.shape, arch)[0])
    network = network_of(random_model(REHEARSAL_CONFIG))
    return SimpleNamespace(network=network, arch="sm_90", compile=None, compiled={})


def test_a_setting_that_the_compiler_refuses_is_skipped_and_mentioned(trial, monkeypatch, capsys):
    def compile_kernel(kernel, arch):
        if kernel.source == "layers.embed" and kernel.stages == 2:
            raise EngineError("its machine code has a register race")
        return SimpleNamespace(excess=lambda arch: 8 * (kernel.constants["TILE"] == 16))

    monkeypatch.setattr(tune, "compile_kernel", compile_kernel)
    _, choices = tune.compile_choices(trial, jobs=1)
    assert {(each.tokens, each.stages) for each in choices["embed"]} == {(32, 3), (64, 3), (128, 3)}
    assert any(each.stages == 2 for each in choices["block"])
    skipped = [line for line in capsys.readouterr().err.splitlines() if "skipping" in line]
    assert len(skipped) == sum(each.stages == 2 for each in tiles.candidates("embed"))
    assert all("embed" in line and "stages=2" in line and "race" in line for line in skipped)


def test_a_compiler_that_never_answers_costs_only_its_setting(trial, monkeypatch, capsys):
    ended = threading.Event()

    def compile_kernel(kernel, arch):
        setting = kernel.constants.get("TILE"), kernel.warps, kernel.stages
        if kernel.source == "layers.embed" and setting == (32, 4, 3):
            ended.wait()
        return CODE

    monkeypatch.setattr(tune, "compile_kernel", compile_kernel)
    monkeypatch.setattr(tune, "COMPILER_SECONDS", 2)
    try:
        _, choices = tune.compile_choices(trial, jobs=2)
    finally:
        ended.set()
    assert set(tiles.candidates("embed")) - set(choices["embed"]) == {Tiles(32)}
    assert "leaving out 1 settings" in capsys.readouterr().err


def test_with_no_time_the_settings_in_use_remain(trial, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(tune, "compile_kernel", lambda kernel, arch: ended.wait() and CODE)
    try:
        start, choices = tune.compile_choices(trial, jobs=1, deadline=0)
    finally:
        ended.set()
    few = tiles.look_up(trial.network.shape, "sm_90")[0][1]
    assert few != start
    assert {kind: set(found) for kind, found in choices.items()} == {
        kind: {start[kind], few[kind]} for kind in start
    }


@pytest.mark.parametrize(("deadline", "tokens"), [(0, 128), (math.inf, 256)])
def test_a_late_search_tries_only_the_settings_in_use(deadline, tokens, tmp_path):
    trial = ScriptedTrial()
    choices = {"block": [trial.large, trial.small, Tiles(256)]}
    variants = tune.search(
        trial, {"block": trial.large}, choices, tune.ROWS, tune.Timings(tmp_path / "t"), deadline
    )
    assert variants == {1: {"block": trial.small}, 16: {"block": Tiles(tokens)}}


def test_the_nearest_settings_come_first_and_none_is_lost():
    start = Tiles(128, 64, 8, 3, park=True)
    ranked = tiles.nearest_first("block", [start])
    assert ranked[0] == start and sorted(map(repr, ranked)) == sorted(
        map(repr, tiles.candidates("block"))
    )
    assert {(each.tokens, each.warps) for each in ranked[:6]} == {(128, 8)}


def test_a_target_with_no_entry_gets_one_and_the_others_stay(tmp_path, monkeypatch):
    before, path = json.loads(tiles.TABLE.read_text()), tmp_path / "tiles.json"
    shape = Shape.of(tiles.REFERENCE_CONFIGS["tokens-640"])
    variants, checked = tiles.look_up(shape, "sm_999")
    assert not checked
    variants = {1: variants[1] | {"embed": Tiles(32)}, 8: variants[1]}
    for name in ("tokens-640", "tokens-2560"):
        tiles.save_entry(path, "sm_999", name, tiles.table_entry(variants, shape, "a GPU"))
    assert json.loads(tiles.TABLE.read_text()) == before
    monkeypatch.setattr(tiles, "TABLE", path)
    assert tiles.look_up(shape, "sm_999") == (variants, True)
    after = json.loads(path.read_text())
    assert list(after.pop("sm_999")) == ["tokens-640", "tokens-2560"] and after == before
