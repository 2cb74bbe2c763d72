"""What a keeper does differently for a job that has its id from the backlog, and may come and go."""

from gpurun.errors import LedgerError
from gpurun.host import system
from gpurun.ledger import tickets
from gpurun.ledger.locks import HeldMutex
from gpurun.model.ticket import Ticket
from gpurun.protocol.messages import LeaseRequest
from gpurun.state.machine import Machine

_PLACE_KEPT_FOR = 10.0


class Places:
    """Lets a job that leaves the queue come back to its place within moments, as it does when it is edited."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._left: dict[int, tuple[float, float]] = {}  # By id: when the job arrived, and when it left.

    def keep(self, ticket: Ticket) -> None:
        now = system.now()
        self._left = {job_id: times for job_id, times in self._left.items() if now - times[1] < _PLACE_KEPT_FOR}
        self._left[ticket.id] = ticket.arrived, now

    def checked(self, asked: LeaseRequest) -> LeaseRequest:
        """The request with its times. Raises LedgerError if it names an id that is not listed as the caller's."""
        job_id, now = asked.request.job_id, system.now()
        sweep = self._machine.backlog.find(asked.request.sweep) if asked.request.sweep else None
        if sweep and sweep.uid != self._machine.caller.uid:
            raise LedgerError(f"job {sweep.id} is not yours.")
        if job_id is None:
            return asked
        listing = self._machine.backlog.find(job_id, self._machine.caller.uid)
        if listing is None:
            raise LedgerError(f"job {job_id} is not listed in the ledger just now.")
        arrived, left = self._left.pop(job_id, (asked.arrived, now))
        request = asked.request._replace(submitted=min(listing.submitted - system.epoch(), now))
        return asked._replace(request=request, arrived=arrived if now - left < _PLACE_KEPT_FOR else asked.arrived)


def id_for(mutex: HeldMutex, machine: Machine, ticket: Ticket) -> int:
    """The id under which a request gets its ticket."""
    job_id = ticket.request.job_id
    if job_id is None:
        return machine.accounts.next_id(mutex)
    if machine.folder.has(f"{job_id}.lock") or machine.folder.has(f"{job_id}.json"):
        raise LedgerError(f"job {job_id} still has an earlier ticket.")
    tickets.mark_revived(machine.folder, job_id)  # Others may have seen an earlier ticket dead, and skip this id.
    return job_id
