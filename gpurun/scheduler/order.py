"""Who goes first."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from gpurun.model.settings import Policy
from gpurun.model.ticket import Ticket

# Each GPU that a user holds, or is ahead in line for, counts as this many seconds of use to come. Without it, the user
# with the least past use would take every free GPU at once.
_COMMITMENT = 1800.0
# A request that needs several jobs to end at once never slips into a gap, as narrow ones do. So for each job that it
# needs beyond the first, every this many seconds of waiting add 1 to what its user's usage is divided by.
_WIDTH_AGEING = 1800.0


def decayed(usage: float, age: float, policy: Policy) -> float:
    return usage * math.pow(0.5, max(age, 0.0) / policy.half_life)


def accrued(weight: float, duration: float, policy: Policy) -> float:
    """The usage of holding `weight` GPUs for the last `duration` seconds, each second decayed by its own age."""
    return weight * policy.half_life / math.log(2) * (1 - decayed(1.0, duration, policy))


def in_order(
    waiting: Iterable[Ticket],
    running: Sequence[Ticket],
    usage: Mapping[int, float],
    policy: Policy,
    now: float,
    urgent: Collection[int] = (),
) -> list[Ticket]:
    spent = defaultdict(float, usage)
    for ticket in running:
        held = now - (now if ticket.started is None else ticket.started)
        spent[ticket.uid] += accrued(ticket.weight, held, policy) + ticket.weight * _COMMITMENT

    def standing(ticket: Ticket) -> tuple[float, ...]:
        request = ticket.request
        if request.preemptible:  # Ahead of a normal request, it would only start in order to be evicted.
            return 3, -request.priority, 0
        if request.allocation:  # A batch system has given it these GPUs, and it has queued there already.
            return -1, -request.priority, 0
        if ticket.claim and ticket.claim.since is not None:
            return 0, 0, ticket.claim.since
        if now - ticket.arrived >= policy.max_wait:
            return 1, 0, ticket.arrived
        return 2, -request.priority, (request.deadline or 0.0) if ticket.id in urgent else math.inf

    usual = (sum(ticket.weight for ticket in running) / len(running) if running else 0) or 1.0
    keyed = []
    for rank, arrived, number, ticket in sorted((standing(t), t.arrived, t.id, t) for t in waiting):
        aged = 1 + max(ticket.weight / usual - 1, 0) * max(now - arrived, 0) / _WIDTH_AGEING
        keyed.append((rank, spent[ticket.uid] / (ticket.share * aged), arrived, number, ticket))
        if not ticket.paused:
            spent[ticket.uid] += ticket.weight * _COMMITMENT
    return [entry[-1] for entry in sorted(keyed)]


def at_risk(
    queue: Sequence[Ticket], running: Iterable[Ticket], starts: Mapping[int, float], policy: Policy, now: float
) -> set[int]:
    """Waiters that would miss their deadlines in this order but can still meet them: one for each user at a time."""
    served = {ticket.uid for ticket in running if ticket.urgent}
    urgent = set()
    for ticket in sorted(queue, key=lambda ticket: (ticket.request.deadline or 0.0, ticket.arrived, ticket.id)):
        deadline, time = ticket.request.deadline, ticket.request.time
        if deadline is None or time is None or ticket.paused or ticket.uid in served:
            continue
        # With no estimate, all that the queue promises is that it will go first after max_wait.
        expected = starts.get(ticket.id, ticket.arrived + policy.max_wait)
        if now + time <= deadline < expected + time:
            served.add(ticket.uid)
            urgent.add(ticket.id)
    return urgent
