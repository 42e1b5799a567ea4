"""The attention plugin: its PTX, its place in the graph, and its registration with TensorRT."""

import ctypes
import importlib
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton

from export.onnx_graph import build_graph
from export.parity import relative_error
from export.plan import choice, isolated, plugin
from export.plan.ptx import Attention, compile_attention, strip_parameters
from runtime import EngineError, _core
from runtime.backends.tensorrt import installed
from tests.models import SMALL, random_checkpoint
from training.model import attend, rotate

REFERENCE = Attention(640, 2, 64, first_query=0, context_tokens=640, frame_tokens=64)
# The last block of a causal model, with sizes that fill no tile.
AWKWARD = Attention(175, 3, 24, first_query=70, context_tokens=70, frame_tokens=35)


@pytest.mark.parametrize(
    ("attention", "arch"), [(REFERENCE, "sm_90"), (REFERENCE, "sm_80"), (AWKWARD, "sm_80")]
)
def test_the_ptx_assembles_with_tensorrts_parameters(attention, arch, tmp_path):
    launch = compile_attention(attention, arch)
    (parameters,) = re.findall(rf"\.entry {launch.symbol}\((.*?)\)", launch.ptx, re.DOTALL)
    assert re.findall(r"\.param \.(\w+)", parameters) == ["u64"] * 4
    assert launch.shared <= 48 * 1024
    (tmp_path / "plugin.ptx").write_text(launch.ptx)
    # sm_80 PTX also serves later GPUs.
    for target in ["sm_90a"] if arch == "sm_90" else ["sm_80", "sm_90"]:
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={target}", "plugin.ptx"]
        report = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
        assert f"entry function '{launch.symbol}'" in report.stderr


def test_a_parameter_in_use_is_not_stripped():
    ptx = ".entry k(.param .u64 k_param_0, .param .u64 k_param_1) {ld.param.b64 a, [k_param_1];}"
    with pytest.raises(EngineError, match="reads k_param_1"):
        strip_parameters(ptx, 1)


def test_each_set_of_sizes_becomes_one_plugin():
    model = random_checkpoint(**SMALL | {"depth": 3}).model
    graph = build_graph(model, half=True)
    sizes = {"tokens": 75, "heads": 2, "head_size": 32, "context_tokens": 75, "frame_tokens": 15}
    assert plugin.substitute(graph, model.config) == {
        "RotaryAttention0": Attention(first_query=0, **sizes),
        "RotaryAttention1": Attention(first_query=30, **sizes),
    }
    nodes = [node for node in graph.graph.node if node.domain]
    assert [node.op_type[-1] for node in nodes] == ["0", "0", "1"] and not graph.functions
    for node in nodes:
        attributes = {attribute.name: attribute.s or attribute.i for attribute in node.attribute}
        assert attributes == {"plugin_namespace": b"diffusion_rollout", "aot": 1}


def ask_the_plugin(rows):
    """In a child process: do with the last block's plugin what the parser and the builder do."""
    trt = sys.modules["tensorrt"] = importlib.import_module("tensorrt_lean")
    trt.TensorFormat = trt.ITensor = object  # in the library's annotations, but not in lean builds
    trtp = sys.modules["tensorrt.plugin"] = importlib.import_module("tensorrt_lean.plugin")
    graph = plugin.plugin_graph(random_checkpoint(**SMALL).model, "sm_80")
    node = [node for node in graph.graph.node if node.domain][-1]
    creator = trt.get_plugin_registry().get_creator(node.op_type, "1", node.domain)
    request = (trt.TensorRTPhase.BUILD, trt.QuickPluginCreationRequest.STRICT_AOT)
    made = creator.create_plugin(node.op_type, node.domain, trt.PluginFieldCollection([]), *request)
    types = [trt.float16, trt.float32, trt.float32]
    assert made.get_output_data_types(types, [3, 2, 2]) == [trt.float16]

    # Only a builder can make symbolic sizes, so plain integers stand in for them.
    trtp.SymInt32.__base__._exprBuilder = SimpleNamespace(constant=int)
    shapes = [(rows, 75, 192), (75, 16), (75, 16)]
    inputs = [trtp.from_shape_expr(*pair) for pair in zip(shapes, types, strict=True)]
    output = made.register_function(*inputs)
    symbol, ptx, launch, scalars = made.aot_impl_function(*inputs, (output,), 0)
    assert isinstance(launch, trtp.KernelLaunchParams) and isinstance(scalars, trtp.SymExprs)
    sizes = {name: size._expr for name, size in vars(launch).items()}
    return [size._expr for size in output.shape_expr], sizes, len(scalars), symbol, ptx


@pytest.mark.skipif(not installed("tensorrt_lean"), reason="needs tensorrt-lean")
def test_tensorrts_own_plugin_library_accepts_the_plugin():
    shape, launch, scalars, symbol, ptx = isolated.call("the plugin", 120, ask_the_plugin, 7)
    expected = compile_attention(Attention(75, 2, 32, 30, 75, 15), "sm_80")
    assert (shape, scalars, symbol, ptx) == ([7, 45, 64], 0, expected.symbol, expected.ptx)
    grid = {"grid_x": expected.blocks, "grid_y": 7, "grid_z": 1}
    block = {"block_x": expected.threads, "block_y": 1, "block_z": 1}
    assert launch == grid | block | {"shared_mem": expected.shared}


def attend_in_pytorch(attention, qkv, cos, sin):
    q, k, v = qkv.unflatten(-1, (3, attention.heads, -1)).permute(2, 0, 3, 1, 4)
    tokens = torch.arange(attention.tokens)
    frame_ends = (tokens // attention.frame_tokens + 1) * attention.frame_tokens
    mask = tokens < frame_ends.clamp(min=attention.context_tokens)[:, None]
    attended = attend(rotate(q, cos, sin), rotate(k, cos, sin), v, mask)
    return attended.transpose(1, 2).flatten(2)[:, attention.first_query :].double().numpy()


def launch_as_tensorrt(launch, rows, inputs, output):
    """Load the PTX, and pass it the inputs' addresses and then the output's, and nothing else."""
    driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p

    def call(function, *arguments):
        status = getattr(driver, function)(*arguments)
        assert status == 0, f"{function} returned {status}"

    with _core.open_gpu(0) as device:
        module, kernel, arrays = pointer(), pointer(), [*inputs, output]
        call("cuModuleLoadData", ctypes.byref(module), launch.ptx.encode())
        call("cuModuleGetFunction", ctypes.byref(kernel), module, launch.symbol.encode())
        allocations = [device.allocate(array.nbytes) for array in arrays]
        addresses = [ctypes.c_uint64(allocation.address) for allocation in allocations]
        for address, array in zip(addresses, arrays, strict=True):
            size = ctypes.c_size_t(array.nbytes)
            call("cuMemcpyHtoD_v2", address, pointer(array.ctypes.data), size)
        arguments = (pointer * len(addresses))(*map(ctypes.addressof, addresses))
        sizes = (launch.blocks, rows, 1, launch.threads, 1, 1, launch.shared)
        call("cuLaunchKernel", kernel, *sizes, None, arguments, None)
        call("cuCtxSynchronize")
        size = ctypes.c_size_t(output.nbytes)
        call("cuMemcpyDtoH_v2", pointer(output.ctypes.data), addresses[-1], size)
        call("cuModuleUnload", module)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("attention", [REFERENCE, AWKWARD])
def test_the_ptx_matches_pytorch(attention, arch):
    if arch not in choice.plugin_archs(choice.gpu_arch()):
        pytest.skip(f"{arch} PTX is not used on this GPU")
    rows, width = 3, attention.heads * attention.head_size
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(rows, attention.tokens, 3 * width, generator=generator).half()
    angles = 7 * torch.rand(attention.tokens, attention.head_size // 2, generator=generator)
    inputs = (qkv, angles.cos(), angles.sin())
    output = np.full((rows, attention.tokens - attention.first_query, width), np.nan, np.float16)
    launch = compile_attention(attention, arch)
    launch_as_tensorrt(launch, rows, [tensor.numpy() for tensor in inputs], output)
    exact = attend_in_pytorch(attention, *(tensor.double() for tensor in inputs))
    allowed = 2 * relative_error(attend_in_pytorch(attention, *inputs), exact)
    assert relative_error(output.astype(np.float64), exact) <= allowed
