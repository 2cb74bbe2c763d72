"""The queue, for a process that may write the ledger: any user in cooperative mode, and root in enforced mode."""

from collections.abc import Sequence

from gpurun.control import auditing, draining, jobs, listing, reserving
from gpurun.control.queue import Queue
from gpurun.model.listing import Listing, Outcome
from gpurun.model.request import Request, ReservationOptions
from gpurun.model.ticket import Reservation
from gpurun.state.confinement import Joined
from gpurun.state.machine import Machine


class LocalQueue(Queue):
    """Acts on the ledger, and on keepers' control sockets, directly."""

    poll_interval = 0.2

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def cancel(self, job_id: int, reason: str = "") -> str:
        return jobs.cancel(self.machine, job_id, reason)

    def extend(self, job_id: int, seconds: float, reason: str) -> str:
        return jobs.extend(self.machine, job_id, seconds, reason)

    def set_suspended(self, job_id: int, suspended: bool, reason: str) -> str:
        return jobs.set_suspended(self.machine, job_id, suspended, reason)

    def add_listing(self, new: Listing, /) -> int:
        return listing.add(self.machine, new)

    def update_listings(self, listings: Sequence[Listing], ended: Sequence[Outcome]) -> Sequence[int]:
        return listing.update(self.machine, listings, ended)

    def order(self, job_ids: Sequence[int], what: str | None, reason: str) -> None:
        listing.order(self.machine, job_ids, what, reason)

    def record_own(self, job_ids: Sequence[int], what: str | None, reason: str) -> None:
        auditing.record_own_jobs(self.machine, what or "release", job_ids, reason)

    def join(self, job_id: int, pid: int) -> Joined | None:
        return self.machine.confinement.join(self.machine, job_id, pid)

    def reserve(self, request: Request, options: ReservationOptions) -> tuple[Reservation, Sequence[str]]:
        return reserving.reserve(self.machine, request, options)

    def release(self, reservation_ids: Sequence[int], reason: str) -> None:
        reserving.release(self.machine, reservation_ids, reason)

    def set_drained(self, words: Sequence[str], drained: bool, reason: str) -> Sequence[str]:
        return draining.set_drained(self.machine, words, drained, reason)
