"""Acting on one job: cancelling, extending, awaiting it, and reading its log."""

import time

from gpurun.control import remote
from gpurun.driver.timeouts import MAX_ANSWER_FACTOR
from gpurun.errors import GpurunError, UsageError
from gpurun.host import system, users
from gpurun.host.processes import ProcessHandle
from gpurun.host.system import ready
from gpurun.keeper.signals import Signaller
from gpurun.ledger import history, locks, reservations
from gpurun.model.ticket import CANCELLED, Record, Reservation, Ticket
from gpurun.protocol.messages import CANCEL, EXTEND, Command
from gpurun.state import accounting, explain
from gpurun.state.machine import Machine

_POLL = 0.2


def find(machine: Machine, number: int) -> Ticket | Reservation | Record:
    held = reservations.load(machine.folder, [f"{number}.reservation"])
    found = held[0] if held else accounting.find_job(machine, number)
    if (
        found is None
        and machine.folder.root_only
        and any(old.has(f"{number}.json") for old in machine.former_ledgers())
    ):
        raise UsageError(
            f"job {number} is from before enforced mode, and runs as unmanaged use.\nTo find its pid: gpuctl status"
        )
    if found is None:
        raise UsageError(f"there is no job {number}.\nTo see the ids: gpuctl status, or gpuctl history")
    return found


def check_owner(machine: Machine, job: Ticket | Reservation | Record, verb: str) -> None:
    """Operators can act on others' jobs only through root's keeper, which reads no logs."""
    operators = machine.folder.root_only and machine.policy.operators and verb in (CANCEL, EXTEND)
    if users.caller() not in (0, job.uid) and not (operators and machine.is_administrator(users.caller())):
        who = "its owner, an operator or root" if operators else "its owner or root"
        raise UsageError(f"job {job.id} belongs to {users.name_of(job.uid)}. Only {who} may {verb} it.")


def cancel(machine: Machine, ticket: Ticket) -> str:
    reply = remote.command(machine, ticket.id, Command(CANCEL), 15)
    if reply is not None:
        return reply
    orphan = machine.scan(machine.folder.names()).live.get(ticket.id)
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
        pinned = ProcessHandle(*min(left))
        ready([] if pinned.fd is None else [pinned.fd], _POLL)
        pinned.close()
    if machine.folder.writes_for(ticket.uid):
        with locks.mutex(machine.folder):
            scan = machine.scan(machine.folder.names())
            if any(dead.id == ticket.id for dead in scan.dead):
                record = accounting.record_of(ticket, CANCELLED, time.time(), system.epoch())
                history.append(machine.folder, record._replace(detail=f"cancelled by {users.name_of(users.caller())}"))
                accounting.charge_job(machine, record)
                accounting.reap(machine, scan)


def extend(machine: Machine, number: int, seconds: float) -> str:
    job = find(machine, number)
    check_owner(machine, job, "extend")
    if isinstance(job, Record):
        raise UsageError(f"job {number} has already ended ({explain.outcome(job)}).")
    if isinstance(job, Reservation):
        raise UsageError(f"{number} is a reservation. Release it, and reserve again for longer.")
    reply = remote.command(
        machine, number, Command(EXTEND, seconds), machine.policy.driver_timeout * MAX_ANSWER_FACTOR + 15
    )
    if reply is None:
        raise UsageError(f"job {number} has no keeper, so nothing will end it at its time limit.")
    return reply
