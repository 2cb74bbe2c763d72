"""Waiting for a job to end."""

import time

from gpurun.control import jobs
from gpurun.control.queue import Queue
from gpurun.errors import GpurunError, UsageError
from gpurun.host import users
from gpurun.host.system import ready
from gpurun.ledger import sockets
from gpurun.model.listing import Listing
from gpurun.model.ticket import Record, Reservation
from gpurun.state import listings
from gpurun.state.machine import Machine

_RECHECK = 30.0
_FIRST_PAUSE = 0.005


def wait(queue: Queue, job_id: int) -> Record:
    pause = _FIRST_PAUSE
    while True:
        # Connect first, or a job that ended between the check and the connection would be missed.
        connection = sockets.connect(queue.machine.folder, job_id)
        job = jobs.find(queue.machine, job_id)
        if isinstance(job, Record):
            return job
        if isinstance(job, Reservation):
            raise UsageError(f"{job_id} is a reservation, which has no command to wait for.")
        if isinstance(job, Listing) and listings.hold_of(job) in listings.UNEXPECTED_HOLDS:
            raise GpurunError(f"job {job_id} will not start, as {listings.reason(job)}.\n{_advice(queue.machine, job)}")
        if connection is None:
            time.sleep(pause)
            pause = min(pause * 2, queue.poll_interval)
        else:
            with connection:
                ready([connection.fileno()], _RECHECK)


def _advice(machine: Machine, job: Listing) -> str:
    if job.uid != machine.caller.uid:
        return f"{users.name_of(job.uid)} can release it."
    return f"To let it go on: gpuctl release {job.id}   For all your jobs: gpuctl release --all"
