"""Who is on each GPU, and whether one more fits."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpurun.model.gpu import Gpu, GpuProcess
from gpurun.model.request import Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import LINGER, ORPHANED, PREEMPTED, Reservation, Ticket
from gpurun.scheduler.activity import has_unlisted_load, is_small, is_work, unlisted_memory

UNKNOWN = math.inf
_OVERDUE = 60.0  # A job still there this long after its KILL was due has a stopped keeper, or is stuck in the kernel.


class Occupant(NamedTuple):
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


class GpuState:
    """One GPU during one run of the scheduler, which adds its own grants and claims as it goes."""

    def __init__(self, gpu: Gpu, policy: Policy) -> None:
        self.gpu = gpu
        self.policy = policy
        self.capacity = gpu.capacity
        self.occupants: list[Occupant] = []
        self.unmanaged_processes: list[GpuProcess] = []  # Compute processes outside any lease.
        self.foreign = 0  # Bytes used outside any lease.
        self.unmanaged = False
        self.reservations: list[Reservation] = []
        self.claimant: Ticket | None = None
        self.claimed_for = UNKNOWN  # When the claimant can start.
        self.incoming: list[Occupant] = []  # Waiters for whom jobs are being evicted from here.

    @property
    def idle(self) -> bool:
        return not (self.occupants or self.unmanaged or self.gpu.fault)

    @property
    def room(self) -> int:
        return self.capacity - self.foreign - sum(occupant.size for occupant in self.occupants)

    @property
    def load(self) -> float:
        """Each job counts 1 whether or not it has touched the GPU; utilization and memory add up to 1 each."""
        memory = (self.gpu.memory_used or 0) / self.gpu.capacity if self.gpu.memory_tells and self.gpu.capacity else 0
        jobs = len(self.occupants) + max(len(self.unmanaged_processes), self.unmanaged)
        return jobs + (self.gpu.utilization or 0) / 100 + memory

    def size_of(self, request: Request) -> int:
        if request.exclusive:
            return self.capacity
        booking = request.booking(self.gpu.capacity)
        return min(self.policy.min_free_memory, self.capacity) if booking is None else booking

    def admits(self, request: Request, occupants: Sequence[Occupant] | None = None) -> bool:
        """Whether `request` fits beside `occupants`, by default the present ones."""
        if occupants is None:
            occupants = self.occupants
        if self.gpu.fault:
            return False
        if not occupants and not self.unmanaged:
            return self.size_of(request) <= self.capacity
        if request.exclusive or self.gpu.one_context or any(occupant.exclusive for occupant in occupants):
            return False
        if len(occupants) + len(self.unmanaged_processes) >= self.policy.max_shared:
            return False
        return self.foreign + sum(occupant.size for occupant in occupants) + self.size_of(request) <= self.capacity

    def ready(self, request: Request, occupants: Iterable[Occupant], now: float) -> tuple[float, list[Occupant]] | None:
        """When `request` will fit, and who must end first. None if their ending is not enough."""
        staying = sorted(occupants, key=lambda occupant: (occupant.end, occupant.started, occupant.id))
        gone: list[Occupant] = []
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

    def newcomer(self, ticket: Ticket, start: float) -> Occupant:
        request = ticket.request
        end = start + span(request, self.policy)
        return Occupant(ticket.id, self.size_of(request), request.exclusive, end, started=start)


def span(request: Request, policy: Policy) -> float:
    """How long a job can hold its GPUs. Grace counts, because one that ignores TERM stays until the KILL."""
    return UNKNOWN if request.time is None else request.time + policy.grace


def top_level(tickets: Iterable[Ticket]) -> dict[int, int]:
    """For each ticket, the outermost one that it is nested in. One whose parent is gone stands for itself."""
    roots: dict[int, int] = {}
    for ticket in sorted(tickets, key=lambda ticket: ticket.id):
        roots[ticket.id] = ticket.id if ticket.parent is None else roots.get(ticket.parent, ticket.id)
    return roots


def gpu_states_of_machine(
    gpus: Iterable[Gpu], tickets: Sequence[Ticket], policy: Policy, now: float, reservations: Sequence[Reservation] = ()
) -> dict[str, GpuState]:
    """The machine's GPUs, by UUID, with the top-level leases and everything else that is on them."""
    roots = top_level(tickets)
    leases = {ticket.id: ticket for ticket in tickets if ticket.gpus and roots[ticket.id] == ticket.id}
    gpu_states = {}
    for gpu in sorted(gpus, key=lambda gpu: (gpu.index, gpu.instance or 0)):
        if not gpu.partitioned:
            gpu_state = gpu_states[gpu.uuid] = GpuState(gpu, policy)
            _fill(gpu_state, leases, roots, now)
            coming = (held for held in reservations if gpu.uuid in held.gpus and held.end > now)
            gpu_state.reservations = sorted(coming, key=lambda held: (held.start, held.id))
    return gpu_states


def gpu_states_within_job(
    parent: Ticket, outer: Mapping[str, GpuState], children: Iterable[Ticket], policy: Policy, now: float
) -> dict[str, GpuState]:
    """The parent's GPUs as its nested calls see them: empty but for each other, or they would wait for the parent."""
    gpu_states = {uuid: GpuState(gpu_state.gpu, policy) for uuid, gpu_state in outer.items() if uuid in parent.gpus}
    for uuid, gpu_state in gpu_states.items():
        gpu_state.capacity = parent.request.booking(gpu_state.gpu.capacity) or gpu_state.capacity
        # A drain or a health fault lets running jobs finish, and their nested calls are part of them.
        if gpu_state.gpu.drained or gpu_state.gpu.fault == gpu_state.gpu.unfit:
            gpu_state.gpu = gpu_state.gpu._replace(fault=None)
        for child in children:
            if uuid in child.gpus:
                used = sum(process.memory or 0 for process in gpu_state.gpu.processes if process.job == child.id)
                gpu_state.occupants.append(_occupant(child, gpu_state, used, now))
    return gpu_states


def _fill(gpu_state: GpuState, leases: Mapping[int, Ticket], roots: Mapping[int, int], now: float) -> None:
    gpu, policy = gpu_state.gpu, gpu_state.policy
    holders = [ticket for ticket in leases.values() if gpu.uuid in ticket.gpus]
    used = {ticket.id: 0 for ticket in holders}
    desktop = 0
    for process in gpu.processes:
        owner = roots.get(process.job or 0, 0)
        # Merely listing EGL's devices leaves a few megabytes on each, which should not take a GPU from others.
        if owner in leases and (process.compute or owner in used or not is_small(process, gpu, policy)):
            used[owner] = used.get(owner, 0) + (process.memory or 0)
        elif is_work(process, gpu, policy):
            gpu_state.unmanaged_processes.append(process)
        else:
            desktop += process.memory or 0
    gpu_state.occupants = [_occupant(leases[owner], gpu_state, size, now) for owner, size in sorted(used.items())]

    unexplained = unlisted_memory(gpu, policy)
    if hidden := [ticket for ticket in holders if ticket.hidden]:
        # What we cannot attribute is most likely theirs, and their bookings already count.
        unexplained += sum(process.memory or 0 for process in gpu_state.unmanaged_processes if process.uid is None)
        unexplained = max(0, unexplained - sum(gpu_state.size_of(ticket.request) for ticket in hidden))
        gpu_state.unmanaged_processes = [
            process for process in gpu_state.unmanaged_processes if process.uid is not None
        ]
    gpu_state.foreign = unexplained + sum(process.memory or 0 for process in gpu_state.unmanaged_processes)
    if desktop >= policy.idle_memory:  # A small one is overlooked, or three thirds would never fit.
        gpu_state.foreign += desktop
    if gpu_state.occupants:  # Only what is visibly somebody else's: the rest may well go when the occupants do.
        gpu_state.unmanaged = any(process.uid is not None for process in gpu_state.unmanaged_processes)
    else:
        gpu_state.unmanaged = bool(gpu_state.unmanaged_processes or unexplained) or has_unlisted_load(gpu)


def _occupant(ticket: Ticket, gpu_state: GpuState, used: int, now: float) -> Occupant:
    at_home = gpu_state.gpu.uuid in ticket.gpus  # Otherwise it has strayed here, and counts at its real size.
    occupant = Occupant(
        ticket.id,
        max(used, gpu_state.size_of(ticket.request)) if at_home else used,
        at_home and ticket.request.exclusive,
        started=ticket.started or 0.0,
        width=len(ticket.gpus),
    )
    if ticket.state == ORPHANED:  # Nobody is left to enforce its limit or to evict it.
        return occupant
    if ticket.ends is not None and ticket.ends < now - _OVERDUE:
        return occupant
    return occupant._replace(
        end=UNKNOWN if ticket.ends is None else ticket.ends,
        yields=ticket.yields or (PREEMPTED if ticket.request.preemptible else None),
        leaving=ticket.ending is not None,
    )
