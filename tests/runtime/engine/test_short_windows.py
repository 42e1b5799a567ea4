"""Causal engines predict only the frames that may be accepted."""

import dataclasses

import numpy as np
import pytest

from runtime import Calibration, EngineError, InputError
from tests.support import oracle
from tests.support.denoisers import (
    CAUSAL,
    SPEC,
    assert_same,
    causal_engine,
    contexts,
    function_engine,
    toy_network,
    write_bare_engine,
)


@pytest.fixture
def path(tmp_path):
    return write_bare_engine(tmp_path / "dit.onnx", CAUSAL)


@pytest.fixture
def toy(path):
    return causal_engine(path, toy_network)


@pytest.fixture
def settings(toy):
    spread = toy.rollout(contexts(6), 5, ddim_steps=2).uncertainty
    return {"tau": float(np.quantile(spread, 0.3)) * 1.001, "ddim_steps": 2, "short_windows": True}


@pytest.mark.parametrize("seed", range(4))
def test_rollouts_match_the_oracle(toy, seed):
    start, samples = contexts(4, seed=seed), 2 + seed
    settings = {"samples": samples, "ddim_steps": 2, "seed": seed}
    tau = float(np.quantile(toy.rollout(start, 5, **settings).uncertainty, 0.3)) * 1.001
    steps = []
    for short in (True, False):
        result = toy.rollout(start, 25, tau=tau, short_windows=short, batch=3, **settings)
        assert result.short_windows == short
        steps.append(result.step)
        for row in range(4):
            frames, uncertainty, step = oracle.rollout(
                toy_network, SPEC, start[row], 25, tau, samples, 2, seed, row, short=short
            )
            np.testing.assert_array_equal(result.step[row], step)
            np.testing.assert_allclose(result.frames[row], frames, atol=1e-4)
            np.testing.assert_allclose(result.uncertainty[row], uncertainty, rtol=1e-4)
    assert (steps[0] != steps[1]).any()  # the toy's spread is not monotone


def test_the_horizon_shrinks_with_the_step_and_grows_back(path):
    passing = iter([1, 1, 5, 5, 5, 3, 2, 0, 5])

    def network(context, x, level):
        v = np.zeros_like(x)
        v[1, next(passing) :] = 1
        return v

    engine = causal_engine(path, network)
    windows = list(engine.windows(contexts(1), 21, tau=1, ddim_steps=1, short_windows=True))
    assert [len(window.uncertainty) for window in windows] == [5, 2, 2, 4, 5, 5, 4, 3, 2]
    assert [window.step for window in windows] == [1, 1, 2, 4, 5, 3, 2, 1, 2]
    assert all(window.samples.shape[:2] == (2, len(window.uncertainty)) for window in windows)


@pytest.mark.parametrize("step", [1, 3, 5])
def test_a_fixed_step_predicts_just_its_frames_and_changes_nothing(path, tmp_path, step):
    sizes = set()
    engine = causal_engine(path, lambda c, x, t: sizes.add(x.shape[1]) or toy_network(c, x, t))
    whole = function_engine(write_bare_engine(tmp_path / "full.onnx"), toy_network)
    assert_same(engine.rollout(contexts(3), 7, step=step), whole.rollout(contexts(3), 7, step=step))
    assert sizes == {step}


@pytest.mark.parametrize("batch", [2, 3, 40])
def test_results_do_not_depend_on_the_neighbours(toy, settings, batch):
    alone = toy.rollout(contexts(6), 15, batch=1, **settings)
    assert len({tuple(steps) for steps in alone.step}) > 1
    rows = np.random.default_rng(batch).integers(6, size=batch + 5)
    assert_same(toy.rollout(contexts(6)[rows], 15, batch=batch, ids=rows, **settings), alone, rows)


def test_a_back_end_for_whole_windows_gives_the_same(path, toy, settings):
    whole = function_engine(path, toy_network)
    assert_same(*(engine.rollout(contexts(4), 15, **settings) for engine in (whole, toy)))
    for a, b in zip(*(e.windows(contexts(1), 15, **settings) for e in (whole, toy)), strict=True):
        np.testing.assert_array_equal(a.samples, b.samples)


def test_the_default_is_the_calibrations_for_the_ddim_steps_in_use(tmp_path):
    fits = (Calibration(1, 9.0, short_windows=True), Calibration(2, 9.0))
    spec = dataclasses.replace(CAUSAL, ddim_steps=1, calibrations=fits)
    engine = causal_engine(write_bare_engine(tmp_path / "dit.onnx", spec), toy_network)
    for keywords, short in [
        ({}, True),
        ({"tau": 3.0}, True),
        ({"short_windows": False}, False),
        ({"step": 2}, False),
        ({"ddim_steps": 2}, False),
        ({"ddim_steps": 3, "tau": 3.0}, False),
    ]:
        assert engine.rollout(contexts(1), 1, **keywords).short_windows == short


def test_the_full_mask_allows_neither_short_windows_nor_a_causal_back_end(tmp_path):
    spec = dataclasses.replace(SPEC, calibrations=(Calibration(10, 9.0, short_windows=True),))
    path = write_bare_engine(tmp_path / "dit.onnx", spec)
    engine = function_engine(path, toy_network)
    assert not engine.settings().short_windows
    with pytest.raises(InputError, match="number of frames in x"):
        engine.denoise(contexts(1), contexts(1), 0.5)
    with pytest.raises(EngineError, match="for causal engines"):
        causal_engine(path, toy_network)
