"""Which of the GPUs with room a request gets."""

from collections.abc import Sequence

from gpurun.model.request import Request
from gpurun.policy import topology
from gpurun.policy.seats import Seat


def place(request: Request, count: int, options: Sequence[Seat]) -> list[Seat]:
    """The best `count` of `options`, in index order. Topology decides among those that rank alike."""
    ranks = {seat: _rank(request, seat) for seat in options}
    last = sorted(ranks.values())[count - 1]
    better = [seat for seat in options if ranks[seat] < last]
    chosen = topology.closest(better, [seat for seat in options if ranks[seat] == last], count)
    return [seat for seat in options if seat in chosen]


def _rank(request: Request, seat: Seat) -> tuple[float, ...]:
    """Lower is better."""
    uuid = seat.gpu.uuid
    preference = request.prefer.index(uuid) if uuid in request.prefer else len(request.prefer)
    rank = (seat.gpu.ecc_errors > 0, seat.claimant is not None, preference)
    if request.exclusive:
        return rank
    if request.booked:
        # The tightest fit keeps whole GPUs free. Unmanaged work has promised nothing about its size, so it comes last.
        return *rank, seat.unmanaged, seat.idle, seat.room
    return *rank, 0 if seat.idle else round(seat.load, 1)


def weight(request: Request, seats: Sequence[Seat]) -> float:
    """How many GPUs a grant is accounted as. A sharer that booked nothing gets an equal part with those it joins."""
    if request.exclusive:
        return len(seats)
    if request.booked:
        return sum(seat.size_of(request) / max(seat.gpu.capacity, 1) for seat in seats)
    return sum(1 / (len(seat.tenants) + 1) for seat in seats)
