"""Claims: keeping GPUs for a waiter that does not fit yet, so that smaller jobs cannot starve it.

A claim leaves GPUs idle, and a long-running job can prolong that for days. Where `scheduler.patience` says that this
costs too much, the claim *rests*: the waiter claims nothing until enough of the jobs that blocked it have ended.
"""

from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from gpurun.model import plan as why
from gpurun.model.ticket import Claim, Ticket
from gpurun.scheduler import patience
from gpurun.scheduler.backfill import backfill_limit
from gpurun.scheduler.gpu_state import UNKNOWN, GpuState, Occupant, max_hold_time
from gpurun.scheduler.lookahead import Others


class _Option(NamedTuple):
    """A GPU that a waiter could claim, and what the waiter would have to wait for there."""

    state: GpuState
    ready: float  # When the waiter can start there.
    must_end: list[Occupant]
    blockers: frozenset[int]  # The jobs that must end first, and whose ends are unknown or far off.
    reserved_until: float  # When the reservations that are in the way end. It is the present if there are none.


def claim_for(
    ticket: Ticket, count: int, states: Sequence[GpuState], others: Others, now: float, *, at_risk: bool
) -> tuple[str, Claim | None]:
    """Claim the `count` GPUs that will serve `ticket` soonest, by setting their `claimant`.

    Returns why the ticket waits, and the claim that it should record. A waiter `at_risk` may miss its deadline.
    """
    previous = ticket.claim or Claim()
    resting_on = tuple(job_id for job_id in previous.resting_on if job_id in others.live_ids)
    no_gpus = previous._replace(gpus=(), since=None, moved=None, idle_since=None, jumped=False, resting_on=resting_on)

    options = _options(ticket, states, now)
    if any(
        each.cannot_suspend for option in options if option.state.gpu.uuid in previous.gpus for each in option.must_end
    ):
        no_gpus = no_gpus._replace(lends=False)  # More such jobs could keep it waiting for ever.
    if len(options) < count:
        return why.OUT_OF_REACH, _unless_empty(no_gpus)
    # A claim for one GPU never keeps a whole one idle, so it has no reason to avoid a long-running job.
    avoided = {*others.long_running, *resting_on} if count > 1 else set()
    chosen = _soonest(options, count, previous, avoided)
    if len(chosen) < count:
        return why.RESTING, _unless_empty(no_gpus)

    if count > 1 and not previous.gpus and not ticket.request.allocation:
        too_long = _not_worth_waiting_for(ticket, chosen, options, others, now)
        affordable = _soonest(options, count, previous, avoided | too_long)
        if len(affordable) == count:
            chosen = affordable
        elif at_risk:  # It claims them all the same, which costs as much as passing others in the queue does.
            no_gpus = no_gpus._replace(jumped=True)
        else:
            passed_since = now if previous.passed_since is None else previous.passed_since
            return why.RESTING, _resting_on(no_gpus, too_long)._replace(passed_since=passed_since)

    return _keep_or_rest(ticket, no_gpus, chosen, options, others, now)


def _keep_or_rest(
    ticket: Ticket, no_gpus: Claim, chosen: Sequence[_Option], options: Sequence[_Option], others: Others, now: float
) -> tuple[str, Claim | None]:
    """Claim the `chosen` GPUs, unless the claim's patience has run out. `no_gpus` is what to record without them."""
    previous = ticket.claim or Claim()
    unclaimed = _unclaimed(chosen)
    uuids = tuple(sorted(state.gpu.uuid for state in unclaimed))
    moved = previous.moved if uuids == previous.gpus and previous.moved is not None else now
    ready = _ready_without_backfill(chosen, moved) if len(unclaimed) == len(chosen) else chosen[-1].ready
    idle_since = _idle_since(previous, chosen, ready, others, now)
    if now >= patience.rests_at(previous._replace(idle_since=idle_since), chosen[0].state.policy):
        blockers = (job_id for option in options for job_id in option.blockers)
        return why.RESTING, _resting_on(no_gpus, blockers)._replace(rests=previous.rests + 1)

    for state in unclaimed:
        state.claimant, state.claimant_start = ticket, ready
    if not _should_record(previous, unclaimed):
        return why.BUSY, _unless_empty(no_gpus)
    since = now if previous.since is None else previous.since
    return why.BUSY, no_gpus._replace(gpus=uuids, since=since, moved=moved, idle_since=idle_since)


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
    blockers = {occupant.id for occupant in must_end if patience.is_far(occupant.end, state.policy, now)}

    if claimant := state.claimant:
        if state.admits(request, [state.as_occupant(claimant, 0.0)]):  # The two can share the GPU.
            ready = max(ready, state.claimant_start)
        else:
            ready = max(ready, state.claimant_start + max_hold_time(claimant.request, state.policy))
            if patience.is_far(ready, state.policy, now):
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
        start = reserved_until = reservation.next_gap(ticket, max_hold_time(ticket.request, state.policy))
        if patience.is_far(start, state.policy, now):
            return None
    return reserved_until


def _soonest(options: Sequence[_Option], count: int, previous: Claim, long_running: Set[int]) -> list[_Option]:
    """Up to `count` options that no long-running job blocks, the soonest first."""

    def rank(option: _Option) -> tuple[float, ...]:
        claimed_by_other = option.state.claimant is not None
        would_move = option.state.gpu.uuid not in previous.gpus
        return option.ready, claimed_by_other, would_move, len(option.blockers)

    usable = [option for option in options if option.blockers.isdisjoint(long_running)]
    return sorted(usable, key=rank)[:count]


def _unclaimed(options: Iterable[_Option]) -> list[GpuState]:
    return [option.state for option in options if option.state.claimant is None]


def _not_worth_waiting_for(
    ticket: Ticket, chosen: Sequence[_Option], options: Sequence[_Option], others: Others, now: float
) -> set[int]:
    """The jobs that will probably run so long that a claim behind them would cost more than its allowance.

    Waiters that could backfill count too: filling the gaps with them postpones the cost, but rarely avoids it.
    """
    spare = [state for state in _unclaimed(chosen) if _has_spare_capacity(state)]
    held_back = sum(other.request.priority >= ticket.request.priority for other in others.could_use(spare))
    if not held_back:
        return set()
    allowance = patience.allowance(ticket.claim or Claim(), len(chosen), spare[0].policy, now)
    return {
        occupant.id
        for option in options
        for occupant in option.must_end
        if occupant.id in option.blockers and held_back * patience.expected_remaining(occupant, now) > allowance
    }


def _idle_since(previous: Claim, chosen: Sequence[_Option], ready: float, others: Others, now: float) -> float | None:
    """Since when the claim has left a whole GPU idle with its start far off, or None if it has not.

    If the start is known, only the time counts in which another waiter is kept off the idle GPUs.
    """
    if not any(option.blockers for option in chosen):
        return None
    idle = [state for state in _unclaimed(chosen) if state.idle]
    if chosen[-1].ready != UNKNOWN:
        limit = backfill_limit(ready, chosen[-1].state.policy, now)
        if all(other.request.time is not None and other.request.time <= limit for other in others.could_use(idle)):
            return None
    if previous.idle_since is None and idle:
        return now
    return previous.idle_since


def _resting_on(claim: Claim, job_ids: Iterable[int]) -> Claim:
    return claim._replace(resting_on=tuple(sorted({*claim.resting_on, *job_ids})))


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
