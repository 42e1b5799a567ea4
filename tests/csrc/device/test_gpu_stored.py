"""A causal dit.kernels of release 0.2.0, whose context has launches of its own.

test_fake_cuda.py also runs this file on the stand-in driver. That release wrote both stored files:
never write them again.
"""

import struct
from types import SimpleNamespace

import numpy as np
import pytest

from export import kernels
from runtime import Engine, _core
from tests.support.emulator.launcher import FORMATS
from tests.support.gpu import FAKE
from tests.support.models import edited, random_context, stored_engine
from tests.support.paths import STORED

pytestmark = pytest.mark.gpu


def record_launches(path, monkeypatch):
    """A line for each launch, with the addresses numbered as they first appear."""
    lines, addresses = [], {}
    program, tensors = kernels.engine.read(stored_engine())
    entries = program["targets"]["sm_90"]["kernels"].values()
    by_image = {tensors[entry["cubin"]].numpy().tobytes(): entry for entry in entries}

    def load(image, symbol):
        formats = [FORMATS.get(kind, "Q") for kind in by_image[image]["types"]]
        sizes = dict(enumerate(map(struct.calcsize, formats)))
        return SimpleNamespace(name=by_image[image]["cubin"], formats=formats, parameters=sizes)

    def record(kernel, launch, arguments, find):
        values = [struct.unpack(*each)[0] for each in zip(kernel.formats, arguments, strict=True)]
        args = [
            f"@{addresses.setdefault(value, len(addresses))}" if kind == "Q" else f"{value:g}"
            for kind, value in zip(kernel.formats, values, strict=True)
        ]
        lines.append(f"{kernel.name} {launch.grid[:2]} {' '.join(args)}")

    # No kernel runs here, so the probe could not pass.
    path.write_bytes(edited(stored_engine(), b'"probe\\"', b'"other\\"'))
    monkeypatch.setattr(FAKE, "load", load)
    monkeypatch.setattr(FAKE, "execute", record)
    engine = Engine(path)
    # At 30 trajectories the steps take the kernels for many rows, and at 50 the context does too.
    for count, samples, step in ((1, 3, 1), (30, 2, 2), (50, 2, 3)):
        addresses.clear()
        start = random_context(engine.spec, count)
        engine.rollout(start, step, step=step, samples=samples, ddim_steps=2, batch=count)
    return lines


@pytest.mark.skipif(not FAKE, reason="only the stand-in driver shows the launches")
def test_its_cubins_get_the_same_grids_and_arguments(tmp_path, monkeypatch):
    expected = (STORED / "format_2_causal.launches").read_text().splitlines()
    assert record_launches(tmp_path / "dit.kernels", monkeypatch) == expected


@pytest.mark.skipif(bool(FAKE), reason="needs a real GPU")
def test_it_passes_its_probe_and_rolls_out(tmp_path):
    if _core.open_gpu(0).capability[0] != 9:
        pytest.skip("it holds code for sm_90 alone")
    path = tmp_path / "dit.kernels"
    path.write_bytes(stored_engine())
    engine = Engine(path)
    assert np.isfinite(engine.rollout(random_context(engine.spec), 4, step=2).frames).all()
