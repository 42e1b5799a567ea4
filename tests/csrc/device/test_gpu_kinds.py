"""Which code each kind of GPU and driver is given. test_fake_cuda.py runs this on the stand-in."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import triton

from export import engines, kernels, parity
from export.kernels.archs import PORTABLE
from runtime import DeviceError, Engine, EngineError
from tests.support import emulator
from tests.support.denoisers import contexts, copying_engine, write_bare_engine
from tests.support.gpu import FAKE
from tests.support.models import SMALL, edited, random_checkpoint, random_context

pytestmark = pytest.mark.skipif(not FAKE, reason="only the stand-in driver can be any GPU")


@pytest.fixture
def pretend():
    before = {name: FAKE[name] for name in ("capability", "version", "hook_all")}

    def change(**settings):
        for name, value in settings.items():
            FAKE[name] = value

    yield change
    change(**before)


@pytest.fixture
def loaded(monkeypatch):
    """The image of each kernel that goes to the emulator."""
    images = []

    def load(image, symbol):
        images.append(image)
        return emulator.load(image, symbol)

    monkeypatch.setattr(FAKE, "load", load)
    return images


@pytest.fixture(scope="module")
def default_export(tmp_path_factory):
    checkpoint = random_checkpoint(**SMALL | {"mask": "causal"})
    path = tmp_path_factory.mktemp("engine") / "dit.kernels"
    path.write_bytes(kernels.build(checkpoint))
    return checkpoint, path


@pytest.mark.parametrize(
    ("capability", "version", "target"),
    [
        (80, 12000, "sm_80"),
        (86, 12000, "sm_86"),
        (87, 12020, PORTABLE),
        (89, 12020, "sm_89"),
        (90, 12020, "sm_90"),  # which cannot capture an overlapping launch
        (100, 12080, "sm_100"),
        (110, 13000, PORTABLE),
        (121, 12090, "sm_120"),
    ],
)
def test_the_default_export_runs(default_export, capability, version, target, pretend, loaded):
    pretend(capability=capability, version=version)
    checkpoint, path = default_export
    engine = Engine(path)
    parity.check(checkpoint.model, engine.denoise, half=True, rows=1)
    result = engine.rollout(random_context(engine.spec), 1, ddim_steps=1)
    assert np.isfinite(result.frames).all()
    tensors = kernels.engine.read(path)[1]
    own = {t.numpy().tobytes() for name, t in tensors.items() if name.startswith(f"{target}/")}
    assert loaded and set(loaded) <= own


@pytest.mark.parametrize(("version", "overlaps"), [(12020, False), (12030, True)])
def test_hoppers_launches_overlap_where_the_driver_can_capture_that(
    default_export, version, overlaps, pretend, monkeypatch
):
    pretend(capability=90, version=version)
    engine, seen = Engine(default_export[1]), set()
    monkeypatch.setattr(FAKE, "execute", lambda kernel, launch, *_: seen.add(launch.overlap))
    engine.rollout(random_context(engine.spec), 1, ddim_steps=1)
    assert (True in seen) == overlaps


@pytest.mark.parametrize(("arch", "capability"), [("sm_100", 100), ("sm_120", 120)])
def test_the_exporter_checks_one_arch_on_its_gpu(
    default_export, arch, capability, pretend, tmp_path
):
    pretend(capability=capability, version=12080)
    note = engines.write(default_export[0], tmp_path / "dit.kernels", arch)
    assert re.match(
        rf"Compiled for {arch}, .* CUDA 12 .* On the emulated GPU: relative error", note
    )


@pytest.mark.parametrize(
    ("capability", "error", "advice"),
    [
        (75, EngineError, r"is sm_75; export dit\.plan .* or export dit\.onnx"),
        (70, EngineError, r"is sm_70; export dit\.onnx"),
        (60, DeviceError, r"is sm_60, .* run dit\.onnx on the CPU"),
    ],
)
def test_an_older_gpu_is_told_what_works(default_export, capability, error, advice, pretend):
    pretend(capability=capability)
    with pytest.raises(error, match=advice):
        Engine(default_export[1])


def test_code_from_cuda_13_on_a_cuda_12_driver_gets_the_remedy(default_export, pretend, tmp_path):
    pretend(capability=120, version=12080)
    newer = edited(default_export[1].read_bytes(), b"release 12.", b"release 13.")
    (tmp_path / "dit.kernels").write_bytes(newer)
    with pytest.raises(DeviceError, match=r"could not load the kernels.*export the engine again"):
        Engine(tmp_path / "dit.kernels")


@pytest.mark.parametrize("change_scale", [0.0, 0.25])
def test_the_cores_own_ptx_gives_the_cpus_bits_on_a_volta(change_scale, pretend, loaded, tmp_path):
    pretend(capability=70, version=12000, hook_all=1)
    path = write_bare_engine(tmp_path / "dit.onnx", change_scale=change_scale)
    cpu, gpu = (
        copying_engine(path, device).rollout(contexts(3), 5, step=2, samples=3, ddim_steps=2)
        for device in ("cpu", "cuda:0")
    )
    np.testing.assert_array_equal(gpu.frames, cpu.frames)
    np.testing.assert_array_equal(gpu.uncertainty, cpu.uncertainty)
    # That a CUDA 12 driver could compile it, which the stand-in takes on trust.
    Path(tmp_path, "core.ptx").write_bytes(*set(loaded))
    ptxas = triton.knobs.nvidia.ptxas
    assert ptxas.version.startswith("12.")
    subprocess.run([ptxas.path, "-arch=sm_70", "core.ptx"], cwd=tmp_path, check=True)
