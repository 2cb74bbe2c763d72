"""Making room for a request by evicting as few jobs as possible."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpurun.model.request import Request
from gpurun.model.ticket import PREEMPTED
from gpurun.scheduler.gpu_state import GpuState, Occupant


class Preemption(NamedTuple):
    """GPUs for a request, and the jobs that must be evicted from them first."""

    states: list[GpuState]
    victims: dict[int, Occupant]  # By job id. It is empty if the jobs that are ending anyway make enough room.


def make_room(request: Request, count: int, states: Sequence[GpuState]) -> Preemption | None:
    """The least harmful way to free `count` of these GPUs for `request`, or None if evictions cannot do that."""
    victims_by_gpu = {}
    for state in states:
        victims = _victims_on(state, request)
        if victims is not None:
            victims_by_gpu[state] = victims
    if len(victims_by_gpu) < count:
        return None
    return min((_grow(first, victims_by_gpu, count) for first in victims_by_gpu), key=_harm)


def _victims_on(state: GpuState, request: Request) -> list[Occupant] | None:
    """The jobs to evict so that `request` fits on this GPU, or None if evictions are not enough."""
    staying = [occupant for occupant in state.occupants if not occupant.leaving] + state.incoming
    evictable = [occupant for occupant in staying if occupant.gives_way_to(request)]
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
    """A sort key that puts the leases that do no work first, and then the youngest job."""
    return victim.yields == PREEMPTED, -victim.started


def _harm(preemption: Preemption) -> tuple[float, ...]:
    """A sort key that prefers fewer victims, then fewer that are working, then narrower ones, then younger ones."""
    victims = preemption.victims.values()
    working = sum(victim.yields == PREEMPTED for victim in victims)
    return len(victims), working, sum(victim.width for victim in victims), -sum(victim.started for victim in victims)
