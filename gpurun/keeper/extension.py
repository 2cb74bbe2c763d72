"""Giving a running job more time, on the terms that a new request would get."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpurun.errors import Unavailable, UsageError
from gpurun.keeper import events as on
from gpurun.keeper import transitions
from gpurun.keeper.commands import with_reading
from gpurun.keeper.registration import answer
from gpurun.keeper.states import HOLDING
from gpurun.ledger.sockets import Call
from gpurun.model.gpu import Reading
from gpurun.model.settings import Policy
from gpurun.model.ticket import Ticket
from gpurun.scheduler.admission import max_time
from gpurun.scheduler.backfill import backfill_limit
from gpurun.scheduler.pools import guest_until
from gpurun.state import explain
from gpurun.state.snapshot import Snapshot
from gpurun.units import format_duration

if TYPE_CHECKING:
    from gpurun.keeper.job import KeptJob


class Extension:
    """One `gpuctl extend`, which is answered once there is a reading and the mutex is free."""

    def __init__(self, job: "KeptJob", seconds: float, call: Call) -> None:
        self._job = job
        self._seconds = seconds
        self._call = call

    def begin(self) -> None:
        try:
            self._current_limit()
        except UsageError as error:
            answer(self._call, error)
        else:
            with_reading(self._job.keeper, self._call, lambda read: answer(self._call, self._extend(read)), max_age=1)

    def _current_limit(self) -> float:
        ticket = self._job.ticket
        if ticket.request.time is None:
            raise UsageError(f"job {ticket.id} has no time limit, so there is nothing to extend.")
        life = self._job.life
        if life.cause or life.state not in HOLDING or (life.run and life.run.signalled):
            raise UsageError(f"job {ticket.id} is already being ended.")
        return ticket.request.time

    def _extend(self, reading: Reading) -> str:
        """Add to the job's time limit, and return the answer for the user."""
        job, keeper, seconds, limit = self._job, self._job.keeper, self._seconds, self._current_limit()
        assert job.registration is not None
        with keeper.mutex.held() as mutex:
            keeper.files.restore_if_replaced(mutex)
            snapshot = keeper.machine.snapshot(reading)
            ticket = transitions.with_reservations_and_limits(keeper.machine, job.ticket, snapshot)
            remaining = limit - ticket.ran_before if ticket.limit_at is None else ticket.limit_at - snapshot.now
            allowed, reason = min(_bounds(ticket, limit, remaining, snapshot), default=(seconds, ""))
            if seconds > allowed:
                offer = f"\nWhat fits: gpuctl extend {ticket.id} {format_duration(allowed)}" if allowed >= 1 else ""
                raise Unavailable(f"job {ticket.id} cannot have {format_duration(seconds)} more: {reason}.{offer}")
            ends = None if ticket.is_suspended else snapshot.now + remaining + seconds + snapshot.policy.grace
            job.registration.commit(ticket._replace(request=ticket.request._replace(time=limit + seconds), ends=ends))
        job.handle(on.Extended(limit + seconds))
        job.registration.announce_change()
        left = format_duration(remaining + seconds)
        return f"now has {left} left once it resumes" if ticket.is_suspended else f"now ends in {left}"


def is_below_max_time(ticket: Ticket, policy: Policy) -> bool:
    """Whether the job's time limit is still below every `max_time`."""
    return all(seconds > 0 for seconds, _ in _max_time_bounds(ticket, ticket.request.time or 0.0, policy))


def _max_time_bounds(ticket: Ticket, limit: float, policy: Policy) -> Iterator[tuple[float, str]]:
    for pool in policy.pools:
        if pool.name == ticket.request.pool and pool.max_time is not None:
            yield pool.max_time - limit, f"pool {pool.name} allows {format_duration(pool.max_time)} in all"
    found = max_time(policy, ticket.limits)
    if found and ticket.request.gpus and ticket.parent is None and not ticket.request.is_exempt:
        longest, rule = found
        yield longest - limit, rule


def _bounds(ticket: Ticket, limit: float, remaining: float, snapshot: Snapshot) -> Iterator[tuple[float, str]]:
    """Each bound on the seconds that may be added, with its reason."""
    policy, now, gpus = snapshot.policy, snapshot.now, ticket.gpus or ticket.eligible  # It may be suspended.
    yield from _max_time_bounds(ticket, limit, policy)
    if ticket.guest:
        until = guest_until(gpus, ticket, snapshot.reservations, now) or now
        yield until - now - remaining, f"it may use pool {ticket.request.pool} only while that is reserved"
    if ticket.request.preemptible or ticket.parent is not None:
        return
    for uuid, (waiter, start) in snapshot.plan().claimed.items():
        if uuid in ticket.gpus:
            reason = f"{explain.job(snapshot.tickets[waiter])} is next on its GPU"
            yield backfill_limit(start, policy, now) - remaining, reason
    for reservation in snapshot.reservations:
        if reservation.id not in ticket.reservations and set(reservation.gpus) & set(gpus):
            yield reservation.start - now - policy.grace - remaining, f"its GPU is {explain.reserved(reservation, now)}"
