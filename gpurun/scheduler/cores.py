"""A job's share of the CPU cores near its GPUs."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpurun.model.gpu import Gpu

_ROUNDING = 1e-6  # Keeps a product such as 2.9999999 from being rounded down to 2.


def share(
    gpus: Sequence[Gpu], part: float, peers: Sequence[Gpu], allowed: Sequence[int], taken: Iterable[int]
) -> list[int]:
    """The CPUs for a job that has `part` of each of `gpus`.

    `allowed` are the CPUs that the caller may use, and `peers` are all the GPUs that those CPUs must serve. GPUs that
    are near the same CPUs get equal slices of them. `allowed` lists sibling threads side by side, so a slice keeps
    them together. `taken` lists a CPU once for each job that is bound to it, and the least used CPUs are chosen first.
    """
    jobs_per_cpu = Counter(taken)
    chosen = set()
    for gpu in gpus:
        cpus = _near_cpus(gpu, allowed)
        neighbours = [peer.uuid for peer in peers if _near_cpus(peer, allowed) == cpus]
        start = len(cpus) * neighbours.index(gpu.uuid) // len(neighbours)
        count = max(int(len(cpus) * part / len(neighbours) + _ROUNDING), 1)
        own_slice_first = cpus[start:] + cpus[:start]
        picked = sorted(own_slice_first, key=lambda cpu: jobs_per_cpu[cpu])[:count]
        jobs_per_cpu.update(picked)
        chosen.update(picked)
    return sorted(chosen)


def _near_cpus(gpu: Gpu, allowed: Sequence[int]) -> list[int]:
    """The allowed CPUs that are near `gpu`, or all of them if none is."""
    bitmask = int(gpu.near_cpus or "0", 16)
    near = [cpu for cpu in allowed if bitmask & (1 << cpu)]
    return near or list(allowed)
