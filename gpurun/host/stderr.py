"""Writing a notice to a stderr that may be closed, full, or under another user's control."""

import os
from contextlib import suppress

from gpurun.host import alarm
from gpurun.host.system import ready

WRITE_TIMEOUT = 0.2


def write_or_drop(line: str) -> None:
    """Write a line unless that would fail or block. O_NONBLOCK cannot be used, as other processes would share it."""
    if ready([2], 0, writable=True):
        with suppress(OSError), alarm.deadline(WRITE_TIMEOUT):  # Another process may fill the pipe before we write.
            os.write(2, f"{line}\n".encode(errors="replace"))
