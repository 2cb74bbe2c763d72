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
from gpurun.scheduler import backfill, order, placement
from gpurun.scheduler.gpu_state import gpu_states_of_machine
from gpurun.scheduler.plan import plan
from gpurun.units import GIB

SWEEP_IN_QUEUE = 3


@dataclass(eq=False)
class Job:
    kind: str
    uid: int
    submitted: float
    duration: float
    request: Request
    due: float | None = None
    sweep: int | None = None
    started: float | None = None
    gpus: tuple[str, ...] = ()

    @property
    def weight(self) -> float:
        top, bottom = self.request.fraction or (1, 1)
        return (self.request.gpus or 0) * top / bottom


def machine(count: int) -> list[Gpu]:
    return [Gpu(index, f"GPU-{index}", "GPU", capacity=24 * GIB) for index in range(count)]


def _by_arrival(
    strict: bool, gpus: Sequence[Gpu], tickets: Iterable[Ticket], _: object, policy: Policy, now: float
) -> Plan:
    """The rivals get gpurun's placement, so that only the order differs."""
    result, tickets = Plan({}, {}, {}, {}, {}), list(tickets)
    gpu_states = gpu_states_of_machine(gpus, tickets, policy, now)
    for ticket in (ticket for ticket in tickets if ticket.state == WAITING):
        roomy, count = (
            [gpu_state for gpu_state in gpu_states.values() if gpu_state.admits(ticket.request)],
            ticket.request.gpus or 0,
        )
        if len(roomy) >= count:
            chosen = placement.place(ticket.request, count, roomy)
            result.grants[ticket.id] = Grant(tuple(gpu_state.gpu.uuid for gpu_state in chosen), ticket.weight)
            for gpu_state in chosen:
                gpu_state.occupants.append(gpu_state.newcomer(ticket, now))
        elif strict:
            break
    return result


SCHEDULERS: dict[str, Callable[..., Plan]] = {
    "gpurun": plan,
    "first-fit": partial(_by_arrival, False),
    "strict": partial(_by_arrival, True),
}


def replay(
    jobs: Sequence[Job],
    gpus: Sequence[Gpu],
    scheduler: Callable[..., Plan],
    policy: Policy,
    observe: Callable[[float, dict[int, Ticket], Plan], None] = lambda *_: None,
) -> None:
    """Sets `started` and `gpus` on each job that starts. Ends when nothing more can happen."""
    arrivals = deque(sorted(jobs, key=lambda job: job.submitted))
    backlogs: defaultdict[int, deque[Job]] = defaultdict(deque)
    tickets: dict[int, Ticket] = {}
    entered: list[Job] = []
    ends: list[tuple[float, int]] = []
    usage: dict[int, float] = {}
    now = 0.0

    def enter(job: Job) -> None:
        entered.append(job)
        eligible = tuple(gpu.uuid for gpu in gpus)
        tickets[len(entered)] = Ticket(len(entered), job.uid, job.request, now, eligible=eligible, weight=job.weight)

    while True:
        while ends and ends[0][0] <= now:
            ended = tickets.pop(heapq.heappop(ends)[1])
            usage[ended.uid] = usage.get(ended.uid, 0) + order.accrued(ended.weight, now - (ended.started or 0), policy)
        while arrivals and arrivals[0].submitted <= now:
            job = arrivals.popleft()
            enter(job) if job.sweep is None else backlogs[job.sweep].append(job)
        for sweep, backlog in backlogs.items():
            queued = (
                sum(t.state == WAITING and entered[t.id - 1].sweep == sweep for t in tickets.values()) if backlog else 0
            )
            for _ in range(min(SWEEP_IN_QUEUE - queued, len(backlog))):
                enter(backlog.popleft())

        planned = scheduler(gpus, tickets.values(), usage, policy, now)
        observe(now, tickets, planned)
        for number, claim in planned.claims.items():
            tickets[number] = tickets[number]._replace(claim=claim)
        for number, grant in planned.grants.items():
            job = entered[number - 1]
            job.started, job.gpus = now, grant.gpus
            limit = None if job.request.time is None else now + job.request.time + policy.grace
            tickets[number] = tickets[number]._replace(state=RUNNING, started=now, ends=limit, **grant._asdict())
            if job.duration < math.inf:
                heapq.heappush(ends, (now + job.duration, number))
        if planned.grants and any(backlogs.values()):
            continue

        events = [ends[0][0] if ends else math.inf, arrivals[0].submitted if arrivals else math.inf]
        claims = (claim for claim in planned.claims.values() if claim and claim.idle_since is not None)
        later = min(*events, *(backfill.rests_at(claim, policy) + 1 for claim in claims))
        if later == math.inf:
            return
        usage = {uid: order.decayed(spent, later - now, policy) for uid, spent in usage.items()}
        now = later
