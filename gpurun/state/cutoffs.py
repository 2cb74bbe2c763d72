"""What will end a running job before its own time limit does: a reservation that begins, or a budget that runs out."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpurun.model.ticket import BUDGET, RESERVATION, Ticket
from gpurun.state import budgets, explain
from gpurun.state.snapshot import Snapshot
from gpurun.units import format_duration


class Cutoff(NamedTuple):
    """When and why a job is ended. The time is on the boot clock."""

    at: float
    cause: str
    event: str  # Worded to follow "when".
    detail: str  # For the job's record.
    lead: float = 0.0  # How long before the event it is signalled, for --signal. `at` is that much earlier.
    suspends: bool = False  # The job is suspended instead.
    may_end: bool = True  # It is ended if that does not succeed.

    def notice(self, now: float) -> str:
        """Worded to follow "job 41"."""
        fate = "suspended" if self.suspends else "ended"
        return f"will be {fate} in {format_duration(max(round(self.at - now), 1))}, when {self.event}"


def first(ticket: Ticket, snapshot: Snapshot) -> Cutoff | None:
    """A preemptible job has none, since it gives way when its GPU is needed. A nested one ends with its parent."""
    if not ticket.is_budgeted or ticket.started is None or ticket.ending or ticket.ended:
        return None
    limit = math.inf if ticket.limit_at is None else ticket.limit_at
    found = [_with_lead(cutoff, ticket, snapshot) for cutoff in _all(ticket, snapshot) if cutoff.at < limit]
    # A suspension that is overdue must not hide a later cutoff that ends the job.
    due = [cutoff for cutoff in found if cutoff.may_end and cutoff.at <= snapshot.now]
    return min(due or found, default=None)


def _with_lead(cutoff: Cutoff, ticket: Ticket, snapshot: Snapshot) -> Cutoff:
    if cutoff.suspends:
        return cutoff
    # A job that is requeued close to the event would otherwise be signalled at once, again and again.
    halfway = max(cutoff.at - (ticket.started or 0), 0) / 2
    lead = min(ticket.request.signal_lead, snapshot.policy.max_grace, halfway)
    return cutoff._replace(at=cutoff.at - lead, lead=lead)


def _all(ticket: Ticket, snapshot: Snapshot) -> Iterator[Cutoff]:
    suspends = ticket.request.suspendable and not ticket.cannot_suspend
    for reservation in snapshot.reservations:
        is_anothers = reservation.id not in ticket.reservations
        # A job may resume just before a reservation, so it has to make way for any.
        applies = reservation.ends_jobs or (suspends and ticket.ran_before > 0)
        if applies and is_anothers and not set(reservation.gpus).isdisjoint(ticket.gpus):
            which = f"reservation {reservation.id} for {explain.holder_of(reservation)}"
            cutoff = Cutoff(reservation.start, RESERVATION, f"{which} begins", f"{which} has begun")
            yield cutoff._replace(suspends=suspends, may_end=reservation.ends_jobs)
    if (moment := budgets.runs_out_at(ticket, snapshot)) is not None:
        budget = explain.budget(ticket)
        yield Cutoff(moment, BUDGET, f"{budget} runs out at the present rate", f"{budget} is used up")
