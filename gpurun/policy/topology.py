"""Choosing GPUs that are close together, and leaving close ones for others."""

from collections.abc import Sequence
from itertools import combinations

from gpurun.model.gpu import FARTHEST
from gpurun.policy.seats import Seat


def distance(one: Seat, other: Seat) -> int:
    known = one.gpu.distances
    return known[other.gpu.index] if 0 <= other.gpu.index < len(known) else FARTHEST


def closest(chosen: Sequence[Seat], options: Sequence[Seat], count: int) -> list[Seat]:
    """`chosen`, made up to `count` from `options`.

    Links form nested clusters, so growing a group from each start finds the best one without trying every subset.
    """
    if len(chosen) + len(options) == count:
        return [*chosen, *options]
    loads = {seat: round(seat.load, 2) for seat in (*chosen, *options)}

    def cost(group: list[Seat]) -> tuple[float, ...]:
        inside = [distance(one, other) for one, other in combinations(group, 2)]
        outside = [distance(one, other) for one in group for other in options if other not in group]
        models = len({seat.gpu.name for seat in group})
        return models, max(inside, default=0), sum(inside), -min(outside), sum(loads[seat] for seat in group)

    return min((_grow([*chosen, start], options, count, loads) for start in options), key=cost)


def _grow(group: list[Seat], options: Sequence[Seat], count: int, loads: dict[Seat, float]) -> list[Seat]:
    model = group[0].gpu.name
    apart = {seat: sum(distance(seat, member) for member in group) for seat in options if seat not in group}
    while len(group) < count:
        nearest = min(apart, key=lambda seat: (seat.gpu.name != model, apart[seat], loads[seat]))
        group.append(nearest)
        apart = {seat: total + distance(seat, nearest) for seat, total in apart.items() if seat is not nearest}
    return group
