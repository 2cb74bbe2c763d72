"""Which of the GPUs with room a request gets."""

from collections.abc import Sequence

from gpurun.model.request import Request
from gpurun.scheduler import topology
from gpurun.scheduler.gpu_state import GpuState


def place(request: Request, count: int, options: Sequence[GpuState]) -> list[GpuState]:
    """The best `count` of `options`, in index order. Topology decides among those that rank alike."""
    ranks = {state: _rank(request, state) for state in options}
    cutoff = sorted(ranks.values())[count - 1]
    better = [state for state in options if ranks[state] < cutoff]
    tied = [state for state in options if ranks[state] == cutoff]
    chosen = topology.closest(better, tied, count)
    return [state for state in options if state in chosen]


def _rank(request: Request, state: GpuState) -> tuple[float, ...]:
    """A sort key that puts the best GPU for `request` first."""
    uuid = state.gpu.uuid
    preference = request.prefer.index(uuid) if uuid in request.prefer else len(request.prefer)
    rank = (state.gpu.ecc_errors > 0, state.claimant is not None, bool(state.suspended), preference)
    if request.exclusive:
        return rank
    if request.booked:
        # The tightest fit keeps whole GPUs free. GPUs with unmanaged work come last, because that work may grow.
        return *rank, state.unmanaged, state.idle, state.room
    load = 0 if state.idle else round(state.load, 1)
    return *rank, load
