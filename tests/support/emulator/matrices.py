"""Tensor-core instructions, on fp16 operands with float32 sums.

A register holds an 8 × 8 piece of fp16 across its warp: thread 4g + t has columns 2t and 2t + 1 of
row g. Products are taken in float64, so that their order does not matter.
"""

import numpy as np

from tests.support.emulator.machine import Busy, instruction
from tests.support.emulator.memory import ACTORS, Fault
from tests.support.emulator.transfers import fill, shared_access, store_shared

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float64)  # by their bits
GROUP = 128  # the threads of a warp group


def pieces(m, names):
    """The bits, as (register, warp, row, column)."""
    return np.array([m.get(name, "b32") for name in names]).view("u2").reshape(len(names), -1, 8, 8)


def left_operand(m, names):
    """(warp, 16, 16)"""
    bits = pieces(m, names).reshape(2, 2, -1, 8, 8).transpose(2, 1, 3, 0, 4)
    return HALVES.take(bits).reshape(-1, 16, 16)


def add_to_sums(m, product, old, new):
    """`product` is (warp, 16, columns). Four registers hold each 16 × 8 piece of it."""
    parts = product.reshape(len(product), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    sums = (parts.reshape(len(new), -1) + old).astype(np.float32)
    for name, values in zip(new, sums, strict=True):
        m.put(name, values, unfinished=True)


@instruction(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16")
def move_pieces(m, action, transposed, *operands):
    """Eight threads give the addresses of each piece's rows."""
    m.need_whole(32)
    names, place = operands if action == "ld" else operands[::-1]
    threads = m.mask & (m.threads % 32 < 8 * len(names))
    if action == "st":
        bits = pieces(m, names).transpose(1, 0, *((3, 2) if transposed else (2, 3)))
        return store_shared(m, place, threads, bits[m.mask[::32]].reshape(-1, 8))
    bits = m.shared.load(shared_access(m, place, 16, threads)).reshape(-1, len(names), 8, 8)
    words = np.ascontiguousarray(bits.swapaxes(2, 3) if transposed else bits).view("u4")
    fill(m, names, words.transpose(0, 2, 3, 1).reshape(-1, len(names)))


@instruction(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.f16\.f16\.f32")
def multiply(m, new, a, b, old):
    m.need_whole(32)
    right = HALVES.take(pieces(m, b).transpose(1, 0, 3, 2)).reshape(-1, 16, 8)
    add_to_sums(m, left_operand(m, a) @ right, [m.get(name, "f32") for name in old], new)


def shared_operand(m, descriptor, rows, transposed):
    """(warp group, rows, 16), from the swizzled shared memory that a descriptor points to."""
    leaders = m.threads[m.mask][::GROUP]
    bits = m.get(descriptor, "b64")[leaders, None, None]
    start, leading, stride = ((bits >> at & 0x3FFF).astype(np.int64) * 16 for at in (0, 16, 32))
    swizzle = (bits >> 62).astype(np.int64)
    if not swizzle.all() or (bits >> 49 & 7).any():
        raise Fault("the emulator knows only swizzled operands with no base offset")
    width = 256 >> swizzle  # bytes in a row of the swizzled pattern
    # Of each run of 8 values, which lies along the rows if transposed, and else along k.
    if transposed:
        k, row = np.ogrid[:16, :rows:8]
        at = start + 2 * row // width * leading + 2 * row % width + k // 8 * stride + k % 8 * width
    else:
        row, k = np.ogrid[:rows, :16:8]
        at = start + row // 8 * stride + row % 8 * width + 2 * k
    at ^= (at >> 7 & width // 16 - 1) << 4
    threads = leaders.repeat(2 * rows)
    access = m.shared.access(at.ravel(), 16, m.actors[threads] + ACTORS // 2)
    if access.get(m.shared.unfenced).any():
        raise Fault("a product reads shared memory with no fence after the store to it")
    access.set(m.shared.multiplying, access.get(m.shared.multiplying) + 1)
    m.products.start(threads, access)
    values = HALVES.take(m.shared.load(access))
    matrices = np.zeros((m.size // GROUP, rows, 16))
    shape = (-1, 16, rows) if transposed else (-1, rows, 16)
    matrices[leaders // GROUP] = values.reshape(shape).swapaxes(1, 2 if transposed else 1)
    return matrices


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.f16\.f16")
def start_product(m, sums, a, b, keep, scale_a, scale_b, *transposed):
    m.need_whole(GROUP)
    if isinstance(a, list):
        left = left_operand(m, a).reshape(-1, 64, 16)
    else:
        left = shared_operand(m, a, 64, transposed[0] == "1")
    right = shared_operand(m, b, 2 * len(sums), transposed[-1] == "1").swapaxes(1, 2)
    product = int(scale_a) * int(scale_b) * left @ right
    old = np.where(m.get(keep, "pred"), [m.get(name, "f32", unfinished=True) for name in sums], 0)
    add_to_sums(m, product.reshape(-1, 16, 2 * len(sums)), old, sums)
    group = np.where(m.mask, m.products.closed, -1)
    for name in sums + (a if isinstance(a, list) else []):
        m.registers[name] = Busy(m.get(name, "b32", unfinished=True), group, name in sums)


@instruction(r"wgmma\.(fence|commit_group)\.sync\.aligned")
def close_products(m, action):
    m.need_whole(GROUP)
    if action == "commit_group":
        m.products.close(m.mask)


@instruction(r"wgmma\.wait_group\.sync\.aligned")
def wait_for_products(m, groups_left):
    m.need_whole(GROUP)
    finished = np.where(m.mask, m.products.closed - int(groups_left), 0)
    m.finished_products = np.maximum(m.finished_products, finished)
    for access in m.products.wait(m.mask, int(groups_left)):
        access.set(m.shared.multiplying, access.get(m.shared.multiplying) - 1)
        m.shared.unordered.append(access)  # the group's other warps may not have finished
