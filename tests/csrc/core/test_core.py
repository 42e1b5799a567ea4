"""The core's window loop against the float64 oracle, with networks written in Python."""

import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from runtime import Calibration, DivergedError, InputError, Settings
from tests.support import oracle
from tests.support.denoisers import (
    SPEC,
    assert_same,
    contexts,
    function_engine,
    lenient,
    toy_network,
    write_bare_engine,
)

TAU = 9.0  # between the toy network's smallest and largest uncertainty


@pytest.fixture
def path(tmp_path):
    return write_bare_engine(tmp_path / "dit.onnx")


@pytest.fixture
def toy(path):
    return function_engine(path, toy_network)


def scripted_window(path, samples, **settings):
    """With one DDIM step the samples are -v, so a test can choose them."""
    engine = function_engine(path, lambda *inputs: -samples)
    return next(engine.windows(contexts(1), samples=len(samples), ddim_steps=1, **settings))


def samples_with_spread(spreads):
    """Two samples that differ in one element of each frame, with the given uncertainties."""
    samples = np.ones((2, SPEC.future, *SPEC.frame_shape), np.float32)
    samples[1, :, 1, 3, 5] += np.sqrt(2) * np.array(spreads)
    return samples


def test_the_oracles_generator_gives_philoxs_published_answers():
    assert oracle.philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    ones = oracle.MASK
    assert oracle.philox((ones,) * 4, (ones,) * 2) == (
        0x408F276D,
        0x41C83B0E,
        0xA20BC7C6,
        0x6D5451FD,
    )


@pytest.mark.parametrize("seed", range(6))
def test_rollouts_match_the_oracle(toy, seed):
    rng = np.random.default_rng(seed)
    samples, ddim_steps, frames = (
        int(rng.integers(2, 6)),
        int(rng.integers(2, 11)),
        int(rng.integers(9, 25)),
    )
    ids, noise_seed = rng.integers(2**64, size=4, dtype=np.uint64), 2**63 + seed
    start = contexts(4, seed=seed)
    settings = {"samples": samples, "ddim_steps": ddim_steps, "seed": noise_seed}
    tau = float(np.quantile(toy.rollout(start, 5, **settings).uncertainty, 0.3)) * 1.001
    result = toy.rollout(start, frames, tau=tau, ids=ids, batch=3, **settings)
    assert len(np.unique(result.step)) > 1
    for row in range(4):
        expected = oracle.rollout(
            toy_network,
            SPEC,
            start[row],
            frames,
            tau,
            samples,
            ddim_steps,
            noise_seed,
            int(ids[row]),
        )
        np.testing.assert_array_equal(result.step[row], expected[2])
        np.testing.assert_allclose(result.frames[row], expected[0], atol=1e-4)
        np.testing.assert_allclose(result.uncertainty[row], expected[1], rtol=1e-4)


@pytest.mark.parametrize(
    ("spreads", "step"),
    [
        ([1, 2, 3, 4, 5], 2),
        ([1, 9, 9, 1, 9], 4),
        ([9, 9, 9, 9, 1], 5),
        ([9, 9, 9, 9, 9], 1),
        ([9, 1, 9, 9, 9], 2),
        ([0, 0, 0, 0, 0], 5),
    ],
)
def test_the_step_is_the_last_frame_under_tau(path, spreads, step):
    window = scripted_window(path, samples_with_spread(spreads), tau=2.5)
    np.testing.assert_allclose(window.uncertainty, spreads, rtol=1e-6)
    assert window.step == step == oracle.step_size(spreads, 2.5)


def test_uncertainty_equal_to_tau_is_not_under_it(path):
    samples = samples_with_spread([1, 2, 3, 4, 5])
    third = float(scripted_window(path, samples, step=1).uncertainty[2])
    assert scripted_window(path, samples, tau=third).step == 2
    assert scripted_window(path, samples, tau=np.nextafter(third, np.inf)).step == 3
    assert scripted_window(path, samples_with_spread([0] * 5), tau=0).step == 1


@pytest.mark.parametrize("count", [2, 3, 17])
@pytest.mark.parametrize(("offset", "spread"), [(1e4, 2e-3), (1, 1e-7), (0, 1e25)])
def test_the_reduction_neither_cancels_nor_overflows(path, count, offset, spread):
    rng = np.random.default_rng(count)
    shape = (SPEC.future, *SPEC.frame_shape)
    samples = (
        offset * rng.uniform(1, 2, shape) + spread * rng.standard_normal((count, *shape))
    ).astype(np.float32)
    window = scripted_window(path, samples, step=1)
    np.testing.assert_allclose(window.uncertainty, oracle.uncertainty(samples), rtol=2e-7)


def test_noise_is_standard_and_differs_across_everything(path):
    seen = []

    def network(context, x, level):
        seen.append(x.reshape(-1, x[0, 0].size).copy())
        return 0 * x

    engine = function_engine(path, network)
    for seed in (0, 1):
        engine.rollout(np.zeros_like(contexts(3)), 3, step=1, ddim_steps=1, seed=seed, batch=3)
    frames = np.concatenate(seen)
    assert (
        len(frames) == 2 * 3 * 3 * 2 * SPEC.future
    )  # seeds, windows, trajectories, samples, leads
    assert np.abs(np.corrcoef(frames) - np.eye(len(frames))).max() < 0.22
    assert abs(frames.mean()) < 0.01
    assert frames.var() == pytest.approx(1, abs=0.02)
    assert np.mean(frames**4) == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("batch", [1, 2, 3, 240])
def test_results_do_not_depend_on_batch_or_order(toy, batch):
    start = contexts(7)
    whole = toy.rollout(start, 11, tau=TAU, ddim_steps=3, batch=7)
    assert len({tuple(steps) for steps in whole.step}) > 1
    rows = np.random.default_rng(batch).integers(7, size=250 if batch == 240 else 9)
    assert_same(
        toy.rollout(start[rows], 11, tau=TAU, ddim_steps=3, batch=batch, ids=rows), whole, rows
    )


def test_a_finished_slot_is_refilled_at_once(path):
    sizes = []
    engine = function_engine(
        path, lambda *inputs: sizes.append(len(inputs[0]) // 2) or toy_network(*inputs)
    )
    tau = float(np.quantile(engine.rollout(contexts(9), 5, ddim_steps=1).uncertainty, 0.2))
    sizes.clear()
    result = engine.rollout(contexts(9), 12, tau=tau, ddim_steps=1, batch=4)
    assert sum(sizes) == result.windows
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] == 4 > sizes[-1]


def test_a_call_leaves_nothing_behind_for_the_next(toy):
    a, b = contexts(2, seed=1), contexts(2, seed=2)
    first, other, again = (toy.rollout(start, 8, tau=TAU) for start in (a, b, a))
    assert_same(first, again)
    assert not np.allclose(first.frames, other.frames)
    np.testing.assert_array_equal(a, contexts(2, seed=1))


def test_a_shorter_rollout_is_the_front_of_a_longer(toy):
    short, long = (toy.rollout(contexts(2), frames, tau=TAU) for frames in (4, 13))
    for name in ("frames", "uncertainty", "step"):
        np.testing.assert_array_equal(getattr(short, name), getattr(long, name)[:, :4])


def test_windows_agree_with_rollout_and_with_eq_4(toy):
    start = contexts(3)
    result = toy.rollout(start, 13, tau=TAU, samples=3)
    windows = []
    for window in toy.windows(start[2], 13, tau=TAU, samples=3, ids=2):
        windows.append(window)
        toy.rollout(start[:1], 1, samples=3)  # another call in between disturbs nothing
    np.testing.assert_array_equal(np.concatenate([w.frames for w in windows]), result.frames[2])
    for window in windows:
        np.testing.assert_array_equal(window.samples[0, : len(window.frames)], window.frames)
        normalised = window.samples / np.reshape(SPEC.std, (-1, 1, 1))
        np.testing.assert_allclose(window.uncertainty, oracle.uncertainty(normalised), rtol=1e-5)
        assert window.step == oracle.step_size(window.uncertainty, TAU)
    assert toy.rollout(start[2], 13, tau=TAU, samples=3, ids=2).mean_step == np.mean(
        [w.step for w in windows]
    )


def test_threads_can_share_an_engine(toy):
    def run(seed):
        return toy.rollout(contexts(2), 9, tau=TAU, seed=seed % 2)

    with ThreadPoolExecutor(4) as pool:
        for seed, result in enumerate(list(pool.map(run, range(12)))):
            assert_same(result, run(seed))


def test_the_calibration_gives_tau_and_trust_for_its_own_ddim_steps(tmp_path):
    calibration = lenient(ddim_steps=4, tau=TAU, tolerance=0.3, error_gain=0.15, error_power=1.5)
    spec = dataclasses.replace(SPEC, calibrations=(calibration,))
    engine = function_engine(write_bare_engine(tmp_path / "dit.onnx", spec), toy_network)

    result = engine.rollout(contexts(3), 30, ddim_steps=4)
    assert result.tau == TAU
    assert (np.diff(result.gathered) >= 0).all()
    assert (result.gathered >= result.uncertainty).all()
    smallest = np.linalg.norm(result.frames / np.reshape(SPEC.std, (2, 1, 1)), axis=(3, 4)).min(2)
    estimate = 0.15 * (result.gathered / smallest) ** 1.5
    np.testing.assert_allclose(result.error_estimate, estimate, rtol=1e-5)
    np.testing.assert_array_equal(result.trusted, np.maximum.accumulate(estimate, axis=1) < 0.3)
    assert result.trusted[:, 0].all()
    assert not result.trusted[:, -1].any()

    single = engine.rollout(contexts(3), 6, ddim_steps=4, step=1)
    np.testing.assert_allclose(single.gathered, single.uncertainty.cumsum(axis=1), rtol=1e-6)

    other = engine.rollout(contexts(3), 7, ddim_steps=5)
    assert other.tau is None
    assert (other.step == SPEC.future).all()
    assert not other.trusted.any()

    unfitted = dataclasses.replace(SPEC, calibrations=(Calibration(10, TAU, tolerance=0.1),))
    engine = function_engine(write_bare_engine(tmp_path / "dit.onnx", unfitted), toy_network)
    assert not engine.rollout(contexts(1), 1).trusted.any()


def test_a_context_far_outside_the_training_data_is_never_trusted(tmp_path):
    fits = (lenient(ddim_steps=10, tau=TAU, tolerance=1e9, error_gain=1),)
    spec = dataclasses.replace(SPEC, minimum=(-6, -10), maximum=(6, 10), calibrations=fits)
    engine = function_engine(write_bare_engine(tmp_path / "dit.onnx", spec), toy_network)
    start = contexts(5)
    start[1, 0, 0, 6, 42], start[2, 1, 1, 0, 0] = 9.1, -15.1  # over a quarter of the range outside
    start[3, 0, 0, 6, 42], start[4, 1, 1, 0, 0] = 8.9, -14.9
    result = engine.rollout(start, 12)
    assert result.trusted.tolist() == [[row not in (1, 2)] * 12 for row in range(5)]
    np.testing.assert_array_equal(result.strayed, ~result.trusted)


@pytest.mark.parametrize("poison", [np.nan, np.inf, 3e38])  # the last overflows in physical units
def test_a_diverging_trajectory_is_named_and_spares_the_others(path, poison):
    start = contexts(3)
    start[1, 0, 0, 0, 0] = 77

    def network(context, x, level):
        v = toy_network(context, x, level)
        v[context[:, 0, 0, 0, 0] > 100, 2, 1, 6, 42] = poison
        return v

    engine = function_engine(path, network)
    with pytest.raises(DivergedError, match="trajectory 1 at frame 2") as raised:
        engine.rollout(start, 9, step=4, ddim_steps=1, batch=2)
    result, healthy = (
        raised.value.result,
        function_engine(path, toy_network).rollout(start, 9, step=4, ddim_steps=1),
    )
    np.testing.assert_array_equal(result.frames[[0, 2]], healthy.frames[[0, 2]])
    np.testing.assert_array_equal(result.frames[1, :2], healthy.frames[1, :2])
    assert np.isnan(result.frames[1, 2:]).all()
    assert not result.step[1, 2:].any()
    with pytest.raises(DivergedError, match="frame 2"):
        list(engine.windows(start[1], 9, step=4, ddim_steps=1))
    # A frame that is not accepted does no harm.
    assert np.isfinite(engine.rollout(start, 2, step=2, ddim_steps=1).frames).all()


def test_subnormals_are_flushed_in_the_network_and_nowhere_else(path):
    def halve_the_smallest_normal():
        return np.finfo(np.float32).tiny * np.float32(0.5)

    inside = []
    engine = function_engine(
        path, lambda c, x, level: inside.append(halve_the_smallest_normal()) or x
    )
    engine.rollout(contexts(1), 1, ddim_steps=1)
    assert inside == [0]
    assert halve_the_smallest_normal() > 0


def test_an_interrupted_rollout_leaves_the_engine_usable(toy):
    def interrupt(frames):
        raise KeyboardInterrupt

    before = toy.rollout(contexts(2), 9, tau=TAU)
    with pytest.raises(KeyboardInterrupt):
        toy.rollout(contexts(2), 9, tau=TAU, progress=interrupt)
    counts = []
    assert_same(toy.rollout(contexts(2), 9, tau=TAU, progress=counts.append), before)
    assert sum(counts) == 18


def test_a_dropped_engine_releases_its_back_end(path):
    def network(*inputs):
        return toy_network(*inputs)

    engine, alive = function_engine(path, network), weakref.ref(network)
    engine.rollout(contexts(1), 2)
    del engine, network
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"frames": 0}, "frames must be 1 or more"),
        ({"frames": 2.5}, "whole number"),
        ({"frames": 10**12}, "at most"),
        ({"step": 6}, "step must be from 1 to 5"),
        ({"step": 2, "tau": 1.0}, "not both"),
        ({"tau": -1}, "tau must be 0 or more"),
        ({"tau": np.nan}, "tau must be 0 or more"),
        ({"samples": 1}, "samples must be 2 or more"),
        ({"samples": 10**6}, "samples must be from 2 to 256"),
        ({"ddim_steps": 0}, "ddim_steps"),
        ({"ddim_steps": 10**6}, "ddim_steps must be from 1 to 1000"),
        ({"seed": -1}, "seed"),
        ({"batch": 0}, "batch"),
        ({"batch": 10**6}, "batch must be at most 32767"),
        ({"short_windows": True}, "need a causal engine"),
        ({"short_windows": "no"}, "True, False or None"),
        ({"members": [0, 2**32]}, "a member"),
        ({"ids": [1]}, "each of the 2"),
        ({"ids": [0, -1]}, "an id"),
        ({"given": 1}, "from 2 observed frames"),
        ({"given": 3}, "holds only 2"),
    ],
)
def test_bad_settings_are_refused(toy, settings, message):
    with pytest.raises(InputError, match=message):
        toy.rollout(contexts(2), **settings)


def test_an_output_too_large_for_memory_is_refused(toy):
    with pytest.raises(InputError, match="ask for fewer, or use"):
        toy.rollout(contexts(1000), 10**8)


def test_the_engine_gives_the_default_ddim_steps(tmp_path, toy):
    spec = dataclasses.replace(SPEC, ddim_steps=2, calibrations=(Calibration(2, TAU),))
    free = function_engine(write_bare_engine(tmp_path / "free.onnx", spec), toy_network)
    fixed = write_bare_engine(tmp_path / "fixed.onnx", spec, ddim_steps_fixed=True)
    fixed = function_engine(fixed, toy_network)
    for engine in (free, fixed):
        result = engine.rollout(contexts(2), 7, samples=3)
        assert (result.ddim_steps, result.samples, result.short_windows) == (2, 3, False)
        assert engine.settings() == Settings(TAU, None, 2, 2, False)
        assert_same(result, toy.rollout(contexts(2), 7, tau=TAU, samples=3, ddim_steps=2))
    assert free.settings(ddim_steps=3) == Settings(None, SPEC.future, 2, 3, False)
    with pytest.raises(InputError, match=r"made for 2 DDIM step\(s\) and cannot take 3"):
        fixed.rollout(contexts(1), ddim_steps=3)


def test_ensemble_members_have_their_own_noise(toy):
    start, members = contexts(1).repeat(3, axis=0), [0, 1, 2**32 - 1]
    result = toy.rollout(start, 6, tau=TAU, ddim_steps=2, ids=[7] * 3, members=members)
    assert len({frames.tobytes() for frames in result.frames}) == 3
    for frames, member in zip(result.frames, members, strict=True):
        expected = oracle.rollout(toy_network, SPEC, start[0], 6, TAU, 2, 2, 0, 7, member)
        np.testing.assert_allclose(frames, expected[0], atol=1e-4)
    window = next(toy.windows(start[0], tau=TAU, ddim_steps=2, ids=7, members=1))
    np.testing.assert_array_equal(window.frames[0], result.frames[1, 0])


def test_bad_arrays_are_refused(toy):
    start = contexts(2)
    for array in (start.swapaxes(3, 4), start[:, :, :1], start[0, 0], start[:0]):
        with pytest.raises(InputError, match=r"\(any, 2 or more, 2, 7, 43\)"):
            toy.rollout(array)
    with pytest.raises(InputError, match="real numbers"):
        toy.rollout(start.astype(complex))
    with pytest.raises(InputError, match="cannot be read as an array"):
        toy.rollout([[1], [2, 3]])
    with pytest.raises(InputError, match="masked"):
        toy.rollout(np.ma.masked_greater(start, 2))
    with pytest.raises(InputError, match="one trajectory"):
        toy.windows(start)
    for value in (np.nan, 1e300):
        wide = start.astype(np.float64)
        wide[1, 1, 0, 3, 4] = value
        with pytest.raises(InputError, match=r"trajectory 1, frame 1, channel 0 .* x=3, y=4"):
            toy.rollout(wide)


def test_the_context_is_the_last_of_the_given_frames_in_any_layout(toy):
    start = contexts(2)
    expected = toy.rollout(start, 3)
    unused = np.full_like(start, np.nan)
    assert_same(toy.rollout(np.concatenate([unused, start, unused], axis=1), 3, given=4), expected)
    for array in (np.asfortranarray(start), start.astype(">f8"), start.tolist()):
        assert_same(toy.rollout(array, 3), expected)
