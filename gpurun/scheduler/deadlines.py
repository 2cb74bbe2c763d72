"""Which waiters go ahead for a deadline."""

from collections.abc import Iterable, Mapping, Sequence, Set

from gpurun.model.settings import Policy
from gpurun.model.ticket import Ticket


def at_risk(
    queue: Sequence[Ticket], running: Iterable[Ticket], starts: Mapping[int, float], policy: Policy, now: float
) -> set[int]:
    """The waiters that would miss their deadlines at the estimated `starts`, but could still meet them.

    Each user has at most one such job at a time, whether it is waiting or running. A job does not take that place
    from one of a higher priority.
    """
    taken: dict[int, int] = {}  # By uid: the highest priority of a job that has gone ahead.
    for ticket in running:
        if ticket.urgent:
            taken[ticket.uid] = max(ticket.request.priority, taken.get(ticket.uid, ticket.request.priority))
    found = set()
    for ticket in sorted(filter(_may_jump, queue), key=_by_need):
        deadline, time_limit, priority = ticket.request.deadline, ticket.request.time, ticket.request.priority
        if deadline is None or time_limit is None or (ticket.uid in taken and taken[ticket.uid] >= priority):
            continue
        # A waiter with no estimate is promised only that it moves to the front after max_wait.
        start = starts.get(ticket.id, ticket.arrived + policy.max_wait)
        if has_jumped(ticket) or now + time_limit <= deadline < start + time_limit:
            taken[ticket.uid] = priority
            found.add(ticket.id)
    return found


def jumpers(before: Sequence[Ticket], after: Sequence[Ticket], at_risk_ids: Set[int]) -> set[int]:
    """The waiters at risk that have passed another user's waiter for the same GPUs, between these two orders."""
    old_places = {ticket.id: place for place, ticket in enumerate(before)}
    found = set()
    for place, ticket in enumerate(after):
        if ticket.id in at_risk_ids:
            passed = (other for other in after[place + 1 :] if old_places[other.id] < old_places[ticket.id])
            if has_jumped(ticket) or any(_is_rival(other, ticket) for other in passed):
                found.add(ticket.id)
    return found


def has_jumped(ticket: Ticket) -> bool:
    """Whether the waiter owes its claim, and so its place at the front, to its deadline."""
    return ticket.claim is not None and ticket.claim.jumped


def _may_jump(ticket: Ticket) -> bool:
    return ticket.may_jump and not ticket.paused


def _by_need(ticket: Ticket) -> tuple[float, ...]:
    request = ticket.request
    return -request.priority, not has_jumped(ticket), request.deadline or 0.0, ticket.arrived, ticket.id


def _is_rival(other: Ticket, ticket: Ticket) -> bool:
    return other.uid != ticket.uid and not other.paused and not set(other.eligible).isdisjoint(ticket.eligible)
