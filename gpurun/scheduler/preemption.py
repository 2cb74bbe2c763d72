"""Making room for a request by evicting as few jobs as possible."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from gpurun.model.request import Request
from gpurun.model.ticket import LINGER, PREEMPTED, STOPPED, SUSPENDED, Claim, Ticket
from gpurun.scheduler.gpu_state import GpuState, Occupant

# The driver frees a job's memory some time after the job has ended, and shows it as unmanaged work until then.
_SETTLE = 30.0
_MAX_REMEMBERED = 256  # This bounds the size of a ticket.


class Preemption(NamedTuple):
    """GPUs for a request, and the jobs that must be evicted from them first."""

    states: list[GpuState]
    victims: dict[int, Occupant]  # By job id. It is empty if the jobs that are ending anyway make enough room.


def make_room(
    waiter: Ticket, count: int, states: Sequence[GpuState], turns_over: Set[int], now: float
) -> Preemption | None:
    """How to free `count` of these GPUs for `waiter`, or None if evictions cannot do that.

    `turns_over` are the suspendable jobs whose turns are over for it.
    """
    room = _least_harmful(waiter.request, count, states, turns_over)
    if room is not None and not room.victims:
        return room
    return _still_clearing(waiter, count, states, turns_over, now) or room


def cause_for(victim: Occupant, turns_over: Set[int]) -> str:
    """A job is suspended rather than ended wherever that is possible."""
    if victim.yields != LINGER and victim.suspendable and (victim.suspendable.has_room or victim.id in turns_over):
        return SUSPENDED
    return victim.yields or PREEMPTED


def _least_harmful(request: Request, count: int, states: Sequence[GpuState], turns_over: Set[int]) -> Preemption | None:
    victims_by_gpu = {}
    for state in states:
        victims = _victims_on(state, request, turns_over)
        if victims is not None:
            victims_by_gpu[state] = victims
    if len(victims_by_gpu) < count:
        return None
    return min((_grow(first, victims_by_gpu, count) for first in victims_by_gpu), key=_harm)


def _still_clearing(
    waiter: Ticket, count: int, states: Sequence[GpuState], turns_over: Set[int], now: float
) -> Preemption | None:
    """The GPUs that jobs have just been evicted from for `waiter`, if only their leftover memory can be in its way."""
    claim = waiter.claim
    if claim is None or claim.evicted_at is None:
        return None
    kept = [
        state
        for state in states
        if state.gpu.uuid in claim.gpus
        and not state.gpu.fault
        and now < claim.evicted_at + state.policy.grace + claim.delay + _SETTLE
    ]
    if len(kept) < count or not all(_is_clearing(state, waiter, turns_over) for state in kept):
        return None
    victims = {victim.id: victim for state in kept for victim in _victims_on(state, waiter.request, turns_over) or ()}
    return Preemption(kept, victims)


def recorded(waiter: Ticket, room: Preemption, now: float) -> Claim | None:
    """The waiter's claim, with the jobs that are evicted for it and the GPUs that they leave."""
    claim = waiter.claim or Claim()
    # A victim's own keeper may have acted on the plan before the waiter's keeper has seen it.
    leaving = [occupant for state in room.states for occupant in state.occupants if occupant.leaving]
    victims = {each.origin for each in (*room.victims.values(), *leaving) if each.yields or each.suspendable}
    if new := sorted(victims.difference(claim.evicted)):
        claim = claim._replace(evicted=(*claim.evicted, *new)[-_MAX_REMEMBERED:], evicted_at=now)
    if not claim.evicted:
        return waiter.claim
    gpus = tuple(sorted(state.gpu.uuid for state in room.states))
    since = now if claim.since is None else claim.since
    moved = claim.moved if gpus == claim.gpus else now
    delay = max([claim.delay, *(occupant.delay for occupant in (*room.victims.values(), *leaving))])
    return claim._replace(gpus=gpus, since=since, moved=moved, idle_since=None, delay=delay)


def evictors(waiting: Iterable[Ticket]) -> dict[int, list[Ticket]]:
    """By `Ticket.origin`, the waiters that have evicted a job. It must stay off the GPUs that they can use.

    A waiter that is stopped may stay so for days, so it keeps nothing from starting.
    """
    found: dict[int, list[Ticket]] = {}
    for waiter in waiting:
        if waiter.claim and waiter.paused != STOPPED:
            for origin in waiter.claim.evicted:
                found.setdefault(origin, []).append(waiter)
    return found


def _gives_way(occupant: Occupant, request: Request, turns_over: Set[int]) -> bool:
    return occupant.id in turns_over or occupant.gives_way_to(request)


def _is_clearing(state: GpuState, waiter: Ticket, turns_over: Set[int]) -> bool:
    """Whether the waiter fits on this GPU, or could once the memory that belongs to no job is free."""
    staying = [occupant for occupant in state.occupants if not _gives_way(occupant, waiter.request, turns_over)]
    staying += state.incoming
    if not staying:
        return True
    if waiter.request.exclusive or any(occupant.exclusive for occupant in staying):
        return False
    return sum(occupant.size for occupant in staying) + state.size_of(waiter.request) <= state.capacity


def _victims_on(state: GpuState, request: Request, turns_over: Set[int]) -> list[Occupant] | None:
    """The jobs to evict so that `request` fits on this GPU, or None if evictions are not enough."""
    staying = [occupant for occupant in state.occupants if not occupant.leaving] + state.incoming
    evictable = [occupant for occupant in staying if _gives_way(occupant, request, turns_over)]
    evictable.sort(key=lambda occupant: (-occupant.size, occupant.id))
    victims = []
    while not state.admits(request, staying):
        if not evictable:
            return None
        # If one more eviction is enough, choose the job that loses least. Otherwise the largest job frees most.
        sufficient = [occupant for occupant in evictable if _fits_without(occupant, staying, state, request)]
        victim = min(sufficient, key=_loss) if sufficient else evictable[0]
        staying.remove(victim)
        evictable.remove(victim)
        victims.append(victim)
    return victims


def _fits_without(victim: Occupant, occupants: Sequence[Occupant], state: GpuState, request: Request) -> bool:
    return state.admits(request, [occupant for occupant in occupants if occupant is not victim])


def _grow(first: GpuState, victims_by_gpu: Mapping[GpuState, list[Occupant]], count: int) -> Preemption:
    """Start with `first`, and keep adding the GPU that costs the fewest new victims until there are `count`."""
    states = [first]
    victims = {victim.id: victim for victim in victims_by_gpu[first]}

    def cost(state: GpuState) -> float:
        # Evicting a job frees all of its GPUs at once, so its cost is divided among them.
        return sum(1 / victim.width for victim in victims_by_gpu[state] if victim.id not in victims)

    while len(states) < count:
        cheapest = min((state for state in victims_by_gpu if state not in states), key=cost)
        states.append(cheapest)
        victims.update((victim.id, victim) for victim in victims_by_gpu[cheapest])
    return Preemption(states, victims)


def _loss(victim: Occupant) -> tuple[bool, float]:
    """A sort key that puts the jobs that lose no work first, and then the youngest job."""
    return _loses_work(victim), -victim.started


def _loses_work(victim: Occupant) -> bool:
    return victim.yields == PREEMPTED and not (victim.suspendable and victim.suspendable.has_room)


def _harm(preemption: Preemption) -> tuple[float, ...]:
    """A sort key that prefers fewer victims, then fewer that lose work, then narrower ones, then younger ones."""
    victims = preemption.victims.values()
    working = sum(map(_loses_work, victims))
    return len(victims), working, sum(victim.width for victim in victims), -sum(victim.started for victim in victims)
