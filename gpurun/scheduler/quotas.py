"""The limits on how many jobs and GPUs each user may hold."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from gpurun.model import plan as why
from gpurun.model.settings import Policy
from gpurun.model.ticket import Reservation, Ticket

_ROUNDING = 1e-9  # Fractions that add up to the limit must not exceed it through floating-point error.


class Quotas:
    """What each user holds during one scheduling pass. Jobs in a batch system's allocation are exempt."""

    def __init__(self, policy: Policy, running: Iterable[Ticket], reservations: Iterable[Reservation]) -> None:
        self._policy = policy
        self._jobs: Counter[int] = Counter()
        self._gpus: defaultdict[int, float] = defaultdict(float)  # Those outside the user's own reservations.
        self._reserved: defaultdict[int, set[str]] = defaultdict(set)
        for reservation in reservations:
            if reservation.holder is None:
                self._reserved[reservation.uid].update(reservation.gpus)
        for ticket in running:
            self.charge(ticket, ticket.gpus)

    def charge(self, ticket: Ticket, uuids: Iterable[str]) -> None:
        """Count `ticket` as running on these GPUs."""
        if ticket.request.allocation:
            return
        self._jobs[ticket.uid] += 1
        self._gpus[ticket.uid] += _charge_per_gpu(ticket) * len(set(uuids) - self._reserved[ticket.uid])

    def exceeded_by(self, ticket: Ticket) -> str | None:
        """The quota that starting `ticket` would exceed, as a cause of waiting, or None."""
        if ticket.request.allocation:
            return None
        max_jobs, max_gpus = self._policy.max_jobs_per_user, self._policy.max_gpus_per_user
        if max_jobs is not None and self._jobs[ticket.uid] >= max_jobs:
            return why.JOB_QUOTA
        if max_gpus is not None:
            in_use = self._gpus[ticket.uid] + len(self._reserved[ticket.uid])
            requested = _charge_per_gpu(ticket) * (ticket.request.gpus or 0)
            if in_use + requested > max_gpus + _ROUNDING:
                return why.GPU_QUOTA
        return None


def _charge_per_gpu(ticket: Ticket) -> float:
    """The part of each GPU that a job is charged for. A job that booked nothing may use it all, so it is charged 1."""
    if ticket.request.booked:
        return ticket.weight / (ticket.request.gpus or 1)
    return 1.0
