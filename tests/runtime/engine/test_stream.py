"""`Engine.stream` against `Engine.rollout`."""

import dataclasses
import threading
import tracemalloc

import numpy as np
import pytest

from runtime import InputError, State
from tests.support.denoisers import (
    CAUSAL,
    assert_same,
    causal_engine,
    contexts,
    joined,
    lenient,
    stream,
    toy_network,
    write_bare_engine,
)

FRAMES = 14


@pytest.fixture
def path(tmp_path):
    fit = lenient(2, 9.0, tolerance=0.3, error_gain=0.1, short_windows=True)
    spec = dataclasses.replace(
        CAUSAL, ddim_steps=2, calibrations=(fit,), minimum=(-6, -10), maximum=(6, 10)
    )
    return write_bare_engine(tmp_path / "dit.onnx", spec)


@pytest.fixture
def toy(path):
    return causal_engine(path, toy_network)


def fresh(start):
    return [State(context, row, member=row % 2) for row, context in enumerate(start)]


@pytest.mark.parametrize("seed", range(6))
def test_a_run_that_is_stopped_anywhere_resumes_bit_for_bit(toy, seed):
    start, rng = contexts(5, seed=seed), np.random.default_rng(seed)
    start[3, 0, 0, 0, 0] = 50  # it strays, and then the context no longer shows it
    expected = toy.rollout(start, FRAMES, seed=seed, members=np.arange(5) % 2)
    assert len(np.unique(expected.step)) > 1 and 0 < expected.trusted.mean() < 1
    left, kept, runs = dict(enumerate(fresh(start))), [], 0

    def sink(pieces):
        if next(calls):
            raise OSError("the disk is full")
        kept.extend(pieces)
        left.update({piece.id: piece.state for piece in pieces})

    while states := [state for state in left.values() if state]:
        calls, runs = iter([0] * rng.integers(1, 3) + [1]), runs + 1
        try:
            toy.stream(states, sink, FRAMES, seed=seed, batch=int(rng.integers(1, 5)))
        except OSError as error:
            assert "disk" in str(error)
    assert runs > 2
    result = joined(kept, 5)
    assert_same(result, expected)
    np.testing.assert_array_equal(result.withheld, expected.withheld)
    np.testing.assert_array_equal(result.gathered, expected.gathered)
    np.testing.assert_array_equal(result.error_estimate, expected.error_estimate)


def test_pieces_say_where_they_belong(toy):
    pieces = []
    windows = toy.stream(fresh(contexts(3)), pieces.extend, FRAMES, batch=2)
    assert windows == len(pieces)
    for row in range(3):
        own = [piece for piece in pieces if (piece.id, piece.member) == (row, row % 2)]
        ends = np.cumsum([len(piece.frames) for piece in own]).tolist()
        assert [piece.time for piece in own] == [0, *ends[:-1]] and ends[-1] == FRAMES
        assert [piece.state and piece.state.done for piece in own] == [*ends[:-1], None]
    assert toy.stream([], pieces.extend) == 0


def test_states_are_drawn_as_slots_free_and_memory_stays_flat(toy):
    def peak(count, frames):
        ahead = 0

        def states():
            nonlocal ahead
            for row in range(count):
                ahead += 1
                assert ahead <= 2 * 2  # those in the slots, and those that the sink is still given
                yield State(contexts(1, seed=row)[0], row)

        def sink(pieces):
            nonlocal ahead
            ahead -= sum(piece.state is None for piece in pieces)

        tracemalloc.start()
        try:
            toy.stream(states(), sink, frames, step=5, batch=2)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    usual = peak(6, 20)
    assert max(peak(60, 20), peak(6, 400)) < 2 * usual


def test_the_sink_works_while_the_next_window_runs(path):
    windows, writing, overlapped = [], threading.Event(), threading.Event()

    def network(*inputs):
        windows.append(None)
        if len(windows) == 5 and writing.wait(30):  # after the hindcast and a window
            overlapped.set()
        return toy_network(*inputs)

    def sink(pieces):
        writing.set()
        assert overlapped.wait(30)
        assert np.finfo(np.float32).tiny * np.float32(0.5) > 0

    assert causal_engine(path, network).stream(fresh(contexts(1)), sink, 2, step=1) == 2


def test_a_diverging_trajectory_ends_early_and_spares_the_others(path, toy):
    def network(context, x, level):
        v = toy_network(context, x, level)
        v[:, 2:] = np.nan if context[0, 0, 0, 0, 0] > 100 else v[:, 2:]
        return v

    start = contexts(2)
    start[1, 0, 0, 0, 0] = 77
    pieces = stream(causal_engine(path, network), fresh(start), 9, step=4)
    (failed,) = [piece for piece in pieces if piece.id == 1]
    assert (failed.diverged, failed.state, len(failed.frames)) == (True, None, 2)
    assert sum(piece.diverged for piece in pieces) == 1
    assert_same(joined(pieces, 1), toy.rollout(start[0], 9, step=4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"done": FRAMES}, "done must be from 0 to 13"),
        ({"done": -1}, "done must be 0 or more"),
        ({"horizon": 6}, "horizon must be from 0 to 5"),
        ({"gathered": np.nan}, "gathered must be 0 or more"),
        ({"member": 2**32}, "member must be at most"),
        ({"context": contexts(2)}, "id 4 cannot be used: its context holds 2"),
        ({"context": contexts(1)[0, :1]}, "forecasts from 2 observed frames"),
        ({"context": contexts(1) * np.inf}, "id 4 cannot be used"),
    ],
)
def test_bad_states_are_refused(toy, change, message):
    with pytest.raises(InputError, match=message):
        stream(toy, [dataclasses.replace(State(contexts(1), 4), **change)], FRAMES)
    with pytest.raises(InputError, match="not ndarray"):
        stream(toy, contexts(2), FRAMES)
