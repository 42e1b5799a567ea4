"""The core's CUDA path. test_fake_cuda.py also runs this file on the stand-in driver."""

import ctypes
import dataclasses
import gc

import numpy as np
import pytest

from runtime import DeviceError, DivergedError, Engine, InputError, State, _core
from tests.support.denoisers import (
    CAUSAL,
    SPEC,
    assert_same,
    backend,
    causal_copying_engine,
    causal_copying_velocity,
    contexts,
    copy,
    copying_engine,
    copying_velocity,
    cuda,
    joined,
    stream,
    write_bare_engine,
)
from tests.support.gpu import FAKE

pytestmark = pytest.mark.gpu
on_fake = pytest.mark.skipif(not FAKE, reason="counts or sets what only the stand-in driver offers")
LEGACY_STREAM = 1


@pytest.fixture
def path(tmp_path):
    return write_bare_engine(tmp_path / "dit.onnx", minimum=(-2.2, -9), maximum=(2.2, 9))


@pytest.fixture
def settings(path):
    """With a τ that gives each trajectory its own steps."""
    spread = copying_engine(path, "cpu").rollout(contexts(8), 5, ddim_steps=3).uncertainty
    return {"frames": 9, "ddim_steps": 3, "tau": float(np.quantile(spread[:, 2:], 0.25))}


@pytest.fixture
def causal(tmp_path):
    """An engine, and settings under which each trajectory has its own horizons."""
    path = write_bare_engine(tmp_path / "causal.onnx", CAUSAL)
    spread = causal_copying_engine(path, "cpu").rollout(contexts(8), 5, ddim_steps=2).uncertainty
    tau = float(np.quantile(spread, 0.35))
    return path, {"frames": 12, "ddim_steps": 2, "tau": tau, "short_windows": True}


@pytest.fixture
def fake():
    """The stand-in driver, put back as it was afterwards."""
    before = {name: FAKE[name] for name in ("eager", "memory", "version")}
    yield FAKE
    for name, value in before.items():
        FAKE[name] = value


def transfer(device_array, host, to_device):
    """Through the legacy default stream, and without waiting if it is to the device."""
    pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p)
    capsule = device_array.__dlpack__()
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")[0]
    with _core.open_gpu(0):
        ends = (address, host.ctypes.data)
        copy(*(ends if to_device else ends[::-1]), host.nbytes, LEGACY_STREAM)
        if not to_device:
            assert cuda().cuStreamSynchronize(ctypes.c_void_p(LEGACY_STREAM)) == 0
    return device_array if to_device else host


@pytest.mark.parametrize(("samples", "batch"), [(2, 1), (2, 4), (5, 3)])
def test_cuda_window_kernels_give_the_cpus_results(path, settings, samples, batch):
    cpu, gpu = (
        copying_engine(path, device).rollout(contexts(6), samples=samples, batch=batch, **settings)
        for device in ("cpu", "cuda:0")
    )
    assert len({tuple(steps) for steps in cpu.step}) > 1
    np.testing.assert_array_equal(gpu.step, cpu.step)
    assert 0 < cpu.strayed[:, 0].sum() < 6
    np.testing.assert_array_equal(gpu.strayed, cpu.strayed)
    np.testing.assert_array_equal(gpu.frames, cpu.frames)
    np.testing.assert_allclose(gpu.uncertainty, cpu.uncertainty, rtol=2e-7)


def test_the_graph_gives_what_plain_launches_do(path, settings):
    graph, plain = (copying_engine(path, "cuda:0", capture=capture) for capture in (True, False))
    a, b = contexts(5, seed=1), contexts(5, seed=2)
    results = [graph.rollout(start, batch=3, **settings) for start in (a, b, a)]
    for result, start in zip(results, (a, b, a), strict=True):
        assert_same(result, plain.rollout(start, batch=3, **settings))


def test_a_python_denoiser_is_not_called_once_its_graph_exists(path):
    calls = []
    loader = backend(lambda *arguments: calls.append(copying_velocity(*arguments)), capturable=True)
    Engine(path, "cuda:0", backend=loader).rollout(contexts(1), 20, step=1, ddim_steps=3)
    assert len(calls) == 1 + 3  # the warm-up, and the capture


def test_a_padded_tail_changes_nothing(path, settings):
    engine = copying_engine(path, "cuda:0")
    rows = np.random.default_rng(0).integers(5, size=37)
    few = engine.rollout(contexts(5), batch=1, **settings)
    assert_same(engine.rollout(contexts(5)[rows], ids=rows, **settings), few, rows)


def test_windows_agree_with_rollout(path, settings):
    engine = copying_engine(path, "cuda:0")
    windows = list(engine.windows(contexts(1), **settings))
    frames = engine.rollout(contexts(1), **settings).frames[0]
    np.testing.assert_array_equal(np.concatenate([w.frames for w in windows]), frames)
    np.testing.assert_array_equal(windows[0].samples[0, 0], frames[0])


def test_each_slot_reads_only_its_own_horizon(causal):
    path, settings = causal
    cpu = causal_copying_engine(path, "cpu").rollout(contexts(5), batch=1, **settings)
    exact = causal_copying_engine(path, "cpu").rollout(
        contexts(5), **settings | {"short_windows": False}
    )
    assert (cpu.step != exact.step).any()
    engine = causal_copying_engine(path, "cuda:0")
    alone = engine.rollout(contexts(5), batch=1, **settings)
    np.testing.assert_array_equal(alone.step, cpu.step)
    np.testing.assert_allclose(alone.frames, cpu.frames, atol=1e-6)
    assert_same(engine.rollout(contexts(5), batch=3, **settings), alone)
    windows = list(engine.windows(contexts(1), **settings))
    assert len({len(window.uncertainty) for window in windows}) > 1
    for window in windows:
        np.testing.assert_array_equal(window.samples[0, : len(window.frames)], window.frames)


def test_there_is_one_graph_for_each_size_and_horizon(causal):
    path, settings = causal
    calls = []

    def velocity(file, io, rows, frames):
        calls.append((rows, frames))
        causal_copying_velocity(file, io, rows, frames)

    engine = Engine(path, "cuda:0", backend=backend(velocity, capturable=True, causal=True))
    for _ in range(2):
        engine.rollout(contexts(4), batch=2, **settings)
    assert len({frames for _, frames in calls}) > 1
    assert len(calls) == (1 + 2) * len(set(calls))  # the warm-up, and the capture


def test_a_stream_resumes_from_the_states_that_it_hands_over(causal):
    path, settings = causal
    engine = causal_copying_engine(path, "cuda:0")
    expected = engine.rollout(contexts(5), **settings)
    pieces = stream(engine, map(State, contexts(5), range(5)), batch=2, **settings)
    assert_same(joined(pieces, 5), expected)
    firsts = [piece for piece in pieces if piece.time == 0]
    rest = stream(engine, [piece.state for piece in firsts], batch=3, **settings)
    assert_same(joined(firsts + rest, 5), expected)


def test_gpu_arrays_go_in_and_come_out(path, settings):
    engine, start = copying_engine(path, "cuda:0"), contexts(3)
    expected = engine.rollout(start, **settings)
    longer = np.concatenate([start[:, :1] + 1, start, start + 2], axis=1)
    on_gpu = transfer(_core.Array(_core.open_gpu(0), longer.shape), longer, to_device=True)
    result = engine.rollout(on_gpu, given=3, **settings)
    assert result.frames.__dlpack_device__() == (2, 0)
    frames = transfer(result.frames, np.empty_like(expected.frames), to_device=False)
    np.testing.assert_array_equal(frames, expected.frames)

    with pytest.raises(InputError, match="is on cuda:0"):
        copying_engine(path, "cpu").rollout(on_gpu)
    longer[2, 1, 0, 0, 0] = np.nan
    with pytest.raises(InputError, match=r"not finite.*trajectory 2"):
        engine.rollout(transfer(on_gpu, longer, to_device=True), given=3, step=5)


@pytest.mark.skipif(bool(FAKE), reason="PyTorch needs a real GPU")
def test_strided_torch_doubles_on_another_stream(path, settings):
    import torch

    engine, start = copying_engine(path, "cuda:0"), contexts(3)
    with torch.cuda.stream(torch.cuda.Stream()):
        ghosts = torch.zeros(3, 2, 9, 45, 2, dtype=torch.float64, device="cuda")
        inner = ghosts[:, :, 1:-1, 1:-1].permute(0, 1, 4, 2, 3)
        inner.copy_(torch.from_numpy(start))
        frames = torch.from_dlpack(engine.rollout(inner, **settings).frames).cpu()
    np.testing.assert_array_equal(frames, engine.rollout(start, **settings).frames)


def test_divergence_is_reported(path):
    start = contexts(2)
    start[1, -1, 0, 0, 7] = 3e38  # finite, until it is normalised
    with pytest.raises(DivergedError, match="trajectory 1 at frame 1") as raised:
        copying_engine(path, "cuda:0").rollout(start, 7, step=3)
    assert np.isfinite(raised.value.result.frames[0]).all()
    assert np.isnan(raised.value.result.frames[1, 1:]).all()


def test_a_failure_during_capture_leaves_the_engine_usable(path):
    script = [None, None, ValueError("no")]

    def velocity(*arguments):
        if script and (error := script.pop(0)):
            raise error
        copying_velocity(*arguments)

    engine = Engine(path, "cuda:0", backend=backend(velocity, capturable=True))
    with pytest.raises(ValueError, match="no"):
        engine.rollout(contexts(1), 3)
    assert_same(
        engine.rollout(contexts(1), 3), copying_engine(path, "cuda:0").rollout(contexts(1), 3)
    )


def test_a_gpu_that_is_not_there_is_refused(path):
    with pytest.raises(DeviceError, match="no cuda:99"):
        copying_engine(path, "cuda:99")


def test_a_missing_cuda_provider_is_refused(path):
    from runtime.backends.onnxruntime import CUDA, ort

    if CUDA in ort.get_available_providers():
        pytest.skip("onnxruntime-gpu is installed")
    with pytest.raises(DeviceError, match="onnxruntime-gpu"):
        Engine(path, "cuda")


@on_fake
def test_a_window_is_one_graph_launch_with_no_allocation(path, fake):
    engine = copying_engine(path, "cuda:0")
    engine.rollout(contexts(3), 2, step=2)
    names = ("graph_launches", "launches", "allocations")
    before = [fake[name] for name in names]
    engine.rollout(contexts(3), 14, step=2)
    assert [fake[name] - count for name, count in zip(names, before, strict=True)] == [7, 0, 0]


@on_fake
def test_results_do_not_depend_on_when_the_streams_run(path, settings, fake):
    late = copying_engine(path, "cuda:0").rollout(contexts(7), batch=3, **settings)
    fake["eager"] = 1
    assert_same(copying_engine(path, "cuda:0").rollout(contexts(7), batch=3, **settings), late)


@on_fake
def test_the_batch_follows_the_memory_at_hand(path, fake):
    gc.collect()
    sizes = []

    def velocity(file, io, rows):
        sizes.append(io.max_rows)
        copying_velocity(file, io, rows)

    engine = Engine(path, "cuda:0", backend=backend(velocity, True, row_bytes=10**6))
    fake["memory"] = 8 * 10**6
    engine.rollout(contexts(9), 1, ddim_steps=1)
    assert set(sizes) == {6}
    with pytest.raises(DeviceError, match="room for 3"):
        engine.rollout(contexts(9), 1, batch=9)


@on_fake
def test_everything_is_released_and_no_context_stays_current(path, fake):
    gc.collect()
    live = fake["live"]
    engine = copying_engine(path, "cuda:0")
    engine.rollout(contexts(2), SPEC.future)
    assert fake["live"] > live
    del engine
    gc.collect()
    assert (fake["live"], fake["depth"]) == (live, 0)


@on_fake
def test_an_old_driver_is_refused(path, fake):
    fake["version"] = 11080
    with pytest.raises(DeviceError, match="supports CUDA 11"):
        copying_engine(path, "cuda:0")


def test_cuda_window_kernels_add_a_sampled_change_as_the_cpu_does(tmp_path):
    path = write_bare_engine(tmp_path / "change.onnx", change_scale=0.25)
    cpu, gpu = (
        list(copying_engine(path, device).windows(contexts(1), 4, step=2, ddim_steps=2))[-1]
        for device in ("cpu", "cuda:0")
    )
    np.testing.assert_allclose(gpu.samples, cpu.samples, atol=1e-6)
    np.testing.assert_allclose(gpu.frames, cpu.frames, atol=1e-6)
    np.testing.assert_allclose(gpu.uncertainty, cpu.uncertainty, rtol=2e-7)


@pytest.mark.parametrize("noise_values", [0, 37])
def test_the_central_forecast_and_its_members_have_the_cpus_bits(tmp_path, noise_values):
    spec = dataclasses.replace(CAUSAL, central=True, noise_values=noise_values)
    path = write_bare_engine(tmp_path / "central.onnx", spec)
    cpu, gpu = (
        causal_copying_engine(path, device).rollout(
            contexts(3), 7, step=3, ddim_steps=1, members=[0, 1, 0]
        )
        for device in ("cpu", "cuda:0")
    )
    assert_same(gpu, cpu)


def test_the_hindcast_of_the_rate_has_the_cpus_bits(tmp_path):
    spec = dataclasses.replace(CAUSAL, central=True, context=4, change_scale=0.5)
    path = write_bare_engine(tmp_path / "central.onnx", spec)
    cpu, gpu = (
        causal_copying_engine(path, device).hindcast_rates(contexts(1, spec), step=1, ddim_steps=1)
        for device in ("cpu", "cuda:0")
    )
    assert cpu.all() and (gpu == cpu).all()
