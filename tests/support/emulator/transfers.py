"""Instructions that move values between registers and memory, or from global to shared memory."""

import numpy as np

from tests.support.emulator.machine import TYPES, instruction
from tests.support.emulator.memory import ACTORS, CELL, Fault

VECTOR = r"(?:\.v[24])?\.([busf](?:16|32|64))"


def addresses(m, place, kind):
    """Of every thread. Shared addresses have 32 bits, and wrap."""
    base, offset = place
    values = m.get(base, kind)
    return (values + values.dtype.type(offset)).astype(np.int64)


def global_accesses(m, place, size, threads, written=None):
    early = m.too_early[threads]
    wanted = addresses(m, place, "s64")[threads], size, m.actors[threads], written
    for region, access, inside in m.memory.accesses(*wanted):
        if early[inside].any() and (access.writes or not m.is_constant(region.cells.ctypes.data)):
            raise Fault("global memory is touched before the wait for the launch ahead")
        m.memory.remember(region, access, m.blocks.start)
        yield region, access, inside


def load_global(m, place, size, threads):
    cells = np.empty((len(m.threads[threads]), size // CELL), np.uint16)
    for region, access, inside in global_accesses(m, place, size, threads):
        cells[inside] = region.load(access)
    return cells


def shared_access(m, place, size, threads, written=None):
    return m.shared.access(addresses(m, place, "s32")[threads], size, m.actors[threads], written)


def store_shared(m, place, threads, cells):
    access = shared_access(m, place, CELL * cells.shape[1], threads, cells)
    m.shared.store(access)
    access.set(m.shared.unfenced, 1 + access.actors[:, None] % ACTORS)


def fill(m, names, values):
    """`values` has a row for each running thread, and a column for each register."""
    columns = np.empty((len(names), m.size), values.dtype)
    columns[:, m.running] = values.T
    for name, column in zip(names, columns, strict=True):
        m.put(name, column)


def as_list(operand):
    return operand if isinstance(operand, list) else [operand]


@instruction(r"ld\.param(?:\.v[24])?\.([busf](?:8|16|32|64))")
def load_parameter(m, kind, to, place):
    first, size = addresses(m, place, "s64")[m.running], len(as_list(to)) * TYPES[kind].itemsize
    fill(m, as_list(to), m.arguments[first[:, None] + np.arange(size)].view(TYPES[kind]))


@instruction(rf"ld\.(global|shared)(?:::cta|\.nc)?{VECTOR}")
def load(m, space, kind, to, place):
    size = len(as_list(to)) * TYPES[kind].itemsize
    if space == "global":
        cells = load_global(m, place, size, m.running)
    else:
        cells = m.shared.load(shared_access(m, place, size, m.running))
    fill(m, as_list(to), cells.view(TYPES[kind]))


@instruction(r"ld\.global(?:\.nc)?\.u8")
def load_byte(m, to, place):
    """As a part of its cell."""
    at = addresses(m, place, "s64")
    m.registers["cell"] = at & -CELL
    cells = load_global(m, ("cell", 0), CELL, m.running).view("u1")
    fill(m, [to], np.take_along_axis(cells, at[m.running, None] % CELL, 1).astype("u2"))


@instruction(rf"st\.(global|shared)(?:::cta)?{VECTOR}")
def store(m, space, kind, place, source):
    cells = np.stack([m.get(name, kind) for name in as_list(source)], 1)[m.running].view("u2")
    if space == "shared":
        return store_shared(m, place, m.running, cells)
    for region, access, _ in global_accesses(m, place, CELL * cells.shape[1], m.running, cells):
        region.store(access)


@instruction(r"cp\.async\.c[ag]\.shared\.global")
def start_copy(m, to, source, size, source_size=None):
    """The data is there at once, but any use of it before the wait is a fault."""
    size, read = int(size, 0), m.get(source_size or size, "u32")
    if (m.mask & (read != 0) & (read != size)).any():
        raise Fault("the emulator knows only whole copies and empty ones")
    reading = m.mask & (read > 0)
    cells = np.zeros((m.size, size // CELL), np.uint16)
    cells[reading] = load_global(m, source, size, reading)
    access = shared_access(m, to, size, m.running, cells[m.running])
    m.shared.store(access)
    access.set(m.shared.copying, True)
    access.set(m.shared.unfenced, 0)
    m.copies.start(m.threads[m.running], access)


@instruction(r"cp\.async\.commit_group")
def close_copies(m):
    m.copies.close(m.mask)


@instruction(r"cp\.async\.wait_group")
def wait_for_copies(m, groups_left):
    for access in m.copies.wait(m.mask, int(groups_left)):
        access.set(m.shared.copying, False)
        m.shared.unordered.append(access)  # other warps see it only after a barrier


@instruction(r"fence\.proxy\.async\.shared::cta")
def fence(m):
    """Lets the tensor cores see what this warp's ordinary stores have written."""
    cells = np.flatnonzero(m.shared.unfenced)
    warps = CELL * cells // m.shared.stride * ACTORS + m.shared.unfenced[cells] - 1
    m.shared.unfenced[cells[np.isin(warps, m.actors[m.mask])]] = 0
