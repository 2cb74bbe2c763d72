"""The limits on how many jobs and GPUs each user may hold."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from gpurun.model import plan as why
from gpurun.model.settings import Policy
from gpurun.model.ticket import Reservation, Ticket
from gpurun.scheduler import charges
from gpurun.scheduler.gpu_state import GpuState

ROUNDING = 1e-9  # Fractions that add up to the limit must not exceed it through floating-point error.


class Quotas:
    """What each user holds during one scheduling pass. Jobs in a batch system's allocation are exempt."""

    def __init__(
        self,
        policy: Policy,
        states: Mapping[str, GpuState],
        running: Iterable[Ticket],
        reservations: Iterable[Reservation],
    ) -> None:
        self._policy = policy
        self._states = states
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
        if self._policy.max_gpus_per_user is not None:
            outside = (uuid for uuid in uuids if uuid not in self._reserved[ticket.uid])
            self._gpus[ticket.uid] += sum(self._charge_on(uuid, ticket) for uuid in outside)

    def exceeded_by(self, ticket: Ticket) -> str | None:
        """The quota that starting `ticket` would exceed, as a cause of waiting, or None."""
        if ticket.request.allocation:
            return None
        max_jobs, max_gpus = self._policy.max_jobs_per_user, self._policy.max_gpus_per_user
        if max_jobs is not None and self._jobs[ticket.uid] >= max_jobs:
            return why.JOB_QUOTA
        if max_gpus is not None:
            in_use = self._gpus[ticket.uid] + len(self._reserved[ticket.uid])
            requested = self._charge_per_gpu(ticket) * (ticket.request.gpus or 0)
            if in_use + requested > max_gpus + ROUNDING:
                return why.GPU_QUOTA
        return None

    def _charge_on(self, uuid: str, ticket: Ticket) -> float:
        """The charge for one of the job's GPUs, by the larger of its booking and what it uses there now."""
        state = self._states.get(uuid)
        if ticket.request.booked and state and state.gpu.capacity:
            for occupant in state.occupants:
                if occupant.id == ticket.id:
                    return charges.part(occupant.size, state.gpu.capacity, self._policy)
        return self._charge_per_gpu(ticket)

    def _charge_per_gpu(self, ticket: Ticket) -> float:
        """The charge by the ticket alone. A job that booked nothing may use all of each GPU, so it is charged 1."""
        if ticket.request.booked:
            return max(ticket.weight / (ticket.request.gpus or 1), charges.floor(self._policy))
        return 1.0
