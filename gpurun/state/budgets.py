"""How much of a user's weekly GPU-hours is left."""

import math

from gpurun.model.settings import JOB_START, Limits
from gpurun.model.ticket import Ticket
from gpurun.state.snapshot import Snapshot


def used(uid: int, snapshot: Snapshot) -> float:
    """The GPU-seconds that the user's jobs have held this week, up to now."""
    week = snapshot.week
    if week is None:
        return 0.0
    uncharged = _budgeted(uid, [*snapshot.tickets.values(), *snapshot.scan.unrecorded])
    return week.used.get(uid, 0.0) + sum(_used_by(each, week.start, snapshot.now) for each in uncharged)


def _used_by(ticket: Ticket, since: float, now: float) -> float:
    end = ticket.ended.at if ticket.ended else now
    return ticket.weight * max(end - max(ticket.started or 0, since), 0)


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
    if snapshot.week is None or not ticket.is_budgeted:
        return None
    rate = sum(each.weight for each in _budgeted(ticket.uid, list(snapshot.tickets.values())) if not each.ended)
    if rate <= 0:
        return None
    moment = snapshot.now + left(ticket.uid, ticket.limits, snapshot) / rate
    return moment if moment < snapshot.week.end else None


def _budgeted(uid: int, tickets: list[Ticket]) -> list[Ticket]:
    """The user's jobs that have started. The time of the administrator's hooks is not charged."""
    own = (ticket for ticket in tickets if ticket.uid == uid and ticket.is_budgeted)
    return [ticket for ticket in own if ticket.gpus and ticket.hook != JOB_START]
