"""Telling a running job's user something, on the stderr that the keeper inherited."""

import os
import select
import signal
from contextlib import suppress

from gpurun.keeper.protocol import ready


class Notices:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._said: set[str] = set()

    def advise(self, topic: str, text: str) -> None:
        """Once for each topic, and not under -q."""
        if not self._quiet and topic not in self._said:
            self._said.add(topic)
            self.say(text)

    def forget(self, topic: str) -> None:
        self._said.discard(topic)

    def say(self, text: str) -> None:
        """Dropped rather than waited for. O_NONBLOCK is no use, as the job shares the flag."""

        def expire(*_: object) -> None:
            raise TimeoutError

        if ready([2], 0, select.POLLOUT):
            before = signal.signal(signal.SIGALRM, expire)
            with suppress(OSError):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.2)  # The job may fill the pipe before we write.
                    os.write(2, f"gpurun: {text}\n".encode(errors="replace"))
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    def close(self) -> None:
        """`$(gpurun ... 2>&1)` returns only when nobody holds the pipe."""
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, 2)
        os.close(null)
