"""The tuner's limits: settings that the compiler refuses, deadlines, and targets with no entry."""

import dataclasses
import json
import math
import multiprocessing.dummy
import os
import threading
from types import SimpleNamespace

import pytest

from export.kernels import engine, tiles, tune
from export.kernels.engine import network_of
from export.kernels.paper.shape import Shape
from export.kernels.running.trial import REHEARSAL_CONFIG
from export.kernels.tiles import Tiles
from export.parity import random_model
from runtime.errors import EngineError
from tests.support import commands
from tests.support.models import random_checkpoint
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
        if kernel.source == "paper.layers.embed" and kernel.stages == 2:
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
        if kernel.source == "paper.layers.embed" and setting == (32, 4, 3):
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


def test_a_tuned_order_is_trusted_only_for_the_shape_it_was_checked_on(tmp_path, monkeypatch):
    reference = Shape.of(tiles.REFERENCE_CONFIGS["tokens-640"])
    network = engine.network_of(random_checkpoint(depth=2).model)
    many = engine.variants_for(network, "sm_90")[1]
    few = many | {"attention": dataclasses.replace(many["attention"], slice=32)}
    entry = tiles.table_entry({1: few, 8: many}, reference, "a GPU")
    monkeypatch.setattr(tiles, "TABLE", tmp_path / "tiles.json")
    tiles.TABLE.write_text(tiles.table_text({"sm_90": {"tokens-640": entry}}))
    assert tiles.look_up(reference, "sm_90") == ({1: few, 8: many}, True)
    assert engine.variants_for(network, "sm_90") == {1: many}


def test_the_tuner_keeps_only_right_results_and_equal_bits(tmp_path):
    trial = ScriptedTrial()
    choices = {"block": [trial.wrong, trial.reordered, trial.small, trial.large]}
    variants = tune.search(
        trial, {"block": trial.small}, choices, tune.ROWS, tune.Timings(tmp_path / "t")
    )
    assert variants == {1: {"block": trial.small}, 16: {"block": trial.large}}


class CrashingTrial(ScriptedTrial):
    def predict(self):
        if self.choice == self.wrong:
            os.abort()
        return super().predict()


def test_the_tuner_goes_on_after_a_setting_that_ends_its_process(capfd):
    trial = CrashingTrial()
    choices = {"block": [trial.large, trial.wrong, trial.small]}
    variants, timings = tune.search_apart(
        trial, {"block": trial.large}, choices, tune.ROWS, math.inf
    )
    assert variants == {1: {"block": trial.small}, 16: {"block": trial.large}}
    assert timings.crashed() == {f"block with {trial.wrong}"}
    assert capfd.readouterr().err.count("which crashed") == 1
    with pytest.raises(EngineError, match="ended with status"):
        tune.search_apart(trial, {"block": trial.wrong}, choices, tune.ROWS, math.inf)


def test_the_tuner_rehearses_without_writing(monkeypatch):
    """The search itself is rehearsed by tests/benchmarks/test_gpu.py."""
    before = tiles.TABLE.stat().st_mtime_ns
    entry = json.loads(tiles.TABLE.read_text())["sm_90"]["tokens-640-causal"]
    monkeypatch.setattr(tune, "tune", lambda trial, jobs: tune.Tuned(entry, 1, 1))
    assert json.loads(commands.succeed("export.kernels.tune", "--rehearse").out) == entry
    assert tiles.TABLE.stat().st_mtime_ns == before
