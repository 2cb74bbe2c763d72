"""Who is on each GPU, and whether one more fits."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpurun.model.gpu import Gpu, GpuProcess
from gpurun.model.request import Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import LINGER, ORPHANED, PREEMPTED, Reservation, Ticket
from gpurun.policy.work import has_unlisted_load, is_small, is_work, unlisted_memory

UNKNOWN = math.inf
_OVERDUE = 60.0  # A job still there this long after its KILL was due has a stopped keeper, or is stuck in the kernel.


class Tenant(NamedTuple):
    id: int
    size: int  # The larger of what it booked and what it uses.
    exclusive: bool = False
    end: float = UNKNOWN
    yields: str | None = None  # The cause under which it can be evicted.
    leaving: bool = False
    started: float = 0.0
    width: int = 1

    def gives_way_to(self, request: Request) -> bool:
        return self.leaving or self.yields == LINGER or (self.yields is not None and not request.preemptible)


class Seat:
    """One GPU during one run of the scheduler, which adds its own grants and claims as it goes."""

    def __init__(self, gpu: Gpu, policy: Policy) -> None:
        self.gpu = gpu
        self.policy = policy
        self.capacity = gpu.capacity
        self.tenants: list[Tenant] = []
        self.strangers: list[GpuProcess] = []  # Compute processes outside any lease.
        self.foreign = 0  # Bytes used outside any lease.
        self.unmanaged = False
        self.reservations: list[Reservation] = []
        self.claimant: Ticket | None = None
        self.claimed_for = UNKNOWN  # When the claimant can start.
        self.incoming: list[Tenant] = []  # Waiters for whom jobs are being evicted from here.

    @property
    def idle(self) -> bool:
        return not (self.tenants or self.unmanaged or self.gpu.fault)

    @property
    def room(self) -> int:
        return self.capacity - self.foreign - sum(tenant.size for tenant in self.tenants)

    @property
    def load(self) -> float:
        """Each job counts 1 whether or not it has touched the GPU; utilization and memory add up to 1 each."""
        memory = (self.gpu.memory_used or 0) / self.gpu.capacity if self.gpu.memory_tells and self.gpu.capacity else 0
        jobs = len(self.tenants) + max(len(self.strangers), self.unmanaged)
        return jobs + (self.gpu.utilization or 0) / 100 + memory

    def size_of(self, request: Request) -> int:
        if request.exclusive:
            return self.capacity
        booking = request.booking(self.gpu.capacity)
        return min(self.policy.min_free_memory, self.capacity) if booking is None else booking

    def admits(self, request: Request, tenants: Sequence[Tenant] | None = None) -> bool:
        """Whether `request` fits beside `tenants`, by default the present ones."""
        if tenants is None:
            tenants = self.tenants
        if self.gpu.fault:
            return False
        if not tenants and not self.unmanaged:
            return self.size_of(request) <= self.capacity
        if request.exclusive or self.gpu.one_context or any(tenant.exclusive for tenant in tenants):
            return False
        if len(tenants) + len(self.strangers) >= self.policy.max_shared:
            return False
        return self.foreign + sum(tenant.size for tenant in tenants) + self.size_of(request) <= self.capacity

    def ready(self, request: Request, tenants: Iterable[Tenant], now: float) -> tuple[float, list[Tenant]] | None:
        """When `request` will fit, and who must end first. None if their ending is not enough."""
        staying = sorted(tenants, key=lambda tenant: (tenant.end, tenant.started, tenant.id))
        gone: list[Tenant] = []
        while not self.admits(request, staying):
            if not staying:
                return None
            gone.append(staying.pop(0))
        return max(now, gone[-1].end) if gone else now, gone

    def closed_by(self, ticket: Ticket, start: float) -> Reservation | None:
        """The first reservation of others that `ticket` would run into if it began at `start`."""
        if ticket.request.preemptible:
            return None
        end = start + span(ticket.request, self.policy)
        others = (held for held in self.reservations if held.id not in ticket.reservations)
        return next((held for held in others if held.start < end and start < held.end), None)

    def reserved_for(self, ticket: Ticket, now: float) -> bool:
        return any(held.id in ticket.reservations and held.start <= now for held in self.reservations)

    def newcomer(self, ticket: Ticket, start: float) -> Tenant:
        request = ticket.request
        end = start + span(request, self.policy)
        return Tenant(ticket.id, self.size_of(request), request.exclusive, end, started=start)


def span(request: Request, policy: Policy) -> float:
    """How long a job can hold its GPUs. Grace counts, because one that ignores TERM stays until the KILL."""
    return UNKNOWN if request.time is None else request.time + policy.grace


def top_level(tickets: Iterable[Ticket]) -> dict[int, int]:
    """For each ticket, the outermost one that it is nested in. One whose parent is gone stands for itself."""
    roots: dict[int, int] = {}
    for ticket in sorted(tickets, key=lambda ticket: ticket.id):
        roots[ticket.id] = ticket.id if ticket.parent is None else roots.get(ticket.parent, ticket.id)
    return roots


def seat_all(
    gpus: Iterable[Gpu], tickets: Sequence[Ticket], policy: Policy, now: float, reservations: Sequence[Reservation] = ()
) -> dict[str, Seat]:
    """The machine's GPUs, by UUID, with the top-level leases and everything else that is on them."""
    roots = top_level(tickets)
    leases = {ticket.id: ticket for ticket in tickets if ticket.gpus and roots[ticket.id] == ticket.id}
    seats = {}
    for gpu in sorted(gpus, key=lambda gpu: (gpu.index, gpu.instance or 0)):
        if not gpu.partitioned:
            seat = seats[gpu.uuid] = Seat(gpu, policy)
            _fill(seat, leases, roots, now)
            coming = (held for held in reservations if gpu.uuid in held.gpus and held.end > now)
            seat.reservations = sorted(coming, key=lambda held: (held.start, held.id))
    return seats


def seat_within(
    parent: Ticket, outer: Mapping[str, Seat], children: Iterable[Ticket], policy: Policy, now: float
) -> dict[str, Seat]:
    """The parent's GPUs as its nested calls see them: empty but for each other, or they would wait for the parent."""
    seats = {uuid: Seat(seat.gpu, policy) for uuid, seat in outer.items() if uuid in parent.gpus}
    for uuid, seat in seats.items():
        seat.capacity = parent.request.booking(seat.gpu.capacity) or seat.capacity
        # A drain or a health fault lets running jobs finish, and their nested calls are part of them.
        if seat.gpu.drained or seat.gpu.fault == seat.gpu.unfit:
            seat.gpu = seat.gpu._replace(fault=None)
        for child in children:
            if uuid in child.gpus:
                used = sum(process.memory or 0 for process in seat.gpu.processes if process.job == child.id)
                seat.tenants.append(_tenant(child, seat, used, now))
    return seats


def _fill(seat: Seat, leases: Mapping[int, Ticket], roots: Mapping[int, int], now: float) -> None:
    gpu, policy = seat.gpu, seat.policy
    holders = [ticket for ticket in leases.values() if gpu.uuid in ticket.gpus]
    used = {ticket.id: 0 for ticket in holders}
    desktop = 0
    for process in gpu.processes:
        owner = roots.get(process.job or 0, 0)
        # Merely listing EGL's devices leaves a few megabytes on each, which should not take a GPU from others.
        if owner in leases and (process.compute or owner in used or not is_small(process, gpu, policy)):
            used[owner] = used.get(owner, 0) + (process.memory or 0)
        elif is_work(process, gpu, policy):
            seat.strangers.append(process)
        else:
            desktop += process.memory or 0
    seat.tenants = [_tenant(leases[owner], seat, size, now) for owner, size in sorted(used.items())]

    unexplained = unlisted_memory(gpu, policy)
    if hidden := [ticket for ticket in holders if ticket.hidden]:
        # What we cannot attribute is most likely theirs, and their bookings already count.
        unexplained += sum(process.memory or 0 for process in seat.strangers if process.uid is None)
        unexplained = max(0, unexplained - sum(seat.size_of(ticket.request) for ticket in hidden))
        seat.strangers = [process for process in seat.strangers if process.uid is not None]
    seat.foreign = unexplained + sum(process.memory or 0 for process in seat.strangers)
    if desktop >= policy.idle_memory:  # A small one is overlooked, or three thirds would never fit.
        seat.foreign += desktop
    if seat.tenants:  # Only what is visibly somebody else's: the rest may well go when the tenants do.
        seat.unmanaged = any(process.uid is not None for process in seat.strangers)
    else:
        seat.unmanaged = bool(seat.strangers or unexplained) or has_unlisted_load(gpu)


def _tenant(ticket: Ticket, seat: Seat, used: int, now: float) -> Tenant:
    at_home = seat.gpu.uuid in ticket.gpus  # Otherwise it has strayed here, and counts at its real size.
    tenant = Tenant(
        ticket.id,
        max(used, seat.size_of(ticket.request)) if at_home else used,
        at_home and ticket.request.exclusive,
        started=ticket.started or 0.0,
        width=len(ticket.gpus),
    )
    if ticket.state == ORPHANED:  # Nobody is left to enforce its limit or to evict it.
        return tenant
    if ticket.ends is not None and ticket.ends < now - _OVERDUE:
        return tenant
    return tenant._replace(
        end=UNKNOWN if ticket.ends is None else ticket.ends,
        yields=ticket.yields or (PREEMPTED if ticket.request.preemptible else None),
        leaving=ticket.ending is not None,
    )
