"""Signalling all of a job's processes, and no others."""

import signal
from collections.abc import Collection, Iterable
from contextlib import closing

from gpurun.host import processes, stopping
from gpurun.host.processes import ProcessHandle
from gpurun.model.ticket import Suspension, Ticket
from gpurun.state.confinement import Confinement

Target = tuple[int, int]  # A pid, and the start time of its process.


class Signaller:
    """Follows a job and the jobs nested in it. It never signals a process that is known by its mark alone."""

    def __init__(self, confinement: Confinement, ticket: Ticket, *, since_grant: bool = False) -> None:
        self.members = confinement.members(ticket, since_grant=since_grant)
        self._confinement = confinement
        self._ticket = ticket
        self._followed = {ticket.id: self.members}
        self._signal: int = signal.SIGTERM
        self._terminated: set[Target] = set()  # Those that have had that signal.

    def terminate_with(self, number: int | None) -> None:
        """Choose the signal that `terminate` sends. None is TERM."""
        if (number := number or signal.SIGTERM) != self._signal:
            self._signal, self._terminated = number, set()

    def follow(self, nested: Iterable[Ticket]) -> None:
        """Follow these jobs too. A mark can be inherited by chance, so each must share our session or be a target."""
        for ticket in nested:
            job = ticket.job
            if ticket.hidden or ticket.id in self._followed:
                continue
            if job.session == self._ticket.job.session or (job.pid, job.start) in self.targets():
                self._followed[ticket.id] = self._confinement.members(ticket)

    def confirm(self, pids: Collection[int]) -> None:
        """Note that these processes use the job's GPUs."""
        if pids:
            for members in self._followed.values():
                members.confirm(pids)

    def targets(self) -> set[Target]:
        found = (member for members in self._followed.values() for member in members.scan())
        return {(member.process.pid, member.process.start) for member in found if member.certain}

    def terminate(self, only: Collection[int] | None = None) -> None:
        """Send the signal once to each process. CONT follows, because a stopped process cannot act on it."""
        targets = {(pid, start) for pid, start in self.targets() - self._terminated if only is None or pid in only}
        self._terminated |= targets
        _send(targets, self._signal, signal.SIGCONT)

    def watched(self) -> tuple[int, ...]:
        """The pids whose parents would react to their being stopped. A later parent only adopts them, and does not."""
        if self._confinement.exact:
            return ()
        return tuple(each.process.pid for each in self.members.scan() if stopping.is_watched(each.process))

    def stop(self, suspension: Suspension) -> bool:
        """Stop the job's processes for a suspension. Returns False if that is not complete yet.

        Without a cgroup, some must be left running. They block at their next CUDA call, or wait for a stopped child.
        """
        if self._confinement.exact:
            return self._confinement.set_frozen(self._ticket, True)
        running = [each.process for each in self.members.scan() if each.certain and not each.process.stopped]
        harmless = (process for process in running if stopping.is_harmless(process, self._ticket.job.pid))
        targets = {(process.pid, process.start) for process in harmless if process.pid not in suspension.watched}
        _send(targets, signal.SIGSTOP)
        return not targets

    def go_on(self, suspension: Suspension) -> None:
        """Undo `stop`, also that of an earlier keeper, which may have been certain of more processes than we are."""
        if self._confinement.exact:
            self._confinement.set_frozen(self._ticket, False)
            return
        found = [
            *(member.process for member in self.members.scan()),
            processes.process(suspension.pid, suspension.start),
        ]
        _send({(each.pid, each.start) for each in found if each and each.pid not in suspension.watched}, signal.SIGCONT)

    def kill(self) -> None:
        try:
            _send(self.targets(), signal.SIGKILL)
        finally:
            self._confinement.kill_all(self._ticket)


def _send(targets: Iterable[Target], *signals: int) -> None:
    """Signal the oldest process first, so that a shell does not start another command when its current one ends."""
    for start, pid in sorted((start, pid) for pid, start in targets):
        with closing(ProcessHandle(pid, start)) as handle:
            for number in signals:
                handle.send(number)
