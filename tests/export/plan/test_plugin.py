"""The attention plugin: its PTX, its place in the graph, and its registration with TensorRT."""

import ctypes
import importlib
import itertools
import math
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton

from export.kernels.paper.plugins import cached_kernel, full_kernel
from export.onnx_graph import build_graph
from export.parity import relative_error
from export.plan import choice, isolated, plugin
from export.plan.ptx import compile_plugin, strip_parameters
from runtime import EngineError, _core
from runtime.backends.tensorrt import installed
from tests.support import emulator
from tests.support.attention_cases import CASES
from tests.support.emulator.launcher import Emulator
from tests.support.models import SMALL, random_checkpoint


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        *itertools.product(["full", "context", "future"], ["sm_90", "sm_80"]),
        ("full, last block", "sm_80"),
        ("ragged future", "sm_80"),
    ],
)
def test_the_ptx_assembles_with_tensorrts_parameters(name, arch, tmp_path):
    case = CASES[name]()
    launch = compile_plugin(case.kernel, "Named", arch)
    (parameters,) = re.findall(r"\.entry Named\((.*?)\)", launch.ptx, re.DOTALL)
    expected = ["u64"] * len(case.inputs) + ["u32"] * len(case.scalars) + ["u64"]
    assert re.findall(r"\.param \.(\w+)", parameters) == expected
    assert launch.shared <= 48 * 1024
    (tmp_path / "plugin.ptx").write_text(launch.ptx)
    # sm_80 PTX also serves later GPUs.
    for target in ["sm_90a"] if arch == "sm_90" else ["sm_80", "sm_90"]:
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={target}", "plugin.ptx"]
        report = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
        assert f"entry function '{launch.symbol}'" in report.stderr
        assert " 0 bytes spill stores" in report.stderr


def test_a_parameter_in_use_is_not_stripped():
    ptx = ".entry k(.param .u64 k_param_0, .param .u64 k_param_1) {ld.param.b64 a, [k_param_1];}"
    with pytest.raises(EngineError, match="reads k_param_1"):
        strip_parameters(ptx, 1)


@pytest.mark.parametrize(
    ("mask", "kernels", "order"),
    [
        ("full", [full_kernel(75, 2, 32, first) for first in (0, 30)], [0, 0, 1]),
        ("causal", [cached_kernel(30, 2, 32, frame) for frame in (0, 15)], [0, 0, 1, 1, 1]),
    ],
)
def test_each_set_of_sizes_becomes_one_plugin(mask, kernels, order):
    model = random_checkpoint(**SMALL | {"depth": 3, "mask": mask}).model
    graph = build_graph(model, half=True, apart=True)
    plugins = plugin.substitute(graph, model.config)
    nodes = [node for node in graph.graph.node if node.domain]
    assert len(plugins) == 2 and not graph.functions
    assert [plugins[node.op_type] for node in nodes] == [kernels[index] for index in order]
    for node in nodes:
        attributes = {attribute.name: attribute.s or attribute.i for attribute in node.attribute}
        assert attributes == {"plugin_namespace": b"diffusion_rollout", "aot": 1}


def ask_the_plugin(mask, shapes):
    """In a child process: do with the last block's plugin what the parser and the builder do."""
    trt = sys.modules["tensorrt"] = importlib.import_module("tensorrt_lean")
    trt.TensorFormat = trt.ITensor = object  # in the library's annotations, but not in lean builds
    trtp = sys.modules["tensorrt.plugin"] = importlib.import_module("tensorrt_lean.plugin")
    graph = plugin.plugin_graph(random_checkpoint(**SMALL | {"mask": mask}).model, "sm_80")
    node = [node for node in graph.graph.node if node.domain][-1]
    creator = trt.get_plugin_registry().get_creator(node.op_type, "1", node.domain)
    request = (trt.TensorRTPhase.BUILD, trt.QuickPluginCreationRequest.STRICT_AOT)
    made = creator.create_plugin(node.op_type, node.domain, trt.PluginFieldCollection([]), *request)
    types = [trt.float16, trt.float32, trt.float32, trt.float16, trt.float16][: len(node.input)]
    assert made.get_output_data_types(types, list(map(len, shapes))) == [trt.float16]

    # Only a builder can make symbolic sizes, so plain integers stand in for them.
    operations = {"PROD": lambda a, b: a * b, "MAX": max, "CEIL_DIV": lambda a, b: -(-a // b)}
    trtp.SymInt32.__base__._exprBuilder = SimpleNamespace(
        constant=int, operation=lambda op, a, b: operations[op.name](a, b)
    )
    inputs = [trtp.from_shape_expr(tuple(s), kind) for s, kind in zip(shapes, types, strict=True)]
    output = made.register_function(*inputs)
    symbol, ptx, launch, scalars = made.aot_impl_function(*inputs, (output,), 0)
    assert isinstance(launch, trtp.KernelLaunchParams) and isinstance(scalars, trtp.SymExprs)
    assert all(isinstance(scalar, trtp.SymInt32) for scalar in scalars)
    sizes = {name: size._expr for name, size in vars(launch).items()}
    shape, scalars = ([size._expr for size in each] for each in (output.shape_expr, scalars))
    return shape, sizes, scalars, symbol, ptx


@pytest.mark.skipif(not installed("tensorrt_lean"), reason="needs tensorrt-lean")
@pytest.mark.parametrize(("mask", "rows"), [("full", 6), ("causal", 6), ("causal", 0)])
def test_tensorrts_own_plugin_library_accepts_the_plugin(mask, rows):
    shapes, kernel, scalars = [(rows, 75, 192), (75, 16), (75, 16)], full_kernel(75, 2, 32, 30), []
    queries, blocks = 45, 2
    if mask == "causal":
        shapes += [(rows // 2, 2, 30, 32)] * 2
        kernel, scalars, queries, blocks = (
            cached_kernel(30, 2, 32, 15),
            [rows, 75, rows // 2],
            75,
            4,
        )
    *answer, symbol, ptx = isolated.call("the plugin", 120, ask_the_plugin, mask, shapes)
    expected = compile_plugin(kernel, symbol, "sm_80")
    # The pass that is left out has no rows, and the driver refuses an empty grid.
    launch = {"grid_x": blocks, "grid_y": rows or 1, "grid_z": 1, "shared_mem": expected.shared}
    launch |= {"block_x": expected.threads, "block_y": 1, "block_z": 1}
    assert answer == [[rows, queries, 64], launch, scalars] and ptx == expected.ptx


def emulate_as_tensorrt(launch, grid, inputs, scalars, output):
    entry = {"cubin": "", "symbol": launch.symbol, "threads": launch.threads}
    entry |= {"shared": launch.shared, "types": ["*"] * len(inputs) + ["i32"] * len(scalars)}
    gpu = Emulator({"": launch.ptx.encode()})
    gpu.memory = {f"array {i}": torch.from_numpy(a) for i, a in enumerate([*inputs, output])}
    values = [*(array.ctypes.data for array in inputs), *scalars, output.ctypes.data]
    gpu(entry, grid, values, False)


def launch_as_tensorrt(launch, grid, inputs, scalars, output):
    """Load the PTX, and pass it the inputs, the scalars and the output, and nothing else."""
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
        values = [*addresses[:-1], *map(ctypes.c_int32, scalars), addresses[-1]]
        arguments = (pointer * len(values))(*map(ctypes.addressof, values))
        sizes = (*grid, 1, launch.threads, 1, 1, launch.shared)
        call("cuLaunchKernel", kernel, *sizes, None, arguments, None)
        call("cuCtxSynchronize")
        size = ctypes.c_size_t(output.nbytes)
        call("cuMemcpyDtoH_v2", pointer(output.ctypes.data), addresses[-1], size)
        call("cuModuleUnload", module)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "run", [emulate_as_tensorrt, pytest.param(launch_as_tensorrt, marks=pytest.mark.gpu)]
)
def test_the_ptx_matches_pytorch(run, name, arch):
    if run is launch_as_tensorrt and arch not in choice.plugin_archs(choice.gpu_arch()):
        pytest.skip(f"{arch} PTX is not used on this GPU")
    case = CASES[name]()
    exact, sizes = case.attend(torch.float64).numpy(), case.kernel.constants
    output = np.full(exact.shape, np.nan, np.float16)
    grid = sizes["HEADS"] * math.ceil(case.queries / sizes["TILE"]), len(output)
    inputs = [tensor.numpy() for tensor in case.inputs]
    run(compile_plugin(case.kernel, "Named", arch), grid, inputs, case.scalars, output)
    allowed = 2 * relative_error(case.attend(torch.float16).double().numpy(), exact)
    assert relative_error(output.astype(np.float64), exact) <= allowed


def test_the_emulated_ptx_touches_nothing_in_the_pass_that_is_left_out():
    launch, nothing = compile_plugin(CASES["future"]().kernel, "Named", "sm_80"), np.empty(0)
    emulate_as_tensorrt(launch, (2, 1), [nothing] * 5, (0, 64, 0), nothing)
    with pytest.raises(emulator.Fault, match="out of bounds"):
        emulate_as_tensorrt(launch, (2, 1), [nothing] * 5, (1, 64, 1), nothing)
