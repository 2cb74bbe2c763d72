"""The queue, for a process that may write the ledger: any user in cooperative mode, and root in enforced mode."""

from collections.abc import Sequence

from gpurun.control import draining, jobs, listing, reserving
from gpurun.control.queue import Queue
from gpurun.model.listing import Listing, Outcome
from gpurun.model.request import Request
from gpurun.model.ticket import Reservation
from gpurun.state.confinement import Joined
from gpurun.state.machine import Machine


class LocalQueue(Queue):
    """Acts on the ledger, and on keepers' control sockets, directly."""

    poll_interval = 0.2

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def cancel(self, job_id: int) -> str:
        return jobs.cancel(self.machine, job_id)

    def extend(self, job_id: int, seconds: float) -> str:
        return jobs.extend(self.machine, job_id, seconds)

    def add_listing(self, new: Listing, /) -> int:
        return listing.add(self.machine, new)

    def update_listings(self, listings: Sequence[Listing], ended: Sequence[Outcome]) -> Sequence[int]:
        return listing.update(self.machine, listings, ended)

    def order(self, job_ids: Sequence[int], what: str | None) -> None:
        listing.order(self.machine, job_ids, what)

    def join(self, job_id: int, pid: int) -> Joined | None:
        return self.machine.confinement.join(self.machine, job_id, pid)

    def reserve(self, request: Request, at: float | None, holder: str | None) -> tuple[Reservation, Sequence[str]]:
        return reserving.reserve(self.machine, request, at, holder)

    def release(self, reservation_ids: Sequence[int]) -> None:
        reserving.release(self.machine, reservation_ids)

    def set_drained(self, words: Sequence[str], drained: bool, reason: str = "") -> Sequence[str]:
        return draining.set_drained(self.machine, words, drained, reason)
