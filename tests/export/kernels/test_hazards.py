"""The check of Hopper's machine code for register races."""

import dataclasses
import importlib.util
import re
from pathlib import Path

import pytest

from export import kernels
from export.kernels import compiler, engine, hazards, tiles
from export.kernels.compiler import Kernel, RegisterRace, compile_kernel
from export.kernels.paper import layers
from export.kernels.paper.plugins import full_kernel
from export.plan import ptx
from export.plan.ptx import compile_plugin
from runtime import EngineError
from tests.support.models import SMALL, random_checkpoint

PRODUCT = "HGMMA.64x16x16.F32 R24, R40, gdesc[UR8], R24, gsb0"  # sums in R24 to R31
OTHER = "HGMMA.64x16x16.F32 R32, R44, gdesc[UR8], R32, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x{}".format


def listing(*lines):
    return "\n".join(f"  /*{16 * i:04x}*/  {line} ;  /* 0x0 */" for i, line in enumerate(lines))


@pytest.mark.parametrize(
    ("lines", "racing"),
    [
        ((PRODUCT, WAIT(0), "MOV R40, RZ", "FADD R0, R24, R25"), None),
        ((PRODUCT, "LDS.64 R42, [R0]", WAIT(0)), "LDS"),
        ((PRODUCT, "@P0 SHFL.BFLY PT, R43, R0, 0x1, 0x1f", WAIT(0)), "SHFL"),
        ((PRODUCT, "FADD R0, -R31.reuse, R1", WAIT(0)), "FADD"),
        ((PRODUCT, "STS.128 [R0], R28", WAIT(0)), "STS"),
        # Reading the left operand is harmless, and so are the neighbours and the uniform registers.
        ((PRODUCT, "STS [R40], R41", "ISETP.GE.AND P0, PT, R40, RZ, PT", WAIT(0)), None),
        ((PRODUCT, "MOV R23, R32", "MOV R44, UR24", "UMOV UR40, 0x0", WAIT(0)), None),
        # A wait for all but the last group covers the first product only.
        ((PRODUCT, OTHER, WAIT(1), "MOV R40, RZ", WAIT(0)), None),
        ((PRODUCT, OTHER, WAIT(1), "MOV R44, RZ", WAIT(0)), "MOV"),
        ((PRODUCT.removesuffix(", gsb0"), WAIT(0), "MOV R40, RZ"), "MOV"),
        ((PRODUCT, f"@P0 {WAIT(0)}", "MOV R40, RZ"), "MOV"),
        ((PRODUCT, PRODUCT, WAIT(0)), None),
        ((PRODUCT, OTHER.replace("R44", "R24"), WAIT(0)), "HGMMA"),
        ((PRODUCT.replace("R24, gsb0", "R32, gsb0"), WAIT(0)), "HGMMA"),
        # In the loop's next turn, and on a branch that skips the wait.
        (("LDS.64 R40, [R0]", PRODUCT, WAIT(1), "@P0 BRA 0x0", WAIT(0)), "LDS"),
        (("LDS.64 R40, [R0]", PRODUCT, WAIT(0), "@P0 BRA 0x0"), None),
        ((PRODUCT, "@P0 BRA 0x30", WAIT(0), "MOV R40, RZ"), "MOV"),
        ((PRODUCT, "BRA 0x30", "MOV R40, RZ", WAIT(0)), None),
        ((PRODUCT, "CALL.REL.NOINC 0x40", WAIT(0), "EXIT", "NOP"), "CALL"),
    ],
)
def test_a_register_is_left_alone_until_its_product_is_waited_for(lines, racing):
    found = hazards.find(listing(*lines, "EXIT"))
    assert [re.match(r"`(\w+)", race)[1] for race in found] == ([racing] if racing else [])


def test_a_listing_that_cannot_be_read_does_not_pass():
    assert hazards.find("nvdisasm fatal")


def embed_kernel():
    network = engine.network_of(random_checkpoint(depth=2, mask="causal").model)
    return network.kernels(tiles.look_up(network.shape, "sm_90")[0][1], "embed", "sm_90")[0]


def test_real_code_passes_only_with_its_waits():
    sass = compile_kernel(embed_kernel(), "sm_90").sass()
    assert not hazards.find(sass)
    assert hazards.find(sass.replace("DEPBAR.LE gsb0, 0x0", "DEPBAR.LE gsb0, 0x1"))


def test_embed_with_a_pipelined_loop_is_refused(tmp_path, monkeypatch):
    kernel, source = embed_kernel(), Path(layers.__file__).read_text()
    assert source.count(", num_stages=1)") == 1
    (tmp_path / "racing.py").write_text(source.replace(", num_stages=1)", ")"))
    spec = importlib.util.spec_from_file_location("racing", tmp_path / "racing.py")
    spec.loader.exec_module(racing := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(Kernel, "function", racing.embed)
    with pytest.raises(RegisterRace, match=r"layers\.embed for sm_90 with a race: .*`HGMMA"):
        compile_kernel(kernel, "sm_90")


def test_export_takes_other_tiles_for_a_kernel_with_a_race(monkeypatch):
    network = engine.network_of(random_checkpoint(**SMALL | {"mask": "causal"}).model)
    usual = engine.variants_for(network, "sm_90")[1]
    bad = compile_kernel(network.kernels(usual, "embed", "sm_90")[0], "sm_90").sass()
    monkeypatch.setattr(hazards, "find", lambda sass: ["planted"] * (sass == bad))
    variants = engine.variants_for(network, "sm_90")
    assert all(settings["embed"] != usual["embed"] for settings in variants.values())
    network.target(variants, "sm_90", compile_kernel)


def test_no_engine_holds_a_race(monkeypatch):
    monkeypatch.setattr(compiler.hazards, "find", lambda sass: ["planted"])
    monkeypatch.setattr(tiles, "fallbacks", lambda kind, first, shape: [first])
    with pytest.raises(EngineError, match=r"with a race: planted.*export dit\.onnx or dit\.plan"):
        kernels.build(random_checkpoint(**SMALL | {"mask": "causal"}), ["sm_90"])
    with pytest.raises(EngineError, match="with a race: planted"):
        compile_plugin(full_kernel(128, 2, 64, 0), "Named", "sm_90")


def test_a_plugin_may_leave_no_product_running_since_others_assemble_it(monkeypatch):
    code = compile_kernel(kernel := full_kernel(128, 2, 64, 0), "sm_90")
    late = code.ptx.replace("wait_group.sync.aligned 0", "wait_group.sync.aligned 1")
    monkeypatch.setattr(ptx, "compile_kernel", lambda *_: dataclasses.replace(code, ptx=late))
    with pytest.raises(EngineError, match="leaves a product running"):
        compile_plugin(kernel, "Named", "sm_90")
