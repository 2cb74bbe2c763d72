"""Reusing the decision about one waiter for similar ones.

A long queue consists mostly of similar requests, which wait for the same reason until a GPU's state changes.
"""

from collections.abc import Collection

from gpurun.model.plan import Wait
from gpurun.model.ticket import Claim, Ticket
from gpurun.scheduler.backfill import backfill_limit
from gpurun.scheduler.gpu_state import UNKNOWN, GpuState


def footprint(ticket: Ticket) -> tuple[object, ...]:
    """What decides whether a waiter fits on GPUs that nobody has claimed or reserved."""
    request = ticket.request
    memory = request.fraction, request.memory, request.saved_memory
    return request.gpus, request.mode, memory, request.drained, ticket.eligible


class Decisions:
    """Why waiters must wait, and what they claim. It must be made anew whenever a GPU's state changes."""

    def __init__(self, states: Collection[GpuState], now: float) -> None:
        self.by_key: dict[tuple[object, ...], tuple[Wait, Claim | None]] = {}
        self._has_turns = any(occupant.suspendable for state in states for occupant in state.occupants)
        self._useful_limit = max((_useful_limit(state, now) for state in states), default=0.0)

    def key(self, ticket: Ticket) -> tuple[object, ...]:
        """All that the decision about a waiter takes from its ticket."""
        request = ticket.request
        time_limit = request.time if request.time is not None and request.time <= self._useful_limit else None
        terms = request.preemptible, request.priority, request.allocation, ticket.reservations, ticket.limits
        turns = request.suspendable, ticket.suspension, (ticket.uid, ticket.share) if self._has_turns else None
        return footprint(ticket), time_limit, ticket.open_ended, terms, turns, ticket.claim


def _useful_limit(state: GpuState, now: float) -> float:
    """The longest time limit that matters on this GPU. A job with a longer one might as well have none."""
    if state.reservations:
        return UNKNOWN
    is_full = any(each.exclusive and not (each.yields or each.leaving or each.suspendable) for each in state.occupants)
    return 0.0 if is_full or state.claimant is None else backfill_limit(state.claimant_start, state.policy, now)
