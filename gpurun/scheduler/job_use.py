"""What a running job really uses, compared with what it was granted."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gpurun.model.gpu import Gpu, GpuProcess
from gpurun.model.settings import Policy
from gpurun.model.ticket import Ticket
from gpurun.scheduler.activity import has_unlisted_load, is_work, unlisted_memory


class Use(NamedTuple):
    """What a job and the jobs nested in it are using, according to one reading of the driver."""

    pids: set[int]  # Its processes on its own GPUs.
    memory: int | None  # Bytes, on the GPU where it uses most.
    booked: int | None  # Bytes, on the GPU where it has booked most.
    outgrown: bool  # It uses more than it booked on some GPU.
    strayed: list[Gpu]  # GPUs outside the lease on which it computes or renders.
    sizes: list[tuple[int, int]]  # For each readable GPU of the lease: the larger of booking and use, and its capacity.


class Load(NamedTuple):
    """What one reading shows of a job on one of its GPUs."""

    present: bool  # It has a process there, or the GPU has use that belongs to no known job, and so may be its own.
    utilization: int | None  # The job's own, in percent. None if the driver cannot tell.
    memory: int | None = None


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


def loads_of(ticket: Ticket, gpus: Sequence[Gpu], tickets: Collection[Ticket], policy: Policy) -> list[Load]:
    """The job's load on each of its GPUs, in the order of its lease."""
    job_ids = {member.id for member in family(ticket, tickets)}
    readable = {gpu.uuid: gpu for gpu in gpus if gpu.capacity}
    others = [other for other in tickets if other.parent == ticket.parent and other.id != ticket.id]
    shared = {uuid for other in others for uuid in other.gpus}
    return [
        _load(ticket, readable[uuid], job_ids, policy, is_shared=uuid in shared)
        if uuid in readable
        else Load(present=False, utilization=None)
        for uuid in ticket.gpus
    ]


def _load(ticket: Ticket, gpu: Gpu, job_ids: set[int], policy: Policy, *, is_shared: bool) -> Load:
    own = [process for process in gpu.processes if process.job in job_ids]
    others = [process for process in gpu.processes if process.job not in job_ids and is_work(process, gpu, policy)]
    has_unlisted_use = bool(unlisted_memory(gpu, policy) or has_unlisted_load(gpu))
    unattributed = [process for process in others if process.job is None]
    if not (own or unattributed or has_unlisted_use):
        return Load(present=False, utilization=None if gpu.utilization and not gpu.lists_processes else 0)
    is_alone = _is_alone(own, others, is_shared=is_shared, has_unlisted_use=has_unlisted_use)
    utilization = gpu.utilization if gpu.utilization == 0 or is_alone else _own_utilization(own, unattributed)
    return Load(True, utilization, _memory_used(ticket, gpu, own))


def _is_alone(
    own: Sequence[GpuProcess], others: Sequence[GpuProcess], *, is_shared: bool, has_unlisted_use: bool
) -> bool:
    """Use that belongs to no known job is taken for this job's only if nothing suggests another owner."""
    if others:
        return not (own or is_shared or any(process.job for process in others))
    return not (is_shared and has_unlisted_use)


def _own_utilization(own: Sequence[GpuProcess], unattributed: Sequence[GpuProcess]) -> int | None:
    """A job's part of a GPU's load. It is idle only if no process that may be its own has done any work."""
    if total := sum(process.utilization or 0 for process in own):
        return min(total, 100)
    candidates = [*own, *unattributed]
    return 0 if candidates and all(process.utilization == 0 for process in candidates) else None


def _memory_used(ticket: Ticket, gpu: Gpu, processes: Sequence[GpuProcess]) -> int | None:
    """The bytes that the job uses on one of its GPUs, or None if that is unknown."""
    if not ticket.hidden and all(process.memory is not None for process in processes):
        return sum(process.memory or 0 for process in processes)
    if ticket.request.exclusive and gpu.memory_tells:  # No other job is on the GPU.
        return gpu.memory_used
    return None
