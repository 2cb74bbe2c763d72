"""Messages to a running job's user, on the stderr that the keeper inherited."""

import os
from contextlib import suppress

from gpurun import log
from gpurun.host import alarm, stderr


class Notices:
    """Writes to the job's stderr without ever waiting for it."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._advised: set[str] = set()

    def advise(self, topic: str, text: str) -> None:
        """Say something once for each topic, unless the job was started with -q."""
        if not self._quiet and topic not in self._advised:
            self._advised.add(topic)
            self.say(text)

    def forget(self, topic: str) -> None:
        self._advised.discard(topic)

    def say(self, text: str) -> None:
        """The message is dropped if stderr is closed or full."""
        log.debug(text)
        stderr.write_or_drop(f"gpurun: {text}")

    def close(self) -> None:
        """Let go of stderr, because `$(gpurun ... 2>&1)` returns only when nobody holds its pipe."""
        with open(os.devnull, "wb") as null, suppress(TimeoutError), alarm.deadline(stderr.WRITE_TIMEOUT):
            os.dup2(null.fileno(), 2)
