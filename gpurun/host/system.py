"""Facts about the machine as this process sees it."""

import os
import select
import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from gpurun.errors import GpurunError
from gpurun.host import linux

_MAX_POLL_SECONDS = 24 * 3600  # poll(2) takes its milliseconds as a 32-bit number.


class Mount(NamedTuple):
    """A line of /proc/self/mountinfo. `root` is the folder of the file system that appears at `point`."""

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
    """The first 8 KiB of a file in /proc or /sys, read without the cost of a buffered file object."""
    fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
    try:
        return os.read(fd, 8192)
    finally:
        os.close(fd)


def tail(fd: int, size: int) -> str:
    """The last `size` bytes of a regular file, as text."""
    return os.pread(fd, size, max(os.fstat(fd).st_size - size, 0)).decode(errors="replace")


@cache
def boot_id() -> str:
    return read_small_file("/proc/sys/kernel/random/boot_id").decode().strip()


@cache
def pid_namespace() -> int:
    """The number that identifies this process's PID namespace."""
    with suppress(OSError):  # It is reported below.
        if os.readlink("/proc/self") == str(os.getpid()):
            return os.stat("/proc/self/ns/pid").st_ino
    raise GpurunError("/proc is missing, or belongs to another PID namespace.\nMount it: mount -t proc proc /proc")


@cache
def mounts() -> dict[str, Mount]:
    """The uppermost mount at each mount point."""
    by_point = {}
    with open("/proc/self/mountinfo", errors="replace") as file:
        for line in file:
            mount_part, _, file_system_part = line.rstrip("\n").partition(" - ")
            root, point, options = mount_part.split(" ")[3:6]
            file_system = file_system_part.split(" ")
            by_point[point] = Mount(root, point, file_system[0], f"{options},{file_system[-1]}")
    return by_point


def hides_other_users() -> bool:
    """Whether /proc hides other users' processes from us, because it is mounted with hidepid."""
    proc = mounts().get("/proc")
    return os.geteuid() != 0 and proc is not None and "hidepid=" in proc.options


def mount_of(path: str) -> Mount | None:
    """The mount that contains `path`."""
    above = [mount for point, mount in mounts().items() if f"{path}/".startswith(point.rstrip("/") + "/")]
    return max(above, key=lambda mount: len(mount.point), default=None)


def is_private_tmp(folder: str) -> bool:
    """Whether systemd has given this service a copy of `folder` that nobody else sees."""
    mount = mount_of(folder)
    return mount is not None and "systemd-private-" in mount.root


def memory() -> int:
    """The machine's physical memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def is_memory_only_node(node: int) -> bool:
    """Whether this NUMA node has memory and no CPUs, as the GPU of a Grace Hopper system does."""
    folder = f"/sys/devices/system/node/node{node}"
    try:
        kibibytes = read_small_file(f"{folder}/meminfo").partition(b"MemTotal:")[2].split()[0]
        return int(kibibytes) > 0 and not read_small_file(f"{folder}/cpulist").strip()
    except OSError:  # There is no such node, or a container hides it.
        return False


def cpus_by_core(pid: int) -> list[int]:
    """The CPUs that a process may use, with the threads of each core side by side."""

    def first_sibling(cpu: int) -> tuple[int, int]:
        with suppress(OSError, ValueError):  # Some containers and virtual machines show no topology.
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
    milliseconds = None if timeout is None else min(max(timeout, 0), _MAX_POLL_SECONDS) * 1000
    return {fd for fd, _ in poller.poll(milliseconds)}
