"""How much each user holds, against the per-user limits."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from gpurun.model import plan as why
from gpurun.model.settings import Policy
from gpurun.model.ticket import Reservation, Ticket

_ROUNDING = 1e-9


class Quotas:
    def __init__(self, policy: Policy, running: Iterable[Ticket], reservations: Iterable[Reservation]) -> None:
        self._policy = policy
        self._jobs: Counter[int] = Counter()
        self._gpus: defaultdict[int, float] = defaultdict(float)
        self._reserved: defaultdict[int, set[str]] = defaultdict(set)
        for held in reservations:
            if held.holder is None:
                self._reserved[held.uid].update(held.gpus)
        for ticket in running:
            self.charge(ticket, ticket.gpus)

    def charge(self, ticket: Ticket, gpus: Iterable[str]) -> None:
        if ticket.request.allocation:
            return
        self._jobs[ticket.uid] += 1
        self._gpus[ticket.uid] += per_gpu(ticket) * len(set(gpus) - self._reserved[ticket.uid])

    def holds_back(self, ticket: Ticket) -> str | None:
        if ticket.request.allocation:
            return None
        jobs, gpus, uid = self._policy.max_jobs_per_user, self._policy.max_gpus_per_user, ticket.uid
        if jobs is not None and self._jobs[uid] >= jobs:
            return why.JOB_QUOTA
        if gpus is not None:
            wanted = per_gpu(ticket) * (ticket.request.gpus or 0)
            if self._gpus[uid] + len(self._reserved[uid]) + wanted > gpus + _ROUNDING:
                return why.GPU_QUOTA
        return None


def per_gpu(ticket: Ticket) -> float:
    """A booked job counts as its part of each GPU. One that booked nothing may use all of it, so it counts whole."""
    return ticket.weight / (ticket.request.gpus or 1) if ticket.request.booked else 1.0
