"""Giving a running job more time, on the terms that a new request would get."""

from gpurun.errors import Unavailable, UsageError
from gpurun.host import system
from gpurun.keeper import explain
from gpurun.keeper.post import Post
from gpurun.keeper.sensor import Sensor
from gpurun.ledger import locks
from gpurun.policy.draining import backfill_limit
from gpurun.units import format_duration


def extend(post: Post, sensor: Sensor, seconds: float) -> str:
    machine, ticket = post.machine, post.ticket
    request = ticket.request
    if request.time is None or ticket.started is None or not ticket.gpus:
        raise UsageError(f"job {ticket.id} has no time limit, so there is nothing to extend.")
    if ticket.ending:
        raise UsageError(f"job {ticket.id} is already being ended.")
    reading = sensor.read(system.now() - 1)
    sensor.dismiss()
    with locks.mutex(machine.folder):
        survey = machine.survey(reading)
        policy, now = survey.policy, survey.now
        left = ticket.started + request.time - now
        limits = [
            (pool.max_time - request.time, f"pool {pool.name} allows {format_duration(pool.max_time)} in all")
            for pool in policy.pools
            if pool.name == request.pool and pool.max_time is not None
        ]
        if not request.preemptible and ticket.parent is None:
            for uuid, (waiter, start) in survey.plan().draining.items():
                if uuid in ticket.gpus:
                    kept = f"{explain.job(survey.tickets[waiter])} is next on its GPU"
                    limits.append((backfill_limit(start, policy, now) - left, kept))
            for held in survey.reservations:
                if held.id not in ticket.reservations and set(held.gpus) & set(ticket.gpus):
                    limits.append(
                        (held.start - now - policy.grace - left, f"its GPU is {explain.reservation(held, now)}")
                    )
        most, because = min(limits, default=(seconds, ""))
        if seconds > most:
            offer = f"\nWhat fits: gpuctl extend {ticket.id} {format_duration(most)}" if most >= 1 else ""
            raise Unavailable(f"job {ticket.id} cannot have {format_duration(seconds)} more: {because}.{offer}")
        time = request.time + seconds
        post.commit(ticket._replace(request=request._replace(time=time), ends=ticket.started + time + policy.grace))
    post.door.ring()
    return f"now ends in {format_duration(left + seconds)}"
