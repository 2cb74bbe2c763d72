"""Signalling a whole job, and nothing else."""

import signal
from collections.abc import Collection, Iterable

from gpurun.host import cgroups
from gpurun.host.processes import ProcessHandle
from gpurun.model.ticket import Ticket
from gpurun.state.mark_scan import members_of


class Signaller:
    """Follows a job and those nested in it. Only processes known by more than their mark are ever signalled."""

    def __init__(self, ticket: Ticket) -> None:
        self.members = members_of(ticket.job, ticket.uid)
        self._cgroup = ticket.job.cgroup
        self._session = ticket.job.session
        self._followed = {ticket.id: self.members}
        self._warned: set[tuple[int, int]] = set()

    def follow(self, nested: Iterable[Ticket]) -> None:
        """Nesting too can rest on the mark alone, so it takes a pid that is certain, or the job's session."""
        for ticket in nested:
            job = ticket.job
            if ticket.hidden or ticket.id in self._followed:
                continue
            if job.session == self._session or (job.pid, job.start) in self.targets():
                self._followed[ticket.id] = members_of(ticket.job, ticket.uid)

    def confirm(self, pids: Collection[int]) -> None:
        for members in self._followed.values() if pids else ():
            members.confirm(pids)

    def targets(self) -> set[tuple[int, int]]:
        found = (member for members in self._followed.values() for member in members.scan())
        return {(member.process.pid, member.process.start) for member in found if member.certain}

    def terminate(self, only: Collection[int] | None = None) -> None:
        """TERM, once to each. CONT follows, as a stopped process cannot act on it."""
        targets = {target for target in self.targets() - self._warned if only is None or target[0] in only}
        self._warned |= targets
        _send(targets, signal.SIGTERM, signal.SIGCONT)

    def kill(self) -> None:
        _send(self.targets(), signal.SIGKILL)
        if self._cgroup:
            cgroups.kill(self._cgroup)


def _send(targets: Iterable[tuple[int, int]], *signals: int) -> None:
    for pid, start in sorted(targets, key=lambda target: target[::-1]):  # Oldest first: a shell before its command.
        pinned = ProcessHandle(pid, start)
        for number in signals:
            pinned.send(number)
        pinned.close()
