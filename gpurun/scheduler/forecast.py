"""When each waiter will start, if every job runs to its time limit and nobody else arrives."""

from collections.abc import Iterable, Mapping

from gpurun.model.ticket import Ticket
from gpurun.scheduler.gpu_state import UNKNOWN, GpuState


def forecast(queue: Iterable[Ticket], gpu_states: Mapping[str, GpuState], now: float) -> dict[int, float]:
    """Start times in strict order, for those that do not depend on a job with no limit."""
    occupants = {gpu_state: list(gpu_state.occupants) for gpu_state in gpu_states.values()}
    opens = dict.fromkeys(occupants, now)
    foreseeable = set(gpu_states)
    starts = {}

    def earliest(ticket: Ticket, gpu_state: GpuState) -> float | None:
        staying = (
            occupant
            for occupant in occupants[gpu_state]
            if occupant.leaving or not occupant.gives_way_to(ticket.request)
        )
        ready = gpu_state.ready(ticket.request, staying, opens[gpu_state])
        if ready is None:
            return None
        start = ready[0]
        while held := gpu_state.closed_by(ticket, start):
            start = held.end
        return start

    for ticket in queue:
        if not foreseeable:
            break
        count = ticket.request.gpus
        if ticket.paused or not count or foreseeable.isdisjoint(ticket.eligible):
            continue
        eligible = (gpu_state for uuid, gpu_state in gpu_states.items() if uuid in ticket.eligible)
        options = {gpu_state: when for gpu_state in eligible if (when := earliest(ticket, gpu_state)) is not None}
        if len(options) < count:
            continue
        chosen = sorted(options, key=options.__getitem__)[:count]
        start = options[chosen[-1]]
        if start != UNKNOWN:
            starts[ticket.id] = start
        else:
            foreseeable.difference_update(gpu_state.gpu.uuid for gpu_state in chosen)
        for gpu_state in chosen:
            opens[gpu_state] = start
            occupants[gpu_state] = [
                *(occupant for occupant in occupants[gpu_state] if occupant.end > start),
                gpu_state.newcomer(ticket, start),
            ]
    return starts
