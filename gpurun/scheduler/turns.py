"""When suspendable jobs take turns with others, beyond giving way to the requests that outrank them."""

from collections.abc import Iterable, Mapping, Sequence

from gpurun.model.settings import Policy
from gpurun.model.ticket import Ticket
from gpurun.scheduler.gpu_state import GpuState, Occupant, suspends


def is_overdue(ticket: Ticket, policy: Policy, now: float) -> bool:
    """Whether a job has been suspended for `max_wait`."""
    return ticket.is_suspended and now - ticket.waiting_since >= policy.max_wait


def over_for(waiter: Ticket, states: Iterable[GpuState], usage: Mapping[int, float], now: float) -> frozenset[int]:
    """The suspendable jobs on these GPUs whose turns are over for `waiter`. `usage` includes the running jobs."""
    return frozenset(
        occupant.id
        for state in states
        for occupant in state.occupants
        if occupant.suspendable and _is_over(occupant, state, waiter, usage, now)
    )


def _is_over(occupant: Occupant, state: GpuState, waiter: Ticket, usage: Mapping[int, float], now: float) -> bool:
    terms, time_slice = occupant.suspendable, state.policy.time_slice
    if terms is None or not state.has_room_to_suspend(occupant.size, waiter.id):
        return False
    if occupant.gives_way_to(waiter.request):  # It may have room only by changing places with the waiter.
        return True
    if terms.is_protected:
        return False
    if is_overdue(waiter, state.policy, now) or suspends(waiter.request, terms.priority):
        return True
    if time_slice is None or now - occupant.started < time_slice:
        return False
    if waiter.request.preemptible or waiter.request.priority < terms.priority or waiter.uid == terms.uid:
        return False
    return usage.get(waiter.uid, 0.0) / waiter.share < usage.get(terms.uid, 0.0) / terms.share


def needs_protection(ticket: Ticket, chosen: Sequence[GpuState], later: Iterable[Ticket], now: float) -> bool:
    """Whether a job that starts now gets a turn. Otherwise a waiter that it has just passed would suspend it at once.

    One that borrows a claimed GPU gets none, and nor does a preemptible one, which would be ended instead.
    """
    request = ticket.request
    if not request.suspendable or request.preemptible:
        return False
    if is_overdue(ticket, chosen[0].policy, now):
        return True
    if any(state.claimant for state in chosen):
        return False
    uuids = {state.gpu.uuid for state in chosen}
    rivals = (other for other in later if not other.paused and suspends(other.request, request.priority))
    return any(not uuids.isdisjoint(other.eligible) for other in rivals)


def behind_their_waiters(queue: list[Ticket], policy: Policy, now: float) -> list[Ticket]:
    """The queue with each suspended job behind the waiter that it has made room for, unless it is overdue."""
    places: dict[int | None, int] = {ticket.id: place for place, ticket in enumerate(queue) if not ticket.paused}

    def position(entry: tuple[int, Ticket]) -> float:
        place, ticket = entry
        other = places.get(ticket.suspension.for_job) if ticket.suspension else None
        if other is None or is_overdue(ticket, policy, now):
            return place
        has_had_its_turn = queue[other].waiting_since > ticket.waiting_since  # And has been suspended in its turn.
        return place if has_had_its_turn else max(place, other + 0.5)

    return [ticket for _, ticket in sorted(enumerate(queue), key=position)]
