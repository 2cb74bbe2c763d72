"""Giving a running job more time, on the terms that a new request would get."""

from gpurun.errors import Unavailable, UsageError
from gpurun.host import system
from gpurun.keeper.registration import Registration
from gpurun.ledger import locks
from gpurun.scheduler.backfill import backfill_limit
from gpurun.state import explain
from gpurun.state.poller import GpuPoller
from gpurun.units import format_duration


def extend(registration: Registration, poller: GpuPoller, seconds: float) -> str:
    machine, ticket = registration.machine, registration.ticket
    request = ticket.request
    if request.time is None or ticket.started is None or not ticket.gpus:
        raise UsageError(f"job {ticket.id} has no time limit, so there is nothing to extend.")
    if ticket.ending:
        raise UsageError(f"job {ticket.id} is already being ended.")
    reading = poller.read(system.now() - 1)
    poller.stop()
    with locks.mutex(machine.folder):
        snapshot = machine.snapshot(reading)
        policy, now = snapshot.policy, snapshot.now
        left = ticket.started + request.time - now
        limits = [
            (pool.max_time - request.time, f"pool {pool.name} allows {format_duration(pool.max_time)} in all")
            for pool in policy.pools
            if pool.name == request.pool and pool.max_time is not None
        ]
        if not request.preemptible and ticket.parent is None:
            for uuid, (waiter, start) in snapshot.plan().claimed.items():
                if uuid in ticket.gpus:
                    kept = f"{explain.job(snapshot.tickets[waiter])} is next on its GPU"
                    limits.append((backfill_limit(start, policy, now) - left, kept))
            for held in snapshot.reservations:
                if held.id not in ticket.reservations and set(held.gpus) & set(ticket.gpus):
                    limits.append(
                        (held.start - now - policy.grace - left, f"its GPU is {explain.reservation(held, now)}")
                    )
        most, because = min(limits, default=(seconds, ""))
        if seconds > most:
            offer = f"\nWhat fits: gpuctl extend {ticket.id} {format_duration(most)}" if most >= 1 else ""
            raise Unavailable(f"job {ticket.id} cannot have {format_duration(seconds)} more: {because}.{offer}")
        time = request.time + seconds
        registration.commit(
            ticket._replace(request=request._replace(time=time), ends=ticket.started + time + policy.grace)
        )
    registration.control_socket.wake_watchers()
    return f"now ends in {format_duration(left + seconds)}"
