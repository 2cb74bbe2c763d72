"""Recording ended jobs and reservations in the history, and charging them to their owners."""

import time

from gpurun import log
from gpurun.errors import LedgerError
from gpurun.host import system
from gpurun.ledger import history, recurrence, reservations, tickets
from gpurun.ledger.locks import HeldMutex
from gpurun.model.listing import CANCEL, Listing, Outcome, public_options
from gpurun.model.settings import JOB_START
from gpurun.model.ticket import CANCELLED, EXPIRED, LOST, RELEASED, SUSPENDED, Entry, Record, Reservation, Ticket
from gpurun.scheduler import charges, order
from gpurun.state import counting, outcomes
from gpurun.state.machine import Machine, reserved_usage
from gpurun.state.snapshot import TicketScan

RESTORE_WITHIN = 35.0  # A keeper of any version puts a deleted ticket back within this time.

_RECENT = 86400  # How far back to look for the record of a reservation that was released before its start.


def record_of(ticket: Ticket, cause: str, ended: float, epoch: float) -> Record:
    """A job's line of history. `ended` is a time of day. Adding `epoch` converts a boot-clock time to one."""
    request = ticket.request
    # The time that a suspended job has run is in its earlier records.
    started = ended - epoch if ticket.is_suspended else ticket.started
    return Record(
        ticket.id,
        ticket.uid,
        cause,
        submitted=round(ticket.submitted + epoch, 3),
        ended=round(ended, 3),
        started=None if started is None else round(started + epoch, 3),
        name=request.name,
        command=request.command,
        gpus=ticket.gpus,
        labels=ticket.labels if ticket.gpus else (),
        weight=ticket.weight if ticket.gpus else 0.0,
        parent=ticket.parent,
        sweep=request.sweep,
        late=request.deadline is not None and ended > request.deadline + epoch,
        urgent=ticket.urgent,
        busy=ticket.busy,
        gpu_busy=ticket.gpu_busy,
        log=request.log,
        line=request.line,
        ran_before=round(ticket.ran_before, 3),
        request=public_options(request),
    )


def lost_record(machine: Machine, ticket: Ticket) -> Record:
    """The record of a job whose keeper has died. It is lost, unless the keeper had noted its end in the ticket."""
    if end := ticket.ended:
        record = record_of(ticket, end.cause, end.at + ticket.epoch, ticket.epoch)
        return record._replace(status=end.status, detail=end.detail, requeued=end.requeued)
    last_seen = tickets.last_seen(machine.folder, ticket.id) or time.time()
    ended = max(last_seen, (ticket.started or ticket.arrived) + ticket.epoch)
    if ticket.job.boot != system.boot_id():
        detail = "the machine went down"
    elif ticket.keeper_failed:
        detail = "its keeper failed (see gpuctl doctor --log)"
    else:
        detail = "its keeper was killed"
    return record_of(ticket, LOST, ended, ticket.epoch)._replace(detail=detail, requeued=ticket.request.will_retry)


def stays_in_spool(ticket: Ticket) -> bool:
    """Whether a job whose ticket is given up still waits in its owner's spool, and so gets no record."""
    return ticket.request.spooled and (not ticket.has_started or ticket.hook == JOB_START)


def listing_record(listing: Listing, outcome: Outcome) -> Record:
    """The record of a job that ends now, and has no ticket."""
    request = listing.request
    return Record(
        listing.id,
        listing.uid,
        outcome.cause,
        submitted=listing.submitted,
        ended=round(time.time(), 3),
        started=listing.started,
        status=outcome.status,
        detail=outcome.detail,
        name=request.name,
        command=request.command,
        log=request.log,
        request=public_options(request),
        progress=outcome.progress or listing.progress,
    )


def cancelled_by_operator(listing: Listing) -> Outcome | None:
    if listing.order != CANCEL:
        return None
    return Outcome(listing.id, CANCELLED, detail=outcomes.cancelled_by(listing.ordered_by, listing.order_reason))


def unlist(mutex: HeldMutex, machine: Machine, ticket: Ticket, record: Record) -> None:
    """Take a job out of the backlog if `record` is its last. Call this before its ticket is removed."""
    if ticket.request.job_id and not record.requeued:
        machine.backlog.change(mutex, ticket.uid, (), [ticket.request.job_id])


def reservation_records(reservation: Reservation, end: float) -> list[Record]:
    """A record for each occurrence of a reservation that is over at `end`. All but the last have `requeued` set."""
    begun = recurrence.begun_before(reservation, end) or [reservation]
    records = [reservation_record(each, min(each.end, end)) for each in begun]
    return [record._replace(requeued=True) for record in records[:-1]] + records[-1:]


def reservation_record(reservation: Reservation, end: float) -> Record:
    return Record(
        reservation.id,
        reservation.uid,
        RELEASED if end < reservation.end else EXPIRED,
        submitted=min(reservation.start, end),
        ended=end,
        started=reservation.start if reservation.start < end else None,
        name=reservation.name,
        gpus=reservation.gpus,
        labels=reservation.labels,
        weight=len(reservation.gpus),
    )


def final_record(machine: Machine, job: Ticket | Reservation) -> Record | None:
    """The record of the job's end, if it has one already. A record is written before the job's file is removed."""
    since = job.arrived + job.epoch if isinstance(job, Ticket) else min(job.start, time.time() - _RECENT)
    record = history.find(machine.folder, job.id, job.uid, since)
    return record if record and not record.requeued else None


def is_recorded(machine: Machine, job: Ticket | Reservation) -> bool:
    return final_record(machine, job) is not None


def find_job(machine: Machine, job_id: int) -> Ticket | Listing | Record | None:
    """The ticket or else the listing of a job that has not ended, or the record of one that has. None for no job."""
    had_file = machine.folder.has(f"{job_id}.json")  # Checked first, since a keeper may write it at any moment.
    entry = machine.entry(job_id)
    if entry and entry.ticket.opaque:
        return _find_with_unreadable_ticket(machine, entry, had_file)
    if entry and (entry.kept or job_id in machine.scan().live):
        return entry.ticket
    is_over = entry is not None and not stays_in_spool(entry.ticket) and not entry.ticket.request.will_retry
    if not is_over and (listed := _find_in_backlog(machine, job_id)):
        return listed
    record = history.find(machine.folder, job_id)
    if entry:
        return _find_with_dead_ticket(machine, entry.ticket, record)
    # A job that ran through the switch to enforced mode ends in the cooperative ledger. Only its owner is told of that
    # record, because anybody can write one there.
    owner = machine.caller.uid if machine.folder.root_only else None
    for other in machine.other_ledgers():
        record = record or history.find(other, job_id, owner)
    return record


def _find_with_unreadable_ticket(machine: Machine, entry: Entry, had_file: bool) -> Ticket | Listing | Record | None:
    """`had_file` says whether `ID.json` existed before the ticket was read.

    If it did, the ticket is damaged or of another version. If it did not, a keeper may still be making the ticket.
    """
    ticket = entry.ticket
    if live := machine.scan().live.get(ticket.id):
        return live
    if entry.job_locked or (entry.kept and had_file):
        return ticket
    if listed := _find_in_backlog(machine, ticket.id):
        return listed
    if entry.kept:
        return ticket
    record = history.find(machine.folder, ticket.id)
    return _find_with_dead_ticket(machine, ticket, record) if had_file else record


def _find_with_dead_ticket(machine: Machine, ticket: Ticket, record: Record | None) -> Listing | Record:
    """The job is lost, unless its last `record` says that it has ended, or that this run of it was queued again."""
    if record and not record.requeued:
        return record
    was_requeued = (
        record
        and record.cause != SUSPENDED
        and ticket.started is not None
        and record.ended >= ticket.started + ticket.epoch
    )
    if was_requeued and (listed := _find_in_backlog(machine, ticket.id)):
        return listed
    return lost_record(machine, ticket)


def _find_in_backlog(machine: Machine, job_id: int) -> Listing | Record | None:
    listing = machine.backlog.find(job_id)
    if listing and (outcome := cancelled_by_operator(listing)):
        return listing_record(listing, outcome)
    return listing


def charge_job(
    mutex: HeldMutex, machine: Machine, ticket: Ticket, record: Record, released: float | None = None
) -> None:
    """Add a job to its owner's usage and totals, and note when its GPUs were released: by default, now."""
    counting.count_end(mutex, machine.folder, record, ticket)
    if record.started is None or not record.gpus:
        return
    weight = charges.for_fair_share(ticket) if record.parent is None else 0.0  # The outer job pays for a nested one.
    usage = order.accrued(weight, record.ended - record.started, machine.policy)
    usage = order.decayed(usage, time.time() - record.ended, machine.policy)
    _charge(mutex, machine, record.uid, usage, dict.fromkeys(record.gpus, released or system.now()))


def end_reservation(mutex: HeldMutex, machine: Machine, reservation: Reservation, end: float) -> None:
    """Record, remove and charge a reservation whose file this process may remove."""
    if not is_recorded(machine, reservation):
        # A crash may have left the records of some occurrences.
        last = history.find(machine.folder, reservation.id, reservation.uid, reservation.start)
        for record in reservation_records(reservation, end):
            if last is None or not record.requeued or record.ended > last.ended:
                history.append(machine.folder, record)
    reservations.remove(machine.folder, reservation.id)
    if reservation.holder is None:
        _charge(mutex, machine, reservation.uid, reserved_usage(reservation, end, time.time(), machine.policy), {})


def reap(mutex: HeldMutex, machine: Machine, scan: TicketScan) -> None:
    """Record and remove the dead tickets and ended reservations that we may remove, and skip the other dead tickets."""
    machine.confinement.reap(mutex, machine, scan.dead, scan.live.values())
    if scan.dead:
        _reap_tickets(mutex, machine, scan.dead)
    names, time_of_day = machine.folder.names(), time.time()
    machine.folder.tidy(names, time_of_day)
    own = [each for each in reservations.load(machine.folder, names) if machine.folder.writes_for(each.uid)]
    if own:
        overrides = machine.overrides(names)
        for reservation in own:
            end = overrides.end_of(reservation)
            if end <= time_of_day:
                end_reservation(mutex, machine, reservation, end)


def _reap_tickets(mutex: HeldMutex, machine: Machine, dead: list[Ticket]) -> None:
    others = []
    for ticket in dead:
        if not machine.folder.writes_for(ticket.uid):
            others.append(ticket.id)
            continue
        if not ticket.opaque and not stays_in_spool(ticket) and not is_recorded(machine, ticket):
            record = lost_record(machine, ticket)
            if not history.append(machine.folder, record):  # The ticket stands in for the record until there is room.
                continue
            charge_job(mutex, machine, ticket, record)
            with log.on_failure(f"cannot take job {ticket.id} out of the backlog", LedgerError):
                unlist(mutex, machine, ticket, record)
        tickets.remove(machine.folder, ticket.id)
    if others:
        machine.scanner.skip(mutex, others)


def _charge(mutex: HeldMutex, machine: Machine, uid: int, usage: float, released: dict[str, float]) -> None:
    account, time_of_day = machine.accounts.own(uid), time.time()
    release_times = dict(account.released) if account.boot == system.boot_id() else {}
    for uuid, moment in released.items():
        release_times[uuid] = max(moment, release_times.get(uuid, 0))
    total = order.decayed(account.usage, time_of_day - account.usage_at, machine.policy) + usage
    account = account._replace(
        usage=total, usage_at=time_of_day, boot=system.boot_id(), released=tuple(release_times.items())
    )
    machine.accounts.save(mutex, account, uid)
