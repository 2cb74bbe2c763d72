"""Making room by ending as few jobs as will do."""

from collections.abc import Sequence
from typing import NamedTuple

from gpurun.model.request import Request
from gpurun.model.ticket import PREEMPTED
from gpurun.policy.seats import Seat, Tenant


class Clearing(NamedTuple):
    seats: list[Seat]
    victims: dict[int, Tenant]  # Empty if those who are leaving anyway are enough.


def clear_for(request: Request, count: int, seats: Sequence[Seat]) -> Clearing | None:
    needs = {seat: victims for seat in seats if (victims := _victims_on(seat, request)) is not None}
    if len(needs) < count:
        return None
    return min((_grow(start, needs, count) for start in needs), key=_harm)


def _victims_on(seat: Seat, request: Request) -> list[Tenant] | None:
    staying = [*(tenant for tenant in seat.tenants if not tenant.leaving), *seat.incoming]
    candidates = sorted((tenant for tenant in staying if tenant.gives_way_to(request)), key=lambda t: (-t.size, t.id))
    victims: list[Tenant] = []
    while not seat.admits(request, staying):
        if not candidates:
            return None
        # If one more is enough, take the one that loses least. Otherwise the largest gets there soonest.
        enough = [one for one in candidates if seat.admits(request, [t for t in staying if t is not one])]
        victim = min(enough, key=_loss) if enough else candidates[0]
        for group in (staying, candidates):
            group.remove(victim)
        victims.append(victim)
    return victims


def _grow(start: Seat, needs: dict[Seat, list[Tenant]], count: int) -> Clearing:
    """Add the seat that costs fewest new victims, again and again. A job on several GPUs clears them all at once."""
    clearing = Clearing([start], {victim.id: victim for victim in needs[start]})
    while len(clearing.seats) < count:
        cheapest = min(
            (seat for seat in needs if seat not in clearing.seats),
            key=lambda seat: sum(1 / victim.width for victim in needs[seat] if victim.id not in clearing.victims),
        )
        clearing.seats.append(cheapest)
        clearing.victims.update((victim.id, victim) for victim in needs[cheapest])
    return clearing


def _loss(victim: Tenant) -> tuple[bool, float]:
    """Leases that do no work go first, then the youngest job."""
    return victim.yields == PREEMPTED, -victim.started


def _harm(clearing: Clearing) -> tuple[float, ...]:
    victims = clearing.victims.values()
    working = sum(victim.yields == PREEMPTED for victim in victims)
    return len(victims), working, sum(victim.width for victim in victims), -sum(victim.started for victim in victims)
