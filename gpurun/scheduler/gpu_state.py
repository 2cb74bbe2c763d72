"""What is on each GPU, and whether one more job fits."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpurun.model.gpu import Gpu, GpuProcess
from gpurun.model.request import Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import LINGER, ORPHANED, PREEMPTED, RESTORING, RUNNING, SAVING, Reservation, Ticket
from gpurun.scheduler.activity import has_unlisted_load, is_small, is_work, unlisted_memory

UNKNOWN = math.inf  # A time or a duration that has no known bound.
# A job that is still there this many seconds after its KILL was due has a stopped keeper, or is stuck in the kernel.
_OVERDUE = 60.0


_SUSPEND_DELAY = 300.0  # Copying the memory of a large GPU takes longer than `grace`.
DEFAULT_TURN = 3600.0  # Without a `time_slice`.


class Suspendable(NamedTuple):
    """What decides for whom a job is suspended."""

    uid: int
    share: float
    priority: int
    is_protected: bool
    has_room: bool  # See `GpuState.has_room_to_suspend`.


class Occupant(NamedTuple):
    """A job, as it counts on one GPU."""

    id: int
    size: int  # Bytes: the larger of what it booked and what it uses.
    exclusive: bool = False
    end: float = UNKNOWN  # When it will be gone at the latest.
    yields: str | None = None  # The cause under which it can be evicted, if it can be.
    leaving: bool = False  # It is being ended already.
    started: float = 0.0
    width: int = 1  # How many GPUs the job holds.
    origin: int = 0  # Its `Ticket.origin`.
    delay: float = 0.0  # How much longer than `grace` it may take to leave once it is evicted.
    suspendable: Suspendable | None = None
    cannot_suspend: bool = False  # It has offered to be suspended, but cannot be.

    def gives_way_to(self, request: Request) -> bool:
        """Whether this job is leaving anyway, or can be evicted or suspended for `request`."""
        if self.leaving or self.yields == LINGER:
            return True
        if self.yields is not None:
            return not request.preemptible
        terms = self.suspendable
        return terms is not None and terms.has_room and not terms.is_protected and suspends(request, terms.priority)


def suspends(request: Request, priority: int) -> bool:
    """Whether a suspendable job of this priority is suspended for `request`. Such jobs do not displace their equals."""
    outranks = request.priority > priority or (request.priority == priority and not request.suspendable)
    return outranks and not request.preemptible


class GpuState:
    """One GPU during one scheduling pass, which adds its own grants and claims as it goes."""

    def __init__(self, gpu: Gpu, policy: Policy) -> None:
        self.gpu = gpu
        self.policy = policy
        self.capacity = gpu.capacity  # For nested jobs, this is lowered to what their parent booked.
        self.occupants: list[Occupant] = []
        self.unmanaged_processes: list[GpuProcess] = []  # Compute processes outside any lease.
        self.unmanaged_memory = 0  # Bytes used outside any lease.
        self.unmanaged = False  # There is work on the GPU outside any lease.
        self.reservations: list[Reservation] = []  # Current and future ones, the earliest first.
        self.claimant: Ticket | None = None
        self.claimant_start = UNKNOWN  # When the claimant can start.
        self.incoming: list[Occupant] = []  # Waiters for which jobs are being evicted from this GPU.
        self.suspended: dict[int, int] = {}  # By id, the size of each suspended job that is in line for it.

    @property
    def idle(self) -> bool:
        """Whether the GPU works and has nothing on it."""
        return not (self.occupants or self.unmanaged or self.gpu.fault)

    @property
    def room(self) -> int:
        """The bytes that are neither booked nor in use."""
        return self.capacity - self.unmanaged_memory - sum(occupant.size for occupant in self.occupants)

    @property
    def load(self) -> float:
        """How busy the GPU is. Each job adds 1 even before it uses the GPU. Utilization and memory add up to 1 each."""
        memory = 0.0
        if self.gpu.memory_tells and self.gpu.capacity:
            memory = (self.gpu.memory_used or 0) / self.gpu.capacity
        # Unmanaged work whose processes are not listed counts as one job.
        unmanaged_jobs = max(len(self.unmanaged_processes), 1 if self.unmanaged else 0)
        return len(self.occupants) + unmanaged_jobs + (self.gpu.utilization or 0) / 100 + memory

    def size_of(self, request: Request) -> int:
        """The bytes that `request` would take on this GPU."""
        if request.exclusive:
            return self.capacity
        booking = request.booking(self.gpu.capacity)
        size = min(self.policy.min_free_memory, self.capacity) if booking is None else booking
        return max(size, request.saved_memory or 0)

    def has_room_to_suspend(self, size: int, resuming: int | None = None) -> bool:
        """Whether a job of this size may join the suspended ones, once the job `resuming` has left them.

        They must fit on the GPU together, which for exclusive jobs means one. That bounds the host memory that they
        take, and how many turns each has to wait for.
        """
        growth = size - self.suspended.get(resuming or 0, 0)
        return growth <= 0 or growth + sum(self.suspended.values()) <= self.capacity

    def is_open_to(self, request: Request) -> bool:
        """A drain lets running jobs finish, and so it lets a suspended one resume."""
        gpu = self.gpu
        may_resume = request.saved_memory is not None and not gpu.unfit
        return not gpu.fault or (gpu.testable and (request.drained or may_resume))

    def admits(self, request: Request, occupants: Sequence[Occupant] | None = None) -> bool:
        """Whether `request` fits beside `occupants`, which by default are the present ones."""
        if occupants is None:
            occupants = self.occupants
        if self.gpu.fault and not self.is_open_to(request):
            return False
        if not occupants and not self.unmanaged:
            return self.size_of(request) <= self.capacity
        if request.exclusive or self.gpu.one_context or any(occupant.exclusive for occupant in occupants):
            return False
        if len(occupants) + len(self.unmanaged_processes) >= self.policy.max_shared:
            return False
        return (
            self.unmanaged_memory + sum(occupant.size for occupant in occupants) + self.size_of(request)
            <= self.capacity
        )

    def ready(self, request: Request, occupants: Iterable[Occupant], now: float) -> tuple[float, list[Occupant]] | None:
        """When `request` will fit beside `occupants`, and which of them must end first. None if it never will.

        Occupants that could be evicted for it are not waited for, unless they are ending already.
        """
        staying = [occupant for occupant in occupants if occupant.leaving or not occupant.gives_way_to(request)]
        staying.sort(key=lambda occupant: (occupant.end, occupant.started, occupant.id))
        ready = now
        must_end = []
        while not self.admits(request, staying):
            if not staying:
                return None
            first_to_end = staying.pop(0)
            must_end.append(first_to_end)
            ready = max(now, first_to_end.end)
        return ready, must_end

    def blocking_reservation(self, ticket: Ticket, start: float) -> Reservation | None:
        """The first reservation of another user that `ticket` would overlap if it started at `start`."""
        return next(self._blocking(ticket, start), None) if self.reservations else None

    def shuts_out(self, ticket: Ticket, now: float) -> bool:
        """Whether a reservation keeps `ticket` off this GPU beyond its next occurrence."""
        length = max_hold_time(ticket.request, self.policy)
        return any(each.next_gap(ticket, length) > each.end for each in self._blocking(ticket, now))

    def _blocking(self, ticket: Ticket, start: float) -> Iterator[Reservation]:
        if ticket.request.preemptible:
            return
        length = max_hold_time(ticket.request, self.policy)
        for each in self.reservations:
            if each.keeps_off(ticket, start) and each.start < start + length and start < each.next_gap(ticket, length):
                yield each

    def reserved_for(self, ticket: Ticket, now: float) -> Reservation | None:
        """The reservation that has begun on this GPU, if `ticket` may use it."""
        for reservation in self.reservations:
            if reservation.id in ticket.reservations and reservation.start <= now:
                return reservation
        return None

    def as_occupant(self, ticket: Ticket, start: float) -> Occupant:
        """The occupant that the waiter `ticket` would be if it started on this GPU at `start`."""
        request = ticket.request
        end = start + max_hold_time(request, self.policy)
        return Occupant(ticket.id, self.size_of(request), request.exclusive, end, started=start)


def max_hold_time(request: Request, policy: Policy) -> float:
    """How long a job can hold its GPUs. Grace counts, because a job that ignores TERM stays until the KILL."""
    return UNKNOWN if request.time is None else request.time + policy.grace


def eviction_grace(request: Request, policy: Policy) -> float:
    """How long an evicted job has until the KILL. With --signal it may ask for more than `grace`."""
    return max(policy.grace, min(request.signal_lead, policy.max_grace))


def outermost_jobs(tickets: Iterable[Ticket]) -> dict[int, int]:
    """For each job id, the outermost job that it is nested in. A job with no live parent maps to itself."""
    outermost: dict[int, int] = {}
    for ticket in sorted(tickets, key=lambda ticket: ticket.id):
        outermost[ticket.id] = ticket.id if ticket.parent is None else outermost.get(ticket.parent, ticket.id)
    return outermost


def gpu_states_of_machine(
    gpus: Iterable[Gpu], tickets: Sequence[Ticket], policy: Policy, now: float, reservations: Sequence[Reservation] = ()
) -> dict[str, GpuState]:
    """The machine's GPUs, by UUID, with the top-level leases and everything else that is on them."""
    outermost = outermost_jobs(tickets)
    leases = {ticket.id: ticket for ticket in tickets if ticket.gpus and outermost[ticket.id] == ticket.id}
    unexpired = [reservation for reservation in reservations if reservation.end > now]
    unexpired.sort(key=lambda reservation: (reservation.start, reservation.id))
    suspended = [ticket for ticket in tickets if ticket.is_suspended and not ticket.paused]
    states = {}
    for gpu in sorted(gpus, key=lambda gpu: (gpu.index, gpu.instance or 0)):
        if not gpu.partitioned:
            state = GpuState(gpu, policy)
            state.suspended = {each.id: state.size_of(each.request) for each in suspended if gpu.uuid in each.eligible}
            _add_use(state, leases, outermost, now)
            state.reservations = [reservation for reservation in unexpired if gpu.uuid in reservation.gpus]
            states[gpu.uuid] = state
    return states


def gpu_states_within_job(
    parent: Ticket, outer: Mapping[str, GpuState], children: Sequence[Ticket], policy: Policy, now: float
) -> dict[str, GpuState]:
    """The parent's GPUs as its nested jobs see them, by UUID.

    Only the nested jobs occupy them. If the parent counted too, they would wait for it while it waits for them.
    """
    return {
        uuid: _state_within_job(state.gpu, parent, children, policy, now)
        for uuid, state in outer.items()
        if uuid in parent.gpus
    }


def _state_within_job(gpu: Gpu, parent: Ticket, children: Sequence[Ticket], policy: Policy, now: float) -> GpuState:
    # A drain or a health fault lets running jobs finish, and their nested jobs are part of them.
    if gpu.drained or gpu.fault == gpu.unfit:
        gpu = gpu._replace(fault=None)
    state = GpuState(gpu, policy)
    state.capacity = parent.request.booking(gpu.capacity) or gpu.capacity
    for child in children:
        if gpu.uuid in child.gpus:
            used = _total_memory(process for process in gpu.processes if process.job == child.id)
            state.occupants.append(_occupant(child, state, used, now))
    return state


class _Attribution(NamedTuple):
    """The processes on one GPU, divided among leases, unmanaged work and the desktop."""

    memory_by_job: dict[int, int]  # For each top-level job that holds the GPU or has strayed onto it.
    unmanaged: list[GpuProcess]
    desktop_memory: int


def _add_use(state: GpuState, leases: Mapping[int, Ticket], outermost: Mapping[int, int], now: float) -> None:
    """Give one of the machine's GPUs its occupants and its unmanaged work."""
    gpu, policy = state.gpu, state.policy
    memory_by_job, unmanaged, desktop_memory = _attribute_processes(gpu, leases, outermost, policy)
    state.occupants = [_occupant(leases[job_id], state, used, now) for job_id, used in sorted(memory_by_job.items())]

    unexplained = unlisted_memory(gpu, policy)
    visible = [process for process in unmanaged if process.uid is not None]
    hidden_jobs = [ticket for ticket in leases.values() if ticket.hidden and gpu.uuid in ticket.gpus]
    if hidden_jobs:
        # Memory with no visible owner most likely belongs to the hidden jobs, whose bookings are counted already.
        unexplained += _total_memory(unmanaged) - _total_memory(visible)
        unexplained = max(0, unexplained - sum(state.size_of(ticket.request) for ticket in hidden_jobs))
        unmanaged = visible

    state.unmanaged_processes = unmanaged
    state.unmanaged_memory = unexplained + _total_memory(unmanaged)
    if desktop_memory >= policy.idle_memory:  # A small desktop is ignored, or three thirds would never fit.
        state.unmanaged_memory += desktop_memory
    if state.occupants:  # Work with no visible owner may well end when the occupants do.
        state.unmanaged = bool(visible)
    else:
        state.unmanaged = bool(unmanaged or unexplained) or has_unlisted_load(gpu)


def _attribute_processes(
    gpu: Gpu, leases: Mapping[int, Ticket], outermost: Mapping[int, int], policy: Policy
) -> _Attribution:
    memory_by_job = {ticket.id: 0 for ticket in leases.values() if gpu.uuid in ticket.gpus}
    unmanaged = []
    desktop_memory = 0
    for process in gpu.processes:
        owner = outermost.get(process.job or 0, 0)
        memory = process.memory or 0
        # Merely listing EGL's devices leaves a few megabytes on each, which should not take a GPU from others.
        if owner in leases and (process.compute or owner in memory_by_job or not is_small(process, gpu, policy)):
            memory_by_job[owner] = memory_by_job.get(owner, 0) + memory
        elif is_work(process, gpu, policy):
            unmanaged.append(process)
        else:
            desktop_memory += memory
    return _Attribution(memory_by_job, unmanaged, desktop_memory)


def _total_memory(processes: Iterable[GpuProcess]) -> int:
    return sum(process.memory or 0 for process in processes)


def _occupant(ticket: Ticket, state: GpuState, used: int, now: float) -> Occupant:
    """The running job `ticket`, as it counts on a GPU where it uses `used` bytes."""
    if state.gpu.uuid in ticket.gpus:
        size, exclusive = max(used, state.size_of(ticket.request)), ticket.request.exclusive
    else:  # The job has strayed outside its lease, so it has booked nothing here.
        size, exclusive = used, False
    started, width = ticket.started or 0.0, len(ticket.gpus)
    occupant = Occupant(ticket.id, size, exclusive, started=started, width=width, origin=ticket.origin)

    overdue = ticket.ends is not None and ticket.ends < now - _OVERDUE
    if ticket.state == ORPHANED or overdue:  # No keeper can be relied on to enforce its limit or to evict it.
        return occupant
    yields = ticket.yields
    if not yields:
        yields = PREEMPTED if ticket.request.preemptible else None
    end = UNKNOWN if ticket.ends is None else ticket.ends
    delay = eviction_grace(ticket.request, state.policy) - state.policy.grace
    occupant = occupant._replace(end=end, yields=yields, leaving=ticket.ending is not None, delay=delay)
    return _as_suspendable(occupant, ticket, state, now) if ticket.request.suspendable else occupant


def _as_suspendable(occupant: Occupant, ticket: Ticket, state: GpuState, now: float) -> Occupant:
    if ticket.cannot_suspend or ticket.parent is not None:
        return occupant._replace(cannot_suspend=True)
    if ticket.state != RUNNING or ticket.ending or not ticket.may_use_gpus:
        return occupant
    step = ticket.suspension.step if ticket.suspension else None
    has_turn = ticket.protected and now < occupant.started + (state.policy.time_slice or DEFAULT_TURN)
    has_room = state.has_room_to_suspend(occupant.size)
    terms = Suspendable(ticket.uid, ticket.share, ticket.request.priority, has_turn or step == RESTORING, has_room)
    return occupant._replace(suspendable=terms, leaving=step == SAVING, delay=max(occupant.delay, _SUSPEND_DELAY))
