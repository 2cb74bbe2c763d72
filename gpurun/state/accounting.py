"""Closing the books on a job: its history, its owner's usage, and what dead keepers left behind."""

import time

from gpurun.host import system
from gpurun.ledger import drains, history, reservations, tickets
from gpurun.model.ticket import EXPIRED, LOST, RELEASED, Record, Reservation, Ticket
from gpurun.scheduler import order
from gpurun.state.machine import Machine, reserved_usage
from gpurun.state.snapshot import TicketScan

_RECENT = 86400  # A reservation may be released before it starts.


def record_of(ticket: Ticket, cause: str, ended: float, epoch: float) -> Record:
    """`ended` is a time of day, and `epoch` turns the ticket's times into such."""
    request = ticket.request
    return Record(
        ticket.id,
        ticket.uid,
        cause,
        submitted=round(ticket.arrived + epoch, 3),
        ended=round(ended, 3),
        started=None if ticket.started is None else round(ticket.started + epoch, 3),
        name=request.name,
        command=request.command,
        gpus=ticket.gpus,
        labels=ticket.labels,
        weight=ticket.weight if ticket.gpus else 0.0,
        parent=ticket.parent,
        sweep=request.sweep,
        late=request.deadline is not None and ended > request.deadline + epoch,
        log=request.log,
    )


def lost_record(machine: Machine, ticket: Ticket) -> Record:
    ended = tickets.last_seen(machine.folder, ticket.id) or time.time()
    rebooted = ticket.job.boot != system.boot_id()
    record = record_of(ticket, LOST, max(ended, (ticket.started or ticket.arrived) + ticket.epoch), ticket.epoch)
    return record._replace(detail="the machine went down" if rebooted else "its keeper was killed")


def is_recorded(machine: Machine, job: Ticket | Reservation) -> bool:
    """There may have been a crash between writing the record and removing the job's own file."""
    since = job.arrived + job.epoch if isinstance(job, Ticket) else min(job.start, time.time() - _RECENT)
    recorded = history.find(machine.folder, job.id, job.uid, since)
    return recorded is not None and not recorded.requeued


def reservation_record(held: Reservation, end: float) -> Record:
    cause = RELEASED if end < held.end else EXPIRED
    started = held.start if held.start < end else None
    record = Record(held.id, held.uid, cause, min(held.start, end), end, started, name=held.name)
    return record._replace(gpus=held.gpus, labels=held.labels, weight=len(held.gpus))


def charge_job(machine: Machine, record: Record, released: float | None = None) -> None:
    """Charge a job to its owner, and note when its GPUs were released: by default, now. Hold the mutex."""
    if record.started is not None and record.gpus:
        weight = record.weight if record.parent is None else 0.0
        usage = order.accrued(weight, record.ended - record.started, machine.policy)
        stamps = dict.fromkeys(record.gpus, released or system.now())
        _charge(machine, record.uid, order.decayed(usage, time.time() - record.ended, machine.policy), stamps)


def end_reservation(machine: Machine, held: Reservation, end: float) -> None:
    """One that we can write for. Hold the mutex."""
    if not is_recorded(machine, held):
        history.append(machine.folder, reservation_record(held, end))
    reservations.remove(machine.folder, held.id)
    if held.holder is None:
        _charge(machine, held.uid, reserved_usage(held, end, time.time(), machine.policy), {})


def reap(machine: Machine, scan: TicketScan) -> None:
    """Bury the dead tickets and ended reservations that we can. Remember to skip the other dead. Hold the mutex."""
    folder, today = machine.folder, time.time()
    if folder.root_only and scan.dead:
        from gpurun.enforced import job_cgroups

        job_cgroups.bury(machine, scan.dead)
    for ticket in scan.dead:
        if folder.writes_for(ticket.uid):
            if not ticket.opaque and not is_recorded(machine, ticket):
                record = lost_record(machine, ticket)
                history.append(folder, record)
                charge_job(machine, record)
            tickets.remove(folder, ticket.id)
    if others := [ticket.id for ticket in scan.dead if not folder.writes_for(ticket.uid)]:
        machine.forget(others)

    names = folder.names()
    folder.tidy(names, today)
    if mine := [held for held in reservations.load(folder, names) if folder.writes_for(held.uid)]:
        overrides = drains.overrides(folder, names, machine.is_administrator)
        for held in mine:
            if (end := overrides.end_of(held)) <= today:
                end_reservation(machine, held, end)


def _charge(machine: Machine, uid: int, usage: float, released: dict[str, float]) -> None:
    account, today = machine.accounts.own(uid), time.time()
    stamps = dict(account.released if account.boot == system.boot_id() else ())
    stamps.update((uuid, max(when, stamps.get(uuid, 0))) for uuid, when in released.items())
    total = order.decayed(account.usage, today - account.usage_at, machine.policy) + usage
    machine.accounts.save(
        account._replace(usage=total, usage_at=today, boot=system.boot_id(), released=tuple(stamps.items())), uid
    )


def find_job(machine: Machine, number: int) -> Ticket | Record | None:
    """The ticket of a job that has not ended, or the record of one that has. None if there is no such job."""
    entry = machine.entry(number)
    if entry and (entry.kept or number in machine.scan(machine.folder.names()).live):
        return entry.ticket
    record = history.find(machine.folder, number)
    for former in machine.former_ledgers() if entry is None else ():
        record = record or history.find(former, number)
    if entry and (record is None or record.requeued):
        return lost_record(machine, entry.ticket)
    return record
