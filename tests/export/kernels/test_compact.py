"""The compact model's kernels against PyTorch in float64: interpreted, emulated, and on a GPU."""

import math

import pytest
import torch

from export.kernels import tiles
from export.kernels.compact.shape import CompactShape
from export.kernels.engine import network_of, variants_for
from export.kernels.running.trial import gpu_arch
from runtime.errors import EngineError
from tests.support.kernel_cases import TOLERANCE, case, error, exact, predict
from tests.support.models import COMPACT
from training.networks.dit import Config

BASE = dict(compact=True, mask="causal", patch=4, width=32, heads=1, mlp_ratio=2, depth=2)
BASE |= dict(attention_every=1, context=2, future=3)
MODELS = {
    "periodic": dict(grid=(8, 48), periodic=(True, True), conserved=(0,), context=4, future=6),
    "walls": dict(grid=(22, 37), channels=2, conserved=(1,), width=48, heads=2),
    "a seam, odd patches and small windows": dict(grid=(19, 10), patch=3, periodic=(True, False))
    | dict(channels=3, conserved=(0, 2), attention_window=3, noise=2, tail_width=20),
    "one patch": dict(grid=(3, 2), periodic=(True, True), context=1, future=1, conserved=(0,)),
    "cells as patches, no attention": dict(grid=(5, 7), patch=1, noise=1, attention_every=0)
    | dict(conserved=(0,), depth=1),
    "large patches, wide": dict(grid=(20, 33), patch=16, conserved=(0,), width=256, heads=2)
    | dict(depth=1, mlp_ratio=1, context=1, future=2, tail_width=100, attention_window=10),
    "nothing conserved": dict(grid=(8, 12), channels=3, mlp_ratio=3, width=64, depth=1),
}


def compact_case(name, rows=2, samples=2):
    return case(BASE | MODELS[name], rows, samples)


def table_settings(model):
    return list(tiles.look_up(CompactShape.of(model.config), "sm_90")[0].values())


def predict_with_each(device, model, context, x):
    """With the settings for few rows, and with those for many."""
    if device == "cpu":
        return [predict(device, model, context, x, each) for each in table_settings(model)]
    arch = gpu_arch() if device == "cuda" else device
    variants = variants_for(network_of(model), arch)
    return [predict(device, model, context, x, variants[rows]) for rows in (1, max(variants))]


@pytest.mark.parametrize("name", MODELS)
def test_both_variants_match_pytorch_with_the_same_bits(run, name):
    model, context, x = compact_case(name)
    few, many = run(predict_with_each, model, context, x)
    assert error(few, exact(model, context, x)[0]) < TOLERANCE
    assert torch.equal(few, many)
    for channel in model.config.conserved:
        field = few[:, :, channel].flatten(2).double()
        assert field.mean(2).abs().max() < 1e-6 * field.abs().max()


def test_emulated_ptx_matches_pytorch_with_the_same_bits_from_both_variants():
    arch = "sm_90"
    model, context, x = case(COMPACT, rows=2, samples=2)
    network = network_of(model)
    assert variants_for(network, arch) == tiles.look_up(network.shape, arch)[0], "a kernel spills"
    few, many = predict_with_each(arch, model, context, x)
    assert error(few, exact(model, context, x)[0]) < TOLERANCE
    assert torch.equal(few, many)


def test_emulated_ptx_for_other_gpus_matches_pytorch():
    model, context, x = case(COMPACT, rows=1)
    few = tiles.look_up(CompactShape.of(model.config), "sm_80")[0][1]
    assert error(predict("sm_80", model, context, x, few), exact(model, context, x)[0]) < TOLERANCE


@pytest.mark.parametrize("conserved", [(), (1,)])
def test_a_row_depends_on_neither_other_rows_nor_later_frames(run, conserved):
    model, context, x = case(BASE | MODELS["nothing conserved"] | dict(conserved=conserved), 4, 2)
    context[0], x[:2] = math.nan, math.nan
    settings = table_settings(model)[1]
    whole = run(predict, model, context, x, settings)
    assert whole[:2].isnan().all()
    short = run(predict, model, context[1:], x[[3], :2], settings)
    assert torch.equal(short, whole[[3], :2])


@pytest.mark.parametrize(("every", "launches"), [(3, 12), (0, 10)])
def test_the_launches_of_a_window_at_depth_6(every, launches):
    model, _, _ = case(BASE | dict(depth=6, attention_every=every))
    target = network_of(model).target(dict(enumerate(table_settings(model), 1)), "sm_90")[0]
    for variant in target["variants"]:
        assert (len(variant["prepare"]), len(variant["step"])) == (launches - 2, 2)


@pytest.mark.parametrize(
    "fields",
    [dict(width=512, heads=8), dict(attention_window=12), dict(grid=(16384, 16384))],
    ids=str,
)
def test_unsupported_sizes_name_the_other_engines(fields):
    with pytest.raises(EngineError, match=r"dit\.onnx or dit\.plan"):
        CompactShape.of(Config(**BASE | fields))
