"""Finding who has more of the memory of a job's GPUs than they were granted."""

from gpurun.model.gpu import Gpu
from gpurun.model.ticket import Ticket
from gpurun.scheduler.activity import is_work
from gpurun.scheduler.job_use import family, use_of
from gpurun.state import explain
from gpurun.state.snapshot import Snapshot
from gpurun.units import format_size


def worst(ticket: Ticket, snapshot: Snapshot) -> str:
    """A sentence about the neighbour that has taken most, or an empty string if none has."""
    gpus = [gpu for gpu in snapshot.gpus if gpu.uuid in ticket.gpus and gpu.capacity]
    found = [each for gpu in gpus for each in (*_jobs(ticket, gpu, snapshot), *_unmanaged(ticket, gpu, snapshot))]
    return max(found)[1] if found else ""


def _jobs(ticket: Ticket, gpu: Gpu, snapshot: Snapshot) -> list[tuple[int, str]]:
    """For each job that is over its booking on `gpu`, or has no lease on it: the excess in bytes, and a sentence."""
    found, tickets = [], snapshot.tickets.values()
    job_ids = {process.job for process in gpu.processes}
    for other in tickets:
        members = {member.id for member in family(other, tickets)} if other.gpus else set()
        if other.parent != ticket.parent or other.id == ticket.id or not members & job_ids:
            continue
        if gpu.uuid not in other.gpus:
            size = sum(process.memory or 0 for process in gpu.processes if process.job in members)
            found.append((size, f"{explain.job(other)} used {format_size(size)} of GPU {gpu.label} without a lease"))
        elif (use := use_of(other, [gpu], tickets)).outgrown:
            size, booked = use.memory or 0, use.booked or 0
            sizes = f"{format_size(size)} of GPU {gpu.label}, but had booked {format_size(booked)}"
            found.append((size - booked, f"{explain.job(other)} used {sizes}"))
    return found


def _unmanaged(ticket: Ticket, gpu: Gpu, snapshot: Snapshot) -> list[tuple[int, str]]:
    """The same for other users' processes outside any job. One of the job's own user may be a part of the job."""
    return [
        (process.memory or 0, f"GPU {gpu.label} also had {explain.unmanaged_process(process)}")
        for process in gpu.processes
        if process.job is None and process.uid not in (None, ticket.uid) and is_work(process, gpu, snapshot.policy)
    ]
