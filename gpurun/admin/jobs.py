"""Acting on one job: cancelling, extending, awaiting it, and reading its log."""

import os
import signal
import stat
import time
from collections.abc import Iterator

from gpurun.errors import GpurunError, Unavailable, UsageError
from gpurun.host import system, users
from gpurun.host.processes import Pinned
from gpurun.keeper import books, explain, remote
from gpurun.keeper.machine import Machine
from gpurun.keeper.protocol import CANCEL, EXTEND, Command, ready
from gpurun.keeper.reader import SLOWEST_ANSWER
from gpurun.keeper.signalling import Signaller
from gpurun.keeper.visitor import Visitor
from gpurun.ledger import doors, history, holds, locks
from gpurun.model.ticket import CANCELLED, WAIT_TIMEOUT, Record, Reservation, Ticket
from gpurun.text import printable

_POLL = 0.2


def find(machine: Machine, number: int) -> Ticket | Reservation | Record:
    held = holds.reservations(machine.folder, [f"{number}.reservation"])
    found = held[0] if held else books.fate(machine, number)
    if found is None and machine.folder.enforced and any(old.has(f"{number}.json") for old in machine.former_ledgers()):
        raise UsageError(
            f"job {number} is from before enforced mode, and runs as unmanaged use.\nTo find its pid: gpuctl status"
        )
    if found is None:
        raise UsageError(f"there is no job {number}.\nTo see the ids: gpuctl status, or gpuctl history")
    return found


def check_owner(machine: Machine, job: Ticket | Reservation | Record, verb: str) -> None:
    """Operators can act on others' jobs only through root's keeper, which reads no logs."""
    operators = machine.folder.enforced and machine.policy.operators and verb in (CANCEL, EXTEND)
    if users.caller() not in (0, job.uid) and not (operators and machine.is_administrator(users.caller())):
        who = "its owner, an operator or root" if operators else "its owner or root"
        raise UsageError(f"job {job.id} belongs to {users.name_of(job.uid)}. Only {who} may {verb} it.")


def cancel(machine: Machine, ticket: Ticket) -> str:
    reply = remote.command(machine, ticket.id, Command(CANCEL), 15)
    if reply is not None:
        return reply
    orphan = machine.census(machine.folder.names()).live.get(ticket.id)
    if orphan is None and not ticket.opaque:
        return "had just ended"
    if orphan is None or orphan.hidden:
        raise GpurunError(
            f"job {ticket.id} has no keeper, and its processes cannot be seen from here.\nEnd them where they run."
        )
    _end_orphan(machine, ticket)
    return "cancelled"


def _end_orphan(machine: Machine, ticket: Ticket) -> None:
    """Nobody else will follow the TERM with a KILL, so we stay for it."""
    signaller = Signaller(ticket)
    signaller.terminate()
    deadline = system.now() + machine.policy.grace
    while (left := signaller.targets()) and system.now() < deadline + 5:
        if system.now() >= deadline:
            signaller.kill()
        pinned = Pinned(*min(left))
        ready([] if pinned.fd is None else [pinned.fd], _POLL)
        pinned.close()
    if machine.folder.writes_for(ticket.uid):
        with locks.mutex(machine.folder):
            census = machine.census(machine.folder.names())
            if any(dead.id == ticket.id for dead in census.dead):
                record = books.record_of(ticket, CANCELLED, time.time(), system.epoch())
                history.append(machine.folder, record._replace(detail=f"cancelled by {users.name_of(users.caller())}"))
                books.settle(machine, record)
                books.tidy(machine, census)


def extend(machine: Machine, number: int, seconds: float) -> str:
    job = find(machine, number)
    check_owner(machine, job, "extend")
    if isinstance(job, Record):
        raise UsageError(f"job {number} has already ended ({explain.outcome(job)}).")
    if isinstance(job, Reservation):
        raise UsageError(f"{number} is a reservation. Release it, and reserve again for longer.")
    reply = remote.command(
        machine, number, Command(EXTEND, seconds), machine.policy.driver_timeout * SLOWEST_ANSWER + 15
    )
    if reply is None:
        raise UsageError(f"job {number} has no keeper, so nothing will end it at its time limit.")
    return reply


def wait(machine: Machine, number: int) -> Record:
    while True:
        line = doors.connect(machine.folder, number)  # Before looking, or an end in between would be missed.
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
            over = not follow or not isinstance(books.fate(machine, number), Ticket)  # Before the last read.
            while chunk := file.read(1 << 16):
                yield chunk
            if over:
                return
            time.sleep(_pause(machine))
