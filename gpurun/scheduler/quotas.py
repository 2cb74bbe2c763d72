"""The limits on how many jobs and GPUs each user, and each group, may hold."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from gpurun.model import plan as why
from gpurun.model.settings import Policy
from gpurun.model.ticket import Reservation, Ticket
from gpurun.scheduler import charges, limits
from gpurun.scheduler.gpu_state import GpuState, Occupant

ROUNDING = 1e-9  # Fractions that add up to the limit must not exceed it through floating-point error.
CAUSES = (why.JOB_QUOTA, why.GPU_QUOTA, why.GROUP_QUOTA)


class Quotas:
    """What each user and group holds during one scheduling pass."""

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
        self._by_group: defaultdict[str, dict[int, float]] = defaultdict(dict)  # Each job's or reservation's charge.
        for reservation in reservations:
            if reservation.holder is None:
                self._reserved[reservation.uid].update(reservation.gpus)
            if reservation.group:
                self._by_group[reservation.group][reservation.id] = len(reservation.gpus)
        for ticket in running:
            self.charge(ticket, ticket.gpus)

    def charge(self, ticket: Ticket, uuids: Iterable[str]) -> None:
        """Count `ticket` as running on these GPUs."""
        if ticket.request.is_exempt:
            return
        self._jobs[ticket.uid] += 1
        if self._policy.max_gpus_per_user is not None or self._policy.limits:
            outside = (uuid for uuid in uuids if uuid not in self._reserved[ticket.uid])
            charge = sum(self._charge_on(uuid, ticket) for uuid in outside)
            self._gpus[ticket.uid] += charge
            if ticket.limits and ticket.limits.group:
                self._by_group[ticket.limits.group][ticket.id] = charge

    def exceeded_by(self, ticket: Ticket) -> str | None:
        """The quota that starting `ticket` would exceed, as a cause of waiting, or None."""
        policy = self._policy
        has_none = ticket.limits is None and policy.max_jobs_per_user is None and policy.max_gpus_per_user is None
        if has_none or ticket.request.is_exempt:
            return None
        terms = limits.of_ticket(ticket, policy)
        if terms.max_jobs is not None and self._jobs[ticket.uid] >= terms.max_jobs:
            return why.JOB_QUOTA
        if terms.max_gpus is not None:
            in_use = self._gpus[ticket.uid] + len(self._reserved[ticket.uid])
            if in_use + self._requested(ticket) > terms.max_gpus + ROUNDING:
                return why.GPU_QUOTA
        return why.GROUP_QUOTA if self._excess_of_group(ticket) > ROUNDING else None

    def victims_in_group(self, ticket: Ticket) -> dict[int, Occupant] | None:
        """The jobs of its group that must end for `ticket` to be within the group's quota. None if too few give way.

        Otherwise members who are past their budgets could fill the quota with preemptible jobs.
        """
        if ticket.limits is None or ticket.limits.group is None or ticket.request.preemptible:
            return None
        charged, excess = self._by_group[ticket.limits.group], self._excess_of_group(ticket)
        occupants = {each.id: each for state in self._states.values() for each in state.occupants if each.id in charged}
        yielding = [each for each in occupants.values() if each.gives_way_to(ticket.request)]
        victims = {}
        for occupant in sorted(yielding, key=lambda each: (not each.leaving, -each.started)):
            if excess > ROUNDING:
                victims[occupant.id] = occupant
                excess -= charged[occupant.id]
        return victims if excess <= ROUNDING else None

    def _excess_of_group(self, ticket: Ticket) -> float:
        """By how many GPUs the group would be over its quota with `ticket` running."""
        terms = ticket.limits
        if terms is None or terms.group is None or terms.group_max_gpus is None:
            return 0.0
        others = sum(charge for job_id, charge in self._by_group[terms.group].items() if job_id != ticket.id)
        return others + self._requested(ticket) - terms.group_max_gpus

    def _requested(self, ticket: Ticket) -> float:
        return self._charge_per_gpu(ticket) * (ticket.request.gpus or 0)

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


def holder(ticket: Ticket, cause: str) -> int | str | None:
    """Whose quota this cause of waiting is about: a uid, or a @group."""
    if cause != why.GROUP_QUOTA:
        return ticket.uid
    return ticket.limits.group if ticket.limits else None
