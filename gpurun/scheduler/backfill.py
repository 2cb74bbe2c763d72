"""Keeping GPUs for a waiter that does not fit yet, without idling them for longer than is reasonable."""

import math
from collections.abc import Sequence, Set
from typing import NamedTuple

from gpurun.model import plan as why
from gpurun.model.request import Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import Claim, Ticket
from gpurun.scheduler.gpu_state import UNKNOWN, GpuState, Occupant, span

_PATIENCE_GROWTH = 4.0


class _Option(NamedTuple):
    when: float
    blockers: frozenset[int]  # Those that must go first and have no known end.
    gpu_state: GpuState
    going: list[Occupant]
    reserved_until: float


def longest_run(gpu_state: GpuState, ticket: Ticket, now: float) -> float:
    """The longest time limit with which `ticket` may start here now, given claims and reservations."""
    policy = gpu_state.policy
    if gpu_state.incoming:
        return 0.0
    if ticket.request.preemptible:
        return UNKNOWN
    reserved = min(
        (held.start for held in gpu_state.reservations if held.id not in ticket.reservations), default=UNKNOWN
    )
    claimed = gpu_state.claimant is not None and not gpu_state.reserved_for(ticket, now)
    return min(
        reserved - now - policy.grace, backfill_limit(gpu_state.claimed_for, policy, now) if claimed else UNKNOWN
    )


def may_use(gpu_state: GpuState, ticket: Ticket, now: float) -> bool:
    time = ticket.request.time
    return (UNKNOWN if time is None else time) <= longest_run(gpu_state, ticket, now)


def backfill_limit(ready: float, policy: Policy, now: float) -> float:
    """The longest run that may use a GPU whose claimant can start at `ready`."""
    if ready == UNKNOWN:  # Refusing everyone could idle this GPU for days.
        return policy.backfill_window
    return ready - now - policy.grace


def claim_for(
    ticket: Ticket, count: int, gpu_states: Sequence[GpuState], long_running: Set[int], present: Set[int], now: float
) -> tuple[str, Claim | None]:
    """Claim the gpu_states that will serve `ticket` soonest. Returns why it waits, and what its ticket should record.

    `long_running` are the jobs that have outlasted an earlier waiter's patience; `present` are all live tickets.
    """
    old = ticket.claim or Claim()
    resting = Claim(rests=old.rests, resting_on=tuple(job for job in old.resting_on if job in present))
    options = [option for gpu_state in gpu_states if (option := _option(ticket, gpu_state, now))]
    if len(options) < count:
        return why.OUT_OF_REACH, _worth_keeping(resting)
    avoided = long_running | set(resting.resting_on)
    usable = [option for option in options if not option.blockers & avoided]
    if len(usable) < count:
        return why.RESTING, _worth_keeping(resting)

    usable.sort(
        key=lambda o: (o.when, bool(o.gpu_state.claimant), o.gpu_state.gpu.uuid not in old.gpus, len(o.blockers))
    )
    ready = usable[count - 1].when
    mine = [option.gpu_state for option in usable[:count] if option.gpu_state.claimant is None]
    idle_since = old.idle_since if ready == UNKNOWN else None
    if ready == UNKNOWN and idle_since is None and any(gpu_state.idle for gpu_state in mine):
        idle_since = now
    if now >= rests_at(old._replace(idle_since=idle_since), gpu_states[0].policy):
        blockers = set(resting.resting_on).union(*(option.blockers for option in options))
        return why.RESTING, Claim(rests=old.rests + 1, resting_on=tuple(sorted(blockers)))

    # Limits are mostly overestimates. If backfilled jobs could justify more backfill, they would use up all the slack.
    gpus = tuple(sorted(gpu_state.gpu.uuid for gpu_state in mine))
    moved = old.moved if gpus == old.gpus and old.moved is not None else now
    if len(mine) == count:
        blocking = (each.end for option in usable[:count] for each in option.going if each.started <= moved)
        ready = max([*blocking, *(option.reserved_until for option in usable[:count])])
    for gpu_state in mine:
        gpu_state.claimant, gpu_state.claimed_for = ticket, ready
    if not mine or not (old.gpus or any(map(_has_spare, mine))):
        return why.BUSY, _worth_keeping(resting)
    since = now if old.since is None else old.since
    return why.BUSY, resting._replace(gpus=gpus, since=since, moved=moved, idle_since=idle_since)


def rests_at(claim: Claim, policy: Policy) -> float:
    """When the others' patience with `claim` runs out."""
    if claim.idle_since is None:
        return UNKNOWN
    return claim.idle_since + policy.drain_patience * math.pow(_PATIENCE_GROWTH, claim.rests)


def _option(ticket: Ticket, gpu_state: GpuState, now: float) -> _Option | None:
    request = ticket.request
    staying = [occupant for occupant in gpu_state.occupants if occupant.leaving or not occupant.gives_way_to(request)]
    ready = gpu_state.ready(request, staying, now)
    if ready is None:
        return None
    when, blockers = ready[0], {occupant.id for occupant in ready[1] if occupant.end == UNKNOWN}
    if gpu_state.claimant is not None and not _fit_together(gpu_state, gpu_state.claimant, request):
        when = max(when, gpu_state.claimed_for + span(gpu_state.claimant.request, gpu_state.policy))
        if when == UNKNOWN:
            blockers.add(gpu_state.claimant.id)
    elif gpu_state.claimant is not None:
        when = max(when, gpu_state.claimed_for)
    opens = now
    while held := gpu_state.closed_by(ticket, opens if when == UNKNOWN else max(when, opens)):
        if held.end > now + gpu_state.policy.drain_patience:  # Too far off to keep other GPUs idle for.
            return None
        opens = held.end
    return _Option(max(when, opens), frozenset(blockers), gpu_state, ready[1], opens)


def _fit_together(gpu_state: GpuState, claimant: Ticket, request: Request) -> bool:
    return gpu_state.admits(request, [gpu_state.newcomer(claimant, 0.0)])


def _has_spare(gpu_state: GpuState) -> bool:
    """Whether capacity stands idle here: the whole GPU, or room for one more job like those on it."""
    if not gpu_state.occupants:
        return True
    if len(gpu_state.occupants) >= gpu_state.policy.max_shared or any(
        occupant.exclusive for occupant in gpu_state.occupants
    ):
        return False
    return gpu_state.room >= min(occupant.size for occupant in gpu_state.occupants)


def _worth_keeping(claim: Claim) -> Claim | None:
    return None if claim == Claim() else claim
