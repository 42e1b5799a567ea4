"""Inputs for the Triton kernels, and PyTorch's answer to them in float64."""

import collections
import copy

import torch

from export.kernels import tiles
from export.kernels.compiler import compile_kernel
from export.kernels.engine import network_of, variants_for
from export.kernels.running import interpret
from export.kernels.running.driver import Driver
from export.kernels.running.runner import Runner
from export.kernels.running.trial import gpu_arch
from tests.support.emulator.launcher import Emulator
from tests.support.models import random_checkpoint

# Four times fp16's rounding error, as a relative L2 norm.
TOLERANCE = 4 * 2**-11
LEVELS = (1.0, 0.7, 0.2, 0.0)
STEP = 1


def start(device, model, context, x, settings=None):
    """The device is "cpu" for the interpreter, "cuda", or a target to emulate, such as "sm_90"."""
    network = network_of(model)
    if device == "cpu":
        variants = {1: settings} if settings else tiles.look_up(network.shape, "sm_90")[0]
        target, launcher = network.target(variants, "sm_90")[0], interpret.launch
    else:
        arch, kind = (gpu_arch(), Driver) if device == "cuda" else (device, Emulator)
        variants = {1: settings} if settings else variants_for(network, arch)
        target, images = network.target(variants, arch, compile_kernel)
        launcher = kind(images)
    inputs = (each.cuda() if device == "cuda" else each for each in (context, x))
    runner = Runner(launcher, network.buffers(), target, network.tensors, *inputs, LEVELS)
    if isinstance(launcher, Emulator):
        launcher.memory = runner.memory
    runner.run("setup")
    runner.run("prepare")
    return runner


def predict(device, model, context, x, settings=None):
    runner = start(device, model, context, x, settings)
    runner.run("step", STEP)
    return runner.x.cpu()


def case(fields, rows=2, samples=1):
    model = random_checkpoint(**fields).model
    config = model.config
    shape = (rows, config.frames, config.channels, *config.grid)
    frames = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    return model, frames[::samples, : config.context], frames[:, config.context :]


def exact(model, context, x, level=LEVELS[STEP]):
    """v in float64, with the input and the output of each call of every layer."""
    model, layers = copy.deepcopy(model).double(), collections.defaultdict(list)
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, i, o, name=name: layers[name].append((i[0], o)))
    with torch.no_grad():
        return model(context.double(), x.double(), torch.tensor([[level]]).double()), layers


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())
