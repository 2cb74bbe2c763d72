"""How many GPUs a job counts as, for quotas, fair share and reports."""

from collections.abc import Sequence

from gpurun.model.request import Request
from gpurun.model.settings import Policy
from gpurun.model.ticket import Ticket
from gpurun.scheduler.gpu_state import GpuState

_JUMP_FACTOR = 2.0
_SUSPENDABLE_FACTOR = 0.5


def floor(policy: Policy) -> float:
    """The least that a job is charged for each GPU, because it takes one of the GPU's `max_shared` places."""
    return 1 / policy.max_shared


def part(size: int, capacity: int, policy: Policy) -> float:
    """The charge for `size` bytes of one GPU. A GPU whose capacity is unknown is charged in full."""
    if not capacity:
        return 1.0
    return min(max(size / capacity, floor(policy)), 1.0)


def at_grant(request: Request, states: Sequence[GpuState]) -> float:
    """The weight of a grant. A shared job that booked nothing counts as an equal part of each GPU."""
    if request.exclusive:
        return len(states)
    if request.booked:
        return sum(part(state.size_of(request), state.gpu.capacity, state.policy) for state in states)
    return sum(1 / (len(state.occupants) + 1) for state in states)


def for_fair_share(ticket: Ticket) -> float:
    """The weight that adds to a user's usage: more for going ahead for a deadline, and less for being suspendable."""
    return ticket.weight * (_JUMP_FACTOR if ticket.urgent else 1) * (_SUSPENDABLE_FACTOR if ticket.is_discounted else 1)
