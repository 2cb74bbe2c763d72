"""Finding, cancelling and extending a job."""

import time
from contextlib import closing

from gpurun.control import auditing
from gpurun.control.permissions import AnyJob, require_owner_or_operator
from gpurun.driver.timeouts import MAX_ANSWER_FACTOR
from gpurun.errors import GpurunError, UsageError
from gpurun.host import system, users
from gpurun.host.processes import ProcessHandle
from gpurun.host.system import ready
from gpurun.keeper.signals import Signaller
from gpurun.ledger import history, locks, reservations, sockets
from gpurun.model.listing import Listing
from gpurun.model.ticket import CANCELLED, Record, Reservation, Ticket
from gpurun.protocol import wire
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import CANCEL, EXTEND, RELEASE, SUSPEND, Command, Refused, Reply
from gpurun.state import accounting, outcomes
from gpurun.state.machine import Machine
from gpurun.units import format_duration

_POLL = 0.2
_ANSWER_TIMEOUT = 15.0
_SUSPEND_TIMEOUT = 3600.0  # The keeper has a deadline for each step, and answers when one passes.
_KILL_TIMEOUT = 5.0


def find(machine: Machine, job_id: int) -> AnyJob:
    """The job, reservation or line of history with this id. Raises UsageError if there is none."""
    if stored := reservations.load(machine.folder, [f"{job_id}.{reservations.SUFFIX}"]):
        return stored[0]
    if job := accounting.find_job(machine, job_id):
        return job
    if machine.folder.root_only and any(other.has(f"{job_id}.json") for other in machine.other_ledgers()):
        raise UsageError(
            f"job {job_id} is from before enforced mode, and runs as unmanaged use.\nTo find its pid: gpuctl status"
        )
    if job_id in machine.scanner.backup.held():
        raise UsageError(
            f"the ticket of job {job_id} has been deleted, but the job still runs.\n"
            "Try again in a few seconds. If it has no keeper to put the ticket back, end its processes with kill."
        )
    raise UsageError(f"there is no job {job_id}.\nTo see the ids: gpuctl status, or gpuctl history")


def cancel(machine: Machine, job_id: int, reason: str) -> str:
    job = find(machine, job_id)
    require_owner_or_operator(machine, job, "cancel")
    if not isinstance(job, Ticket):
        return "had just ended"
    if not _is_audited_already(machine, job):
        auditing.record_jobs(machine, "cancel", [job], reason)
    command = Command(CANCEL, reason=reason if job.protocol >= wire.AUDIT_VERSION else "")
    reply = _tell_keeper(machine, job_id, command, _ANSWER_TIMEOUT)
    if reply is not None:
        return reply
    orphan = machine.scan().live.get(job_id)
    if orphan is None and not job.opaque:
        return "had just ended"
    if orphan is None or orphan.hidden:
        raise GpurunError(
            f"job {job_id} has no keeper, and its processes cannot be seen from here.\nEnd them where they run."
        )
    _end_orphan(machine, job)
    if machine.folder.writes_for(job.uid):
        _record_cancelled_orphan(machine, job, reason)
    return "cancelled"


def _is_audited_already(machine: Machine, ticket: Ticket) -> bool:
    """A background job or a sweep is cancelled in its owner's spool or by an order, before its tickets are."""
    listed_id = ticket.request.sweep or ticket.request.job_id
    if not ticket.request.spooled or listed_id is None:
        return False
    listing = machine.backlog.find(listed_id, ticket.uid)
    return ticket.uid == machine.caller.uid or (listing is not None and listing.order == CANCEL)


def _end_orphan(machine: Machine, ticket: Ticket) -> None:
    """Send TERM, and stay to send KILL after the grace period, because no keeper will."""
    signaller = Signaller(machine.confinement, ticket)
    signaller.terminate()
    kill_at = system.now() + machine.policy.grace
    while (remaining := signaller.targets()) and system.now() < kill_at + _KILL_TIMEOUT:
        if system.now() >= kill_at:
            signaller.kill()
        with closing(ProcessHandle(*min(remaining))) as handle:
            ready([] if handle.fd is None else [handle.fd], _POLL)


def _record_cancelled_orphan(machine: Machine, ticket: Ticket, reason: str) -> None:
    with locks.mutex(machine.folder) as mutex:
        scan = machine.scan()
        if any(dead.id == ticket.id for dead in scan.dead):
            record = accounting.record_of(ticket, CANCELLED, time.time(), system.epoch())
            detail = outcomes.cancelled_by(machine.caller.uid, reason)
            history.append(machine.folder, record._replace(detail=detail))
            accounting.charge_job(mutex, machine, ticket, record)
            accounting.unlist(mutex, machine, ticket, record)
            accounting.reap(mutex, machine, scan)


def require_extendable(machine: Machine, job_id: int) -> Ticket:
    job = find(machine, job_id)
    require_owner_or_operator(machine, job, "extend")
    if isinstance(job, Record):
        raise UsageError(outcomes.already_ended(job_id, job))
    if isinstance(job, Listing):
        raise UsageError(f"job {job_id} is not running. To change its time limit: gpuctl edit {job_id} -t DURATION")
    if isinstance(job, Reservation):
        raise UsageError(f"{job_id} is a reservation. Release it, and reserve again for longer.")
    return job


def extend(machine: Machine, job_id: int, seconds: float, reason: str) -> str:
    owner = require_extendable(machine, job_id).uid
    timeout = machine.policy.driver_timeout * MAX_ANSWER_FACTOR + _ANSWER_TIMEOUT  # The keeper reads the driver first.
    reply = _tell_keeper(machine, job_id, Command(EXTEND, seconds), timeout)
    if reply is None:
        raise UsageError(f"job {job_id} has no keeper, so nothing will end it at its time limit.")
    subject = f"job {job_id} of {users.name_of(owner)} by {format_duration(seconds)}"
    auditing.record(machine, "extend", subject, reason, owner=owner, ids=[job_id])
    return reply


def require_suspendable(machine: Machine, job: AnyJob) -> Ticket:
    require_owner_or_operator(machine, job, "suspend or release")
    if isinstance(job, Record):
        raise UsageError(outcomes.already_ended(job.id, job))
    if isinstance(job, Reservation):
        raise UsageError(f"{job.id} is a reservation, and only jobs can be suspended.")
    if isinstance(job, Listing) or not job.has_started:
        raise UsageError(f"job {job.id} has not started. To keep a background job from starting: gpuctl hold {job.id}")
    if not job.request.suspendable:
        raise UsageError(
            f"job {job.id} was started without --suspendable, so it cannot be suspended.\n"
            f"To end it instead: gpuctl cancel {job.id}"
        )
    return job


def set_suspended(machine: Machine, job_id: int, suspended: bool, reason: str) -> str:
    job = require_suspendable(machine, find(machine, job_id))
    command = Command(SUSPEND if suspended else RELEASE, reason=reason)
    reply = _tell_keeper(machine, job_id, command, _SUSPEND_TIMEOUT if suspended else _ANSWER_TIMEOUT)
    if reply is None:
        raise UsageError(f"job {job_id} has no keeper.\nIts owner's next gpurun gives it one: gpurun --dry-run true")
    auditing.record_jobs(machine, command.verb, [job], reason)
    return reply


def _tell_keeper(machine: Machine, job_id: int, command: Command, timeout: float) -> str | None:
    """The keeper's reply, or None if the job has no keeper. Raises the keeper's refusal."""
    for _ in range(3):  # When its ticket changes, a keeper closes the connections on which nothing has been sent yet.
        connection = sockets.connect(machine.folder, job_id)
        if connection is None:
            return None
        with closing(Channel(connection.detach())) as keeper:
            keeper.send(command._replace(by=machine.caller.uid))
            try:
                reply: Reply | Refused | None = keeper.receive(Reply, Refused, timeout=timeout)
            except EOFError:
                continue
        if reply is None:
            raise GpurunError(
                f"the keeper of job {job_id} does not answer.\nIf it is stopped, it will act once resumed."
            )
        if isinstance(reply, Refused):
            raise reply.error()
        return reply.text
    return None
