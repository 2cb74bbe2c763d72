"""The rest of the queue, as it matters to the waiter that is being served."""

from collections import deque
from collections.abc import Iterable, Sequence

from gpurun.model.ticket import Ticket
from gpurun.scheduler.gpu_state import GpuState
from gpurun.scheduler.quotas import Quotas
from gpurun.scheduler.similar import footprint


class Others:
    """The other jobs of one scheduling pass."""

    def __init__(self, tickets: Iterable[Ticket], quotas: Quotas, now: float) -> None:
        self.live_ids = {ticket.id for ticket in tickets}  # Running or waiting.
        self.long_running: set[int] = set()  # The jobs that have made an earlier waiter's claim rest.
        self.unserved: deque[Ticket] = deque()  # The later waiters, in order.
        self._quotas = quotas
        self._now = now

    def could_use(self, states: Sequence[GpuState]) -> list[Ticket]:
        """The later waiters that only a claim would keep from starting on these GPUs now."""
        if not states:
            return []
        any_reserved = any(state.reservations for state in states)
        fits: dict[tuple[object, ...], bool] = {}
        found = []
        for ticket in self.unserved:
            request = ticket.request
            if ticket.paused or request.preemptible or not request.gpus or request.gpus > len(states):
                continue
            key = footprint(ticket), ticket.reservations, (request.time, ticket.open_ended) if any_reserved else None
            if key not in fits:
                fits[key] = sum(self._has_room(state, ticket) for state in states) >= request.gpus
            if fits[key] and not self._quotas.exceeded_by(ticket):
                found.append(ticket)
        return found

    def _has_room(self, state: GpuState, ticket: Ticket) -> bool:
        is_open = state.gpu.uuid in ticket.eligible and not state.blocking_reservation(ticket, self._now)
        return is_open and state.admits(ticket.request)
