"""Which of the GPUs with room a request gets."""

from collections.abc import Sequence

from gpurun.model.request import Request
from gpurun.scheduler import topology
from gpurun.scheduler.gpu_state import GpuState


def place(request: Request, count: int, options: Sequence[GpuState]) -> list[GpuState]:
    """The best `count` of `options`, in index order. Topology decides among those that rank alike."""
    ranks = {gpu_state: _rank(request, gpu_state) for gpu_state in options}
    last = sorted(ranks.values())[count - 1]
    better = [gpu_state for gpu_state in options if ranks[gpu_state] < last]
    chosen = topology.closest(better, [gpu_state for gpu_state in options if ranks[gpu_state] == last], count)
    return [gpu_state for gpu_state in options if gpu_state in chosen]


def _rank(request: Request, gpu_state: GpuState) -> tuple[float, ...]:
    """Lower is better."""
    uuid = gpu_state.gpu.uuid
    preference = request.prefer.index(uuid) if uuid in request.prefer else len(request.prefer)
    rank = (gpu_state.gpu.ecc_errors > 0, gpu_state.claimant is not None, preference)
    if request.exclusive:
        return rank
    if request.booked:
        # The tightest fit keeps whole GPUs free. Unmanaged work has promised nothing about its size, so it comes last.
        return *rank, gpu_state.unmanaged, gpu_state.idle, gpu_state.room
    return *rank, 0 if gpu_state.idle else round(gpu_state.load, 1)


def weight(request: Request, gpu_states: Sequence[GpuState]) -> float:
    """How many GPUs a grant is accounted as. A sharer that booked nothing gets an equal part with those it joins."""
    if request.exclusive:
        return len(gpu_states)
    if request.booked:
        return sum(gpu_state.size_of(request) / max(gpu_state.gpu.capacity, 1) for gpu_state in gpu_states)
    return sum(1 / (len(gpu_state.occupants) + 1) for gpu_state in gpu_states)
