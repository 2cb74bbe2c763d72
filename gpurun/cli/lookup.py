"""Finding all that the caller may know about a job, whatever state it is in."""

import time
from collections.abc import Callable

from gpurun.background import inspection
from gpurun.control import jobs
from gpurun.errors import GpurunError, UsageError
from gpurun.model.ticket import Record, Reservation, Ticket
from gpurun.report import details as public
from gpurun.report import overview
from gpurun.report.documents import Details
from gpurun.state import accounting
from gpurun.state.machine import Machine
from gpurun.state.snapshot import Snapshot

_MAX_TRIES = 5
_PAUSE = 0.1


def details(machine: Machine, job_id: int, take_snapshot: Callable[[], Snapshot]) -> Details:
    """`take_snapshot` is not called for a job that has ended, so that needs no driver."""
    for _ in range(_MAX_TRIES):  # The job may end while the GPUs are being read.
        job = jobs.find(machine, job_id)
        if isinstance(job, Reservation):
            raise UsageError(f"{job_id} is a reservation, and not a job.\nTo see it: gpuctl status")
        if isinstance(job, Ticket) and not job.opaque:
            job = accounting.final_record(machine, job) or job
        if isinstance(job, Record):
            found = public.of_ended(machine, job)
        else:
            snapshot = take_snapshot()
            status = overview.why(machine, snapshot, job_id)
            if status is None:
                time.sleep(_PAUSE)
                continue
            job = snapshot.tickets.get(job_id, job)
            found = public.of_live(machine, job, status)
        inspection.add_private(found, machine, job)
        return found
    raise GpurunError(f"job {job_id} has just ended, and is not in the history yet.\nTry again in a moment.")
