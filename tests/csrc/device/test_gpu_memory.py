"""Memory stays flat, on the GPU and on the host, as batch sizes and engines come and go.

Each new batch size makes new buffers, graphs and TensorRT execution contexts. TensorRT is known to
leak a module when an ahead-of-time plugin meets a new shape (NVIDIA/TensorRT#4849).
test_memory_stand_ins.py shows on the stand-ins that these checks find a leak.
"""

import pytest

from export import kernels
from export.kernels.archs import archs_for
from export.plan import choice
from runtime import _core
from runtime.backends.tensorrt import FULL, RTX, RTX_ARCHS, installed
from tests.support.gpu import FAKE
from tests.support.leaks import check_batch_sizes, check_engines
from tests.support.models import SMALL, random_checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(FAKE), reason="needs a real GPU")]


def build_plan(checkpoint, kind, folder):
    """That very kind of plan, where the exporter would keep only the fastest."""
    gpu = choice.gpu_arch()
    if not installed(FULL) and not (installed(RTX) and gpu in RTX_ARCHS):
        pytest.skip("needs a TensorRT that supports this GPU")
    job = choice.Job(checkpoint, folder / "model.safetensors", *choice.choose_library(gpu, gpu), 16)
    checkpoint.save(job.source)
    candidates = {"plugin" if each.plugin_arch else each.name: each for each in job.candidates()}
    if kind not in candidates:
        pytest.skip(f"there is no {kind} plan for this mask, library and GPU")
    return job.build(candidates[kind], choice.PLAIN_SECONDS).path


@pytest.fixture(scope="module", params=["full", "causal"])
def checkpoint(request):
    return random_checkpoint(**SMALL, mask=request.param)


@pytest.fixture(scope="module", params=["kernels", "plain", "cached", "plugin"])
def path(request, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    if request.param != "kernels":
        return build_plan(checkpoint, request.param, folder)
    archs = archs_for(*_core.open_gpu(0).capability)
    if not archs:
        pytest.skip("dit.kernels does not run on this GPU")
    (folder / "dit.kernels").write_bytes(kernels.build(checkpoint, archs[-1:]))
    return folder / "dit.kernels"


def test_memory_stays_flat_as_batch_sizes_come_and_go(path):
    check_batch_sizes(path)


def test_memory_stays_flat_as_engines_come_and_go(path):
    check_engines(path)
