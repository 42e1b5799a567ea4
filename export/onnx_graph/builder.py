"""A small way to write ONNX nodes as expressions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    """`g.Add(a, b)` appends a node and returns its output's name. Numbers become constants."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def append(*operands: Any, outputs: int = 1, **attributes: Any) -> Any:
            inputs = [v if isinstance(v, str) else self.constant(v) for v in operands]
            name = f"{op}_{len(self.nodes)}"
            names = [f"{name}_{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op, inputs, names, name, **attributes))
            return names if outputs > 1 else names[0]

        return append

    def constant(self, value: Any) -> str:
        """Python's integers become int64 and its floats float32. Arrays keep their type."""
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.Constant(value=numpy_helper.from_array(array))
        return self._constants[key]

    def attribute(self, name: str) -> str:
        """The integer attribute `name` of the node that calls this function, with shape (1,)."""
        value = self.Constant()
        self.nodes[-1].attribute.add(
            name="value_int", ref_attr_name=name, type=onnx.AttributeProto.INT
        )
        return self.Reshape(value, [1])

    def after(self, tensor: str, start: Any, axis: int) -> str:
        return self.Slice(tensor, start, [np.iinfo(np.int64).max], [axis])

    def name_last(self, name: str) -> None:
        self.nodes[-1].output[0] = name
