"""Choosing GPUs that are close together, and leaving close ones for others."""

from collections.abc import Sequence
from itertools import combinations

from gpurun.model.gpu import FARTHEST
from gpurun.scheduler.gpu_state import GpuState


def distance(one: GpuState, other: GpuState) -> int:
    known = one.gpu.distances
    return known[other.gpu.index] if 0 <= other.gpu.index < len(known) else FARTHEST


def closest(chosen: Sequence[GpuState], options: Sequence[GpuState], count: int) -> list[GpuState]:
    """`chosen`, made up to `count` from `options`.

    Links form nested clusters, so growing a group from each start finds the best one without trying every subset.
    """
    if len(chosen) + len(options) == count:
        return [*chosen, *options]
    loads = {gpu_state: round(gpu_state.load, 2) for gpu_state in (*chosen, *options)}

    def cost(group: list[GpuState]) -> tuple[float, ...]:
        inside = [distance(one, other) for one, other in combinations(group, 2)]
        outside = [distance(one, other) for one in group for other in options if other not in group]
        models = len({gpu_state.gpu.name for gpu_state in group})
        return models, max(inside, default=0), sum(inside), -min(outside), sum(loads[gpu_state] for gpu_state in group)

    return min((_grow([*chosen, start], options, count, loads) for start in options), key=cost)


def _grow(
    group: list[GpuState], options: Sequence[GpuState], count: int, loads: dict[GpuState, float]
) -> list[GpuState]:
    model = group[0].gpu.name
    apart = {
        gpu_state: sum(distance(gpu_state, member) for member in group)
        for gpu_state in options
        if gpu_state not in group
    }
    while len(group) < count:
        nearest = min(apart, key=lambda gpu_state: (gpu_state.gpu.name != model, apart[gpu_state], loads[gpu_state]))
        group.append(nearest)
        apart = {
            gpu_state: total + distance(gpu_state, nearest)
            for gpu_state, total in apart.items()
            if gpu_state is not nearest
        }
    return group
