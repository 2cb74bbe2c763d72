"""Backfill: letting a job use a claimed or reserved GPU if it will end before the GPU is needed."""

from gpurun.model.settings import Policy
from gpurun.model.ticket import Ticket
from gpurun.scheduler.gpu_state import UNKNOWN, GpuState, suspends


def may_use(state: GpuState, ticket: Ticket, now: float, *, borrowing: bool = True) -> bool:
    """Whether the claims and reservations on this GPU let `ticket` start there now."""
    time_limit = UNKNOWN if ticket.request.time is None else ticket.request.time
    return time_limit <= longest_run(state, ticket, now, borrowing=borrowing)


def longest_run(state: GpuState, ticket: Ticket, now: float, *, borrowing: bool = True) -> float:
    """The longest time limit with which `ticket` may start on this GPU now. UNKNOWN means that it needs none."""
    if state.incoming:
        return 0.0
    if ticket.request.preemptible:
        return UNKNOWN
    limit = UNKNOWN
    for reservation in state.reservations:
        if reservation.keeps_off(ticket, now):
            limit = min(limit, reservation.start - now - state.policy.grace)
    claimant = state.claimant
    if claimant is None or state.reserved_for(ticket, now) or (borrowing and may_borrow(state, ticket, claimant)):
        return limit
    return min(limit, backfill_limit(state.claimant_start, state.policy, now))


def may_borrow(state: GpuState, ticket: Ticket, claimant: Ticket) -> bool:
    """Whether `ticket` may use a claimed GPU because it can be suspended when the claimant is ready."""
    request = ticket.request
    if not request.suspendable or (claimant.claim and not claimant.claim.lends):
        return False
    return suspends(claimant.request, request.priority) and state.has_room_to_suspend(state.size_of(request), ticket.id)


def backfill_limit(ready: float, policy: Policy, now: float) -> float:
    """The longest time limit for a job on a GPU whose claimant can start at `ready`."""
    if ready == UNKNOWN:  # Refusing everyone could idle this GPU for days.
        return policy.backfill_window
    return ready - now - policy.grace
