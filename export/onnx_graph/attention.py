"""Attention as ONNX local functions, which a plugin can replace (docs/contributing/tensorrt.md)."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper

from export.onnx_graph.builder import Builder
from training.networks.dit import LOGIT_SCALE, NORM_EPS, Config

OPSET = 20
DOMAIN = "diffusion_rollout"
ATTENTION = "RotaryAttention"  # over a whole window
CONTEXT_ATTENTION, FUTURE_ATTENTION = "ContextAttention", "FutureAttention"  # with a cache
CACHED_INPUTS = ["qkv", "cos", "sin", "keys", "values"]


class Attention:
    """Writes attention's steps. Queries, keys and values are (rows, head, token, head_size)."""

    def __init__(self, g: Builder, config: Config, half: bool) -> None:
        self.g, self.config, self.half = g, config, half

    def split(self, qkv: str) -> list[str]:
        g, shape = self.g, [0, 0, self.config.heads, self.config.head_size]
        parts = g.Split(qkv, axis=2, num_outputs=3, outputs=3)
        return [g.Transpose(g.Reshape(part, shape), perm=[0, 2, 1, 3]) for part in parts]

    def rotate(self, u: str, cos: str, sin: str, length: float) -> str:
        g, size = self.g, self.config.head_size
        u = g.Cast(u, to=TensorProto.FLOAT) if self.half else u
        mean_square = g.ReduceMean(g.Pow(u, 2.0), [-1])
        u = g.Mul(u, g.Div(1.0, g.Sqrt(g.Add(mean_square, NORM_EPS / size))))
        u = g.Mul(np.full(size, length / math.sqrt(size), np.float32), u)
        # In this form OpenVINO recognises the norm and the rotation, and fuses each.
        a, b = g.Slice(u, [0], [size // 2], [3]), g.after(u, [size // 2], 3)
        cos, sin = (g.Unsqueeze(g.Concat(table, table, axis=-1), [0, 1]) for table in (cos, sin))
        u = g.Add(g.Mul(u, cos), g.Mul(g.Concat(g.Mul(b, -1.0), a, axis=-1), sin))
        return g.Cast(u, to=TensorProto.FLOAT16) if self.half else u

    def mask(self, keys: str, visible: str) -> str:
        """What is added to the logits, so that each query sees its first `visible` keys alone."""
        kind = np.float16 if self.half else np.float32
        return self.g.Where(self.g.Less(keys, visible), kind(0), kind(-1e4))

    def attend(self, q: str, k: str, v: str, mask: str | None = None) -> str:
        g = self.g
        logits = g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))
        return g.MatMul(g.Softmax(g.Add(logits, mask) if mask else logits, axis=-1), v)

    def finish(
        self, name: str, attended: str, inputs: list[str], attributes: list[str]
    ) -> onnx.FunctionProto:
        g, opsets = self.g, [helper.make_opsetid("", OPSET)]
        g.Reshape(g.Transpose(attended, perm=[0, 2, 1, 3]), [0, 0, self.config.width])
        g.name_last("attended")
        return helper.make_function(DOMAIN, name, inputs, ["attended"], g.nodes, opsets, attributes)


def full_attention(config: Config, half: bool) -> onnx.FunctionProto:
    g = Builder()
    a, first = Attention(g, config, half), g.attribute("first_query")
    q, k, v = a.split("qkv")
    q, cos, sin = g.after(q, first, 2), g.after("cos", first, 0), g.after("sin", first, 0)
    q = a.rotate(q, cos, sin, LOGIT_SCALE)
    inputs, mask = ["qkv", "cos", "sin"], None
    if config.mask == "causal":  # an input, so that a plan holds one mask for all the blocks
        inputs, mask = [*inputs, "mask"], "mask"
    attended = a.attend(q, a.rotate(k, "cos", "sin", 1), v, mask)
    attributes = ["heads", "first_query", "context_tokens", "frame_tokens"]
    return a.finish(ATTENTION, attended, inputs, attributes)


def context_attention(config: Config, half: bool) -> onnx.FunctionProto:
    a = Attention(Builder(), config, half)
    q = a.rotate(a.split("qkv")[0], "cos", "sin", LOGIT_SCALE)
    return a.finish(CONTEXT_ATTENTION, a.attend(q, "keys", "values"), CACHED_INPUTS, ["heads"])


def future_attention(config: Config, half: bool) -> onnx.FunctionProto:
    g = Builder()
    a, size = Attention(g, config, half), config.frame_tokens
    past = config.context * size
    rows, tokens = g.Shape("qkv", end=1), g.Shape("qkv", start=1, end=2)
    samples = g.Div(rows, g.Max(g.Shape("keys", end=1), [1]))

    def extend(cached: str, own: str) -> str:
        shared = g.Expand(g.Unsqueeze(cached, [1]), g.Concat([1], samples, [1, 1, 1], axis=0))
        return g.Concat(g.Reshape(shared, [-1, config.heads, past, config.head_size]), own, axis=2)

    q, k, v = a.split("qkv")
    cos, sin = g.Slice("cos", [0], tokens, [0]), g.Slice("sin", [0], tokens, [0])
    q = a.rotate(q, cos, sin, LOGIT_SCALE)
    k, v = extend("keys", a.rotate(k, cos, sin, 1)), extend("values", v)
    if half:  # one masked product, which TensorRT fuses
        future = np.arange(config.future * size)
        visible = g.Slice((past + (future // size + 1) * size)[:, None], [0], tokens, [0])
        keys = g.Slice(np.arange(config.tokens), [0], g.Add(tokens, [past]), [0])
        attended = a.attend(q, k, v, a.mask(keys, visible))
    else:
        # A frame at a time does no masked work, and its logits stay in cache. The frames that x
        # does not hold have no queries.
        frames = []
        for end in range(size, config.future * size + 1, size):
            seen = (g.Slice(u, [0], [past + end], [2]) for u in (k, v))
            frames.append(a.attend(g.Slice(q, [end - size], [end], [2]), *seen))
        attended = g.Concat(*frames, axis=2)
    return a.finish(FUTURE_ATTENTION, attended, CACHED_INPUTS, ["heads", "frame_tokens"])
