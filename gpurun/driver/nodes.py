"""The driver's device nodes."""

import os
from collections.abc import Collection

from gpurun.host import processes, system

MAJOR = 195
FIRST_CONTROL_MINOR = 254  # nvidia-modeset and nvidiactl, which every process needs. Lower minors are GPUs.


def view() -> str:
    """A text that is the same for all processes to which the driver would give the same answer."""
    visible_users = os.geteuid() if system.hides_other_users() else "all"
    nodes = [*_readable_nodes("/dev"), *_readable_nodes("/dev/nvidia-caps")]
    return " ".join([system.boot_id(), str(system.pid_namespace()), str(visible_users), *nodes])


def _readable_nodes(folder: str) -> list[str]:
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    numbered = [name for name in names if name.startswith("nvidia") and name[-1].isdigit()]
    return [name for name in numbered if os.access(f"{folder}/{name}", os.R_OK)]  # access(2) obeys device cgroups.


def has_open(pid: int, minors: Collection[int]) -> bool:
    """Whether a process has one of these GPUs open or mapped."""
    return any(major == MAJOR and minor in minors for major, minor in processes.open_devices(pid))


def has_any_open(pid: int) -> bool:
    return any(major == MAJOR for major, _ in processes.open_devices(pid))
