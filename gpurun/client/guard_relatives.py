"""Finding the lease that a guarded process shares with the other processes of its program."""

import os
from collections.abc import Sequence

from gpurun.driver import mask_fitting
from gpurun.host import processes
from gpurun.model.ticket import Ticket
from gpurun.protocol.messages import LeaseRequest
from gpurun.state.machine import Machine

# Workers that are started afresh have one of these in their command line.
_WORKER_MODULES = ("multiprocessing.spawn", "multiprocessing.forkserver", "loky.backend")


def main_process(pid: int) -> int:
    """The process that `pid` is a worker of, or `pid` itself if it is not a worker."""
    while process := processes.process(pid):
        if process.parent <= 1 or not _is_worker(pid, process.parent):
            break
        pid = process.parent
    return pid


def _is_worker(pid: int, parent: int) -> bool:
    words = processes.command_line(pid)
    if words == processes.command_line(parent):  # A forked worker has its parent's command line.
        return True
    return any(module in word for module in _WORKER_MODULES for word in words)


def find_ticket(asked: LeaseRequest, mask: str | None, machine: Machine) -> Ticket | None:
    """The lease that the process is in, or else a ticket that the guard made for a process of the same program.

    The second kind may still be waiting. `mask` is the process's own, if it has one.
    """
    tickets = [ticket for ticket in machine.scan().live.values() if not ticket.opaque]
    leases = [ticket for ticket in tickets if ticket.gpus]
    if enclosing := machine.confinement.enclosing_lease(asked, leases):
        return enclosing
    ancestry = processes.ancestry(asked.pid)
    for ticket in tickets:
        if _belongs_to_relative(ticket, asked, ancestry) and not _wants_other_gpus(mask, ticket):
            return ticket
    return None


def _belongs_to_relative(ticket: Ticket, asked: LeaseRequest, ancestry: Sequence[int]) -> bool:
    """Whether the guard made `ticket` for another process of the same program."""
    job = ticket.job
    if not job.program or ticket.uid != os.geteuid() or ticket.hidden or job.pid == asked.pid:
        return False
    return job.program in ancestry or asked.program in processes.ancestry(job.pid)


def _wants_other_gpus(mask: str | None, ticket: Ticket) -> bool:
    """Whether `mask` picks none of the ticket's GPUs. A lease of its own then cannot deadlock behind that ticket."""
    if mask is None or not ticket.gpus:
        return False
    return not mask_fitting.overlaps(mask, ticket)
