"""Replaying a workload through a scheduler on a virtual clock."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from gpurun.model.gpu import Gpu
from gpurun.model.plan import Grant, Plan
from gpurun.model.request import Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import RUNNING, WAITING, Ticket
from gpurun.scheduler import order, patience, placement
from gpurun.scheduler.gpu_state import gpu_states_of_machine
from gpurun.scheduler.plan import plan
from gpurun.units import GIB

SWEEP_IN_QUEUE = 3  # How many of its jobs a sweep keeps waiting at a time.


@dataclass(eq=False)
class Job:
    """A job of a workload. A replay sets `started` and `gpus`."""

    kind: str
    uid: int
    submitted: float
    duration: float
    request: Request
    due: float | None = None  # The deadline, which the request states only if it has a time limit.
    sweep: int | None = None
    started: float | None = None
    gpus: tuple[str, ...] = ()

    @property
    def weight(self) -> float:
        numerator, denominator = self.request.fraction or (1, 1)
        return (self.request.gpus or 0) * numerator / denominator

    @property
    def wait(self) -> float:
        """How long the job waited. It is infinite if the job never started."""
        return math.inf if self.started is None else self.started - self.submitted


def utilization(jobs: Iterable[Job], gpus: int, length: float) -> float:
    """The part of `gpus` GPUs that the jobs held during the first `length` seconds."""
    gpu_seconds = 0.0
    for job in jobs:
        if job.started is not None:
            gpu_seconds += job.weight * max(min(job.started + job.duration, length) - job.started, 0)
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
        self.ends: list[tuple[float, int]] = []  # A heap of (time, job id).
        self.usage: dict[int, float] = {}

    def end_finished_jobs(self) -> None:
        while self.ends and self.ends[0][0] <= self.now:
            _, job_id = heapq.heappop(self.ends)
            ticket = self.tickets.pop(job_id)
            used = order.accrued(ticket.weight, self.now - (ticket.started or 0), self.policy)
            self.usage[ticket.uid] = self.usage.get(ticket.uid, 0) + used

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
        """Record the claims and start the granted jobs, as their keepers would."""
        for job_id, claim in planned.claims.items():
            self.tickets[job_id] = self.tickets[job_id]._replace(claim=claim)
        for job_id, grant in planned.grants.items():
            job = self.jobs[job_id]
            job.started, job.gpus = self.now, grant.gpus
            ends = None if job.request.time is None else self.now + job.request.time + self.policy.grace
            ticket = self.tickets[job_id]
            self.tickets[job_id] = ticket._replace(state=RUNNING, started=self.now, ends=ends, **grant._asdict())
            if job.duration < math.inf:
                heapq.heappush(self.ends, (self.now + job.duration, job_id))

    def next_event(self, planned: Plan) -> float:
        """When a job next ends or arrives, or a claim must rest. It is infinite if none of these will happen."""
        rests = (patience.rests_at(claim, self.policy) for claim in planned.claims.values() if claim)
        times = [moment + 1 for moment in rests if moment >= self.now]
        if self.ends:
            times.append(self.ends[0][0])
        if self.arrivals:
            times.append(self.arrivals[0].submitted)
        return min(times, default=math.inf)

    def advance_to(self, later: float) -> None:
        self.usage = {uid: order.decayed(used, later - self.now, self.policy) for uid, used in self.usage.items()}
        self.now = later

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
        simulation.end_finished_jobs()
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
