"""The Triton kernels against PyTorch in float64: interpreted, emulated, and on a GPU."""

import dataclasses
import math

import pytest
import torch

from export.kernels import tiles
from export.kernels.compiler import compile_kernel
from export.kernels.engine import network_of, variants_for
from export.kernels.paper.plugins import cached_kernel, full_kernel
from export.kernels.paper.shape import Shape
from export.kernels.running import interpret
from export.kernels.running.driver import Driver
from export.kernels.running.runner import Runner
from export.kernels.running.trial import gpu_arch
from export.kernels.shared.fragments import to_fragments
from export.kernels.tiles import Tiles
from runtime.errors import EngineError
from tests.support import attention_cases
from tests.support.kernel_cases import LEVELS, STEP, TOLERANCE, case, error, exact, predict, start
from tests.support.models import SMALL, random_checkpoint
from training.networks.dit import LOGIT_SCALE, Config, rotate

MODELS = {
    "whole tiles": dict(grid=(16, 16), patch=2, context=2, future=2, width=128, depth=2),
    "small": SMALL,
    "ragged causal": dict(
        grid=(19, 23), channels=3, patch=5, context=3, future=7, width=64, depth=2, mask="causal"
    ),
    "padded width": SMALL | dict(width=96, depth=3, mlp_ratio=3, periodic=(True, False)),
    "three narrow heads": SMALL | dict(width=18, heads=3, depth=1, patch=1, grid=(5, 9)),
    "wide": SMALL | dict(width=256, heads=2, mlp_ratio=1, mask="causal"),
    "causal, whole tiles": dict(grid=(8, 8), patch=1, context=1, future=2, width=32, depth=2)
    | dict(heads=1, mask="causal"),
    "causal, one block": SMALL | dict(grid=(8, 8), patch=2, context=4, depth=1, mask="causal"),
    "one patch": dict(grid=(3, 2), patch=4, context=1, future=1, width=32, heads=1, depth=1),
}


def trace(device, model, context, x):
    """The buffers after each launch of a window's first step, and then v."""
    runner, states = start(device, model, context, x), []
    for launch in runner.phases["step"]:
        runner.launch(launch, STEP)
        buffers = {k: v for k, v in runner.memory.items() if k.startswith("buffer:")}
        states.append({k.removeprefix("buffer:"): v.cpu().clone() for k, v in buffers.items()})
    return states, runner.x.cpu()


def predict_twice(device, model, context, x):
    """v from a window's first step, and from a later one that finds the context's frames gone."""
    runner = start(device, model, context, x)
    runner.run("step", STEP)
    first = runner.x.cpu().clone()
    runner.x.copy_(x)
    runner.memory["context"] = torch.full_like(runner.memory["context"], math.nan)
    runner.run("step", STEP)
    return first, runner.x.cpu()


def sample(device, model, context, x, updates):
    runner = start(device, model, context, x)
    for step, (a, b) in enumerate(updates):
        runner.run("step", step, a, b)
    return runner.x.cpu()


def launch_plugin(device, kernel, inputs, scalars, queries):
    """With TensorRT's grid and order of arguments."""
    sizes, rows = kernel.constants, len(inputs[0])
    entry, launcher, scratch = dataclasses.asdict(kernel), interpret.launch, []
    if device == "cuda":
        code = compile_kernel(kernel, gpu_arch())
        entry |= dict(cubin="", symbol=code.symbol, threads=code.threads, shared=code.shared)
        launcher = Driver({"": code.cubin})
        scratch = [0] * (len(code.parameters) - len(kernel.types))
    out = torch.full((rows, queries, sizes["HEADS"] * sizes["HEAD_SIZE"]), math.nan).half()
    *inputs, out = (array.contiguous().to(device) for array in (*inputs, out))
    grid = sizes["HEADS"] * math.ceil(queries / sizes["TILE"]), max(rows, 1)
    values = [*(array.data_ptr() for array in inputs), *scalars, out.data_ptr(), *scratch]
    launcher(entry, grid, values, False)
    return out.cpu()


def read_stream(buffer, rows, shape):
    order = to_fragments(torch.arange(shape.slots * shape.width).view(shape.slots, -1)).argsort()
    values = buffer.view(torch.float32)[: rows * len(order)]
    slots = values.view(rows, -1)[:, order].unflatten(1, (shape.slots, -1))
    future = slots[:, shape.context_slots :][:, : shape.tokens - shape.context_tokens]
    return torch.cat([slots[:, : shape.context_tokens], future], dim=1)[..., : shape.true_width]


def read_heads(buffer, rows, tokens, heads, shape, config):
    values = buffer.view(torch.float16)[: rows * tokens * heads * shape.head_size]
    return values.view(rows, tokens, heads, -1)[..., : config.head_size].double()


@pytest.mark.parametrize("name", MODELS)
def test_every_launch_matches_pytorch(run, name):
    # With one sample for each context, both masks lay out the stream alike.
    model, context, x = case(MODELS[name])
    config, shape, rows = model.config, Shape.of(model.config), len(x)
    expected, calls = exact(model, context, x)
    states, v = run(trace, model, context, x)

    def tokens_of(layer, side):
        """A causal model calls a layer for the context, and again for the future."""
        return torch.cat([call[side].flatten(1, 2) for call in calls[layer]], dim=1)

    def heads_in(buffer, tokens, heads):
        return read_heads(buffer, rows, tokens, heads, shape, config)

    for index in range(config.depth):
        before, after = states[2 * index : 2 * index + 2]
        prefix = "" if index or shape.causal else "first_"
        stream = tokens_of(f"blocks.{index}", 0)
        assert error(read_stream(before[f"{prefix}h"], rows, shape), stream) < TOLERANCE

        qkv = tokens_of(f"blocks.{index}.qkv", 1).unflatten(-1, (3, config.heads, -1))
        turned = rotate(qkv[:, :, :2], model.cos[:, None, None], model.sin[:, None, None])
        q, k = torch.stack(turned.chunk(2, dim=-1), dim=-1).flatten(-2).unbind(2)
        cached = shape.context_tokens if shape.causal else 0
        stored = heads_in(before[f"{prefix}qkv"], shape.tokens - cached, 3 * shape.heads)
        if cached:
            cache = heads_in(before[f"cache_{index}"], cached, 3 * shape.heads)
            stored = torch.cat([cache, stored], dim=1)
        wanted = q * LOGIT_SCALE / math.log(2), k, qkv[:, :, 2]
        assert max(map(error, stored.chunk(3, dim=2), wanted)) < TOLERANCE

        attended = tokens_of(f"blocks.{index}.projection", 0)
        queries = attended.shape[1]  # the context has no last attention
        stored = heads_in(after["attended"], shape.tokens if cached else queries, shape.heads)
        assert error(stored[:, -queries:].flatten(2), attended) < TOLERANCE
    assert error(v, expected) < TOLERANCE


@pytest.mark.parametrize("mask", ["full", "causal"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_emulated_ptx_matches_pytorch_with_the_same_bits_from_both_tile_variants(arch, mask):
    # Several tiles, of which the last is ragged, and several slices of a patch.
    model, context, x = case(MODELS["ragged causal"] | dict(mask=mask), rows=2, samples=2)
    if mask == "full":
        context = context.repeat(2, 1, 1, 1, 1)
    few, many = variants_for(network_of(model), arch).values()
    small, large = (predict(arch, model, context, x, settings) for settings in (few, many))
    assert error(small, exact(model, context, x)[0]) < TOLERANCE
    assert few != many and torch.equal(small, large)


@pytest.mark.parametrize("grid", [(5, 7), (4, 4), (4, 8), (8, 8)], ids=str)
def test_a_causal_frame_depends_on_neither_later_frames_nor_other_rows(run, grid):
    sizes = dict(grid=grid, patch=1, context=2, future=3, width=32, heads=1, mlp_ratio=2, depth=2)
    model, context, x = case(sizes | dict(mask="causal"), rows=4, samples=2)
    whole = run(predict, model, context, x)
    assert error(whole, exact(model, context, x)[0]) < TOLERANCE
    # Buffers start as NaN, so a read of a later frame would show.
    few, many = tiles.look_up(Shape.of(model.config), "sm_90")[0].values()
    for frames, settings in ((1, few), (1, many), (2, few)):
        short = run(predict, model, context[1:], x[[3, 2], :frames], settings)
        assert torch.equal(short, whole[[3, 2], :frames])


def test_a_later_step_gets_the_first_ones_bits_from_the_cache(run):
    model, context, x = case(SMALL | dict(mask="causal"), rows=6, samples=3)
    first, later = run(predict_twice, model, context, x[:, :2])
    assert error(first, exact(model, context, x[:, :2])[0]) < TOLERANCE
    assert torch.equal(first, later)


def window_launches(config, trajectories, frames, steps, samples=2):
    """Each launch of a window, as its kernel's entry and its grid."""
    network, seen = network_of(random_checkpoint(**config).model), []
    target = network.target(tiles.look_up(network.shape, "sm_90")[0], "sm_90")[0]
    inputs = torch.zeros(trajectories, 4), torch.zeros(samples * trajectories, frames), LEVELS
    runner = Runner(lambda *call: seen.append(call[:2]), {}, target, {}, *inputs)
    for phase in ("prepare", *["step"] * steps):
        runner.run(phase)
    return seen


@pytest.mark.parametrize(
    ("mask", "steps", "launches"), [("causal", 1, 21), ("causal", 2, 42), ("full", 10, 211)]
)
def test_the_launches_of_a_window_at_depth_10(mask, steps, launches):
    for trajectories in (1, 120):
        assert len(window_launches(dict(depth=10, mask=mask), trajectories, 6, steps)) == launches


def test_a_causal_window_launches_only_the_blocks_it_needs():
    config = dict(depth=3, mask="causal")
    for frames, samples in ((6, 2), (2, 2), (1, 5)):
        grids = [grid for _, grid in window_launches(config, 3, frames, 2, samples)]
        # A frame is one tile, and attention has a block for each of two heads.
        future = frames * samples
        both = future + 4
        first = [both, *[2 * both, both] * 2, 2 * future, future]
        later = [future, *[2 * future, future] * 3]
        assert grids == [(width, 3) for width in first + later]
    # Many rows take larger tiles, unless those would be half empty.
    heads = [window_launches(config, 120, frames, 1)[-1][0] for frames in (1, 2, 6)]
    assert [head["constants"]["TILE"] for head in heads] == [64, 128, 128]


@pytest.mark.parametrize("mask", ["full", "causal"])
def test_steps_share_one_prepare_and_update_x(run, mask):
    model, context, x = case(SMALL | dict(mask=mask), rows=1)
    updates = [(0.9, -0.4), (0.6, -0.8), (0.3, -1.1)]
    expected = x.double()
    for level, (a, b) in zip(LEVELS, updates, strict=False):
        expected = a * expected + b * exact(model, context, expected, level)[0]
    assert error(run(sample, model, context, x, updates), expected) < TOLERANCE


def test_activations_beyond_fp16_stay_accurate(run):
    model, context, x = case(SMALL, rows=1)
    with torch.no_grad():
        model.embed.weight *= 100
        model.embed.bias += 1e6  # a variance taken as E[h²] - E[h]² would lose its digits
        model.bypass.weight.zero_()  # or x itself would hide the network's share of v
        model.bypass.bias.zero_()
    context, x = 1000 * context, 1000 * x
    expected, layers = exact(model, context, x)
    assert layers["blocks.1"][0][0].abs().max() > torch.finfo(torch.float16).max
    assert error(run(predict, model, context, x), expected) < TOLERANCE


def test_rows_do_not_affect_each_other(run):
    model, context, x = case(SMALL | dict(mask="causal"), rows=3)
    x[2] = math.nan
    alone = run(predict, model, context[:1], x[:1])
    order = [1, 0, 2, 0]
    together = run(predict, model, context[order], x[order])
    assert torch.equal(together[[1, 3]], alone.expand(2, -1, -1, -1, -1))
    assert together[0].isfinite().all() and together[2].isnan().all()


def test_both_variants_give_the_same_bits(run):
    model, context, x = case(MODELS["ragged causal"], rows=1)
    few, many = tiles.look_up(Shape.of(model.config), "sm_80")[0].values()
    assert few != many
    assert torch.equal(run(predict, model, context, x, few), run(predict, model, context, x, many))


def test_kernels_with_different_tiles_work_together(run):
    model, context, x = case(MODELS["ragged causal"], rows=1)
    settings = {
        "embed": Tiles(32),
        "attention": Tiles(64, 32, park=True),
        "block": Tiles(128, 128, 8, 2, park=True),
        "head": Tiles(16, 32, park=True),
    }
    v = run(predict, model, context, x, settings)
    assert error(v, exact(model, context, x)[0]) < TOLERANCE


@pytest.mark.parametrize("name", attention_cases.CASES)
def test_plugin_attention(run, name):
    case = attention_cases.CASES[name]()
    out = run(launch_plugin, case.kernel, case.inputs, case.scalars, case.queries)
    assert error(out, case.attend(torch.float64)) < TOLERANCE


def test_the_plugin_touches_nothing_in_the_pass_that_is_left_out(run):
    nothing = [torch.empty(0)] * 5  # whose addresses are null
    assert run(launch_plugin, cached_kernel(64, 2, 32, 16), nothing, (0, 16, 0), 16).numel() == 0


@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_logits_need_no_running_maximum(run, sign):
    generator = torch.Generator().manual_seed(3)
    qkv = torch.randn(1, 192, 3, 4, 32, generator=generator).half()
    direction = qkv[0, 0, 0].clone()
    qkv[:, :, 0], qkv[:, :, 1] = direction, sign * direction
    inputs = qkv, torch.ones(192, 16), torch.zeros(192, 16)
    out = run(launch_plugin, full_kernel(192, 4, 32, 0), inputs, (), 192)
    mean = qkv[:, :, 2].double().flatten(2).mean(1, keepdim=True).expand_as(out)
    # exp(-11) is a subnormal of 280 units in fp16, so rounding it costs up to 1 / 560.
    assert error(out, mean) < (TOLERANCE if sign > 0 else 1 / 560 + 2**-11)


@pytest.mark.parametrize(
    "fields", [dict(width=512, heads=8), dict(width=256, heads=1), dict(grid=(8192, 8192))]
)
def test_unsupported_sizes_name_the_other_engines(fields):
    with pytest.raises(EngineError, match=r"dit\.onnx or dit\.plan"):
        Shape.of(Config(**fields))


def test_weights_beyond_fp16_are_refused():
    model = random_checkpoint(**SMALL).model
    with torch.no_grad():
        model.get_parameter("blocks.1.up.weight")[3, 4] = 1e5
    with pytest.raises(EngineError, match=r"1\.up do not fit fp16"):
        network_of(model)
