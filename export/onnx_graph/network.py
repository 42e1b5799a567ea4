"""What the graphs of the paper's model and of the compact one share."""

import numpy as np
from onnx import TensorProto

from export.onnx_graph.builder import Builder
from training.networks.compact import Model


class NetworkGraph:
    """Nodes over a model's weights. With `half`, products are in fp16."""

    def __init__(self, model: Model, half: bool) -> None:
        self.config, self.half, self.g = model.config, half, Builder()
        self.weights = {name: t.detach().cpu().numpy() for name, t in model.state_dict().items()}
        # Weights that fp16 holds exactly are stored so, which halves the file.
        with np.errstate(over="ignore"):
            narrow = {name: w.astype(np.float16) for name, w in self.weights.items()}
        if all(np.array_equal(narrow[name], w) for name, w in self.weights.items()):
            self.weights = narrow

    def cache_shapes(self) -> dict[str, list[int]]:
        """For one trajectory, by each tensor's name after the prefix."""
        raise NotImplementedError

    def write_full(self) -> None:
        """The whole window in one pass, from a context for each row."""
        raise NotImplementedError

    def write_encode(self, cache: list[str]) -> None:
        """From the context to the cache, whose tensors get these names."""
        raise NotImplementedError

    def write_denoise(self, cache: list[str]) -> None:
        """From x, the level and the cache to v."""
        raise NotImplementedError

    def weight(self, name: str, half: bool = False) -> str:
        if self.weights[name].dtype == (np.float16 if half else np.float32):
            return name
        return self.g.Cast(name, to=TensorProto.FLOAT16 if half else TensorProto.FLOAT)

    def linear(self, h: str, name: str, half: bool = False) -> str:
        g = self.g
        product = g.MatMul(h, g.Transpose(self.weight(f"{name}.weight", half), perm=[1, 0]))
        return g.Add(product, self.weight(f"{name}.bias", half))

    def narrow(self, h: str) -> str:
        return self.g.Cast(h, to=TensorProto.FLOAT16) if self.half else h

    def widen(self, h: str) -> str:
        return self.g.Cast(h, to=TensorProto.FLOAT) if self.half else h
