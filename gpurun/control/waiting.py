"""Waiting for a job to end, and reading its log."""

import os
import signal
import stat
import time
from collections.abc import Iterator

from gpurun.client.root_queue import Visitor
from gpurun.control.jobs import _POLL, check_owner, find
from gpurun.errors import GpurunError, Unavailable, UsageError
from gpurun.host import users
from gpurun.host.system import ready
from gpurun.ledger import sockets
from gpurun.model.ticket import WAIT_TIMEOUT, Record, Reservation, Ticket
from gpurun.state import accounting
from gpurun.state.machine import Machine
from gpurun.text import printable


def wait(machine: Machine, number: int) -> Record:
    while True:
        line = sockets.connect(machine.folder, number)  # Before looking, or an end in between would be missed.
        job = find(machine, number)
        if isinstance(job, Record):
            return job
        if isinstance(job, Reservation):
            raise UsageError(f"{number} is a reservation, which has no command to wait for.")
        ready([line.fileno()] if line else [], 30 if line else _pause(machine))
        if line:
            line.close()


def _pause(machine: Machine) -> float:
    """A user cannot reach root's keepers, so each look is an errand."""
    return 5 * _POLL if isinstance(machine, Visitor) else _POLL


def exit_status(record: Record) -> int:
    """As a shell would report it."""
    if record.status is None:
        return Unavailable.status if record.cause == WAIT_TIMEOUT else GpurunError.status
    if record.status == 0 and not record.succeeded:  # It saved its work on TERM, but it did not finish.
        return 128 + signal.SIGTERM
    return record.status if record.status >= 0 else 128 - record.status


def log(machine: Machine, number: int, follow: bool) -> Iterator[bytes]:
    job = find(machine, number)
    path = job.request.log if isinstance(job, Ticket) else job.log if isinstance(job, Record) else None
    if path is None:
        raise UsageError(f"job {number} has no log: only detached jobs and the lines of sweeps do.")
    check_owner(machine, job, "read the log of")
    try:
        with users.rights_of(
            job.uid
        ):  # The path is the owner's word, and root must not follow it any further than they.
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except (OSError, ValueError) as error:
        raise GpurunError(f"cannot read the log {printable(path)}: {getattr(error, 'strerror', error)}.") from None
    with open(fd, "rb", buffering=0) as file:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise GpurunError(f"the output of job {number} went to {printable(path)}, which is not a file.")
        while True:
            over = not follow or not isinstance(accounting.find_job(machine, number), Ticket)  # Before the last read.
            while chunk := file.read(1 << 16):
                yield chunk
            if over:
                return
            time.sleep(_pause(machine))
