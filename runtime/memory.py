"""How much memory this process may still take, so that a job that cannot fit is not begun."""

import re
import resource
from collections.abc import Iterator
from pathlib import Path

from runtime.errors import DeviceError

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def check_room(needed: float, job: str, remedy: str) -> None:
    if needed > (room := available()):
        raise DeviceError(
            f"{job} needs about {needed / 1e9:,.1f} GB of memory, but only {room / 1e9:,.1f} GB is "
            f"available; {remedy}"
        )


def available() -> int:
    """In bytes: the least that the machine, a scheduler or container, and `ulimit` leave."""
    machine, own = (PROC / "meminfo").read_text(), (PROC / "self/status").read_text()
    rooms = [1024 * (_number(machine, "MemAvailable") + _number(machine, "SwapFree"))]
    rooms += [limit - 1024 * _number(own, "RssAnon") for limit in _cgroup_limits()]
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - 1024 * _number(own, used))
    return max(min(rooms), 0)


def _number(table: str, name: str) -> int:
    found = re.search(rf"^{name}:\s*(\d+)", table, re.MULTILINE)
    return int(found[1]) if found else 0


def _cgroup_limits() -> Iterator[int]:
    """Of this process's group and those above it, in either version of the hierarchy."""
    for line in (PROC / "self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            file = CGROUPS / controllers / folder / name
            if file.is_file() and (text := file.read_text().strip()).isdecimal():
                yield int(text)
