"""Claims: keeping GPUs for a waiter that does not fit yet, so that smaller jobs cannot starve it.

A claim leaves GPUs idle, and a job with no time limit can prolong that without end. So once a whole GPU has been idle
for `drain_patience`, the claim *rests*: the waiter claims nothing until enough of the jobs that blocked it have ended.
"""

import math
from collections.abc import Sequence, Set
from typing import NamedTuple

from gpurun.model import plan as why
from gpurun.model.settings import Policy
from gpurun.model.ticket import Claim, Ticket
from gpurun.scheduler.gpu_state import UNKNOWN, GpuState, Occupant, max_hold_time

_PATIENCE_GROWTH = 4.0  # After each rest, a claim may leave a GPU idle this many times longer.


class _Option(NamedTuple):
    """A GPU that a waiter could claim, and what the waiter would have to wait for there."""

    state: GpuState
    ready: float  # When the waiter can start there.
    must_end: list[Occupant]
    blockers: frozenset[int]  # The jobs that must end first and have no known end.
    reserved_until: float  # When the reservations that are in the way end. It is the present if there are none.


def claim_for(
    ticket: Ticket, count: int, states: Sequence[GpuState], long_running: Set[int], live_ids: Set[int], now: float
) -> tuple[str, Claim | None]:
    """Claim the `count` GPUs that will serve `ticket` soonest, by setting their `claimant`.

    Returns why the ticket waits, and the claim that it should record. `long_running` are the jobs that have made an
    earlier waiter's claim rest, and `live_ids` are all the jobs in this queue, running or waiting.
    """
    previous = ticket.claim or Claim()
    resting_on = tuple(job_id for job_id in previous.resting_on if job_id in live_ids)
    past_rests = Claim(rests=previous.rests, resting_on=resting_on)

    options = _options(ticket, states, now)
    if len(options) < count:
        return why.OUT_OF_REACH, _unless_empty(past_rests)
    chosen = _soonest(options, count, previous, long_running | set(resting_on))
    if len(chosen) < count:
        return why.RESTING, _unless_empty(past_rests)

    unclaimed = [option.state for option in chosen if option.state.claimant is None]
    ready = chosen[-1].ready
    idle_since = _idle_since(previous, unclaimed, ready, now)
    if now >= rests_at(previous._replace(idle_since=idle_since), states[0].policy):
        return why.RESTING, _begin_rest(past_rests, options)

    uuids = tuple(sorted(state.gpu.uuid for state in unclaimed))
    moved = previous.moved if uuids == previous.gpus and previous.moved is not None else now
    if len(unclaimed) == count:
        ready = _ready_without_backfill(chosen, moved)
    for state in unclaimed:
        state.claimant, state.claimant_start = ticket, ready

    if not _should_record(previous, unclaimed):
        return why.BUSY, _unless_empty(past_rests)
    since = now if previous.since is None else previous.since
    return why.BUSY, past_rests._replace(gpus=uuids, since=since, moved=moved, idle_since=idle_since)


def rests_at(claim: Claim, policy: Policy) -> float:
    """When `claim` will have left a GPU idle for too long, and must rest."""
    if claim.idle_since is None:
        return UNKNOWN
    return claim.idle_since + policy.drain_patience * math.pow(_PATIENCE_GROWTH, claim.rests)


def _options(ticket: Ticket, states: Sequence[GpuState], now: float) -> list[_Option]:
    options = (_option(ticket, state, now) for state in states)
    return [option for option in options if option is not None]


def _option(ticket: Ticket, state: GpuState, now: float) -> _Option | None:
    """What `ticket` would have to wait for on this GPU, or None if the GPU is not worth claiming."""
    request = ticket.request
    fits = state.ready(request, state.occupants, now)
    if fits is None:
        return None
    ready, must_end = fits
    blockers = {occupant.id for occupant in must_end if occupant.end == UNKNOWN}

    if claimant := state.claimant:
        if state.admits(request, [state.as_occupant(claimant, 0.0)]):  # The two can share the GPU.
            ready = max(ready, state.claimant_start)
        else:
            ready = max(ready, state.claimant_start + max_hold_time(claimant.request, state.policy))
            if ready == UNKNOWN:
                blockers.add(claimant.id)

    reserved_until = _after_reservations(ticket, state, now if ready == UNKNOWN else max(ready, now), now)
    if reserved_until is None:
        return None
    return _Option(state, max(ready, reserved_until), must_end, frozenset(blockers), reserved_until)


def _after_reservations(ticket: Ticket, state: GpuState, start: float, now: float) -> float | None:
    """When the reservations end that keep `ticket` from starting at `start`, or `now` if there are none.

    Returns None if their end is too far off to keep other GPUs idle until then.
    """
    reserved_until = now
    while reservation := state.blocking_reservation(ticket, start):
        if reservation.end > now + state.policy.drain_patience:
            return None
        start = reserved_until = reservation.end
    return reserved_until


def _soonest(options: Sequence[_Option], count: int, previous: Claim, long_running: Set[int]) -> list[_Option]:
    """Up to `count` options that no long-running job blocks, the soonest first."""

    def rank(option: _Option) -> tuple[float, ...]:
        claimed_by_other = option.state.claimant is not None
        would_move = option.state.gpu.uuid not in previous.gpus
        return option.ready, claimed_by_other, would_move, len(option.blockers)

    usable = [option for option in options if option.blockers.isdisjoint(long_running)]
    return sorted(usable, key=rank)[:count]


def _idle_since(previous: Claim, states: Sequence[GpuState], ready: float, now: float) -> float | None:
    """Since when the claim has left a whole GPU idle with no known start time, or None if it has not."""
    if ready != UNKNOWN:
        return None
    if previous.idle_since is None and any(state.idle for state in states):
        return now
    return previous.idle_since


def _begin_rest(past_rests: Claim, options: Sequence[_Option]) -> Claim:
    """A claim that holds no GPU, and remembers the jobs that have blocked it."""
    blockers = set(past_rests.resting_on)
    for option in options:
        blockers |= option.blockers
    return Claim(rests=past_rests.rests + 1, resting_on=tuple(sorted(blockers)))


def _ready_without_backfill(chosen: Sequence[_Option], moved: float) -> float:
    """When the waiter could start if no job had been backfilled since it claimed these GPUs at `moved`.

    Time limits are mostly overestimates. If backfilled jobs could justify more backfill, they would use up all the
    slack that the waiter gains when a job ends early.
    """
    ends = []
    for option in chosen:
        ends.append(option.reserved_until)
        ends.extend(occupant.end for occupant in option.must_end if occupant.started <= moved)
    return max(ends)


def _should_record(previous: Claim, claimed: Sequence[GpuState]) -> bool:
    """Whether the ticket should record its claim, which moves it up the queue.

    A claim is recorded from the time when it first leaves capacity unused, which reordering the queue would waste.
    """
    if not claimed:
        return False
    return bool(previous.gpus) or any(_has_spare_capacity(state) for state in claimed)


def _has_spare_capacity(state: GpuState) -> bool:
    """Whether the GPU is empty, or has room for one more job like those on it."""
    if not state.occupants:
        return True
    if len(state.occupants) >= state.policy.max_shared or any(occupant.exclusive for occupant in state.occupants):
        return False
    return state.room >= min(occupant.size for occupant in state.occupants)


def _unless_empty(claim: Claim) -> Claim | None:
    return None if claim == Claim() else claim
