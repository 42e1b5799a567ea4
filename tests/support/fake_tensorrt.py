"""A stand-in for TensorRT's runtime, which cannot be created without a driver.

It runs the PyTorch model or the ONNX graph, holds its callers to TensorRT's documented rules, and
has no member that the real bindings lack.
"""

import ctypes
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from export import parity
from export.plan import builder, trial
from runtime import _core
from runtime.backends import tensorrt
from runtime.backends.tensorrt import FULL, RTX, TensorRT
from tests.support.models import SMALL, random_checkpoint

real = pytest.importorskip("tensorrt_rtx")
ROW_BYTES, MAX_ROWS = 1000, 8


class Fake:
    """Reports its end to `world.events`, and fails the call that `world.failing` names."""

    def __init__(self, world):
        self._world = world

    def __del__(self):
        self._world.events.append((type(self).__name__, self._world.entered > 0))

    def _unless_failing(self, call, result):
        if call != self._world.failing:
            return result
        self._world.logger.log(real.ILogger.Severity.ERROR, f"trouble in\n{call}")
        return False if result is True else None


class Runtime(Fake):
    def get_engine_validity(self, data):
        bits = self._world.diagnostics
        return real.EngineValidity.INVALID if bits else real.EngineValidity.VALID, bits

    def deserialize_cuda_engine(self, data):
        return self._unless_failing("deserialize_cuda_engine", ICudaEngine(self._world))


class ICudaEngine(Fake):
    device_memory_size_v2 = ROW_BYTES * MAX_ROWS

    @property
    def num_io_tensors(self):
        return len(self._world.shapes)

    def get_tensor_name(self, index):
        return list(self._world.shapes)[index]

    def get_tensor_shape(self, name):
        return real.Dims(self._world.shapes[name])

    def get_tensor_dtype(self, name):
        return real.float16 if "." in name else real.float32

    def create_runtime_config(self):
        assert self._world.library == RTX
        return IRuntimeConfig(self._world)

    def create_execution_context(self, options):
        if self._world.library == RTX:
            assert options.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"
            assert options.cuda_graph_strategy.name == "DISABLED"
            options = options._strategy
        assert options == real.ExecutionContextAllocationStrategy.USER_MANAGED
        return self._unless_failing("create_execution_context", IExecutionContext(self._world))


class IRuntimeConfig(Fake):
    dynamic_shapes_kernel_specialization_strategy = cuda_graph_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache(self._world)

    def set_runtime_cache(self, cache):
        return True


class IRuntimeCache(Fake):
    pass


class IExecutionContext(Fake):
    def __init__(self, world):
        super().__init__(world)
        self._shapes, self._addresses, self._used = {}, {}, False
        self._profile = 0

    def set_optimization_profile_async(self, profile, stream):
        assert not self._shapes, "the profile comes before the shapes"
        self._profile = profile
        return self._unless_failing("set_optimization_profile_async", True)

    def set_input_shape(self, name, shape):
        assert not self._used, "a graph may have captured this context"
        if self._world.bounds and name != "level":
            least, _, most = self._world.bounds[self._profile][name]
            assert (np.array(least) <= shape).all() and (np.array(most) >= shape).all()
        self._shapes[name] = shape
        return self._unless_failing("set_input_shape", True)

    def set_tensor_address(self, name, address):
        assert not self._used, "a graph may have captured this context"
        self._addresses[name] = address
        return self._unless_failing("set_tensor_address", True)

    def update_device_memory_size_for_shapes(self):
        return self._world.scratch_for(self._shapes["x"][0])

    def set_device_memory(self, address, size):
        assert not self._used, "a graph may have captured this context"
        self._scratch = (address, size)

    def execute_async_v3(self, stream):
        self._used = True
        self._world.runs.append((id(self), self._shapes["x"][0], stream, *self._scratch))
        assert len(set(self._addresses.values())) == len(self._world.shapes)
        if self._world.session:
            outputs = [name for name in self._addresses if name not in self._shapes]
            results = self._world.session.run(outputs, {n: self._array(n) for n in self._shapes})
            for name, result in zip(outputs, results, strict=True):
                ctypes.memmove(self._addresses[name], result.ctypes.data, result.nbytes)
            self._world.passes.append((len(self._array("context")), *self._shapes["x"][:2]))
        elif self._world.model:
            context, x, level, v = map(self._array, ("context", "x", "level", "v"))
            v[:] = parity.predict(self._world.model, context, x, level.item())
        return self._unless_failing("execute_async_v3", True)

    def _array(self, name):
        shape = self._shapes["x" if name == "v" else name]
        kind = np.dtype(np.float16 if "." in name else np.float32)
        memory = ctypes.c_char * (kind.itemsize * math.prod(shape))
        return np.frombuffer(memory.from_address(self._addresses[name]), kind).reshape(shape)


class Allocation(Fake):
    pass


class Device:
    name, capability, is_gpu = "a test GPU", (8, 9), True

    def __init__(self, world):
        self.world = world

    def __enter__(self):
        self.world.entered += 1

    def __exit__(self, *exception):
        self.world.entered -= 1

    def allocate(self, size):
        self.world.allocated.append(size)
        allocation = Allocation(self.world)
        allocation.address = len(self.world.allocated) << 20
        return allocation


@pytest.fixture(params=[FULL, RTX])
def world(request, small, monkeypatch, tmp_path):
    """A machine with one library, a plan that it built, and a record of what was done with it."""
    world = SimpleNamespace(library=request.param, model=None, failing=None, diagnostics=0)
    world.checkpoint, world.session, world.bounds, world.passes = small, None, None, []
    world.entered, world.events, world.runs, world.allocated = 0, [], [], []
    world.scratch_for = lambda rows: ROW_BYTES * rows
    x = (-1, 3, 2, 12, 20)
    world.shapes = {"context": (-1, 2, 2, 12, 20), "x": x, "level": (1,), "v": x}

    def runtime(logger):
        world.logger = logger
        return Runtime(world)

    def write(**changes):
        built = {"library": world.library, "version": "9.9", "arch": "sm_89", "attention": "Triton"}
        path = tmp_path / "dit.plan"
        path.write_bytes(
            b"ftrt" + builder.network_name(world.checkpoint, MAX_ROWS, built | changes) + b"\0"
        )
        return path

    module = SimpleNamespace(**vars(real) | {"Runtime": runtime, "__version__": "9.9"})
    monkeypatch.setitem(sys.modules, world.library, module)
    monkeypatch.setattr(tensorrt, "installed", lambda name: name == world.library)
    monkeypatch.setattr(tensorrt, "open_library", tensorrt.Library)
    monkeypatch.setattr(tensorrt, "driver_cuda_version", lambda: 13)
    world.write = write
    world.load = lambda **changes: TensorRT(
        _core.EngineFile(bytes(write(**changes))), Device(world)
    )
    return world


def make_causal(world, cached, **fields):
    """The plan is that of a causal model, with the graph and the profiles of a real build."""
    world.checkpoint = random_checkpoint(**SMALL | {"mask": "causal"} | fields)
    graph = builder.standard_graph(world.checkpoint.model, cached)
    world.session = trial.open_session(graph)
    world.bounds = builder.profiles(world.checkpoint.spec, builder.cache_of(graph), MAX_ROWS)
    world.shapes = {
        each.name: tuple(axis.dim_value or -1 for axis in each.type.tensor_type.shape.dim)
        for each in (*graph.graph.input, *graph.graph.output)
    }
    return world
