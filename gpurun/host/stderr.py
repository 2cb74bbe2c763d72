"""Writing a notice to a stderr that may be closed, full, hung, or under another user's control."""

import os
from contextlib import suppress
from functools import partial

from gpurun.host import threads
from gpurun.host.system import ready


def write_or_drop(line: str, fd: int = 2) -> None:
    """Write a line unless that would fail or block. O_NONBLOCK cannot be used, as other processes would share it."""
    if ready([fd], 0, writable=True):
        with suppress(OSError):  # The write may still block, so a thread makes it, on a descriptor of its own.
            threads.call_briefly(partial(_write_and_close, os.dup(fd), f"{line}\n".encode(errors="replace")))


def _write_and_close(fd: int, data: bytes) -> None:
    with suppress(OSError):
        os.write(fd, data)
    _close(fd)


def _close(fd: int) -> None:
    with suppress(OSError):  # NFS reports the job's failed writes here. The descriptor is freed regardless.
        os.close(fd)


class JobStderr:
    """A job's stderr, as another process holds it. `fd` is None once it is closed, or if the job has none."""

    def __init__(self, fd: int | None) -> None:
        self.fd = fd

    def write(self, line: str) -> None:
        if self.fd is not None:
            write_or_drop(line, self.fd)

    def close(self) -> None:
        """Closing a file on NFS waits for the server, so a thread does it."""
        fd, self.fd = self.fd, None
        if fd is not None:
            threads.start(partial(_close, fd))
