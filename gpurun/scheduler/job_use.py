"""What a running job really uses, compared with what it was granted."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpurun.model.gpu import Gpu, GpuProcess
from gpurun.model.ticket import Ticket


class Use(NamedTuple):
    """What a job and the jobs nested in it are using, according to one reading of the driver."""

    pids: set[int]  # Its processes on its own GPUs.
    memory: int | None  # Bytes, on the GPU where it uses most.
    booked: int | None  # Bytes, on the GPU where it has booked most.
    outgrown: bool  # It uses more than it booked on some GPU.
    strayed: list[Gpu]  # GPUs outside the lease on which it computes or renders.
    sizes: list[tuple[int, int]]  # For each readable GPU of the lease: the larger of booking and use, and its capacity.


def family(ticket: Ticket, tickets: Iterable[Ticket]) -> list[Ticket]:
    """`ticket` and every ticket that is nested in it, at any depth."""
    members = {ticket.id: ticket}
    for other in sorted(tickets, key=lambda other: other.id):  # A parent has a lower id than its children.
        if other.parent in members:
            members[other.id] = other
    return list(members.values())


def use_of(ticket: Ticket, gpus: Sequence[Gpu], tickets: Iterable[Ticket]) -> Use:
    """What the job `ticket` uses on `gpus`. Its nested jobs are looked up in `tickets`."""
    job_ids = {member.id for member in family(ticket, tickets)}
    pids: set[int] = set()
    used, bookings, strayed, sizes = [], [], [], []
    outgrown = False
    for gpu in gpus:
        processes = [process for process in gpu.processes if process.job in job_ids]
        if gpu.uuid not in ticket.gpus:
            if processes:
                strayed.append(gpu)
            continue
        pids.update(process.pid for process in processes)
        if not gpu.capacity:  # The GPU is unreadable, so nothing is known about its memory.
            continue
        size = _memory_used(ticket, gpu, processes)
        booking = ticket.request.booking(gpu.capacity)
        sizes.append((max(size or 0, booking or 0), gpu.capacity))
        if size is not None:
            used.append(size)
        if booking is not None:
            bookings.append(booking)
            if size is not None and size > booking:
                outgrown = True
    return Use(pids, max(used, default=None), max(bookings, default=None), outgrown, strayed, sizes)


def _memory_used(ticket: Ticket, gpu: Gpu, processes: Sequence[GpuProcess]) -> int | None:
    """The bytes that the job uses on one of its GPUs, or None if that is unknown."""
    if not ticket.hidden and all(process.memory is not None for process in processes):
        return sum(process.memory or 0 for process in processes)
    if ticket.request.exclusive and gpu.memory_tells:  # No other job is on the GPU.
        return gpu.memory_used
    return None
