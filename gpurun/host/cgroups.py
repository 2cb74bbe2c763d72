"""The cgroup v2 tree. A cgroup is named by its path from the root, as /proc shows it."""

import errno
import os
from contextlib import suppress
from functools import cache

from gpurun import log
from gpurun.errors import GpurunError
from gpurun.host import processes, system

# systemd removes the cgroups of a unit that has stopped. ENODEV means that it did so after we opened the file.
_GONE = (errno.ENOENT, errno.ENODEV)
DEVICE_MEMORY = "dmem"  # Where the kernel has this controller, the GPU's driver keeps its limits there.


@cache
def root() -> str:
    """Where the tree is mounted: /sys/fs/cgroup, or a folder in that on a hybrid layout."""
    for mount in system.mounts().values():
        if mount.kind == "cgroup2" and mount.root == "/":
            return mount.point
    raise GpurunError(
        "cgroup v2 is not mounted, and enforced mode needs it.\n"
        "With systemd, boot with systemd.unified_cgroup_hierarchy=1. Without: mount -t cgroup2 none /sys/fs/cgroup"
    )


def folder(cgroup: str) -> str:
    """The path of a cgroup in the file system."""
    return root() + cgroup.rstrip("/")


def of(pid: int) -> str | None:
    """The cgroup of a process, or None if the process has ended or cannot be seen."""
    listing = processes.read_proc_file(pid, "cgroup") or b""
    for line in listing.split(b"\n"):
        if line.startswith(b"0::"):
            return os.fsdecode(line.removeprefix(b"0::"))
    return None


def is_within(cgroup: str | None, outer: str | None) -> bool:
    """Whether `cgroup` is `outer` or is beneath it."""
    if not cgroup or not outer:
        return False
    return f"{cgroup}/".startswith(outer.rstrip("/") + "/")


def lineage(cgroup: str) -> list[str]:
    """The ancestors of `cgroup` from the top down, followed by `cgroup` itself. The root is left out."""
    names = [name for name in cgroup.split("/") if name]
    return ["/" + "/".join(names[: depth + 1]) for depth in range(len(names))]


def root_controlled(cgroup: str) -> str:
    """The deepest of `cgroup` and its ancestors that only root controls.

    In a cgroup that has been delegated to a user, and anywhere beneath it, that user can move processes.
    """
    deepest = "/"
    for ancestor in lineage(cgroup):
        try:
            statuses = [os.stat(folder(ancestor)), os.stat(f"{folder(ancestor)}/cgroup.procs")]
        except FileNotFoundError:
            break
        if any(status.st_uid != 0 or status.st_mode & 0o022 for status in statuses):
            break
        deepest = ancestor
    return deepest


def make(cgroup: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(folder(cgroup), 0o755)


def make_with_parents(cgroup: str) -> None:
    for ancestor in lineage(cgroup):
        make(ancestor)


def remove(cgroup: str) -> None:
    """Remove a cgroup and those beneath it, except any that have processes."""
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


def has_controller(name: str) -> bool:
    return name.encode() in system.read_small_file(f"{root()}/cgroup.controllers").split()


def enable_controller(name: str, cgroup: str) -> None:
    """Give a cgroup this controller, if the kernel has it. That fails if an ancestor has processes of its own."""
    if not has_controller(name):
        return
    for ancestor in ("/", *lineage(cgroup)[:-1]):
        _write(ancestor, "cgroup.subtree_control", f"+{name}")


def set_frozen(cgroup: str, frozen: bool) -> None:
    """Freeze or thaw the processes in and beneath a cgroup. They stop a moment later. This needs Linux 5.2."""
    _write(cgroup, "cgroup.freeze", int(frozen))


def is_frozen(cgroup: str) -> bool:
    """Whether every process has stopped for `set_frozen`."""
    return b"frozen 1" in system.read_small_file(f"{folder(cgroup)}/cgroup.events")


def kill(cgroup: str) -> None:
    """Kill every process in and beneath a cgroup, however fast they fork. Before Linux 5.14 this does nothing."""
    try:
        _write(cgroup, "cgroup.kill", 1)
    except PermissionError:  # An older kernel has no such file, and refuses to create it.
        pass
    except OSError as error:
        if error.errno not in _GONE:
            log.warning(f"cannot kill the processes of the cgroup {cgroup}", error)


def pids(cgroup: str, *, beneath: bool = True) -> list[int]:
    """The processes in a cgroup and, if `beneath`, in its descendants."""
    members: list[int] = []
    for path, _, _ in os.walk(folder(cgroup), onerror=_raise_if_unexpected):
        try:
            with open(f"{path}/cgroup.procs", "rb") as file:
                members.extend(map(int, file.read().split()))
        except OSError as error:
            _raise_if_unexpected(error)
        if not beneath:
            break
    return [pid for pid in members if pid]  # 0 is a process in another PID namespace.


def _raise_if_unexpected(error: OSError) -> None:
    """A listing that failed, for lack of descriptors for example, must not pass for a job without processes."""
    # A threaded cgroup gives EOPNOTSUPP, and its processes are listed in an ancestor.
    if error.errno not in (*_GONE, errno.EACCES, errno.EOPNOTSUPP):
        raise error


def is_populated(cgroup: str) -> bool:
    """Whether any process is in or beneath a cgroup. Unlike a listing, this cannot miss a process that forks.

    A cgroup that exists and cannot be read counts as populated, because a wrong "no" would free a GPU that is in use.
    """
    try:
        return b"populated 1" in system.read_small_file(f"{folder(cgroup)}/cgroup.events")
    except OSError as error:
        if error.errno in _GONE:
            return False
        if error.errno != errno.EACCES:  # An administrator may hide cgroups from users, and every scan would log it.
            log.warning(f"cannot tell whether the cgroup {cgroup} is empty, so it counts as in use", error)
        return True


def _write(cgroup: str, name: str, value: int | str) -> None:
    with open(f"{folder(cgroup)}/{name}", "wb", buffering=0) as file:
        file.write(str(value).encode())
