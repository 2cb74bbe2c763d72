"""When each waiter will start, if every job runs to its time limit and no other request arrives."""

from collections.abc import Iterable, Mapping

from gpurun.model.ticket import Ticket
from gpurun.scheduler.gpu_state import UNKNOWN, GpuState, max_hold_time


class _Timeline:
    """One GPU's future, as the waiters are placed on it one after another."""

    def __init__(self, state: GpuState, now: float) -> None:
        self._state = state
        self._occupants = state.occupants
        self._last_start = now  # No waiter starts on this GPU before one that is ahead of it.

    def earliest_start(self, ticket: Ticket) -> float | None:
        """When `ticket` can start on this GPU, or None if it never fits."""
        fits = self._state.ready(ticket.request, self._occupants, self._last_start)
        if fits is None:
            return None
        start, _ = fits
        while reservation := self._state.blocking_reservation(ticket, start):
            start = reservation.next_gap(ticket, max_hold_time(ticket.request, self._state.policy))
            if start == UNKNOWN:
                return None
        return start

    def place(self, ticket: Ticket, start: float) -> None:
        self._last_start = start
        self._occupants = [occupant for occupant in self._occupants if occupant.end > start]
        self._occupants.append(self._state.as_occupant(ticket, start))


def forecast(queue: Iterable[Ticket], states: Mapping[str, GpuState], now: float) -> dict[int, float]:
    """The start times, by job id, if the queue is served strictly in order.

    A waiter whose start depends on a job with no time limit is left out.
    """
    timelines = {uuid: _Timeline(state, now) for uuid, state in states.items()}
    predictable = set(states)  # The GPUs on which every waiter so far has a known start.
    starts = {}
    for ticket in queue:
        if not predictable:
            break
        count = ticket.request.gpus
        if ticket.paused or not count or predictable.isdisjoint(ticket.eligible):
            continue
        earliest = _earliest_starts(ticket, timelines)
        if len(earliest) < count:
            continue
        chosen = sorted(earliest, key=lambda uuid: earliest[uuid])[:count]
        start = earliest[chosen[-1]]
        if start == UNKNOWN:
            predictable.difference_update(chosen)
        else:
            starts[ticket.id] = start
        for uuid in chosen:
            timelines[uuid].place(ticket, start)
    return starts


def _earliest_starts(ticket: Ticket, timelines: Mapping[str, _Timeline]) -> dict[str, float]:
    """By UUID, when `ticket` can start on each of its eligible GPUs that will ever have room for it."""
    earliest = {}
    for uuid, timeline in timelines.items():
        if uuid in ticket.eligible:
            start = timeline.earliest_start(ticket)
            if start is not None:
                earliest[uuid] = start
    return earliest
