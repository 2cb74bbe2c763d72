"""What a running job really uses, against what it was granted."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpurun.model.gpu import Gpu
from gpurun.model.ticket import Ticket


class Use(NamedTuple):
    pids: set[int]  # Its processes on its own GPUs.
    memory: int | None  # On the GPU where it uses most.
    booked: int | None
    outgrown: bool
    strayed: list[Gpu]  # GPUs outside the lease that it computes or renders on.


def family(ticket: Ticket, tickets: Iterable[Ticket]) -> list[Ticket]:
    """`ticket` and all that is nested in it."""
    found = {ticket.id: ticket}
    for other in sorted(tickets, key=lambda other: other.id):
        if other.parent in found:
            found[other.id] = other
    return list(found.values())


def use_of(ticket: Ticket, gpus: Sequence[Gpu], tickets: Iterable[Ticket]) -> Use:
    ids = {member.id for member in family(ticket, tickets)}
    pids: set[int] = set()
    sizes, bookings, strayed = [], [], []
    outgrown = False
    for gpu in gpus:
        own = [process for process in gpu.processes if process.job in ids]
        if gpu.uuid not in ticket.gpus:
            if own:
                strayed.append(gpu)
            continue
        pids.update(process.pid for process in own)
        size: int | None = sum(process.memory or 0 for process in own)
        if ticket.hidden or any(process.memory is None for process in own):
            size = gpu.memory_used if ticket.request.exclusive and gpu.memory_tells else None
        booking = ticket.request.booking(gpu.capacity) if gpu.capacity else None
        sizes += [] if size is None or not gpu.capacity else [size]
        bookings += [] if booking is None else [booking]
        outgrown |= booking is not None and size is not None and size > booking
    return Use(pids, max(sizes, default=None), max(bookings, default=None), outgrown, strayed)
