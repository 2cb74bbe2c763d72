"""How much more host memory a process can get."""

import re
from contextlib import suppress

from gpurun.errors import GpurunError
from gpurun.host import cgroups, system


def available_to(pid: int) -> int:
    """The bytes that the machine, and every limit on the process's cgroup, leave. Swap does not count."""
    meminfo = re.search(rb"MemAvailable: *([0-9]+)", system.read_small_file("/proc/meminfo"))
    room = [int(meminfo[1]) << 10 if meminfo else 0]
    for cgroup in ("/", *cgroups.lineage(cgroups.of(pid) or "/")):  # In a container, the root may have a limit too.
        with suppress(GpurunError, OSError, ValueError):  # It has no such files, or its limit is "max".
            room.append(_room_in(cgroups.folder(cgroup)))
    return max(min(room), 0)


def _room_in(folder: str) -> int:
    limit, used = (int(system.read_small_file(f"{folder}/memory.{name}")) for name in ("max", "current"))
    cached = re.findall(rb"^(?:in)?active_file ([0-9]+)", system.read_small_file(f"{folder}/memory.stat"), re.MULTILINE)
    return limit - used + sum(map(int, cached))  # The kernel drops cached files before it runs out.
