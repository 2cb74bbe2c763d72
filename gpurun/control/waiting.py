"""Waiting for a job to end, and reading its log."""

import os
import signal
import stat
import time
from collections.abc import Iterator

from gpurun.control import jobs
from gpurun.control.permissions import require_owner
from gpurun.control.queue import Queue
from gpurun.errors import GpurunError, Unavailable, UsageError
from gpurun.host import users
from gpurun.host.system import ready
from gpurun.ledger import sockets
from gpurun.model.listing import Listing
from gpurun.model.ticket import WAIT_TIMEOUT, Record, Reservation, Ticket
from gpurun.state import accounting, listings
from gpurun.state.machine import Machine
from gpurun.text import printable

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


def exit_status(record: Record) -> int:
    """The job's exit status, as a shell would report it."""
    if record.status is None:
        return Unavailable.status if record.cause == WAIT_TIMEOUT else GpurunError.status
    if record.status == 0 and not record.succeeded:  # It saved its work on TERM, but it did not finish.
        return 128 + signal.SIGTERM
    return record.status if record.status >= 0 else 128 - record.status


def read_log(queue: Queue, job_id: int, follow: bool) -> Iterator[bytes]:
    """The job's output. With `follow`, this goes on until the job has ended."""
    with open(_open_log(queue.machine, job_id), "rb", buffering=0) as file:
        while True:
            # Checked before the last read, so that nothing that the job wrote is missed.
            ended = not follow or not isinstance(accounting.find_job(queue.machine, job_id), Ticket | Listing)
            while chunk := file.read(1 << 16):
                yield chunk
            if ended:
                return
            time.sleep(queue.poll_interval)


def _open_log(machine: Machine, job_id: int) -> int:
    job = jobs.find(machine, job_id)
    path = None
    if isinstance(job, Ticket | Listing):
        path = job.request.log
    elif isinstance(job, Record):
        path = job.log
    if path is None:
        raise UsageError(
            f"job {job_id} has no log: only background jobs (-d) and the lines of a sweep have one.\n"
            "For the ids of a sweep's lines: gpuctl history"
        )
    require_owner(machine, job, "read the log of")
    try:
        # The job's owner chose the path, so root must not open anything through it that the owner could not.
        with users.rights_of(job.uid):
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except (OSError, ValueError) as error:
        raise GpurunError(f"cannot read the log {printable(path)}: {getattr(error, 'strerror', error)}.") from None
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise GpurunError(f"the output of job {job_id} went to {printable(path)}, which is not a file.")
    return fd
