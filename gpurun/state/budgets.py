"""How much of a user's weekly GPU-hours is left."""

import math

from gpurun.model.settings import Limits
from gpurun.model.ticket import Ticket
from gpurun.state.snapshot import Snapshot


def used(uid: int, snapshot: Snapshot) -> float:
    """The GPU-seconds that the user's jobs have held this week, up to now."""
    week = snapshot.week
    if week is None:
        return 0.0
    uncharged = _budgeted(uid, [*snapshot.tickets.values(), *snapshot.scan.unrecorded])
    so_far = (each.weight * (snapshot.now - max(each.started or 0, week.start)) for each in uncharged)
    return week.used.get(uid, 0.0) + sum(so_far)


def left(uid: int, limits: Limits | None, snapshot: Snapshot) -> float:
    """The GPU-seconds that remain. They are infinite for a user with no budget."""
    if limits is None or limits.gpu_hours_per_week is None:
        return math.inf
    return max(limits.gpu_hours_per_week * 3600 - used(uid, snapshot), 0.0)


def is_used_up(ticket: Ticket, snapshot: Snapshot) -> bool:
    """Whether the budget keeps this request from starting."""
    return ticket.is_budgeted and left(ticket.uid, ticket.limits, snapshot) == 0


def runs_out_at(ticket: Ticket, snapshot: Snapshot) -> float | None:
    """When a running job's budget is used up if all its owner's jobs go on. None if that is not this week."""
    rate = sum(each.weight for each in _budgeted(ticket.uid, list(snapshot.tickets.values())))
    if snapshot.week is None or not ticket.is_budgeted or rate <= 0:
        return None
    moment = snapshot.now + left(ticket.uid, ticket.limits, snapshot) / rate
    return moment if moment < snapshot.week.end else None


def _budgeted(uid: int, tickets: list[Ticket]) -> list[Ticket]:
    return [ticket for ticket in tickets if ticket.uid == uid and ticket.gpus and ticket.is_budgeted]
