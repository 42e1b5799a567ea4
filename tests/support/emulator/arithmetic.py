"""Instructions that work on registers alone."""

import numpy as np

from tests.support.emulator.machine import TYPES, Busy, instruction
from tests.support.emulator.memory import Fault

INTEGER = "([bus](?:16|32|64))"
ANY = "([bus](?:16|32|64)|f32|f64|pred)"
# Subnormals are kept, and approximate functions are exact.
NEAREST = r"(?:\.rn|\.approx|\.full)?(?:\.ftz)?"


def divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


OPERATIONS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": divide, "rem": np.fmod},
    **{"min": np.fmin, "max": np.fmax, "neg": np.negative, "abs": np.abs},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"ex2": np.exp2, "tanh": np.tanh, "sqrt": np.sqrt, "rcp": np.reciprocal},
    "rsqrt": lambda a: 1 / np.sqrt(a),
}
COMPARISONS = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": lambda a, b: (a < b) | (a > b)},
}


@instruction(rf"({'|'.join(OPERATIONS)}){NEAREST}\.{ANY}")
def operate(m, name, kind, to, *inputs):
    m.put(to, OPERATIONS[name](*[m.get(each, kind) for each in inputs]))


@instruction(r"(add|min|max)\.([us]16)x2")
def operate_on_pairs(m, name, kind, to, *inputs):
    pairs = [np.ascontiguousarray(m.get(each, "b32")).view(TYPES[kind]) for each in inputs]
    m.put(to, OPERATIONS[name](*pairs).view("u4"))


@instruction(r"fma\.rn(?:\.ftz)?\.f32")
def fused_multiply_add(m, to, a, b, c):
    m.put(to, (m.get(a, "f32").astype("f8") * m.get(b, "f32") + m.get(c, "f32")).astype("f4"))


@instruction(rf"(?:mul|mad)\.(lo)\.{INTEGER}")
@instruction(r"(?:mul|mad)\.(hi|wide)\.([us](?:16|32))")
def multiply_integers(m, part, kind, to, a, b, addend="0"):
    bits = int(kind[1:])
    wide = kind if part == "lo" else f"{kind[0]}{2 * bits}"
    product = m.get(a, kind).astype(TYPES[wide]) * m.get(b, kind)
    if part == "hi":
        product, wide = (product >> bits).astype(TYPES[kind]), kind
    m.put(to, product + m.get(addend, wide))


@instruction(rf"sh([lr])\.{INTEGER}")
def shift(m, direction, kind, to, a, count):
    count = np.minimum(m.get(count, "u32"), 64).astype(TYPES[kind])
    m.put(to, m.get(a, kind) << count if direction == "l" else m.get(a, kind) >> count)


@instruction(r"bfe\.([us](?:32|64))")
def extract_bits(m, kind, to, a, first, count):
    bits, first, count = int(kind[1:]), int(first), int(count)
    m.put(to, m.get(a, kind) << (bits - first - count) >> (bits - count))


@instruction(r"bfi\.b32")
def insert_bits(m, to, field, base, first, count):
    mask = np.uint32(((1 << int(count)) - 1) << int(first))
    m.put(to, m.get(base, "b32") & ~mask | m.get(field, "b32") << int(first) & mask)


@instruction(r"prmt\.b32")
def permute_bytes(m, to, a, b, selector):
    choices = m.get(selector, "b32")[:, None] >> np.arange(0, 16, 4, dtype="u4")
    pool = np.stack([m.get(a, "b32"), m.get(b, "b32")], 1).view("u1")
    picked = np.take_along_axis(pool, choices & 7, 1)
    m.put(to, np.where(choices & 8, (picked >> 7) * 255, picked).view("u4")[:, 0])


@instruction(rf"setp\.({'|'.join(COMPARISONS)})(u?)\.{ANY}")
def compare(m, name, or_nan, kind, to, a, b):
    a, b = m.get(a, kind), m.get(b, kind)
    holds = COMPARISONS[name](a, b)
    m.put(to, holds | np.isnan(a) | np.isnan(b) if or_nan else holds)


@instruction(rf"selp\.{ANY}")
def select(m, kind, to, a, b, condition):
    m.put(to, np.where(m.get(condition, "pred"), m.get(a, kind), m.get(b, kind)))


@instruction(rf"mov\.{ANY}")
@instruction(r"cvta\.to\.global\.(u64)")
def move(m, kind, to, source):
    if isinstance(source, list):
        part = f"b{int(kind[1:]) // len(source)}"
        m.put(to, np.stack([m.get(each, part) for each in source], 1).view(TYPES[kind])[:, 0])
    elif isinstance(to, list):
        parts = m.get(source, kind)[:, None].copy().view(f"u{TYPES[kind].itemsize // len(to)}")
        for name, values in zip(to, parts.T, strict=True):
            m.put(name, values.copy())
    elif type(sums := m.registers.get(source)) is Busy and sums.filled:
        # The assembler makes these one register, so a product may go on filling it.
        m.put(to, m.get(source, kind, unfinished=True), unfinished=True)
        m.registers[to] = Busy(m.registers[to], np.where(m.mask, sums.group, -1), True)
    else:
        m.put(to, m.get(source, kind))


@instruction(r"cvt(\.rn)?\.(f16|f32|f64)\.([fus](?:16|32|64))")
@instruction(r"cvt()\.([us](?:8|16|32|64))\.([us](?:8|16|32|64))")
@instruction(r"cvt(\.rni)(?:\.ftz)?\.(s32)\.(f32)")
def convert(m, rounding, new, old, to, source):
    values = m.get(source, old)
    m.put(to, (np.rint(values) if rounding == ".rni" else values).astype(TYPES[new]))


@instruction(r"cvt\.rn\.f16x2\.f32")
def pack_halves(m, to, high, low):
    m.put(to, np.stack([m.get(low, "f32"), m.get(high, "f32")], 1).astype("f2").view("u4")[:, 0])


@instruction(r"shfl\.sync\.(bfly|idx)\.b32")
def shuffle(m, mode, to, source, lane, clamp, members):
    m.need_whole(32)
    if (clamp, members) != ("31", "-1"):
        raise Fault("the emulator knows only shuffles of whole warps")
    lane = m.get(lane, "s32") & 31
    m.put(to, m.get(source, "b32")[m.threads ^ lane if mode == "bfly" else m.threads & ~31 | lane])
