"""The C library gives Python's frames."""

import dataclasses
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from export import onnx_engine
from runtime import Engine
from runtime.backends.onnxruntime import ort
from runtime.scores import metrics
from tests.support import c_library, fake_cuda
from tests.support.denoisers import SPEC, assert_same, contexts, lenient
from tests.support.models import COMPACT, SMALL, random_checkpoint, random_context

pytestmark = c_library.needs_library
FRAMES = 11
SEED, ID = 2**63 + 5, 2**40 + 3


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return c_library.shared_host(c_library.installed(), tmp_path_factory.mktemp("host"))


@pytest.fixture(scope="module")
def host_on_pythons_onnxruntime(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    library = folder / "libonnxruntime.so.1"
    library.symlink_to(next(Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")))
    return c_library.static_host(c_library.installed(), folder, library, f"-Wl,-rpath,{folder}")


@pytest.fixture(scope="module", params=["full", "causal"])
def adaptive(request, tmp_path_factory):
    """An engine whose steps vary and whose trust ends, and a context for it."""
    small = random_checkpoint(**SMALL | {"mask": request.param})
    context, path = random_context(small.spec), tmp_path_factory.mktemp("engine") / "dit.onnx"
    path.write_bytes(onnx_engine.build(small))
    spread = Engine(path, backend="onnxruntime").rollout(context, FRAMES, ddim_steps=3)
    tau = float(np.median(spread.uncertainty))
    size = metrics.field_sizes(spread.frames, small.spec) / small.spec.std
    gain = 0.1 * float(size.min(axis=2).mean()) / tau
    calibration = lenient(
        3, tau, tolerance=0.25, error_gain=gain, short_windows=request.param == "causal"
    )
    spec = dataclasses.replace(small.spec, calibrations=(calibration,))
    path.write_bytes(onnx_engine.build(dataclasses.replace(small, spec=spec)))
    return path, context


def in_python(engine, context, samples=2):
    return engine.rollout(context, FRAMES, samples=samples, ddim_steps=3, seed=SEED, ids=[ID])


def in_c(host, path, context, **options):
    return c_library.forecast(host, path, context, FRAMES, seed=SEED, id=ID, **options)


@pytest.mark.parametrize(("threads", "samples"), [(1, 2), (2, 2), (4, 2), (2, 3)])
def test_bit_for_bit_on_the_same_onnxruntime(
    host_on_pythons_onnxruntime, adaptive, threads, samples
):
    path, context = adaptive
    expected = in_python(Engine(path, backend="onnxruntime", threads=1), context, samples)
    result = in_c(host_on_pythons_onnxruntime, path, context, threads=threads, samples=samples)
    assert_same(result, expected)
    np.testing.assert_array_equal(result.error_estimate, expected.error_estimate)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_compact_model_bit_for_bit(host_on_pythons_onnxruntime, threads, tmp_path):
    checkpoint, path = random_checkpoint(**COMPACT), tmp_path / "dit.onnx"
    path.write_bytes(onnx_engine.build(checkpoint))
    context = random_context(checkpoint.spec)
    expected = Engine(path, threads=1).rollout(context, FRAMES, seed=SEED, ids=[ID])
    result = in_c(host_on_pythons_onnxruntime, path, context, threads=threads, ddim_steps=1)
    assert_same(result, expected)


def test_to_rounding_on_the_librarys_own_onnxruntime(host, adaptive):
    path, context = adaptive
    expected = in_python(Engine(path, backend="onnxruntime"), context)
    assert len(np.unique(expected.step)) > 1
    assert 0 < expected.trusted.sum() < FRAMES
    result = in_c(host, path, context)
    np.testing.assert_allclose(result.frames, expected.frames, atol=2e-5)
    np.testing.assert_array_equal(result.step, expected.step)
    np.testing.assert_array_equal(result.trusted, expected.trusted)


def write_graph(path, body, spec=SPEC):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]>'
        "g (float[rows,C,c,X,Y] context, float[rows,F,c,X,Y] x, float[1] level)"
        f" => (float[rows,V,c,X,Y] v) {{ {body} }}"
    )
    onnx.helper.set_model_props(model, {"diffusion_rollout": spec.to_json()})
    onnx.save(model, path)
    return path


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="subnormals are flushed on x86-64 only")
def test_every_thread_flushes_subnormals(host, tmp_path):
    # The frames are large enough for the session's own threads to take a share.
    spec = dataclasses.replace(SPEC, grid=(200, 200))
    zero = write_graph(tmp_path / "zero.onnx", "v = Sub(x, x)", spec)
    through_subnormals = write_graph(
        tmp_path / "tiny.onnx",
        "k = Constant<value_float=1e-20>() a = Mul(x, k) b = Mul(a, k) d = Div(b, k) v = Div(d, k)",
        spec,
    )
    context = contexts(1, spec)
    assert_same(in_c(host, through_subnormals, context, threads=4), in_c(host, zero, context))


@pytest.mark.parametrize(
    ("body", "spec", "words"),
    [
        ("v = Unheard(x)", SPEC, "ONNX Runtime cannot run"),
        ("v = Concat<axis=1>(x, x)", SPEC, "ONNX Runtime cannot run"),
        ("v = Add(x, context)", SPEC, "ONNX Runtime cannot run"),
        ("v = Neg(x)", dataclasses.replace(SPEC, probe=(9.0, 9.0)), "differs from the PyTorch"),
    ],
)
def test_a_wrong_graph_is_one_error(host, tmp_path, body, spec, words):
    done = c_library.run(
        host, write_graph(tmp_path / "dit.onnx", body, spec), contexts(1), threads=2
    )
    assert (done.returncode, done.stdout) == (2, b"")
    assert done.stderr.decode().startswith((words, "cannot use the engine"))
    assert words in done.stderr.decode()


def test_onnx_on_a_gpu_needs_the_cuda_provider(host_on_pythons_onnxruntime, small_onnx, tmp_path):
    if "CUDAExecutionProvider" in ort.get_available_providers():
        pytest.skip("this ONNX Runtime has the CUDA provider")
    fake_cuda.build(tmp_path)
    message = c_library.refusal(
        host_on_pythons_onnxruntime, small_onnx, device=0, LD_LIBRARY_PATH=str(tmp_path)
    )
    if "no GPU support" in message:
        pytest.skip(message)
    assert "no CUDA provider" in message


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["kernels", "onnx", "plan"])
def test_on_a_gpu(host, small, tmp_path, kind):
    from export import engines
    from runtime.backends import tensorrt

    if kind == "plan" and not tensorrt.installed(tensorrt.FULL):
        pytest.skip("needs full TensorRT")
    path, context = tmp_path / f"dit.{kind}", random_context(small.spec)
    engines.write(small, path)
    failure = c_library.run(host, path, context, device=0).stderr.decode()
    if "built without" in failure or "no CUDA provider" in failure:
        pytest.skip(failure)
    result = in_c(host, path, context, device=0)
    expected = in_python(Engine(path, backend="onnxruntime" if kind == "onnx" else None), context)
    tolerance = 0 if kind == "kernels" else 1e-3
    np.testing.assert_allclose(result.frames, expected.frames, rtol=0, atol=tolerance)
