"""Noticing that the kernel has killed a process for lack of memory."""

import re
import signal
from contextlib import suppress

from gpurun.host import system

INTERVAL = 30.0
KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # The exit status of such a process, and of a shell that ran it.


class OomKills:
    """Follows the kernel's count of those kills. Only root may read which process it was, in the kernel's log."""

    def __init__(self) -> None:
        self._counts: list[int] = []  # The last two.
        self._read_at = 0.0

    def update(self) -> None:
        """Call this at the start, and then at least every INTERVAL seconds, so that old kills are forgotten."""
        if not self._counts or system.now() - self._read_at >= INTERVAL / 2:
            self._counts, self._read_at = [*self._counts[-1:], _count()], system.now()

    @property
    def is_recent(self) -> bool:
        """Whether there has been a kill anywhere on the machine, in about the last minute."""
        return bool(self._counts) and _count() > self._counts[0]


def _count() -> int:
    # Some sandboxes lack the file, and kernels before 4.13 lack the line.
    with suppress(OSError), open("/proc/vmstat", "rb") as file:
        if match := re.search(rb"\noom_kill ([0-9]+)", file.read()):
            return int(match[1])
    return 0
