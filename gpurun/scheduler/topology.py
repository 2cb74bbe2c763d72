"""Choosing GPUs that are close together, without splitting up close ones that other jobs could use."""

from collections.abc import Mapping, Sequence
from itertools import combinations

from gpurun.model.gpu import FARTHEST
from gpurun.scheduler.gpu_state import GpuState


def closest(chosen: Sequence[GpuState], options: Sequence[GpuState], count: int) -> list[GpuState]:
    """`chosen`, plus as many of `options` as make the best-connected group of `count` GPUs.

    Links form nested clusters, so growing a group from each option finds the best one without trying every subset.
    """
    if len(chosen) + len(options) == count:
        return [*chosen, *options]
    loads = {state: round(state.load, 2) for state in (*chosen, *options)}
    groups = (_grow([*chosen, first], options, count, loads) for first in options)
    return min(groups, key=lambda group: _cost(group, options, loads))


def _grow(
    group: list[GpuState], options: Sequence[GpuState], count: int, loads: Mapping[GpuState, float]
) -> list[GpuState]:
    """Keep adding the nearest option to `group` until it has `count` GPUs. GPUs of its first one's model go first."""
    model = group[0].gpu.name
    distance_to_group = {
        state: sum(_distance(state, member) for member in group) for state in options if state not in group
    }

    def rank(state: GpuState) -> tuple[float, ...]:
        return state.gpu.name != model, distance_to_group[state], loads[state]

    while len(group) < count:
        nearest = min(distance_to_group, key=rank)
        group.append(nearest)
        del distance_to_group[nearest]
        for state in distance_to_group:
            distance_to_group[state] += _distance(state, nearest)
    return group


def _cost(group: Sequence[GpuState], options: Sequence[GpuState], loads: Mapping[GpuState, float]) -> tuple[float, ...]:
    """A sort key that prefers one model, then short links inside the group, then long links out, then low load."""
    model_count = len({state.gpu.name for state in group})
    left_over = [state for state in options if state not in group]
    inside = [_distance(one, other) for one, other in combinations(group, 2)]
    outside = [_distance(one, other) for one in group for other in left_over]
    return model_count, max(inside, default=0), sum(inside), -min(outside), sum(loads[state] for state in group)


def _distance(one: GpuState, other: GpuState) -> int:
    distances = one.gpu.distances
    return distances[other.gpu.index] if 0 <= other.gpu.index < len(distances) else FARTHEST
