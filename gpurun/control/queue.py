"""The interface through which gpuctl, the guard and sweeps read and change the queue.

`control.local_queue` implements it on the ledger, and `client.root_queue` by calls to root. `client.mode` chooses one.
"""

from collections.abc import Sequence
from typing import Protocol

from gpurun.model.listing import Listing, Outcome
from gpurun.model.request import Request, ReservationOptions
from gpurun.model.ticket import Reservation
from gpurun.state.confinement import Joined
from gpurun.state.machine import Machine


class Queue(Protocol):
    """The machine's queue, for one caller. Each method raises GpurunError if the caller may not do that.

    A method that takes a `reason` adds to the audit trail.
    """

    machine: Machine  # For scans, snapshots, the policy and the history.
    poll_interval: float  # How often to check on a job whose keeper cannot be watched.

    def cancel(self, job_id: int, reason: str = "") -> str:
        """End a job. Returns what happened, worded to follow "job 41"."""

    def extend(self, job_id: int, seconds: float, reason: str) -> str:
        """Add to a job's time limit. Returns what happened, worded to follow "job 41"."""

    def set_suspended(self, job_id: int, suspended: bool, reason: str) -> str:
        """Suspend a job and hold it, or release it. Returns what happened, worded to follow "job 41"."""

    def add_listing(self, listing: Listing, /) -> int:
        """List a new background job or sweep of the caller's. Returns its id."""

    def update_listings(self, listings: Sequence[Listing], ended: Sequence[Outcome]) -> Sequence[int]:
        """Bring the caller's listings up to date. Returns the ids that have become other jobs'."""

    def order(self, job_ids: Sequence[int], what: str | None, reason: str) -> None:
        """Order other users' listed jobs to be cancelled or held, or with None take a hold back."""

    def record_own(self, job_ids: Sequence[int], what: str | None, reason: str) -> None:
        """Add to the audit trail that the caller cancels, holds or (with None) releases jobs in their own spool."""

    def join(self, job_id: int, pid: int) -> Joined | None:
        """Add a process of the caller's to a running job of the caller's. None if the job has ended."""

    def reserve(self, request: Request, options: ReservationOptions) -> tuple[Reservation, Sequence[str]]:
        """Make a reservation. Returns it, with warnings about what may still be on its GPUs when it begins."""

    def release(self, reservation_ids: Sequence[int], reason: str) -> None:
        """End reservations. Jobs that run on their GPUs go on."""

    def set_drained(self, words: Sequence[str], drained: bool, reason: str) -> Sequence[str]:
        """Drain or resume the GPUs that `words` name. Returns their labels."""
