"""Giving a running job more time, on the terms that a new request would get."""

from collections.abc import Iterator

from gpurun.errors import Unavailable, UsageError
from gpurun.host import system
from gpurun.keeper.registration import Registration
from gpurun.ledger import locks
from gpurun.model.ticket import Ticket
from gpurun.scheduler.backfill import backfill_limit
from gpurun.state import explain
from gpurun.state.poller import GpuPoller
from gpurun.state.snapshot import Snapshot
from gpurun.units import format_duration


def extend(registration: Registration, poller: GpuPoller, seconds: float) -> str:
    """Add to the job's time limit, and return the answer for the user."""
    machine, ticket = registration.machine, registration.ticket
    limit = ticket.request.time
    if limit is None or ticket.started is None or not ticket.gpus:
        raise UsageError(f"job {ticket.id} has no time limit, so there is nothing to extend.")
    if ticket.ending:
        raise UsageError(f"job {ticket.id} is already being ended.")
    reading = poller.read(system.now() - 1)
    poller.stop()
    with locks.mutex(machine.folder):
        snapshot = machine.snapshot(reading)
        remaining = ticket.started + limit - snapshot.now
        allowed, reason = min(_bounds(ticket, limit, remaining, snapshot), default=(seconds, ""))
        if seconds > allowed:
            offer = f"\nWhat fits: gpuctl extend {ticket.id} {format_duration(allowed)}" if allowed >= 1 else ""
            raise Unavailable(f"job {ticket.id} cannot have {format_duration(seconds)} more: {reason}.{offer}")
        request = ticket.request._replace(time=limit + seconds)
        ends = ticket.started + limit + seconds + snapshot.policy.grace
        registration.commit(ticket._replace(request=request, ends=ends))
    registration.control_socket.wake_watchers()
    return f"now ends in {format_duration(remaining + seconds)}"


def _bounds(ticket: Ticket, limit: float, remaining: float, snapshot: Snapshot) -> Iterator[tuple[float, str]]:
    """Each bound on the seconds that may be added, with its reason."""
    policy, now = snapshot.policy, snapshot.now
    for pool in policy.pools:
        if pool.name == ticket.request.pool and pool.max_time is not None:
            yield pool.max_time - limit, f"pool {pool.name} allows {format_duration(pool.max_time)} in all"
    if ticket.request.preemptible or ticket.parent is not None:
        return
    for uuid, (waiter, start) in snapshot.plan().claimed.items():
        if uuid in ticket.gpus:
            reason = f"{explain.job(snapshot.tickets[waiter])} is next on its GPU"
            yield backfill_limit(start, policy, now) - remaining, reason
    for reservation in snapshot.reservations:
        if reservation.id not in ticket.reservations and set(reservation.gpus) & set(ticket.gpus):
            yield reservation.start - now - policy.grace - remaining, f"its GPU is {explain.reserved(reservation, now)}"
