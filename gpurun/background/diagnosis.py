"""Telling why a background job has failed, from its exit status and the end of its log."""

import os
import re
import stat
from contextlib import suppress

from gpurun.driver import memory_errors
from gpurun.host import oom, system
from gpurun.model.failure import HOST_MEMORY, Failure

_TAIL_SIZE = 64 << 10
# How shells, torchrun, multiprocessing and PyTorch's data loader report a child that has been killed.
_CHILD_KILLED = r"\bKilled\b|SIGKILL|(?:exit|return) ?code ?[:=]? ?-9\b"


def diagnose(status: int, log_fd: int, offset: int, oom_kills: oom.OomKills) -> Failure | None:
    """The cause of a failure, if it is one that gpurun knows. This run's output begins at `offset` in the log."""
    if status in oom.KILLED and oom_kills.is_recent:
        return Failure(HOST_MEMORY)
    output = _tail(log_fd, offset)
    if re.search(_CHILD_KILLED, output) and oom_kills.is_recent:
        return Failure(HOST_MEMORY)
    return memory_errors.find(output)


def _tail(log_fd: int, offset: int) -> str:
    """The descriptor is open only for writing, so the file is opened again. A pipe or a terminal has no tail."""
    with suppress(OSError):
        status = os.fstat(log_fd)
        if stat.S_ISREG(status.st_mode):
            with open(f"/proc/self/fd/{log_fd}", "rb") as file:
                written = status.st_size - offset  # It is negative if the job has truncated its log.
                return system.tail(file.fileno(), written if 0 <= written < _TAIL_SIZE else _TAIL_SIZE)
    return ""
