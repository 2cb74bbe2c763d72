"""The cgroup v2 tree. A cgroup is named by its path from the root, as /proc shows it."""

import errno
import os
from contextlib import suppress
from functools import cache

from gpurun import log
from gpurun.errors import GpurunError
from gpurun.host import system


@cache
def root() -> str:
    """Where the tree is mounted: /sys/fs/cgroup, or a folder in that on a hybrid layout."""
    for mount in system.mounts().values():
        if mount.kind == "cgroup2" and mount.root == "/":
            return mount.point
    raise GpurunError(
        "cgroup v2 is not mounted, and the fence is made of it.\n"
        "With systemd, boot with systemd.unified_cgroup_hierarchy=1. Without: mount -t cgroup2 none /sys/fs/cgroup"
    )


def folder(cgroup: str) -> str:
    return root() + cgroup.rstrip("/")


def of(pid: int) -> str | None:
    with suppress(OSError):
        for line in system.read_small_file(f"/proc/{pid}/cgroup").split(b"\n"):
            if line.startswith(b"0::"):
                return os.fsdecode(line[3:])
    return None


def is_within(cgroup: str | None, outer: str | None) -> bool:
    return bool(cgroup and outer and f"{cgroup}/".startswith(outer.rstrip("/") + "/"))


def lineage(cgroup: str) -> list[str]:
    """From the top down to `cgroup`, without the root."""
    names = [name for name in cgroup.split("/") if name]
    return ["/" + "/".join(names[: depth + 1]) for depth in range(len(names))]


def sealed(cgroup: str) -> str:
    """The deepest of `cgroup` and its ancestors that is not delegated: in one that is, a user can move processes."""
    found = "/"
    for each in lineage(cgroup):
        try:
            statuses = [os.stat(folder(each)), os.stat(f"{folder(each)}/cgroup.procs")]
        except FileNotFoundError:
            break
        if any(status.st_uid != 0 or status.st_mode & 0o022 for status in statuses):
            break
        found = each
    return found


def make(cgroup: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(folder(cgroup), 0o755)


def make_with_parents(cgroup: str) -> None:
    for each in lineage(cgroup):
        make(each)


def remove(cgroup: str) -> None:
    """With the cgroups beneath it. Those that have processes stay."""
    for path, _, _ in os.walk(folder(cgroup), topdown=False):
        remove_if_empty(path)


def remove_if_empty(path: str) -> None:
    """Remove the cgroup at this path in the file system, unless it has processes or children, or is gone."""
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOTEMPTY, errno.ENOENT):
            log.warning(f"cannot remove the cgroup {path}", error)


def move(pid: int, cgroup: str) -> None:
    _write(cgroup, "cgroup.procs", pid)


def kill(cgroup: str) -> None:
    """Everything in and beneath it, however fast it forks. Before Linux 5.14 this does nothing."""
    with suppress(OSError):
        _write(cgroup, "cgroup.kill", 1)


def pids(cgroup: str, *, beneath: bool = True) -> list[int]:
    found: list[int] = []
    for path, below, _ in os.walk(folder(cgroup)):
        with suppress(OSError), open(f"{path}/cgroup.procs", "rb") as file:
            found += map(int, file.read().split())
        below *= beneath
    return [pid for pid in found if pid]  # 0 is a process in another PID namespace.


def is_populated(cgroup: str) -> bool:
    """Whether any process is in or beneath it. Unlike a listing, this cannot be raced by forking."""
    with suppress(OSError):  # systemd removes the cgroups of a unit that has stopped.
        return b"populated 1" in system.read_small_file(f"{folder(cgroup)}/cgroup.events")
    return False


def _write(cgroup: str, name: str, number: int) -> None:
    with open(f"{folder(cgroup)}/{name}", "wb", buffering=0) as file:
        file.write(b"%d" % number)
