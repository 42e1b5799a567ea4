"""The denoiser that runs a `dit.plan` inside the core's CUDA graph."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import importlib.util
import json
import logging
import math
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, TypeVar

from runtime.backends import graph
from runtime.engine.spec import Spec
from runtime.errors import EngineError

if TYPE_CHECKING:
    from runtime import _core

T = TypeVar("T")

# The two libraries, by the names of their modules. Neither loads the other's plans.
FULL, RTX = "tensorrt", "tensorrt_rtx"
TITLES = {FULL: "TensorRT", RTX: "TensorRT-RTX"}
INSTALL = {
    FULL: "pip install 'tensorrt>=11' (with a CUDA 12 driver, pip install 'tensorrt-cu12>=11')",
    RTX: "pip install tensorrt-rtx (with a CUDA 12 driver, tensorrt-rtx-cu12)",
}
# TensorRT-RTX also knows sm_75, but has no fp32 products there, and the graph needs some.
RTX_ARCHS = ("sm_80", "sm_86", "sm_89", "sm_120", "sm_121")
# The oldest compute capabilities that our core, full TensorRT and our Triton kernels support.
OLDEST_FOR_THE_CORE, OLDEST_FOR_TENSORRT, OLDEST_FOR_KERNELS = 70, 75, 80
REBUILD = "Build it here with: diffusion-rollout export MODEL --output dit.plan"

# A plan with a cache has a profile for each pass. The first writes it, and the second reads it.
ENCODE, DENOISE = 0, 1
CACHE, PAST = "cache.", "past."
ALIGNMENT = 256  # of every tensor's address

Shapes = dict[str, tuple[int, ...]]


class Library:
    """A TensorRT module, with a logger whose errors end up in our exceptions."""

    def __init__(self, name: str) -> None:
        self.name, self.title = name, TITLES[name]
        self.trt: Any = importlib.import_module(name)
        self.version: str = self.trt.__version__
        self._errors: deque[str] = deque(maxlen=3)
        base, errors = self.trt.ILogger, self._errors

        class Logger(base):  # type: ignore[misc, valid-type]
            def log(self, severity: Any, message: str) -> None:
                if severity in (base.Severity.INTERNAL_ERROR, base.Severity.ERROR):
                    errors.append(" ".join(message.split())[:400])
                elif severity == base.Severity.WARNING:
                    logging.getLogger(__name__).warning("%s: %s", TITLES[name], message)

        self.logger = Logger()

    def check(self, result: T | None, action: str) -> T:
        """Return a call's result, unless it is False or None, which is how TensorRT fails."""
        logged = " ".join(self._errors)
        self._errors.clear()
        if result is None or result is False:
            raise EngineError(f"{self.title} could not {action}: {logged or 'it gave no reason'}")
        return result

    def create(self, kind: str) -> Any:
        """A `Runtime` or a `Builder`."""
        try:
            made = getattr(self.trt, kind)(self.logger)
        except TypeError:  # how the bindings report a null pointer from a constructor
            made = None
        return self.check(made, f"create a {kind.lower()}")


@functools.cache
def open_library(name: str) -> Library:
    """TensorRT keeps the first logger that it is given, so a process has only one."""
    try:
        return Library(name)
    except (ImportError, OSError) as error:
        raise EngineError(
            f"{TITLES[name]} cannot be imported ({error}). Install it: {INSTALL[name]}"
        ) from error


def installed(name: str) -> bool:
    found = importlib.util.find_spec(name)
    return found is not None and found.origin is not None  # not a mere folder of that name


def arch_of(device: _core.Device) -> str:
    major, minor = device.capability
    return f"sm_{major}{minor}"


def is_at_least(arch: str, capability: int) -> bool:
    number = arch.removeprefix("sm_")
    return number.isdecimal() and int(number) >= capability


def other_engine(arch: str | None) -> str:
    """What to do on a GPU that can have no plan. None is any GPU of `RTX_ARCHS`."""
    if arch is None or is_at_least(arch, OLDEST_FOR_KERNELS):
        return "export dit.kernels"
    on_gpu = ", and on that GPU with onnxruntime-gpu" * is_at_least(arch, OLDEST_FOR_THE_CORE)
    return f"export dit.onnx, which runs on the CPU{on_gpu}"


def check_arch(name: str, arch: str) -> None:
    """Refuse a GPU that the library cannot serve, and name only what does work there."""
    if not is_at_least(arch, OLDEST_FOR_TENSORRT):
        raise EngineError(
            f"dit.plan needs a GPU of sm_{OLDEST_FOR_TENSORRT} or later, not {arch}; "
            f"{other_engine(arch)}"
        )
    if name == RTX and arch not in RTX_ARCHS:
        raise EngineError(
            f"TensorRT-RTX makes this engine for {', '.join(RTX_ARCHS)}, and not for {arch}. "
            f"For that GPU {other_engine(arch)}, or build dit.plan on it with full TensorRT: "
            f"{INSTALL[FULL]}"
        )


def driver_cuda_version() -> int:
    """The major version. Call it only where a GPU has been opened."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def check_driver(name: str) -> None:
    """The library's default build is for CUDA 13, and may crash on an older driver."""
    package = name.replace("_", "-")
    for_13 = next(iter(importlib.metadata.distributions(name=f"{package}-cu13")), None)
    if for_13 and driver_cuda_version() < 13:
        parts = " ".join(f"{package}-cu13{part}" for part in ("", "-libs", "-bindings"))
        raise EngineError(
            f"this {TITLES[name]} is built for CUDA 13, and the driver supports CUDA "
            f"{driver_cuda_version()}. Run: pip uninstall -y {package} {parts} && "
            f"pip install --force-reinstall {package}-cu12=={for_13.version}"
        )


def profile_shapes(
    spec: Spec, cache: Shapes, profile: int | None, trajectories: int, rows: int, frames: int
) -> Shapes:
    """The inputs of one pass of a plan with a cache, or with None of a plain plan."""
    if profile is None:
        return graph.input_shapes(spec, rows)
    shapes = graph.input_shapes(spec, rows, frames, trajectories)
    if profile == ENCODE:
        shapes["x"] = (0, 1, *spec.frame_shape)
    else:
        shapes["context"] = (0, *shapes["context"][1:])
    pasts = 0 if profile == ENCODE else trajectories
    return shapes | {PAST + name: (pasts, *shape) for name, shape in cache.items()}


class TensorRT:
    """A loaded plan."""

    capturable = True

    def __init__(self, file: _core.EngineFile, device: _core.Device) -> None:
        stored = json.loads(file.metadata)
        try:
            max_rows, built = int(stored["max_rows"]), stored["tensorrt"]
            name, version, arch = built["library"], built["version"], built["arch"]
            self.name = f"{TITLES[name]} {version}, {built['attention']} attention"
        except (KeyError, TypeError, ValueError) as error:
            raise EngineError(f"the plan does not say what built it. {REBUILD}") from error
        self.device, self.spec = device, Spec.from_dict(stored)
        if device.is_gpu:
            check_arch(name, arch_of(device))
            check_driver(name)
        self.library = library = _library_for(name, version)
        if name == RTX:
            _check_length(file.data)
        elif arch != arch_of(device):
            raise _wrong_gpu(arch, device)

        # Each entry needs those before it, and the bindings keep only some of those alive.
        self._owned: dict[str, Any] = {}
        weakref.finalize(self, _release, device, self._owned)
        with device:
            self._owned["runtime"] = library.create("Runtime")
            if name == RTX:
                self._check_validity(file.data, arch)
            self._owned["engine"] = library.check(
                self._owned["runtime"].deserialize_cuda_engine(file.data),
                "load the plan, which may be damaged or too large for this GPU",
            )
            self.cache = self._read_tensors()
            allocation = library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
            self._owned["options"] = self._configure_rtx(allocation) if name == RTX else allocation
            self.scratch_limit: int = self._owned["engine"].device_memory_size_v2  # bytes
        # Without a cache, the core gives even a causal model whole windows and a context a row.
        self.causal = bool(self.cache)
        if self.spec.causal and not self.causal:
            self.name += ", whole windows"
        # Each trajectory has two rows or more, and a cached value two bytes.
        self.row_bytes = -(-self.scratch_limit // max_rows) + sum(
            map(math.prod, self.cache.values())
        )

    def bind(self, io: _core.Binding) -> Denoiser:
        return Denoiser(self, io)

    def new_context(self) -> Any:
        """An execution context with no shapes and no scratch memory."""
        context = self._owned["engine"].create_execution_context(self._owned["options"])
        return self.library.check(context, "create an execution context")

    def _check_validity(self, data: memoryview, arch: str | None) -> None:
        """A TensorRT-RTX plan can suit several GPUs, and the library knows which."""
        trt = self.library.trt
        validity, bits = self._owned["runtime"].get_engine_validity(data)
        if validity != trt.EngineValidity.INVALID:
            return
        known = trt.EngineInvalidityDiagnostics.__members__
        causes = [cause for cause, bit in known.items() if int(bits) & int(bit)]
        if "UNSUPPORTED_CC" in causes:
            raise _wrong_gpu(arch or "the GPUs that TensorRT-RTX supports", self.device)
        self.library.check(False, f"accept the plan ({', '.join(causes) or 'invalid'})")

    def _read_tensors(self) -> Shapes:
        """The cache's shapes for a trajectory. TensorRT would write past wrongly sized buffers."""
        engine, trt = self._owned["engine"], self.library.trt
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        found = {name: tuple(engine.get_tensor_shape(name)) for name in names}
        types = {name: engine.get_tensor_dtype(name) for name in names}
        cache = {
            name.removeprefix(PAST): shape[1:]
            for name, shape in found.items()
            if self.spec.causal and name.startswith(PAST) and min(shape[1:], default=0) > 0
        }
        held = {role + name: (-1, *cache[name]) for name in cache for role in (CACHE, PAST)}
        # Where F is 1, TensorRT may call a causal plan's frames fixed.
        lengths = (-1, self.spec.future) if cache else (self.spec.future,)
        allowed = [graph.shapes(self.spec, -1, frames) | held for frames in lengths]
        typed = all(types[name] == (trt.float16 if name in held else trt.float32) for name in names)
        if found not in allowed or not typed:
            raise EngineError(f"the plan's inputs and outputs do not match its metadata. {REBUILD}")
        return cache

    def _configure_rtx(self, allocation: Any) -> Any:
        trt, check = self.library.trt, self.library.check
        config = check(self._owned["engine"].create_runtime_config(), "create a configuration")
        config.set_execution_context_allocation_strategy(allocation)
        settings = {
            # By default it compiles in the background, and a graph would keep the slow kernels.
            "dynamic_shapes_kernel_specialization_strategy": (
                trt.DynamicShapesKernelSpecializationStrategy.EAGER
            ),
            "cuda_graph_strategy": trt.CudaGraphStrategy.DISABLED,  # the core does the capture
        }
        for setting, value in settings.items():
            setattr(config, setting, value)
            check(getattr(config, setting) == value, f"set {setting}")
        # Through this cache the contexts share the kernels that they compile.
        self._owned["cache"] = check(config.create_runtime_cache(), "create a kernel cache")
        check(config.set_runtime_cache(self._owned["cache"]), "use a kernel cache")
        return config


class Denoiser:
    """A plan bound to one rollout's buffers.

    A captured graph is valid only while its execution context stays as it was, so each set of sizes
    has a context of its own. One runs at a time, so they all share their scratch memory. The first
    call with a set of sizes allocates, and so must come before the capture.
    """

    def __init__(self, plan: TensorRT, io: _core.Binding) -> None:
        self._plan, self._stream, self._samples = plan, io.stream, io.samples
        self._addresses = {"context": io.context, "x": io.x, "level": io.level, "v": io.v}
        most = io.max_rows // io.samples
        self._cache = {
            name: plan.device.allocate(ALIGNMENT + 2 * most * math.prod(shape))
            for name, shape in plan.cache.items()
        }
        self._scratch: dict[int, Any] = {}  # allocations, by their size in bytes
        self._contexts: dict[tuple[int | None, int, int], Any] = {}  # by profile, rows and frames
        owned = (self._contexts, self._scratch, self._cache, {0: plan})
        weakref.finalize(self, _release, plan.device, *owned)
        self._profile = DENOISE if plan.causal else None
        # The largest first, so that its scratch memory serves the rest.
        self._context(self._profile, io.max_rows, plan.spec.future)

    def prepare(self, rows: int) -> None:
        if self._plan.causal:
            self._run(ENCODE, rows, 0)

    def velocity(self, rows: int, frames: int | None = None) -> None:
        self._run(self._profile, rows, frames or self._plan.spec.future)

    def _run(self, profile: int | None, rows: int, frames: int) -> None:
        enqueued = self._context(profile, rows, frames).execute_async_v3(self._stream)
        self._plan.library.check(enqueued, f"run the network on {rows} rows")

    def _context(self, profile: int | None, rows: int, frames: int) -> Any:
        if (profile, rows, frames) in self._contexts:
            return self._contexts[profile, rows, frames]
        plan, check = self._plan, self._plan.library.check
        context = plan.new_context()
        if profile is not None:
            check(context.set_optimization_profile_async(profile, self._stream), "choose a profile")
        shapes = profile_shapes(plan.spec, plan.cache, profile, rows // self._samples, rows, frames)
        for name, shape in shapes.items():
            check(context.set_input_shape(name, shape), f"give {name} the shape {shape}")
        # An empty tensor needs an address of its own too.
        used, unused = (CACHE, PAST) if profile == ENCODE else (PAST, CACHE)
        addresses = dict(self._addresses)
        for name, memory in self._cache.items():
            addresses |= {unused + name: memory.address, used + name: memory.address + ALIGNMENT}
        for name, address in addresses.items():
            check(context.set_tensor_address(name, address), f"set the address of {name}")
        # Zero means that TensorRT could not work it out. The bound for all shapes is always enough.
        needed = context.update_device_memory_size_for_shapes() or plan.scratch_limit
        size = max(needed, 1, *self._scratch)
        if size not in self._scratch:
            self._scratch[size] = plan.device.allocate(size)
        context.set_device_memory(self._scratch[size].address, size)
        self._contexts[profile, rows, frames] = context
        return context


def _library_for(name: str, version: str) -> Library:
    """The library that built a plan, since no other can load it."""
    package = name.replace("_", "-")
    remedy = (
        f"{REBUILD}, or run: pip install {package}=={version} "
        f"(with a CUDA 12 driver, {package}-cu12=={version})"
    )
    if not installed(name):
        raise EngineError(f"the plan needs {TITLES[name]} {version}, which is missing. {remedy}")
    library = open_library(name)
    if library.version != version:
        raise EngineError(
            f"the plan needs {library.title} {version}, and this is {library.version}. {remedy}"
        )
    return library


def _check_length(data: memoryview) -> None:
    """Bytes 16 to 23 of a TensorRT-RTX plan state its size. Full TensorRT checks its own."""
    stated = int.from_bytes(data[16:24], "little")
    if bytes(data[:8]) == b"vtrt\0\0\0\0" and stated != len(data):
        raise EngineError(
            f"the plan is damaged: it has {len(data)} bytes, and its header says {stated}. "
            "Copy or build it again"
        )


def _wrong_gpu(target: str, device: _core.Device) -> EngineError:
    return EngineError(
        f"the plan was built for {target}, and {device.name} is {arch_of(device)}. {REBUILD}"
    )


def _release(device: _core.Device, *groups: dict[Any, Any]) -> None:
    """Empty each group, newest entry first, with the GPU that the entries live on current."""
    with device:
        for group in groups:
            while group:
                group.popitem()
