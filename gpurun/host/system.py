"""Facts about the machine as this process sees it."""

import os
import select
import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from gpurun.errors import GpurunError
from gpurun.host import linux


class Mount(NamedTuple):
    root: str
    point: str
    kind: str
    options: str


def now() -> float:
    """Seconds since boot. Every process agrees on it, and nobody can step it."""
    return time.clock_gettime(linux.CLOCK_BOOTTIME)


def epoch() -> float:
    """What to add to `now()` to get the time of day."""
    return time.time() - now()


def read_small_file(path: str) -> bytes:
    """A small file of /proc or /sys, without the cost of a buffered file object."""
    fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
    try:
        return os.read(fd, 8192)
    finally:
        os.close(fd)


@cache
def boot_id() -> str:
    return read_small_file("/proc/sys/kernel/random/boot_id").decode().strip()


@cache
def pid_namespace() -> int:
    try:
        if os.readlink("/proc/self") == str(os.getpid()):
            return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        pass
    raise GpurunError("/proc is missing, or belongs to another PID namespace.\nMount it: mount -t proc proc /proc")


@cache
def mounts() -> dict[str, Mount]:
    """The uppermost mount at each mount point."""
    found = {}
    with open("/proc/self/mountinfo", errors="replace") as file:
        for line in file:
            before, _, after = line.rstrip("\n").partition(" - ")
            fields, tail = before.split(" "), after.split(" ")
            found[fields[4]] = Mount(fields[3], fields[4], tail[0], f"{fields[5]},{tail[-1]}")
    return found


def hides_other_users() -> bool:
    """Whether /proc is mounted with hidepid."""
    proc = mounts().get("/proc")
    return os.geteuid() != 0 and proc is not None and "hidepid=" in proc.options


def mount_of(path: str) -> Mount | None:
    above = [mount for point, mount in mounts().items() if f"{path}/".startswith(point.rstrip("/") + "/")]
    return max(above, key=lambda mount: len(mount.point), default=None)


def is_private_tmp(folder: str) -> bool:
    """Whether systemd has given this service a copy of `folder` that nobody else sees."""
    mount = mount_of(folder)
    return mount is not None and "systemd-private-" in mount.root


def memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def is_memory_only_node(node: int) -> bool:
    """Whether this NUMA node has memory and no CPUs, as the GPU of a Grace Hopper system does."""
    folder = f"/sys/devices/system/node/node{node}"
    try:
        kibibytes = read_small_file(f"{folder}/meminfo").partition(b"MemTotal:")[2].split()[0]
        return int(kibibytes) > 0 and not read_small_file(f"{folder}/cpulist").strip()
    except OSError:
        return False


def cpus_by_core(pid: int) -> list[int]:
    """The CPUs that a process may use, with the threads of each core side by side."""

    def first_sibling(cpu: int) -> tuple[int, int]:
        with suppress(OSError, ValueError):
            siblings = read_small_file(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
            return int(siblings.replace(b"-", b",").split(b",")[0]), cpu
        return cpu, cpu

    with suppress(ProcessLookupError):
        return sorted(os.sched_getaffinity(pid), key=first_sibling)
    return cpus_by_core(0)


def ready(fds: list[int], timeout: float | None, *, writable: bool = False) -> set[int]:
    """Those of `fds` that are ready, or hung up, within `timeout` seconds."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLOUT if writable else select.POLLIN)
    return {fd for fd, _ in poller.poll(None if timeout is None else min(max(timeout, 0), 86400) * 1000)}
