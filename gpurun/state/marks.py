"""Cooperative mode's confinement: a job is known by its mark, its process group and an inherited lock."""

import os
from collections.abc import Iterable, Sequence

from gpurun import log, paths
from gpurun.errors import LedgerError
from gpurun.host import processes, system
from gpurun.host.processes import ProcessHandle
from gpurun.ledger import locks, tickets
from gpurun.ledger.locks import HeldMutex
from gpurun.model.gpu import Gpu, GpuProcess
from gpurun.model.request import Request
from gpurun.model.ticket import Entry, Job, Ticket
from gpurun.protocol.messages import LeaseRequest
from gpurun.state.confinement import ConfinedJob, Confinement, Joined, Members
from gpurun.state.machine import Machine
from gpurun.state.mark_scan import MarkedMembers, ProcessIndex, ProcessTable
from gpurun.state.snapshot import Snapshot


class MarkConfinement(Confinement):
    """Needs no privileges, and relies on jobs to keep to their masks."""

    exact = False

    def __init__(self) -> None:
        self._table = ProcessTable()
        self._index = ProcessIndex(self._table)
        # Jobs that this scan and the previous one found empty, by id and mark: a requeued job keeps its id.
        self._empty: set[tuple[int, int]] = set()
        self._empty_before: set[tuple[int, int]] = set()

    def accept(self, machine: Machine, asked: LeaseRequest) -> tuple[LeaseRequest, ProcessHandle]:
        return asked, ProcessHandle(asked.pid)

    def is_superseded(self) -> bool:
        return paths.is_enforced()

    def new_job(self, job: Job) -> Job:
        return job

    def restrict(self, ticket: Ticket, asked: LeaseRequest, parent: Ticket | None, snapshot: Snapshot) -> Request:
        return asked.request

    def check_gpu(self, gpu: Gpu) -> Gpu:
        return gpu

    def index_risk(self, ticket: Ticket) -> str | None:
        return None

    def place(self, ticket: Ticket, snapshot: Snapshot) -> Ticket:
        return ticket

    def confine(self, machine: Machine, ticket: Ticket, process: ProcessHandle | None) -> ConfinedJob:
        """The client sets the mark itself, just before the exec."""
        return _MarkedJob(machine, ticket, starting=process is not None)

    def join(self, machine: Machine, job_id: int, pid: int) -> Joined | None:
        entry = machine.entry(job_id)
        if entry is None or not entry.ticket.may_use_gpus:
            return None
        job = entry.ticket.job
        # Lock first, so that the job cannot end between the check and the join.
        lock = tickets.job_lock(machine.folder, job_id, entry.ticket.gpus)
        if not locks.is_held(lock, locks.JOB) and not processes.process(job.pid, job.start):
            os.close(lock)
            return None
        processes.set_mark(job.mark, pid)
        return Joined(lock)

    def members(self, ticket: Ticket, *, since_grant: bool = False) -> Members:
        return MarkedMembers(self._table, ticket.job, ticket.uid, since_grant=since_grant)

    def contains(self, ticket: Ticket, pid: int) -> bool:
        return processes.mark_of(pid) == ticket.job.mark

    def kill_all(self, ticket: Ticket) -> None:
        """There is no such step without a cgroup."""

    def set_frozen(self, ticket: Ticket, frozen: bool) -> bool:
        return False

    def reap(self, mutex: HeldMutex, machine: Machine, dead: Sequence[Ticket], live: Iterable[Ticket]) -> None:
        """Marks and locks disappear with their processes."""

    def begin_scan(self) -> None:
        self._index = ProcessIndex(self._table)
        self._empty_before, self._empty = self._empty, set()

    def is_populated(self, entry: Entry) -> bool:
        ticket = entry.ticket
        if ticket.hidden or not (ticket.gpus or ticket.suspension):
            return False
        if entry.job_locked:
            return True
        # Only the lock can bring an empty job back, so /proc need not be read again for it.
        key = (ticket.id, ticket.job.mark)
        if key not in self._empty_before and self._index.has_members(ticket.job, ticket.uid):
            return True
        self._empty.add(key)
        return False

    def job_of(self, process: GpuProcess, holders: Sequence[Ticket]) -> Ticket | None:
        """A mark is valid across PID namespaces, and a pid is not."""
        for ticket in holders:
            if process.mark == ticket.job.mark and not ticket.opaque:
                return ticket
        for ticket in reversed(holders):
            job = ticket.job
            if job.namespace != system.pid_namespace():
                continue
            if job.pid in (process.pid, process.group) or any(pid == process.pid for pid, _ in job.members):
                return ticket
        return None

    def enclosing_lease(self, asked: LeaseRequest, holders: Sequence[Ticket]) -> Ticket | None:
        """It is found by the client's mark or, where `su` has erased that, by the client's environment."""
        for ticket in holders:
            if ticket.job.mark == asked.outer_mark:
                return ticket
        for ticket in holders:
            if ticket.id == asked.outer_job and ticket.gpus == asked.outer_uuids:
                return ticket
        return None


class _MarkedJob(ConfinedJob):
    """A job in cooperative mode. It has only a lock to inherit, and nothing keeps it from any GPU."""

    def __init__(self, machine: Machine, ticket: Ticket, *, starting: bool) -> None:
        self.descriptor = tickets.job_lock(machine.folder, ticket.id, ticket.gpus) if starting and ticket.gpus else None
        self._outer_lock: int | None = None  # A nested job has a mark of its own, so this keeps the outer job alive.
        if ticket.parent:
            with log.on_failure(f"cannot keep job {ticket.parent} alive for job {ticket.id}", LedgerError):
                self._outer_lock = tickets.job_lock(machine.folder, ticket.parent, ())

    def is_populated(self) -> bool:
        return False

    def has_gpu_open(self) -> bool:
        return False

    def let_out(self, pid: int) -> None:
        """The process removes its own mark."""

    def release(self) -> bool:
        return True

    def close(self) -> None:
        if self._outer_lock is not None:
            os.close(self._outer_lock)
            self._outer_lock = None
