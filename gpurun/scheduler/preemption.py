"""Making room by ending as few jobs as will do."""

from collections.abc import Sequence
from typing import NamedTuple

from gpurun.model.request import Request
from gpurun.model.ticket import PREEMPTED
from gpurun.scheduler.gpu_state import GpuState, Occupant


class Clearing(NamedTuple):
    gpu_states: list[GpuState]
    victims: dict[int, Occupant]  # Empty if those who are leaving anyway are enough.


def clear_for(request: Request, count: int, gpu_states: Sequence[GpuState]) -> Clearing | None:
    needs = {gpu_state: victims for gpu_state in gpu_states if (victims := _victims_on(gpu_state, request)) is not None}
    if len(needs) < count:
        return None
    return min((_grow(start, needs, count) for start in needs), key=_harm)


def _victims_on(gpu_state: GpuState, request: Request) -> list[Occupant] | None:
    staying = [*(occupant for occupant in gpu_state.occupants if not occupant.leaving), *gpu_state.incoming]
    candidates = sorted(
        (occupant for occupant in staying if occupant.gives_way_to(request)), key=lambda t: (-t.size, t.id)
    )
    victims: list[Occupant] = []
    while not gpu_state.admits(request, staying):
        if not candidates:
            return None
        # If one more is enough, take the one that loses least. Otherwise the largest gets there soonest.
        enough = [one for one in candidates if gpu_state.admits(request, [t for t in staying if t is not one])]
        victim = min(enough, key=_loss) if enough else candidates[0]
        for group in (staying, candidates):
            group.remove(victim)
        victims.append(victim)
    return victims


def _grow(start: GpuState, needs: dict[GpuState, list[Occupant]], count: int) -> Clearing:
    """Add the gpu_state that costs fewest new victims, again and again. A job on several GPUs clears them all at once."""
    clearing = Clearing([start], {victim.id: victim for victim in needs[start]})
    while len(clearing.gpu_states) < count:
        cheapest = min(
            (gpu_state for gpu_state in needs if gpu_state not in clearing.gpu_states),
            key=lambda gpu_state: sum(
                1 / victim.width for victim in needs[gpu_state] if victim.id not in clearing.victims
            ),
        )
        clearing.gpu_states.append(cheapest)
        clearing.victims.update((victim.id, victim) for victim in needs[cheapest])
    return clearing


def _loss(victim: Occupant) -> tuple[bool, float]:
    """Leases that do no work go first, then the youngest job."""
    return victim.yields == PREEMPTED, -victim.started


def _harm(clearing: Clearing) -> tuple[float, ...]:
    victims = clearing.victims.values()
    working = sum(victim.yields == PREEMPTED for victim in victims)
    return len(victims), working, sum(victim.width for victim in victims), -sum(victim.started for victim in victims)
