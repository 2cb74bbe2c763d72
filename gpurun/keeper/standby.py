"""A process that becomes a keeper if ours dies while one of its jobs is suspended.

A running job outlives its keeper unharmed, and has a new one at its owner's next launch. A suspended job would do
nothing until then.
"""

import os
import signal
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from gpurun import log
from gpurun.errors import GpurunError
from gpurun.host import daemon, system
from gpurun.keeper.helpers import Helper, Work

if TYPE_CHECKING:
    from gpurun.keeper.keeper import Keeper

_RESTART_DELAY = 0.1
_LOOK_INTERVAL = 0.2


class Standby:
    """Keeps one such process for as long as it is needed, and starts another if that one dies."""

    def __init__(self, keeper: "Keeper") -> None:
        self._keeper = keeper
        self._helper: Helper | None = None
        self._pipe = -1  # It reads the other end of this pipe, which closes when we die.

    def update(self) -> bool:
        """Start or dismiss the process, as the jobs now require. Returns whether there is one."""
        is_needed = any(job.ticket.suspension for job in self._keeper.jobs)
        if self._helper and not is_needed:
            self._dismiss()
        elif is_needed and self._helper is None:
            theirs, self._pipe = map(daemon.above_stdio, os.pipe())
            work = Work("gpurun-standby", partial(_stand_by, self._keeper, theirs, os.getpid()), [theirs])
            self._helper = Helper(self._keeper.loop, work, None, self._replace)
            os.close(theirs)
        return self._helper is not None and self._helper.error is None

    def _dismiss(self) -> None:
        assert self._helper is not None
        self._helper.close()
        self._helper = None
        with suppress(BrokenPipeError):  # It has died.
            os.write(self._pipe, b"\n")
        os.close(self._pipe)

    def _replace(self, _: str | None) -> None:
        self._dismiss()
        self._keeper.loop.schedule(self.update, system.now() + _RESTART_DELAY)


def _stand_by(keeper: "Keeper", pipe: int, keeper_pid: int) -> str:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `pkill gpurun` must leave somebody.
    if os.read(pipe, 1):
        return ""
    daemon.set_title("gpurun-keeper")
    daemon.reap_children()
    _NextKeeper(keeper.successor(), keeper_pid).run()
    return ""


class _NextKeeper:
    """Runs a keeper until it has taken over the dead one's suspended jobs, and then until they have ended."""

    def __init__(self, keeper: "Keeper", dead_pid: int) -> None:
        self._keeper = keeper
        self._dead_pid = dead_pid
        self._is_complete = False

    def run(self) -> None:
        self._keeper.loop.soon(self._look)
        self._keeper.loop.run_until(lambda: self._is_complete and self._keeper.is_idle)

    def _look(self) -> None:
        """The dead keeper's locks may outlast its pipe by a moment."""
        keeper, machine = self._keeper, self._keeper.machine
        with log.on_failure("cannot look for suspended jobs yet", GpurunError):
            left = [entry.ticket for entry in machine.scanner.others_of(machine.caller.uid)]
            self._is_complete = not any(ticket.suspension and ticket.keeper == self._dead_pid for ticket in left)
        if self._is_complete:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Its jobs now have a standby of their own.
        else:
            keeper.takeovers.look_soon()
            keeper.loop.schedule(self._look, system.now() + _LOOK_INTERVAL)
