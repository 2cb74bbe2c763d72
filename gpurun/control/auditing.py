"""Recording who has changed what, and why."""

import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from gpurun import log
from gpurun.host import users
from gpurun.ledger import audit
from gpurun.model.listing import Listing
from gpurun.model.ticket import Ticket
from gpurun.state.machine import Machine
from gpurun.text import job_list, printable
from gpurun.units import whole

_AUTHPRIV_NOTICE = 10 << 3 | 5  # Syslog's facility and level.
_SYSLOG_TIMEOUT = 0.5


def record(
    machine: Machine,
    action: str,
    subject: str,
    reason: str,
    *,
    owner: int | None = None,
    ids: Sequence[int] = (),
    gpus: Sequence[str] = (),
) -> None:
    """Add a change of the caller's to the audit trail. A full disk must not stop a cancel, so a failure is only logged.

    Do not hold the mutex, because syslog can be slow.
    """
    sudo_uid = whole(os.environ.get("SUDO_UID", ""), 10) if machine.caller.uid == 0 else None
    entry = audit.Entry(
        round(time.time(), 3), machine.caller.uid, action, subject, reason, sudo_uid, owner, tuple(ids), tuple(gpus)
    )
    with log.on_failure(f"cannot add to the audit trail in {machine.folder.path}", OSError):
        audit.append(machine.folder, entry)
    if machine.folder.root_only:
        _send_to_syslog(_sentence(entry))


def _send_to_syslog(text: str) -> None:
    """The C library's syslog() would wait for ever for a daemon that is stuck."""
    has_no_daemon = suppress(FileNotFoundError, ConnectionRefusedError)
    with (
        log.on_failure("cannot write to syslog", OSError),
        has_no_daemon,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as daemon,
    ):
        daemon.settimeout(_SYSLOG_TIMEOUT)
        daemon.connect("/dev/log")
        daemon.send(f"<{_AUTHPRIV_NOTICE}>gpurun[{os.getpid()}]: {text}".encode())


def record_jobs(machine: Machine, action: str, jobs: Sequence[Ticket | Listing], reason: str) -> None:
    """Add one entry for each owner of these jobs."""
    for owner in sorted({job.uid for job in jobs}):
        ids = sorted(job.id for job in jobs if job.uid == owner)
        record(machine, action, f"{job_list(ids)} of {users.name_of(owner)}", reason, owner=owner, ids=ids)


def record_own_jobs(machine: Machine, action: str, job_ids: Sequence[int], reason: str) -> None:
    """Add an entry for a change that the caller makes in their own spool. Ids that are not theirs are left out."""
    uid = machine.caller.uid
    jobs: dict[int, Ticket | Listing] = dict(machine.backlog.find_all(set(job_ids), uid))
    if len(jobs) < len(job_ids):  # A sweep's line has no listing.
        jobs |= {each.id: each for each in machine.scan().live.values() if each.uid == uid and each.id in job_ids}
    record_jobs(machine, action, list(jobs.values()), reason)


def actor(entry: audit.Entry) -> str:
    """For example: `ann`, or `root (sudo by ann)`."""
    name = users.name_of(entry.uid)
    return f"{name} (sudo by {users.name_of(entry.sudo_uid)})" if entry.sudo_uid else name


def _sentence(entry: audit.Entry) -> str:
    reason = f"; reason: {entry.reason}" if entry.reason else ""
    return printable(f"{actor(entry)}: {entry.action} {entry.subject}{reason}")
