"""Making a user's background queue go on at their next launch, if its dispatcher has died."""

import os
from contextlib import suppress

from gpurun import log
from gpurun.config import files
from gpurun.host import interpreter, system, threads
from gpurun.host.loop import Loop
from gpurun.ledger import backlog
from gpurun.spool import wakeups

_DELAY = 0.2  # The launch goes first, and may itself start a dispatcher.
_INTERVAL = 10.0  # A user whose jobs are all held has no dispatcher, and must not pay for a Python at every launch.


class Reviver:
    """The spool is in a home folder, which may hang, so a fresh Python looks at it."""

    def __init__(self, loop: Loop, own_context: bytes) -> None:
        self._loop = loop
        self._context = own_context
        self._not_before = 0.0
        self._is_due = False

    def check_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.schedule(self._check, max(system.now() + _DELAY, self._not_before))

    def _check(self) -> None:
        self._is_due = False
        with suppress(OSError):  # There is no ledger.
            if wakeups.is_running(self._context):
                return
            if any(backlog.is_of(name, os.geteuid()) for name in os.listdir(files.ledger_path())):
                self._not_before = system.now() + _INTERVAL
                threads.start(_revive)


def _revive() -> None:
    command = interpreter.calling("gpurun.background.start", "revive")
    with log.on_failure("cannot check on the background queue", OSError):
        os.posix_spawn(command[0], command, os.environ)
