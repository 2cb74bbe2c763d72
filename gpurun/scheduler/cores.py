"""A job's share of the cores near its GPUs."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpurun.model.gpu import Gpu


def share(
    gpus: Sequence[Gpu], part: float, peers: Sequence[Gpu], allowed: Sequence[int], taken: Iterable[int]
) -> list[int]:
    """`peers` are all the GPUs that the caller's `allowed` cores must serve, and `part` is how much of each it has.

    GPUs with the same near cores get equal slices. `allowed` has sibling threads side by side, so slices keep them so.
    """

    def near(gpu: Gpu) -> list[int]:
        return [cpu for cpu in allowed if int(gpu.near_cpus or "0", 16) >> cpu & 1] or list(allowed)

    users, chosen = Counter(taken), set()
    for gpu in gpus:
        cpus = near(gpu)
        rivals = [peer.uuid for peer in peers if near(peer) == cpus]
        start = len(cpus) * rivals.index(gpu.uuid) // len(rivals)
        count = max(int(len(cpus) * part / len(rivals) + 1e-6), 1)
        picked = sorted(cpus[start:] + cpus[:start], key=users.__getitem__)[:count]
        users.update(picked)
        chosen.update(picked)
    return sorted(chosen)
