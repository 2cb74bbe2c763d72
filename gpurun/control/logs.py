"""Reading a job's log."""

import os
import stat
import time
from collections.abc import Callable, Iterator
from io import FileIO

from gpurun.control import jobs
from gpurun.control.permissions import AnyJob, require_owner
from gpurun.control.queue import Queue
from gpurun.errors import GpurunError, UsageError
from gpurun.host import system, users
from gpurun.model.listing import Listing
from gpurun.model.ticket import Record, Ticket
from gpurun.state import accounting, listings, outcomes
from gpurun.state.machine import Machine
from gpurun.text import printable

_CHUNK_SIZE = 1 << 16
_MAX_TAIL_SIZE = 1 << 18


def read(
    queue: Queue, job_id: int, say: Callable[[str], None], *, follow: bool, last_lines: int | None
) -> Iterator[bytes]:
    """The job's output, or only its last lines. With `follow`, this goes on until the job has ended.

    `say` is told what the output does not show: that the job is held, did not run, or has failed while it was followed.
    """
    job: AnyJob | None
    job = jobs.find(queue.machine, job_id)
    with _open(queue.machine, job) as file:
        if isinstance(job, Listing) and job.started is None and listings.hold_of(job):
            say(f"job {job_id} is not running, because {listings.reason(job)}.")
        if last_lines is not None:
            file.seek(_start_of_last_lines(file, last_lines))
        while True:
            while chunk := file.read(_CHUNK_SIZE):
                yield chunk
            if not follow or not isinstance(job, Ticket | Listing):
                break
            time.sleep(queue.poll_interval)
            job = accounting.find_job(queue.machine, job_id)  # Before the last read, so that no output is missed.
    if isinstance(job, Record) and not job.succeeded and (follow or job.started is None):
        say(f"job {job_id} {outcomes.what_happened(job)}.")


def tail(machine: Machine, job: AnyJob, count: int) -> list[str]:
    """The last lines as a terminal would show them: of a progress bar that is redrawn, only its last state."""
    with _open(machine, job) as file:
        text = system.tail(file.fileno(), _MAX_TAIL_SIZE)
    lines = text.removesuffix("\n").split("\n")[-count:] if text else []
    return [line.rstrip("\r").rpartition("\r")[2] for line in lines]


def _start_of_last_lines(file: FileIO, count: int) -> int:
    size = os.fstat(file.fileno()).st_size
    if count == 0:
        return size
    end = size - 1  # A newline at the very end begins no line.
    while end > 0:
        start = max(end - _CHUNK_SIZE, 0)
        before, *lines = os.pread(file.fileno(), end - start, start).rsplit(b"\n", count)
        if len(lines) == count:
            return start + len(before) + 1
        count, end = count - len(lines), start
    return 0


def _open(machine: Machine, job: AnyJob) -> FileIO:
    path = None
    if isinstance(job, Ticket | Listing):
        path = job.request.log
    elif isinstance(job, Record):
        path = job.log
    if path is None:
        raise UsageError(
            f"job {job.id} has no log: only background jobs (-d) and the lines of a sweep have one.\n"
            "For the ids of a sweep's lines: gpuctl history --sweep ID"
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
        raise GpurunError(f"the output of job {job.id} went to {printable(path)}, which is not a file.")
    return FileIO(fd)
