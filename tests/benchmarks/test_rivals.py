"""Each rival computes the rollout that our engines do, given the same noise."""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import no_network, timing
from benchmarks.harness import timed_model, worker
from benchmarks.harness.contenders import CONTENDERS, is_installed
from benchmarks.harness.job import DDIM_STEPS, NOISE, SAMPLES, Job
from benchmarks.rivals import torch_loop, torch_rivals, window
from export import parity
from tests.support import oracle
from tests.support.models import SMALL, random_checkpoint

TRAJECTORIES, WINDOWS = 3, 2
TOLERANCES = {"fp32": 1e-5, "tf32": 5e-3, "fp16": 5e-3, "bf16": 4e-2}

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch's tracer warns of every shape


@pytest.fixture(scope="module")
def case(tmp_path_factory, request):
    mask, change_scale = getattr(request, "param", ("full", 0.0))
    checkpoint = random_checkpoint(**SMALL, mask=mask)
    checkpoint.spec = dataclasses.replace(checkpoint.spec, change_scale=change_scale)
    folder = tmp_path_factory.mktemp("benchmark") / "small"
    timed_model.TimedModel("small", checkpoint.spec, checkpoint).write_inputs(
        folder, TRAJECTORIES, "cpu"
    )

    def job(name, device="cpu"):
        file = folder / CONTENDERS[name].file
        if not file.exists():
            timed_model.build(str(file))
        threads = torch.get_num_threads()
        return Job(name, str(folder), str(file), device, threads, TRAJECTORIES, WINDOWS, 0.0)

    ours = job("dit.onnx-onnxruntime")
    contexts = ours.contexts()
    expected = CONTENDERS[ours.contender].load()(ours).rollout(contexts, WINDOWS, None)
    noise = no_network.core_noise(folder, checkpoint.spec, TRAJECTORIES, WINDOWS)
    mean, std = window.normalisation(checkpoint.spec)

    assert worker.error_of(ours, expected[0, : checkpoint.spec.future]) < TOLERANCES["fp32"]

    def check(started):
        def error(frames):
            return np.linalg.norm((frames - expected) / std) / np.linalg.norm(
                (expected - mean) / std
            )

        drawn = [started.rollout(contexts, WINDOWS, None) for _ in range(2)]
        assert error(started.rollout(contexts, WINDOWS, noise)) < TOLERANCES[started.precision]
        assert error(drawn[0]) > 0.1
        assert not np.allclose(*drawn), "its noise is frozen"

    yield SimpleNamespace(job=job, check=check)
    torch.set_flush_denormal(False)
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def traced(monkeypatch):
    """`torch.compile` traces as usual and runs the graph as it is. Inductor would take minutes."""
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, mode=None, **options: compile_(f, backend="eager", **options)
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield
    torch.compiler.reset()


def start(job):
    return CONTENDERS[job.contender].load()(job)


@pytest.mark.parametrize("name", ["eager", "onnxruntime-cuda"])
def test_uncompiled_rivals_match_on_the_cpu(case, name):
    case.check(start(case.job(name)))


@pytest.mark.parametrize("winner", [0, 3])
def test_openvino_matches_with_either_graph_and_hint(case, monkeypatch, winner):
    pytest.importorskip("runtime.backends.openvino")
    times = iter(np.arange(4) != winner)
    monkeypatch.setattr(timing, "typical", lambda work: next(times))
    started = start(case.job("openvino"))
    assert started.settings.endswith("throughput hint" if winner else "latency hint")
    case.check(started)


@pytest.mark.parametrize(
    ("name", "winner", "settings"),
    [
        ("compile-fp32", 2, "explicit attention, 2 rows"),
        ("compile-bf16", 1, "SDPA attention, 6 rows"),
    ],
)
def test_compiled_cpu_rivals_keep_the_fastest_form_and_match(
    case, traced, monkeypatch, name, winner, settings
):
    times = iter(np.arange(4) != winner)
    monkeypatch.setattr(timing, "typical", lambda work: next(times))
    started = start(case.job(name))
    assert settings in started.settings
    case.check(started)


@pytest.mark.parametrize("case", [("causal", 0.5)], indirect=True)
@pytest.mark.parametrize("name", ["eager", "compile-fp32"])
def test_pytorch_rivals_match_with_a_cached_context_and_a_predicted_change(
    case, traced, monkeypatch, name
):
    monkeypatch.setattr(timing, "typical", lambda work: 1)
    case.check(start(case.job(name)))


@pytest.mark.parametrize("name", ["eager", "compile-fp16"])
def test_compact_rivals_match_in_frames_and_uncertainty(name, traced, monkeypatch, tmp_path):
    from torch._inductor.runtime.benchmarking import benchmarker

    monkeypatch.setattr(benchmarker, "benchmark_gpu", benchmarker.benchmark_gpu)  # to be restored
    sizes = dict(grid=(32, 32), periodic=(False, True), conserved=(1,), attention_every=1)
    checkpoint = random_checkpoint(**SMALL | sizes, compact=True, mask="causal")
    spec = checkpoint.spec
    timed_model.TimedModel("compact", spec, checkpoint).write_inputs(tmp_path, 1, "cpu")
    file = str(tmp_path / CONTENDERS[name].file)
    job = Job(name, str(tmp_path), file, "cpu", torch.get_num_threads(), 1, 1, 0.0)
    started, noise = start(job), np.load(tmp_path / NOISE)
    frames = started.rollout(job.contexts(), 1, noise[None])
    torch.set_flush_denormal(False)
    assert worker.error_of(job, frames[0]) < TOLERANCES[started.precision]
    mean, std = window.normalisation(spec)
    v = parity.predict(checkpoint.model, (job.contexts() - mean) / std, noise[:SAMPLES], 1.0)
    expected = oracle.uncertainty(spec.change_scale * v)
    np.testing.assert_allclose(started.rollout.uncertainty[0], expected, rtol=5e-3)


def test_compiled_gpu_rival_matches_when_rehearsed_on_the_cpu(case, traced, monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    def capture(work, pool=None):
        return SimpleNamespace(replay=work, pool=lambda: None)

    monkeypatch.setattr(torch_loop, "capture", capture)
    monkeypatch.setattr(benchmarker, "benchmark_gpu", benchmarker.benchmark_gpu)  # to be restored
    for name in ("Stream", "current_stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    started = start(case.job("compile-fp16"))
    started.rollout.capture()  # as on a GPU
    model, names = random_checkpoint(**SMALL).model, torch_rivals.GPU_ATTENTION
    usable = [name for name in names if np.isfinite(torch_rivals._sdpa_seconds(model, 2, name))]
    assert usable == ["flash"] and "flash attention" in started.settings
    case.check(started)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["eager", "compile-fp16", "tensorrt", "onnxruntime-cuda"])
def test_rivals_match_on_a_gpu(case, name):
    if not torch.cuda.is_available() or not is_installed(CONTENDERS[name].needs):
        pytest.skip(f"needs a CUDA build of PyTorch, and {CONTENDERS[name].needs or 'no more'}")
    with torch.cuda.stream(torch.cuda.current_stream()):
        case.check(start(case.job(name, "cuda")))


def test_tensorrt_builds_the_plain_graph(case):
    pytest.importorskip("tensorrt_rtx")
    from benchmarks.rivals import gpu_rivals
    from runtime.backends import tensorrt

    plan = gpu_rivals.build_plan(tensorrt.open_library(tensorrt.RTX), case.job("tensorrt"), 6)
    assert len(plan) > 100_000  # it holds the weights


@pytest.mark.parametrize("xp", [np, torch])
@pytest.mark.parametrize("scale", [0, 0.25])
def test_rivals_take_the_papers_step(xp, scale):
    rng = np.random.default_rng(0)
    context = rng.standard_normal((20, 2, 2, 3, 4))
    x = rng.standard_normal((20 * SAMPLES, 5, 2, 3, 4))
    sampled = (x - context[:, -1:].repeat(SAMPLES, axis=0)) / scale if scale else x
    inputs = xp.asarray(context), xp.asarray(sampled)
    _, uncertainty, step, advanced = window.conclude(xp, *inputs, scale, 4.2)
    assert len(set(step.tolist())) > 2
    for row, samples in enumerate(x.reshape(20, SAMPLES, *x.shape[1:])):
        expected = oracle.uncertainty(samples)
        size = oracle.step_size(expected, 4.2)
        np.testing.assert_allclose(uncertainty[row], expected)
        np.testing.assert_allclose(advanced[row], [*context[row], *samples[0, :size]][-2:])
        assert step[row] == size


def test_flops_are_those_that_pytorch_counts():
    checkpoint = random_checkpoint(**SMALL)
    step, spec = torch_rivals.TunedStep(checkpoint.model, torch.float32), checkpoint.spec
    context, x = (torch.randn(1, n, *spec.frame_shape) for n in (spec.context, spec.future))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        step(context, x, *step.tables[0])
    expected = counter.get_total_flops() * SAMPLES * DDIM_STEPS
    assert timed_model.window_flops(checkpoint.model.config) == expected


def test_a_compact_windows_flops_are_those_that_pytorch_counts_less_the_depthwise():
    sizes = dict(grid=(32, 32), periodic=(True, True), attention_every=2)
    model = random_checkpoint(**SMALL | sizes, compact=True, mask="causal").model
    config = model.config
    context, x = torch.randn(1, 2, 2, 32, 32), torch.randn(SAMPLES, 3, 2, 32, 32)
    with FlopCounterMode(display=False) as counter:
        model(context, x, None)
    depthwise = 2 * 9 * config.width * config.tokens * config.depth
    assert timed_model.window_flops(config) == counter.get_total_flops() - depthwise


def test_a_causal_window_counts_and_computes_its_context_once():
    checkpoint = random_checkpoint(**SMALL, mask="causal")
    step, config = torch_rivals.TunedStep(checkpoint.model, torch.float32), checkpoint.model.config
    update = torch_loop.with_cache(step.encode, lambda past, x, i: step(past, x, *step.tables[i]))
    shape = checkpoint.spec.frame_shape
    context, x = (torch.randn(SAMPLES, n, *shape) for n in (config.context, config.future))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        torch_loop.ddim(update, context, x)
    hidden = (~checkpoint.model.mask[-config.future * config.frame_tokens :]).sum()
    masked = 4 * config.width * hidden * config.depth * SAMPLES * DDIM_STEPS
    assert timed_model.window_flops(config) == counter.get_total_flops() - masked
