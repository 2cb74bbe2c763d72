"""Replaying a workload through a scheduler on a virtual clock."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from gpurun.model.gpu import Gpu
from gpurun.model.plan import Grant, Plan
from gpurun.model.request import Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import RESTORING, RUNNING, SAVING, SUSPENDED, WAITING, Suspension, Ticket
from gpurun.scheduler import order, patience, placement
from gpurun.scheduler.gpu_state import DEFAULT_TURN, gpu_states_of_machine
from gpurun.scheduler.plan import plan
from gpurun.units import GIB

SWEEP_IN_QUEUE = 3  # How many of its jobs a sweep keeps waiting at a time.
SWITCH = 30.0  # Seconds for each suspension, and again for each resumption. The GPU does no work meanwhile.


@dataclass(eq=False)
class Job:
    """A job of a workload. A replay sets the fields from `started` on."""

    kind: str
    uid: int
    submitted: float
    duration: float
    request: Request
    due: float | None = None  # The deadline, which the request states only if it has a time limit.
    sweep: int | None = None
    started: float | None = None
    gpus: tuple[str, ...] = ()
    pauses: list[tuple[float, float]] = field(default_factory=list)  # From each suspension until it works again.

    @property
    def weight(self) -> float:
        numerator, denominator = self.request.fraction or (1, 1)
        return (self.request.gpus or 0) * numerator / denominator

    @property
    def wait(self) -> float:
        """How long the job waited, before its start and while it was suspended. It is infinite if it never ran on."""
        paused = sum(end - start for start, end in self.pauses)
        return math.inf if self.started is None else self.started - self.submitted + paused


def utilization(jobs: Iterable[Job], gpus: int, length: float) -> float:
    """The part of `gpus` GPUs that the jobs worked on during the first `length` seconds."""
    gpu_seconds = 0.0
    for job in jobs:
        if job.started is not None:
            paused = sum(min(end, length) - min(start, length) for start, end in job.pauses)
            gpu_seconds += job.weight * max(
                min(job.submitted + job.wait + job.duration, length) - job.started - paused, 0
            )
    return gpu_seconds / (gpus * length)


def machine(count: int) -> list[Gpu]:
    """`count` identical, empty GPUs."""
    return [Gpu(index, f"GPU-{index}", "GPU", capacity=24 * GIB) for index in range(count)]


def _by_arrival(
    gpus: Sequence[Gpu], tickets: Iterable[Ticket], _usage: object, policy: Policy, now: float, *, strict: bool
) -> Plan:
    """Grant in order of arrival. A waiter that does not fit is skipped or, if `strict`, blocks those behind it.

    GPUs are chosen as gpurun chooses them, so that only the order differs.
    """
    result = Plan({}, {}, {}, {}, {})
    tickets = list(tickets)
    states = gpu_states_of_machine(gpus, tickets, policy, now)
    for ticket in tickets:
        if ticket.state != WAITING:
            continue
        count = ticket.request.gpus or 0
        with_room = [state for state in states.values() if state.admits(ticket.request)]
        if len(with_room) >= count:
            chosen = placement.place(ticket.request, count, with_room)
            result.grants[ticket.id] = Grant(tuple(state.gpu.uuid for state in chosen), ticket.weight)
            for state in chosen:
                state.occupants.append(state.as_occupant(ticket, now))
        elif strict:
            break
    return result


SCHEDULERS: dict[str, Callable[..., Plan]] = {
    "gpurun": plan,
    "first-fit": partial(_by_arrival, strict=False),
    "strict": partial(_by_arrival, strict=True),
}


class _Simulation:
    """The queue, the users' usage and the virtual clock of one replay."""

    def __init__(self, jobs: Sequence[Job], gpus: Sequence[Gpu], policy: Policy) -> None:
        self.policy = policy
        self.uuids = tuple(gpu.uuid for gpu in gpus)
        self.now = 0.0
        self.arrivals = deque(sorted(jobs, key=lambda job: job.submitted))
        self.backlogs: defaultdict[int, deque[Job]] = defaultdict(deque)  # By sweep: its jobs that are not yet queued.
        self.jobs: dict[int, Job] = {}  # By job id: every job that has been queued.
        self.tickets: dict[int, Ticket] = {}
        self.due: dict[int, float] = {}  # By job id: when it ends, or has been suspended or resumed.
        self.usage: dict[int, float] = {}

    def advance_due_jobs(self) -> None:
        for job_id in [job_id for job_id, moment in self.due.items() if moment <= self.now]:
            del self.due[job_id]
            ticket, job = self.tickets.pop(job_id), self.jobs[job_id]
            if ticket.suspension and ticket.suspension.step == RESTORING:
                job.pauses[-1] = job.pauses[-1][0], self.now
                self.tickets[job_id] = ticket._replace(suspension=None)
                self.due[job_id] = job.submitted + job.wait + job.duration
                continue
            self.usage[ticket.uid] = self.usage.get(ticket.uid, 0) + order.used_so_far(ticket, self.policy, self.now)
            if ticket.suspension:
                self.tickets[job_id] = ticket.suspended(self.now)

    def queue_arrivals(self) -> None:
        """Queue the jobs that have been submitted by now, but only a few of each sweep at a time."""
        while self.arrivals and self.arrivals[0].submitted <= self.now:
            job = self.arrivals.popleft()
            if job.sweep is None:
                self._queue(job)
            else:
                self.backlogs[job.sweep].append(job)
        for sweep, backlog in self.backlogs.items():
            while backlog and self._count_waiting(sweep) < SWEEP_IN_QUEUE:
                self._queue(backlog.popleft())

    def carry_out(self, planned: Plan) -> None:
        """Record the claims, and start and suspend jobs, as their keepers would."""
        for job_id, claim in planned.claims.items():
            self.tickets[job_id] = self.tickets[job_id]._replace(claim=claim)
        for job_id, grant in planned.grants.items():
            job, ticket = self.jobs[job_id], self.tickets[job_id]
            if ticket.suspension:
                ticket = ticket.resumed(self.now, self.policy.grace)
            else:
                ends = None if job.request.time is None else self.now + job.request.time + self.policy.grace
                ticket = ticket._replace(state=RUNNING, started=self.now, ends=ends, claim=None)
                job.started, job.gpus = self.now, grant.gpus
            self.tickets[job_id] = ticket._replace(**grant._asdict())
            self.due[job_id] = self.now + (SWITCH if ticket.suspension else job.duration)
        for job_id, eviction in planned.evictions.items():
            ticket = self.tickets[job_id]
            if eviction.cause == SUSPENDED and ticket.suspension is None:
                self.tickets[job_id] = ticket._replace(
                    suspension=Suspension(SAVING, self.now, 0, 0, (), eviction.for_job)
                )
                self.jobs[job_id].pauses.append((self.now, math.inf))
                self.due[job_id] = self.now + SWITCH

    def next_event(self, planned: Plan) -> float:
        """When the next plan may differ from this one. It is infinite if none will."""
        rests = (patience.rests_at(claim, self.policy) for claim in planned.claims.values() if claim)
        times = [moment + 1 for moment in (*rests, *self._turn_ends()) if moment >= self.now]
        times += self.due.values()
        if self.arrivals:
            times.append(self.arrivals[0].submitted)
        return min(times, default=math.inf)

    def advance_to(self, later: float) -> None:
        self.usage = {uid: order.decayed(used, later - self.now, self.policy) for uid, used in self.usage.items()}
        self.now = later

    def _turn_ends(self) -> Iterator[float]:
        """Keepers look at their jobs every half minute. Here the end of each turn is enough."""
        turn = self.policy.time_slice or DEFAULT_TURN
        for ticket in self.tickets.values():
            if ticket.is_suspended:
                yield ticket.waiting_since + self.policy.max_wait
            elif ticket.request.suspendable and ticket.started is not None and self.due[ticket.id] < math.inf:
                yield self.now + turn - (self.now - ticket.started) % turn

    def _queue(self, job: Job) -> None:
        job_id = len(self.jobs) + 1
        self.jobs[job_id] = job
        self.tickets[job_id] = Ticket(job_id, job.uid, job.request, self.now, eligible=self.uuids, weight=job.weight)

    def _count_waiting(self, sweep: int) -> int:
        return sum(ticket.state == WAITING and self.jobs[ticket.id].sweep == sweep for ticket in self.tickets.values())


def replay(
    jobs: Sequence[Job],
    gpus: Sequence[Gpu],
    scheduler: Callable[..., Plan],
    policy: Policy,
    observe: Callable[[float, dict[int, Ticket], Plan], None] = lambda *_: None,
) -> None:
    """Run `jobs` until nothing more can happen, and set `started` and `gpus` on each job that starts.

    `observe` is called after each scheduling pass with the time, the tickets and the plan.
    """
    simulation = _Simulation(jobs, gpus, policy)
    while True:
        simulation.advance_due_jobs()
        simulation.queue_arrivals()
        planned = scheduler(gpus, simulation.tickets.values(), simulation.usage, policy, simulation.now)
        observe(simulation.now, simulation.tickets, planned)
        simulation.carry_out(planned)
        if planned.grants and any(simulation.backlogs.values()):  # A sweep may queue more jobs at once.
            continue
        later = simulation.next_event(planned)
        if later == math.inf:
            return
        simulation.advance_to(later)
