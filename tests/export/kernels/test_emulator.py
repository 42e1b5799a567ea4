"""Each of the emulator's checks catches a fault that is planted in our own kernels."""

import re

import numpy as np
import pytest
import torch

from export.kernels.compiler import compile_kernel
from export.kernels.engine import network_of, variants_for
from export.kernels.running.runner import Runner
from export.parity import predict, relative_error
from tests.support import emulator
from tests.support.emulator import Fault, Launch
from tests.support.emulator.launcher import Emulator
from tests.support.models import SMALL, random_checkpoint


@pytest.fixture(scope="module")
def error_with():
    """Runs a small model's sm_90 PTX with a pattern replaced. `prepare` may change the runner."""
    model = random_checkpoint(**SMALL | {"mask": "causal"}).model
    network = network_of(model)
    frames = torch.randn(2, 5, 2, 12, 20, generator=torch.Generator().manual_seed(0))
    context, x = frames[:, :2], frames[:, 2:]
    variants = {1: variants_for(network, "sm_90")[1]}

    def run(old="", new="", prepare=lambda runner: None):
        target, cubins = network.target(variants, "sm_90", compile_kernel)
        entries = target["kernels"].values()
        ptx = {e["cubin"]: emulator.ptx_of(cubins[e["cubin"]], e["symbol"]) for e in entries}
        assert any(re.search(old, text) for text in ptx.values())
        gpu = Emulator({name: re.sub(old, new, text).encode() for name, text in ptx.items()})
        runner = Runner(gpu, network.buffers(), target, network.tensors, context, x, (0.5, 0.0))
        gpu.memory = runner.memory
        prepare(runner)
        return relative_error(
            runner.predict().numpy(), predict(model, context.numpy(), x.numpy(), 0.5)
        )

    return run


def test_a_wrong_instruction_shows_in_the_values(error_with):
    assert error_with() < 2e-3
    assert error_with(r"tanh\.approx", "abs") > 2e-2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"bar\.sync\s+0;", "", "race between warps in shared memory"),
        (r"%ctaid\.y", "0", "race between blocks in global memory"),
        (r"cp\.async\.wait_group\s+\d", "cp.async.wait_group 9", "copy .* still in flight"),
        (r"(wgmma\.wait_group\S+) 0", r"\1 1", "product in flight"),
        (r"fence\.proxy\S+", "", "no fence after the store"),
        (r"griddepcontrol\.wait\s*;", "", "before the wait for the launch ahead"),
        (r"(ld\.global\.v4\S+ .*\+ )0", r"\g<1>8", "not aligned to 16 bytes"),
        (r"(ld\.shared\.v2\S+\s.*\[%r\d+)\]", r"\1+4]", "not aligned to 8 bytes"),
        (r"ex2\.approx", "lg2.approx", "does not know this instruction, at `lg2"),
        (r"add\.rn\.f32", "add.rz.f32", "does not know this instruction, at `add.rz"),
        (r"%tid\.x", "%clock", "does not know the operand %clock"),
    ],
)
def test_a_fault_planted_in_the_ptx(error_with, old, new, message):
    with pytest.raises(Fault, match=message):
        error_with(old, new)


@pytest.mark.parametrize("name", ["buffer:cache_1", "x", "tensor:0.up"])
def test_memory_that_ends_one_value_early(error_with, name):
    def shorten(runner):
        runner.memory[name] = runner.memory[name].flatten()[:-1]

    with pytest.raises(Fault, match="out of bounds of every allocation"):
        error_with(prepare=shorten)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("shared", -16, "out of bounds of the .* shared memory"),
        ("threads", 32, "needs 128 threads"),
    ],
)
def test_a_wrong_launch(error_with, key, change, message):
    def edit(runner):
        runner.kernels["block"][key] += change

    with pytest.raises(Fault, match=message):
        error_with(prepare=edit)


def run_by_hand(body, blocks=1):
    """128 threads, with their index in %r1, and in %rd1 the address of 128 words that count up."""
    start = "mov.u32 %r1, %tid.x; ld.param.u64 %rd1, [data]; mad.wide.u32 %rd2, %r1, 4, %rd1;"
    kernel = emulator.load(f".entry k(.param .u64 data) {{ {start} {body} ret; }}".encode(), "k")
    words = np.arange(128, dtype=np.uint32)
    address = words.ctypes.data
    launch, arguments = Launch((blocks, 1, 1), 128, 4096), [address.to_bytes(8, "little")]
    emulator.run(kernel, launch, arguments, lambda _: (address, words.nbytes))
    return words


PRODUCT = """wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%f1, %f2, %f3, %f4},
    {%r1, %r1, %r1, %r1}, 0x4000004000000000, 0, 1, 1, 0; wgmma.commit_group.sync.aligned;"""
WAIT, BARRIER = "wgmma.wait_group.sync.aligned 0;", "bar.sync 0;"
OVERWRITE = "st.shared.b32 [global_smem], 0;"
FIRST_WORD, OWN_WORD = "ld.global.b32 %r2, [%rd1];", "st.global.b32 [%rd2], %r2;"
FENCED = f"setp.lt.u32 %p1, %r1, 32; @%p1 {OVERWRITE} @{{}}%p1 fence.proxy.async.shared::cta;"
FENCED += BARRIER + PRODUCT.replace("{", "{{").replace("}", "}}")
SKIP = "setp.lt.u32 %p1, %r1, 40; @%p1 bra $L1;"


@pytest.mark.parametrize(
    ("sound", "faulty", "message"),
    [
        (PRODUCT + WAIT + BARRIER + OVERWRITE, PRODUCT + BARRIER + OVERWRITE, "still reads"),
        (PRODUCT + WAIT + BARRIER + OVERWRITE, PRODUCT + WAIT + OVERWRITE, "race between warps"),
        (PRODUCT + WAIT + "mov.b32 %f2, 0;", PRODUCT + "mov.b32 %f2, 0;", "still needs"),
        (PRODUCT + WAIT + "mov.b32 %r1, 0;", PRODUCT + "mov.b32 %r1, 0;", "still needs"),
        (FENCED.format(""), FENCED.format("!"), "no fence after the store"),
        (BARRIER, "bar.sync 1;", "only barrier 0"),
        (FIRST_WORD + BARRIER + OWN_WORD, FIRST_WORD + OWN_WORD, "between warps in global"),
        (OVERWRITE, "st.shared.b32 [global_smem], %r1;", "between warps in shared"),
        (f"{SKIP} $L1: {BARRIER}", f"{SKIP} {BARRIER} $L1: {BARRIER}", "never reach"),
        (f"{SKIP} $L1: {PRODUCT}", f"{SKIP} {PRODUCT} $L1:", "only some of 128 threads"),
    ],
)
def test_a_fault_that_no_small_edit_of_our_kernels_has(sound, faulty, message):
    run_by_hand(sound)
    with pytest.raises(Fault, match=message):
        run_by_hand(faulty)


def test_blocks_race_even_across_a_barrier_and_when_they_run_apart():
    only = "mov.u32 %r3, %ctaid.x; setp.eq.u32 %p1, %r3, {}; @%p1 "
    body = f"{only.format(0)} {OWN_WORD} {BARRIER} {only.format(99)} {FIRST_WORD}"
    run_by_hand(body, blocks=99)
    with pytest.raises(Fault, match="race between blocks"):
        run_by_hand(body, blocks=100)


def test_threads_leave_a_loop_at_different_times():
    loop = """mov.u32 %r2, 0; $L1: add.s32 %r2, %r2, %r1; sub.s32 %r1, %r1, 1;
        setp.gt.s32 %p1, %r1, 0; @%p1 bra $L1;"""
    assert run_by_hand(loop + BARRIER + OWN_WORD).tolist() == np.arange(128).cumsum().tolist()
