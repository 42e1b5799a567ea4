"""dit.onnx on OpenVINO, in bf16 on CPUs that have it.

Later DDIM steps remove an earlier one's rounding as they do any noise, but the last one's would
stay in the samples and inflate their spread. So the last step runs in two parts, with the head in
fp32. OpenVINO then keeps the residual stream in fp32 too, since it leads straight to an output.

Fixed shapes run faster, so each number of frames is compiled when it first comes up.
"""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.inliner

from runtime import _core
from runtime.backends import graph
from runtime.backends.cpu import CpuBackend, Encoder, Feed, RowRunner

# Importing OpenVINO reports usage to its makers, unless this package cannot be imported.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
import openvino as ov  # noqa: E402

# A model and its precision. Its inputs with no name are the outputs of the part before.
Part = tuple[ov.Model, str]


class OpenVino(CpuBackend):
    def __init__(self, file: _core.EngineFile, device: _core.Device, threads: int) -> None:
        super().__init__(file, device, threads)
        self.core = ov.Core()
        # A core's first use replaces the calling thread's signal stack. Two cores released out of
        # order would leave a freed one there, and Ctrl-C would crash. So a spare thread goes first.
        with ThreadPoolExecutor(1) as spare:
            asked = spare.submit(self.core.get_property, "CPU", "OPTIMIZATION_CAPABILITIES")
        has_bf16 = "BF16" in asked.result()
        # A compact model subtracts its context's frames, and bf16 would keep little of the change.
        self.bf16 = has_bf16 and not self.spec.central
        self.name = "OpenVINO bf16" if self.bf16 else "OpenVINO fp32"
        self.precision = "bf16" if self.bf16 else "f32"
        self.compiled: dict[tuple[object, ...], list[ov.CompiledModel]] = {}
        with graph.as_engine_error(file, self.name):
            self.denoise = self._read(file.denoise_pass())
            self.encode = self._read(file.encode_pass()) if self.causal else None

    def encoders(self, count: int, threads_each: int) -> list[Encoder]:
        (compiled,) = self._compile("encode", None, count, threads_each)
        ports = {name: compiled.output(name) for name in self.cache}

        def encoder(request: Request) -> Encoder:
            def encode(context: np.ndarray, cache: Feed) -> None:
                if not cache:
                    cache.update({n: ov.Tensor(p.element_type, p.shape) for n, p in ports.items()})
                request.run(cache | {"context": context})

            return encode

        named = ports | {"context": compiled.input(0)}
        return [encoder(Request(compiled, named)) for _ in range(count)]

    def runners(
        self, count: int, threads_each: int, levels: list[float], frames: int
    ) -> list[RowRunner]:
        def chain(kind: str) -> Chain:
            parts = self._compile(kind, frames, count, threads_each)
            return Chain(parts, {*graph.INPUTS, *self.cache})

        def runner() -> RowRunner:
            last = chain("split" if self.bf16 else "whole")
            early = chain("whole") if self.bf16 and levels[1:] else last

            def run(feed: Feed, v: np.ndarray) -> None:
                v[:] = (last if feed["level"][0] == levels[-1] else early)(feed).reshape(v.shape)

            return run

        return [runner() for _ in range(count)]

    def _read(self, data: bytes) -> ov.Model:
        # OpenVINO does not read local functions.
        flat = onnx.inliner.inline_local_functions(onnx.load_from_string(data))
        return self.core.read_model(io.BytesIO(flat.SerializeToString()))

    def _for_one_row(self, model: ov.Model, frames: int | None) -> ov.Model:
        """A copy at fixed shapes, whose cache stays in the precision of its products."""
        shapes = graph.shapes(self.spec, 1, frames)
        shapes |= {name: (1, *shape) for name, shape in self.cache.items()}
        if model is self.encode:
            inputs, outputs = ["context"], list(self.cache)
        else:
            inputs, outputs = ["x", "level", *(self.cache or ["context"])], [graph.OUTPUT]
        model = model.clone()
        ports = {n: model.input(n) for n in inputs} | {n: model.output(n) for n in outputs}
        for name, port in ports.items():
            if not port.partial_shape.compatible(ov.PartialShape(list(shapes[name]))):
                raise ValueError(f"{name} is {port.partial_shape}, and should be {shapes[name]}")
        model.reshape({name: list(shapes[name]) for name in inputs})
        nodes = [[ports[name].get_node() for name in names] for names in (outputs, inputs)]
        ends = ov.preprocess.PrePostProcessor(ov.Model(*nodes))
        for name in self.cache if self.bf16 else ():
            side = ends.input(name) if name in inputs else ends.output(name)
            side.tensor().set_element_type(ov.Type.bf16)
        return ends.build()

    def _tokens_match_heads(self) -> bool:
        """Whether a frame has as many tokens as there are heads, going by the cache's shapes."""
        sizes = [shape[:2] for shape in self.cache.values() if len(shape) > 1]
        return any(tokens == heads * self.spec.context for heads, tokens in sizes)

    def _compile(
        self, kind: str, frames: int | None, streams: int, threads_each: int
    ) -> list[ov.CompiledModel]:
        key = (kind, frames, streams, threads_each)
        if key not in self.compiled:
            model = self._for_one_row(self.encode if kind == "encode" else self.denoise, frames)
            parts = split_off_head(model) if kind == "split" else [(model, self.precision)]
            settings: dict[str, object] = {
                "NUM_STREAMS": streams,
                "INFERENCE_NUM_THREADS": streams * threads_each,
                "ENABLE_CPU_PINNING": False,
                "ENABLE_HYPER_THREADING": True,
                "CPU_DENORMALS_OPTIMIZATION": True,
            }
            if self._tokens_match_heads():  # where OpenVINO 2026.5's fused code is wrong
                settings["SNIPPETS_MODE"] = "DISABLE"
            self.compiled[key] = [
                self.core.compile_model(part, "CPU", settings | {"INFERENCE_PRECISION_HINT": hint})
                for part, hint in parts
            ]
        return self.compiled[key]


class Request:
    """Arrays are copied into its ports, and OpenVINO's own tensors are used where they lie."""

    def __init__(self, compiled: ov.CompiledModel, ports: dict[str, ov.ConstOutput]) -> None:
        self.inner, self.ports = compiled.create_infer_request(), ports
        self.held: Feed = {}  # what each port has, since asking or setting is slow
        # A direct call saves two hand-overs between threads. With several streams, though, two
        # direct callers can be given the same one, and would take turns.
        self.direct = compiled.get_property("INFERENCE_NUM_THREADS") == 1

    def run(self, feed: Feed) -> None:
        for name, port in self.ports.items():
            given = feed[name]
            if isinstance(given, np.ndarray):
                if name not in self.held:
                    self.held[name] = self.inner.get_tensor(port).data
                self.held[name][...] = given
            elif self.held.get(name) is not given:
                self.inner.set_tensor(port, given)
                self.held[name] = given
        if self.direct:
            self.inner.infer(share_outputs=True)
        else:
            self.inner.start_async()
            self.inner.wait()


class Chain:
    """Runs a model's parts in turn."""

    def __init__(self, parts: list[ov.CompiledModel], inputs: set[str]) -> None:
        self.requests: list[Request] = []
        carried: list[ov.Tensor] = []
        for part in parts:
            # A port also takes the names of the nodes that were folded into it.
            named = {name: port for port in part.inputs for name in port.names & inputs}
            request = Request(part, named)
            for index, tensor in enumerate(carried, len(part.inputs) - len(carried)):
                request.inner.set_input_tensor(index, tensor)
            self.requests.append(request)
            carried = request.inner.output_tensors
        self.output = carried[0]

    def __call__(self, feed: Feed) -> np.ndarray:
        for request in self.requests:
            request.run(feed)
        return self.output.data


def split_off_head(model: ov.Model) -> list[Part]:
    """Cut ahead of the products nearest to the output. A graph with none stays whole, in fp32."""
    head, products = {model.get_result()}, []
    for node in reversed(model.get_ordered_ops()):
        if node in head and node.get_type_name() == "MatMul":
            products.append(node)
        elif node in head and node.get_type_name() != "ShapeOf":
            head.update(source.get_node() for source in node.input_values())
    if not products:
        return [(model, "f32")]
    cuts, inputs = [node.input_value(0) for node in products], model.get_parameters()
    body = ov.Model(cuts, inputs).clone()
    stand_ins = [ov.op.Parameter(cut.element_type, cut.partial_shape) for cut in cuts]
    for node, stand_in in zip(products, stand_ins, strict=True):
        node.input(0).replace_source_output(stand_in.output(0))
    inputs = [parameter for parameter in inputs if parameter in head]
    return [(body, "bf16"), (ov.Model(model.get_results(), inputs + stand_ins), "f32")]
