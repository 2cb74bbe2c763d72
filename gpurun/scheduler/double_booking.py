"""Finding leases that the scheduler would never have granted together.

A job is compared only with its siblings, as in the scheduler. An exclusive job that is nested in a shared one has only
its parent's part of the GPU to itself, and does not conflict with the jobs beside that parent.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpurun.model.gpu import Gpu
from gpurun.model.ticket import Ticket


class DoubleBooking(NamedTuple):
    """Jobs that hold one GPU, and do not fit on it together."""

    uuid: str
    jobs: tuple[int, ...]  # In the order in which they started.
    parent: int | None  # The job that they are all nested in.
    exclusive: tuple[int, ...]  # If there are none, the jobs have booked too much memory.
    booked: int  # Bytes.
    capacity: int  # Bytes: the GPU's, or what the parent booked. It is 0 if the GPU cannot be read.
    excess: tuple[int, ...]  # The jobs that do not fit beside those that started before them.


class _Lease(NamedTuple):
    """What a job is known to hold on one GPU."""

    job_id: int
    exclusive: bool
    booked: int


def find(gpus: Iterable[Gpu], tickets: Iterable[Ticket]) -> list[DoubleBooking]:
    """The double bookings among these live tickets, including those of GPUs that are not among `gpus`."""
    capacities = {gpu.uuid: gpu.capacity for gpu in gpus}
    holders: dict[str, dict[int, Ticket]] = {uuid: {} for uuid in capacities}
    for ticket in sorted(tickets, key=lambda ticket: (ticket.started or 0, ticket.id)):
        for uuid in ticket.gpus:
            holders.setdefault(uuid, {})[ticket.id] = ticket
    return [found for uuid in holders for found in _on_gpu(uuid, capacities.get(uuid, 0), holders[uuid])]


def _on_gpu(uuid: str, gpu_capacity: int, holders: dict[int, Ticket]) -> Iterator[DoubleBooking]:
    for parent_id, leases in _by_parent(holders, gpu_capacity).items():
        capacity = gpu_capacity
        if gpu_capacity and parent_id in holders:
            capacity = holders[parent_id].request.booking(gpu_capacity) or gpu_capacity
        exclusive = tuple(lease.job_id for lease in leases if lease.exclusive)
        if not exclusive:
            leases = [lease for lease in leases if lease.booked]
        if not _fit(leases, capacity):
            jobs = tuple(lease.job_id for lease in leases)
            booked = sum(lease.booked for lease in leases)
            yield DoubleBooking(uuid, jobs, parent_id, exclusive, booked, capacity, _excess(leases, capacity))


def _by_parent(holders: dict[int, Ticket], gpu_capacity: int) -> dict[int | None, list[_Lease]]:
    """The leases on one GPU, by the id of the job that they are nested in. The outermost ones are under None."""
    siblings: defaultdict[int | None, list[_Lease]] = defaultdict(list)
    oldest = min(holders, default=0)
    for ticket in holders.values():
        if ticket.opaque:
            # Its request and its parent are unknown. It may be nested in any job that has a lower id.
            if ticket.id == oldest:
                siblings[None].append(_Lease(ticket.id, False, 0))
            continue
        lease = _Lease(ticket.id, ticket.request.exclusive, ticket.request.booking(gpu_capacity) or 0)
        siblings[ticket.parent].append(lease)
        if ticket.parent is not None and ticket.parent < oldest:
            # Its parent has ended, and no job is old enough to be around that. The parent may have been shared.
            siblings[None].append(lease._replace(exclusive=False))
    return siblings


def _fit(leases: Sequence[_Lease], capacity: int) -> bool:
    if len(leases) > 1 and any(lease.exclusive for lease in leases):
        return False
    return not capacity or sum(lease.booked for lease in leases) <= capacity


def _excess(leases: Sequence[_Lease], capacity: int) -> tuple[int, ...]:
    staying: list[_Lease] = []
    excess = []
    for lease in leases:
        if _fit([*staying, lease], capacity):
            staying.append(lease)
        else:
            excess.append(lease.job_id)
    return tuple(excess)
