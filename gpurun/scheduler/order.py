"""The order of the queue, and the decayed usage that it is based on."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from gpurun.model.settings import Policy
from gpurun.model.ticket import Ticket
from gpurun.scheduler import charges, turns

# Each GPU that a user holds, or is ahead in line for, counts as this many seconds of future use. Without that, the
# user with the least past use would take every free GPU at once.
_COMMITMENT = 1800.0
# A wide request needs several jobs to end at once, so it never fits into a gap as a narrow one does. To make up for
# that, its user's usage is divided by a factor. For each job that must end beyond the first, the factor grows by 1
# in this many seconds of waiting.
_WIDTH_AGEING = 1800.0

# The tiers of the queue, from front to back.
_ALLOCATED, _RESUMING, _CLAIMING, _OVERDUE, _NORMAL, _PREEMPTIBLE = range(6)

_Rank = tuple[int, int, float]
_Ranked = tuple[_Rank, tuple[int, float], int, Ticket]


def decayed(usage: float, age: float, policy: Policy) -> float:
    """What `usage` still counts for after `age` seconds."""
    return usage * math.pow(0.5, max(age, 0.0) / policy.half_life)


def accrued(weight: float, duration: float, policy: Policy) -> float:
    """The usage of holding `weight` GPUs for the last `duration` seconds, each second decayed by its own age."""
    return weight * policy.half_life / math.log(2) * (1 - decayed(1.0, duration, policy))


def used_so_far(ticket: Ticket, policy: Policy, now: float) -> float:
    """The usage of a job that has not been charged to its user yet."""
    run_time = 0.0 if ticket.started is None else now - ticket.started
    return accrued(charges.for_fair_share(ticket), run_time, policy)


def with_running(usage: Mapping[int, float], running: Iterable[Ticket], policy: Policy, now: float) -> dict[int, float]:
    """Each user's usage, with that of the running jobs added."""
    total = defaultdict(float, usage)
    for ticket in running:
        total[ticket.uid] += used_so_far(ticket, policy, now)
    return total


class _Commitments:
    """The future use that each user's jobs count as. A job does not count against one of a higher priority."""

    def __init__(self) -> None:
        self._seconds: defaultdict[int, dict[int, float]] = defaultdict(dict)  # By uid, and then by priority.

    def add(self, ticket: Ticket) -> None:
        own, priority = self._seconds[ticket.uid], ticket.request.priority
        own[priority] = own.get(priority, 0.0) + ticket.weight * _COMMITMENT

    def before(self, ticket: Ticket) -> float:
        own = self._seconds[ticket.uid]
        return sum(seconds for priority, seconds in own.items() if priority >= ticket.request.priority)


def in_order(
    waiting: Iterable[Ticket],
    running: Sequence[Ticket],
    usage: Mapping[int, float],
    policy: Policy,
    now: float,
    urgent: Collection[int] = (),
) -> list[Ticket]:
    """The waiters in the order in which they are served: by rank, then by usage for each share, then by arrival.

    `usage` is by uid, and includes the running jobs. `urgent` are the waiters that go ahead for a deadline.
    """
    commitments = _Commitments()
    for ticket in running:
        commitments.add(ticket)

    typical_weight = _typical_weight(running)
    ranked = [(_rank(ticket, policy, now, urgent), _own_order(ticket), ticket.id, ticket) for ticket in waiting]
    if any(ticket.request.promoted for *_, ticket in ranked):
        ranked = _behind_promoted(ranked)
    scored = []
    # Each waiter adds to the usage that its user's later waiters are scored by, so they are scored in order of rank.
    for rank, _, job_id, ticket in sorted(ranked):
        arrived, ageing = ticket.waiting_since, 1.0
        if ticket.weight > typical_weight and now > arrived:
            ageing += (ticket.weight / typical_weight - 1) * (now - arrived) / _WIDTH_AGEING
        score = (usage.get(ticket.uid, 0.0) + commitments.before(ticket)) / (ticket.share * ageing)
        scored.append((rank, score, arrived, job_id, ticket))
        if not ticket.paused:
            commitments.add(ticket)
    queue = [entry[-1] for entry in sorted(scored)]
    return turns.behind_their_waiters(queue, policy, now) if any(each.suspension for each in queue) else queue


def _own_order(ticket: Ticket) -> tuple[int, float]:
    """The order among one user's waiters. It does not affect the places that this user has in the queue."""
    request = ticket.request
    return -request.promoted, ticket.arrived if request.submitted is None else request.submitted


def _behind_promoted(ranked: Sequence[_Ranked]) -> list[_Ranked]:
    """Give no waiter a better rank than a promoted job of its user has. So that job goes first, and passes nobody.

    The user's jobs of a higher priority keep their ranks, or they would fall behind other users' jobs too.
    """
    floors: defaultdict[int, dict[int, _Rank]] = defaultdict(dict)  # By uid, and then by priority.
    lowered = []
    for rank, own_order, job_id, ticket in sorted(ranked, key=lambda entry: entry[1:3]):
        request, own = ticket.request, floors[ticket.uid]
        rank = max([rank, *(floor for priority, floor in own.items() if priority >= request.priority)])
        if request.promoted and not ticket.paused and not request.preemptible:
            own[request.priority] = rank
        lowered.append((rank, own_order, job_id, ticket))
    return lowered


def _rank(ticket: Ticket, policy: Policy, now: float, urgent: Collection[int]) -> _Rank:
    """The part of the sort key that comes before usage: a tier, the negated priority, and a time. Lower goes first."""
    request = ticket.request
    # A suspended job that another has made room for goes first too, or both would be left suspended.
    if ticket.suspension and ((ticket.claim and ticket.claim.evicted) or turns.is_overdue(ticket, policy, now)):
        return _RESUMING, 0, ticket.waiting_since
    if request.preemptible:  # If it went before a normal request, it would start only to be evicted.
        return _PREEMPTIBLE, -request.priority, 0
    if request.allocation:  # A batch system has given it these GPUs, and it has queued there already.
        return _ALLOCATED, -request.priority, 0
    if ticket.claim and ticket.claim.since is not None:
        return _CLAIMING, 0, ticket.claim.since
    if now - ticket.waiting_since >= policy.max_wait:
        return _OVERDUE, 0, ticket.arrived
    if ticket.id in urgent:
        return _NORMAL, -request.priority, request.deadline or 0.0
    return _NORMAL, -request.priority, math.inf


def _typical_weight(running: Sequence[Ticket]) -> float:
    """The mean weight of the running jobs, or 1 if they weigh nothing."""
    total = sum(ticket.weight for ticket in running)
    return total / len(running) if total else 1.0
