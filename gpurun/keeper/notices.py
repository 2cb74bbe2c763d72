"""Telling a running job's user something, on the stderr that the keeper inherited."""

import os
from contextlib import suppress

from gpurun.host import alarm
from gpurun.host.system import ready

_PATIENCE = 0.2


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
        if ready([2], 0, writable=True):
            with suppress(OSError), alarm.deadline(_PATIENCE):  # The job may fill the pipe before we write.
                os.write(2, f"gpurun: {text}\n".encode(errors="replace"))

    def close(self) -> None:
        """`$(gpurun ... 2>&1)` returns only when nobody holds the pipe."""
        with open(os.devnull, "wb") as null, suppress(TimeoutError), alarm.deadline(_PATIENCE):
            os.dup2(null.fileno(), 2)
