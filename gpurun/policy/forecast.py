"""When each waiter will start, if every job runs to its time limit and nobody else arrives."""

from collections.abc import Iterable, Mapping

from gpurun.model.ticket import Ticket
from gpurun.policy.seats import UNKNOWN, Seat


def forecast(queue: Iterable[Ticket], seats: Mapping[str, Seat], now: float) -> dict[int, float]:
    """Start times in strict order, for those that do not depend on a job with no limit."""
    tenants = {seat: list(seat.tenants) for seat in seats.values()}
    opens = dict.fromkeys(tenants, now)
    foreseeable = set(seats)
    starts = {}

    def earliest(ticket: Ticket, seat: Seat) -> float | None:
        staying = (tenant for tenant in tenants[seat] if tenant.leaving or not tenant.gives_way_to(ticket.request))
        ready = seat.ready(ticket.request, staying, opens[seat])
        if ready is None:
            return None
        start = ready[0]
        while held := seat.closed_by(ticket, start):
            start = held.end
        return start

    for ticket in queue:
        if not foreseeable:
            break
        count = ticket.request.gpus
        if ticket.paused or not count or foreseeable.isdisjoint(ticket.eligible):
            continue
        eligible = (seat for uuid, seat in seats.items() if uuid in ticket.eligible)
        options = {seat: when for seat in eligible if (when := earliest(ticket, seat)) is not None}
        if len(options) < count:
            continue
        chosen = sorted(options, key=options.__getitem__)[:count]
        start = options[chosen[-1]]
        if start != UNKNOWN:
            starts[ticket.id] = start
        else:
            foreseeable.difference_update(seat.gpu.uuid for seat in chosen)
        for seat in chosen:
            opens[seat] = start
            tenants[seat] = [*(tenant for tenant in tenants[seat] if tenant.end > start), seat.newcomer(ticket, start)]
    return starts
