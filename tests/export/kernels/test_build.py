"""The compiled engine, its tile table, the tuner and the kernel benchmark."""

import re

import numpy as np
import pytest
import torch

from export import kernels
from export.kernels import engine, tiles
from export.kernels.archs import ARCHS, PORTABLE, SHARED_LIMITS, arch_for, archs_for
from export.kernels.compiler import compile_kernel
from export.kernels.running import interpret
from runtime.errors import EngineError
from tests.support.kernel_cases import TOLERANCE, case, error, exact, predict
from tests.support.models import SMALL, random_checkpoint


@pytest.fixture(scope="module", params=["full", "causal"])
def checkpoint(request):
    """The tokens-640 shape. Depth changes none of its machine code but a constant."""
    return random_checkpoint(depth=2, mask=request.param)


@pytest.fixture(scope="module")
def built(checkpoint):
    return kernels.build(checkpoint)


@pytest.fixture(scope="module", params=ARCHS)
def launches(request, checkpoint, built):
    """Each stored launch of one architecture, with its kernel's entry and compiled code."""
    arch, network = request.param, engine.network_of(checkpoint.model)
    program, tensors = engine.read(built)
    target, codes = program["targets"][arch], {}
    for settings in engine.variants_for(network, arch).values():
        for launch in network.launches(settings, arch):
            code = compile_kernel(launch.kernel, arch)
            codes[code.image(arch)] = code
    stored = target["setup"] + [x for v in target["variants"] for x in v["prepare"] + v["step"]]
    entries = [target["kernels"][launch["kernel"]] for launch in stored]
    cubins = [tensors[entry["cubin"]].numpy().tobytes() for entry in entries]
    return arch, list(zip(stored, entries, map(codes.__getitem__, cubins), strict=True))


def test_cubins_use_tensor_cores_and_do_not_spill(launches):
    arch, stored = launches
    for name, code in {launch["kernel"]: code for launch, _, code in stored}.items():
        assert code.shared <= SHARED_LIMITS[arch]
        if name == "modulation":  # float32, once a rollout
            continue
        sass = code.sass()
        assert ("HGMMA" if arch == "sm_90" else "HMMA") in sass, name
        assert re.search(r"LDGSTS\S*\.128", sass), f"{name} has no pipelined 16-byte loads"
        assert code.usage()[1] == 0 and "STL" not in sass, f"{name} spills"


def test_a_cuda_12_driver_can_load_the_code(launches):
    for _, _, code in launches[1]:
        assert ".version 8.0\n" in code.ptx
        # Only cubins of the newer layout name their release, and CUDA 13 writes no other.
        assert code.cubin[8] == 7 or b"release 12." in code.cubin


def test_arguments_match_the_ptx(launches, built):
    program, tensors = engine.read(built)
    pointers = {"x", "context", "levels", "null"}
    pointers |= {f"tensor:{n}" for n in tensors} | {f"buffer:{n}" for n in program["buffers"]}
    for launch, entry, code in launches[1]:
        expected = [
            "u64" if arg in pointers else "f32" if arg in ("a", "b") else "u32"
            for arg in launch["args"]
        ]
        assert code.parameters == expected
        assert set(launch["args"][len(entry["types"]) :]) <= {"null"}
        assert f".entry {entry['symbol']}(" in code.ptx
        assert re.search(rf"\.(req|max)ntid {entry['threads']}\b", code.ptx)
        assert entry["shared"] == code.shared


def test_overlapping_launches_wait_before_they_touch_memory(launches):
    arch, stored = launches
    overlapping = {launch["kernel"]: code for launch, _, code in stored if launch["overlap"]}
    assert bool(overlapping) == (arch == "sm_90")
    for code in overlapping.values():
        before, _ = code.sass().split("ACQBULK")  # griddepcontrol.wait
        assert not re.search(r"\b(LDG|LDGSTS|STG|LD|ST|BRA|EXIT)\b", before)


def test_the_compiler_fuses_no_arithmetic(launches):
    """An addition with no rounding mode may be fused, in one variant and not in the other."""
    for launch, _, code in launches[1]:
        if launch["kernel"] != "modulation":
            assert "add.rn.f32" in code.ptx and not re.search(r"\b(add|sub|mul)\.f32", code.ptx)


@pytest.mark.parametrize(("grid_y", "widest"), [(23, 1), (22, 2), (24, 4)])
def test_stores_to_x_are_as_wide_as_the_grid_is_aligned(grid_y, widest):
    network = engine.network_of(random_checkpoint(**SMALL | dict(grid=(9, grid_y))).model)
    (kernel,) = network.kernels(tiles.look_up(network.shape, "sm_90")[0][1], "head", "sm_90")
    widths = re.findall(r"st\.global(?:\.v(\d))?\.b32", compile_kernel(kernel, "sm_90").ptx)
    assert {int(width or 1) for width in widths} == {widest}


def test_a_cache_that_ends_within_a_tile_is_still_loaded_in_a_pipeline():
    network = engine.network_of(random_checkpoint(grid=(40, 56), depth=1, mask="causal").model)
    (kernel,) = network.kernels(tiles.look_up(network.shape, "sm_90")[0][1], "attention", "sm_90")
    assert re.search(r"LDGSTS\S*\.128", compile_kernel(kernel, "sm_90").sass())


def test_the_file_predicts_as_pytorch_does(checkpoint, built):
    context, x = np.split(np.random.default_rng(0).standard_normal((1, 10, 1, 64, 64), "f"), [4], 1)
    x = x[:, :2] if checkpoint.model.config.mask == "causal" else x
    with torch.no_grad():
        expected = checkpoint.model(torch.tensor(context), torch.tensor(x), torch.tensor([[0.5]]))
    v = interpret.denoise(built, "sm_90", context, x, 0.5)
    assert np.linalg.norm(v - expected.numpy()) < 4 * 2**-11 * expected.norm()


def test_a_release_that_would_leave_out_the_context_refuses_the_file(checkpoint, built):
    """Release 0.2.0 ignores `context_blocks`, but refuses any argument that it does not know."""
    known = {"context", "x", "levels", "step", "steps", "rows", "frames", "samples", "a", "b"}
    causal = checkpoint.model.config.mask == "causal"
    for target in engine.read(built)[0]["targets"].values():
        for launch in (each for variant in target["variants"] for each in variant["step"]):
            names = {arg for arg in launch["args"] if isinstance(arg, str) and ":" not in arg}
            refused = bool(names - known - {"null"})
            assert refused == ("context_blocks" in launch) == causal


def test_two_checkpoints_of_one_shape_share_only_their_code(checkpoint, built):
    other = random_checkpoint(1, depth=2, mask=checkpoint.model.config.mask)
    ours, theirs = engine.read(built)[1], engine.read(kernels.build(other, ["sm_90"]))[1]
    same = {name for name in theirs if ours[name].equal(theirs[name])}
    assert same == {"rotary", "frequencies"} | {name for name in ours if name.startswith("sm_90/")}


def test_a_wide_model_falls_back_to_settings_that_fit_sm_86_and_are_right_when_emulated():
    model, context, x = case(SMALL | dict(width=256, depth=1), rows=1)
    network = engine.network_of(model)
    variants = engine.variants_for(network, "sm_86")
    assert variants != tiles.look_up(network.shape, "sm_86")[0]
    for settings in variants.values():
        for launch in list(network.launches(settings, "sm_86"))[1:]:
            code = compile_kernel(launch.kernel, "sm_86")
            assert code.shared <= 99 * 1024 and code.usage()[1] == 0
        v = predict("sm_86", model, context, x, settings)
        assert error(v, exact(model, context, x)[0]) < TOLERANCE


def test_mistakes_are_named(checkpoint, built):
    with pytest.raises(EngineError, match=r"sm_80.*not \['sm_75'\]"):
        kernels.build(checkpoint, ["sm_75"])
    with pytest.raises(EngineError, match="export it again"):
        engine.read(built[:-100])
    with pytest.raises(EngineError, match="not for sm_75"):
        interpret.denoise_here(built, "sm_75", np.zeros(1), np.zeros(1), 0.5)


@pytest.mark.parametrize(
    ("gpu", "own"),
    [
        ((8, 0), ["sm_80"]),
        ((8, 6), ["sm_80", "sm_86"]),
        ((8, 7), []),
        ((8, 9), ["sm_80", "sm_86", "sm_89"]),
        ((9, 0), ["sm_90"]),
        ((10, 3), ["sm_100"]),
        ((11, 0), []),
        ((12, 1), ["sm_120"]),
    ],
)
def test_a_gpu_runs_the_cubins_of_its_major_version_up_to_its_own_or_else_ptx(gpu, own):
    assert archs_for(*gpu) == [PORTABLE, *own]
    assert arch_for("sm_{}{}".format(*gpu)) == [PORTABLE, *own][-1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sm_75", r"sm_80 or later\. For sm_75, export dit\.plan .* dit\.onnx.* onnxruntime-gpu"),
        ("sm_70", r"For sm_70, export dit\.onnx.* onnxruntime-gpu"),
        ("sm_60", r"For sm_60, export dit\.onnx, which runs on the CPU\.$"),
        ("8.6", "such as sm_86 for 8.6"),
    ],
)
def test_an_arch_with_no_target_is_told_what_works(name, message):
    with pytest.raises(EngineError, match=message):
        arch_for(name)
