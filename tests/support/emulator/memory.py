"""Global and shared memory, and the checks on who touches them when."""

import ctypes
from typing import NamedTuple

import numpy as np

CELL = 2  # bytes. No access is smaller
# An actor is a warp, or the tensor cores of a warp group. Its number is ACTORS * block + its index.
ACTORS = 64


class Fault(Exception):
    pass


class Access(NamedTuple):
    rows: np.ndarray  # offsets, in units of `size`
    size: int
    actors: np.ndarray
    written: np.ndarray | None  # the cells of a store

    @property
    def writes(self):
        return self.written is not None

    def part(self, chosen):
        written = self.written[chosen] if self.writes else None
        return Access(self.rows[chosen], self.size, self.actors[chosen], written)

    def cells(self, array):
        """An array with an element for each cell, shaped so that `rows` index it."""
        count = self.size // CELL
        return array[: len(array) // count * count].reshape(-1, count)

    def get(self, array):
        return self.cells(array).take(self.rows, axis=0)

    def set(self, array, values):
        whole = f"V{self.size // CELL * array.itemsize}"  # rows are set much faster as single items
        rows = np.full((len(self.rows), self.size // CELL), values, array.dtype)
        self.cells(array).view(whole).put(self.rows, rows.view(whole))


class Region:
    """One allocation, with the accesses that no barrier has ordered yet."""

    def __init__(self, title, cells):
        self.title, self.cells, self.unordered = title, cells, []

    def load(self, access):
        self.unordered.append(access)
        return access.get(self.cells)

    def store(self, access):
        self.unordered.append(access)
        access.set(self.cells, access.written)

    def barrier(self, blocks=None):
        """`blocks` marks those that take part, if not all do."""
        self.check_races(self.unordered)
        parts = () if blocks is None else self.unordered
        parts = [each.part(~blocks[each.actors // ACTORS]) for each in parts]
        self.unordered = [each for each in parts if len(each.rows)]

    def check_races(self, accesses, blocks_only=False):
        """No cell that one actor writes may be touched by another."""
        if not any(each.writes for each in accesses):
            return
        writers = np.full(len(self.cells), -1, np.int32)
        for each in accesses:
            if each.writes:
                each.set(writers, each.actors[:, None])
        for each in accesses:
            found, own = each.get(writers), each.actors[:, None]
            clash = (found >= 0) & (found != own)
            if not clash.any():
                continue
            if (clash & (found // ACTORS != own // ACTORS)).any():
                raise Fault(f"a race between blocks in {self.title}")
            if each.writes:  # warps that hold copies of a value may all store it
                clash &= each.written != each.get(self.cells)
            if clash.any() and not blocks_only:
                raise Fault(f"a race between warps in {self.title}")


class Shared(Region):
    """That of all the blocks that run together, end to end."""

    def __init__(self, blocks, size):
        self.size, self.stride = size, -(-size // 16) * 16
        super().__init__("shared memory", np.full(blocks * self.stride // CELL, 0xFFFF, np.uint16))
        self.copying = np.zeros(len(self.cells), bool)
        self.unfenced = np.zeros(len(self.cells), np.uint8)  # 1 + the warp that stored, or 0
        self.multiplying = np.zeros(len(self.cells), np.uint8)  # how many products read a cell

    def access(self, addresses, size, actors, written=None):
        check_alignment(addresses, size)
        if addresses.min() < 0 or addresses.max() + size > self.size:
            raise Fault(f"out of bounds of the {self.size} bytes of shared memory")
        access = Access((addresses + actors // ACTORS * self.stride) // size, size, actors, written)
        if access.get(self.copying).any():
            raise Fault("a copy to this shared memory is still in flight")
        if access.writes and access.get(self.multiplying).any():
            raise Fault("a product in flight still reads this shared memory")
        return access


class Global:
    """`find(address)` gives the start and the size of the allocation there, or None."""

    def __init__(self, find):
        self.find, self.regions, self.history = find, {}, {}

    def accesses(self, addresses, size, actors, written=None):
        """For each allocation that is reached: its region, the access, and which addresses."""
        check_alignment(addresses, size)
        left = np.ones(len(addresses), bool)
        while left.any():
            first = int(addresses[left.argmax()])
            start, length = self.find(first) or (0, 0)
            if first + size > start + length:
                raise Fault(f"out of bounds of every allocation, at {first:#x}")
            if start not in self.regions:
                check_alignment(np.array(start), 16)
                cells = (ctypes.c_uint16 * (length // CELL)).from_address(start)
                self.regions[start] = Region("global memory", np.ctypeslib.as_array(cells))
            inside = (addresses >= start) & (addresses <= start + length - size)
            left &= ~inside
            inside = slice(None) if inside.all() else inside
            access = Access((addresses - start) // size, size, actors, written).part(inside)
            yield self.regions[start], access, inside

    def barrier(self, blocks=None):
        for region in self.regions.values():
            region.barrier(blocks)

    def remember(self, region, access, first_block):
        """Blocks run in any order, so no barrier separates their accesses."""
        numbered = access._replace(actors=access.actors + ACTORS * first_block)
        self.history.setdefault(region, []).append(numbered)

    def check_blocks(self):
        for region, accesses in self.history.items():
            region.check_races(accesses, blocks_only=True)


class InFlight:
    """Background accesses, which each thread closes into groups and later waits for."""

    def __init__(self, threads):
        self.closed, self.pending = np.zeros(threads, np.int32), []

    def start(self, threads, access):
        self.pending.append((threads, self.closed[threads], access))

    def close(self, mask):
        self.closed += mask

    def wait(self, mask, groups_left):
        """The accesses that end now."""
        limit, before, self.pending = np.where(mask, self.closed - groups_left, 0), self.pending, []
        for threads, groups, access in before:
            ends = groups < limit[threads]
            if ends.all():
                yield access
            elif ends.any():
                self.pending.append((threads[~ends], groups[~ends], access.part(~ends)))
                yield access.part(ends)
            else:
                self.pending.append((threads, groups, access))


def check_alignment(addresses, size):
    if (addresses & (size - 1)).any():
        raise Fault(f"an address is not aligned to {size} bytes")
