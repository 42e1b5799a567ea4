"""Runs many blocks in step. A register is an array with an element for each of their threads."""

import functools
import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tests.support.emulator.memory import ACTORS, Fault, Global, InFlight, Shared

MOST_THREADS = 8192  # at once
TYPES = {
    f"{kind}{bits}": f"{'i' if kind == 's' else 'u'}{bits // 8}"
    for kind in "bus"
    for bits in (8, 16, 32, 64)
}
TYPES = {
    name: np.dtype(code)
    for name, code in (TYPES | {"f16": "f2", "f32": "f4", "f64": "f8", "pred": "?"}).items()
}
_INSTRUCTIONS = []


@dataclass(frozen=True)
class Launch:
    grid: tuple  # x, y, z
    threads: int
    shared: int  # dynamic bytes
    overlap: bool = False  # whether the launch ahead may still be running
    # Whether no kernel writes the allocation that starts here, so that it may be read meanwhile.
    is_constant: Callable = field(default=lambda start: False, compare=False)


def run(kernel, launch, arguments, find):
    """`arguments` holds each parameter's bytes, and `find` is as for `memory.Global`."""
    if list(map(len, arguments)) != list(kernel.parameters.values()):
        raise Fault(f"{kernel.name}: its parameters take {list(kernel.parameters.values())} bytes")
    if kernel.required_threads not in (None, launch.threads):
        raise Fault(f"{kernel.name}: it needs {kernel.required_threads} threads")
    memory, count = Global(find), math.prod(launch.grid)
    together = MOST_THREADS // launch.threads
    try:
        with np.errstate(all="ignore"):  # padding and idle threads may hold anything
            for first in range(0, count, together):
                blocks = range(first, min(first + together, count))
                Machine(kernel, launch, arguments, memory, blocks).run()
        memory.check_blocks()
    except Fault as fault:
        raise Fault(f"{kernel.name}: {fault}") from None


def instruction(pattern):
    """Its function is given the machine, the pattern's groups, and then the operands."""

    def add(function):
        _INSTRUCTIONS.append((re.compile(pattern), function))
        return function

    return add


@functools.cache
def _decode(opcode):
    for pattern, function in _INSTRUCTIONS:
        if match := pattern.fullmatch(opcode):
            groups = match.groups()
            return lambda machine, operands: function(machine, *groups, *operands)
    raise Fault("the emulator does not know this instruction")


def _offsets(sizes):
    return dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))


@dataclass(frozen=True)
class Busy:
    """A register that a product uses in the background."""

    values: np.ndarray
    group: np.ndarray  # for each thread, the group of products that must be waited for
    filled: bool  # whether it takes the sums. If not it is an operand, and may be read


class Machine:
    def __init__(self, kernel, launch, arguments, memory, blocks):
        self.kernel, self.memory, self.blocks = kernel, memory, blocks
        self.arguments = np.frombuffer(b"".join(arguments), np.uint8)
        self.size = len(blocks) * launch.threads
        self.threads = np.arange(self.size)
        block, thread = np.divmod(self.threads, launch.threads)
        self.actors = (ACTORS * block + thread // 32).astype(np.int32)
        z, y, x = np.unravel_index(block + blocks.start, launch.grid[::-1])
        special = {"tid.x": thread, "ntid.x": launch.threads, "ctaid.x": x, "ctaid.y": y}
        special |= {"ctaid.z": z, "nctaid.x": launch.grid[0], "nctaid.y": launch.grid[1]}
        self.registers = {f"%{name}": np.full(self.size, v, "u4") for name, v in special.items()}
        self.constants = {}

        # A name in PTX stands for an address within its own space.
        shared = kernel.shared_arrays | {"global_smem": launch.shared}
        self.symbols = _offsets(kernel.parameters) | _offsets(shared)
        self.shared = Shared(len(blocks), sum(shared.values()))

        self.copies, self.products = InFlight(self.size), InFlight(self.size)
        self.finished_products = np.zeros(self.size, np.int32)  # groups, for each thread
        self.too_early = np.full(self.size, launch.overlap)  # to touch what kernels write
        self.is_constant = launch.is_constant
        self.everyone = np.ones(self.size, bool)
        # The threads at `next`, those of them that the guard lets through, and those not ended.
        self.next, self.active, self.mask = 0, self.everyone, self.everyone
        self.alive = self.everyone.copy()
        self.ready, self.at_barrier = {}, {}  # the other threads, by their next instruction

    def run(self):
        code = self.kernel.code
        while self.active is not None:
            if self.next in self.ready:
                self.leave(self.active, self.next)
            each, self.mask = code[self.next], self.active
            self.next += 1
            if each.guard:
                mask = self.active & (
                    self.get(each.guard.lstrip("!"), "pred") ^ ("!" in each.guard)
                )
                if not mask.any():
                    continue
                self.mask = self.everyone if mask.all() else mask
            try:
                each.execute = each.execute or _decode(each.opcode)
                each.execute(self, each.operands)
            except Fault as fault:
                raise Fault(f"{fault}, at `{each.text[:100]}`") from None
        if self.alive.any():
            raise Fault("threads wait at a barrier that others of their block never reach")
        self.order_memory()

    def leave(self, threads, target):
        """Send threads to `target` or nowhere. The earliest go on, so that paths join again."""
        for place, mask in ((self.next, self.active & ~threads), (target, threads)):
            if place is not None and mask.any():
                self.ready[place] = self.ready.get(place, False) | mask
        self.next = min(self.ready, default=None)
        self.active = self.ready.pop(self.next, None)
        if self.active is not None and self.active.all():
            self.active = self.everyone

    def order_memory(self, blocks=None):
        self.shared.barrier(blocks)
        self.memory.barrier(blocks)

    @property
    def running(self):
        """An index for the threads that execute this instruction."""
        return slice(None) if self.mask is self.everyone else self.mask

    def need_whole(self, count):
        groups = self.mask.reshape(-1, count)
        if self.mask is not self.everyone and (groups.any(1) != groups.all(1)).any():
            raise Fault(f"only some of {count} threads that must act together do")

    def get(self, name, kind, unfinished=False):
        values, dtype = self.registers.get(name), TYPES[kind]
        if values is None:
            if (name, kind) not in self.constants:
                self.constants[name, kind] = self._constant(name, dtype)
            return self.constants[name, kind]
        if type(values) is Busy:
            if values.filled and not unfinished and self._is_in_use(values):
                raise Fault("a product in flight has not yet filled this register")
            values = values.values
        return values.view(dtype) if values.itemsize == dtype.itemsize else values.astype(dtype)

    def _is_in_use(self, busy):
        return (self.mask & (busy.group >= self.finished_products)).any()

    def put(self, name, values, unfinished=False):
        if (
            type(old := self.registers.get(name)) is Busy
            and not unfinished
            and self._is_in_use(old)
        ):
            raise Fault("a product in flight still needs this register")
        if self.mask is not self.everyone:
            bits = "pred" if values.dtype == bool else f"b{8 * values.itemsize}"
            values = np.where(self.mask, values, self.get(name, bits, True).view(values.dtype))
        self.registers[name] = values

    def _constant(self, text, dtype):
        if re.fullmatch(r"%[a-z]+\d+|__local_depot\d+", text):
            number = -1  # a register that nothing has written holds NaN, and no stack exists
        elif text in self.symbols:
            number = self.symbols[text]
        elif match := re.fullmatch(r"0[fd]([0-9A-F]+)|(-?\d+|0x[0-9A-Fa-f]+)U?", text):
            number = int(match[1], 16) if match[1] else int(match[2], 0)
        else:
            raise Fault(f"the emulator does not know the operand {text}")
        if dtype.kind == "b":
            return np.full(self.size, number != 0)
        return np.full(self.size, number % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)


@instruction(r"bra(?:\.uni)?")
def branch(m, label):
    m.leave(m.mask, m.kernel.labels[label])


@instruction("ret")
def end(m):
    m.alive &= ~m.mask
    m.leave(m.mask, None)


@instruction(r"(?:bar|barrier)\.sync")
def barrier(m, number):
    if number != "0":
        raise Fault("the emulator knows only barrier 0")
    if m.mask is m.everyone:
        return m.order_memory()
    after, arrived = m.next, m.mask | m.at_barrier.get(m.next, False)
    complete = (arrived | ~m.alive).reshape(len(m.blocks), -1).all(1)
    released = arrived & complete.repeat(m.size // len(m.blocks))
    m.at_barrier[after] = arrived & ~released
    m.order_memory(complete)
    m.active = m.active & ~m.mask | released
    m.leave(released, after)


@instruction(r"bar\.warp\.sync")
def warp_barrier(m, lanes):
    m.need_whole(32)


@instruction(r"griddepcontrol\.(wait|launch_dependents)")
def dependency(m, action):
    if action == "wait":
        m.too_early &= ~m.mask
