"""How much CPU and RAM each running job uses."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil

from gpurun.host import system
from gpurun.model.ticket import Ticket
from gpurun.state.confinement import Members
from gpurun.state.machine import Machine
from gpurun.state.snapshot import Snapshot

_SCAN_INTERVAL = 10.0  # Finding a job's processes costs more than measuring them.


class HostUse(NamedTuple):
    """The sum over some processes. None means that they cannot be seen, or for `cpu` that this is the first reading."""

    cpu: float | None = None  # In percent of one core.
    memory: int | None = None  # Resident bytes. Pages that the processes share count once for each.


class _Job(NamedTuple):
    """A job's processes, as they were found at `scanned`."""

    members: Members
    pids: list[int]
    scanned: float


class HostUseMeter:
    """Measures CPU use between one call of `update` and the next."""

    def __init__(self, machine: Machine) -> None:
        self.by_job: dict[int, HostUse] = {}
        self.by_pid: dict[int, HostUse] = {}
        self._machine = machine
        self._jobs: dict[tuple[int, int], _Job] = {}  # By id and mark, since a job that runs again has a new mark.
        self._processes: dict[int, psutil.Process] = {}

    def update(self, snapshot: Snapshot) -> None:
        running = [each for each in snapshot.tickets.values() if each.started and not each.hidden and not each.opaque]
        self._jobs = {(ticket.id, ticket.job.mark): self._scan_if_due(ticket) for ticket in running}
        pids_by_job = {job_id: set(job.pids) for (job_id, _), job in self._jobs.items()}
        on_gpus = [process for gpu in snapshot.gpus for process in gpu.processes if process.uid is not None]
        for process in on_gpus:
            pids_by_job.get(process.job or 0, set()).add(process.pid)
        self._measure({process.pid for process in on_gpus}.union(*pids_by_job.values()))
        self.by_job = {job_id: self._sum(pids) for job_id, pids in pids_by_job.items()}

    def _scan_if_due(self, ticket: Ticket) -> _Job:
        """A young job is scanned more often, because it is still starting its workers."""
        now, job = system.now(), self._jobs.get((ticket.id, ticket.job.mark))
        if job and now - job.scanned < min(_SCAN_INTERVAL, (now - (ticket.started or 0)) / 3):
            return job
        members = job.members if job else self._machine.confinement.members(ticket)
        return _Job(members, [member.process.pid for member in members.scan()], now)

    def _measure(self, pids: Iterable[int]) -> None:
        known, self._processes, self.by_pid = self._processes, {}, {}
        for pid in pids:
            with suppress(psutil.Error):  # It has ended, or is hidden.
                process = known.get(pid) or psutil.Process(pid)
                cpu = process.cpu_percent()
                self.by_pid[pid] = HostUse(cpu if pid in known else None, process.memory_info().rss)
                self._processes[pid] = process

    def _sum(self, pids: Iterable[int]) -> HostUse:
        uses = [self.by_pid[pid] for pid in pids if pid in self.by_pid]
        loads = [use.cpu for use in uses if use.cpu is not None]
        return HostUse(sum(loads) if loads else None, sum(use.memory or 0 for use in uses) if uses else None)
