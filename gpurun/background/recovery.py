"""What becomes of rows whose dispatcher or supervisor has died, or whose machine has been restarted."""

import os

from gpurun.background import sweep_report
from gpurun.control.queue import Queue
from gpurun.host import system
from gpurun.ledger import history
from gpurun.model import listing as holds
from gpurun.model.ticket import EXITED, LOST, SUSPENDED, Entry
from gpurun.spool import queries, transitions
from gpurun.spool.context import Context
from gpurun.spool.database import Spool
from gpurun.spool.queries import LIVE
from gpurun.spool.rows import JOB, RUNNING, SWEEP, Row
from gpurun.spool.transitions import Result
from gpurun.state import accounting
from gpurun.state.machine import Machine

_RUNNABLE = f"(held IS NULL OR held IN ('{holds.STRANDED}', '{holds.BY_OPERATOR}'))"


def recover(spool: Spool, queue: Queue, context: Context) -> list[int]:
    """End or hold the ownerless rows that a dispatcher of this context must not simply go on with.

    Returns the keys of the rows that have changed.
    """
    changed = finish_unsupervised(spool, queue.machine)
    ownerless, boot = _ownerless(spool), system.boot_id()
    if ownerless is None:
        return changed
    ending = f"{ownerless} AND (NOT stored OR foreground OR cause IS NOT NULL) AND run IS NULL"
    rebooted = f"{ownerless} AND boot != ?"
    stranded = f"{ownerless} AND held IS NULL AND (place != ? OR terms != ?)"
    if not spool.value(f"SELECT 1 FROM jobs WHERE {ending} OR {rebooted} OR {stranded}", boot, *context):
        return changed
    with spool.transaction():
        if _ownerless(spool) != ownerless:  # A dispatcher has come or gone meanwhile.
            return changed + recover(spool, queue, context)
        for row in spool.rows(ending):
            transitions.close(spool, row, _result_without_owner(spool, row))
            changed.append(row.key)
        changed += spool.column(f"SELECT key FROM jobs WHERE {rebooted} OR {stranded}", boot, *context)
        held = f"CASE WHEN {_RUNNABLE} THEN '{holds.REBOOT}' ELSE held END"
        spool.execute(f"UPDATE jobs SET held = {held}, boot = ? WHERE {rebooted}", boot, boot)
        spool.execute(f"UPDATE jobs SET held = '{holds.STRANDED}' WHERE {stranded}", *context)
    return changed


def has_ownerless(spool: Spool) -> bool:
    return _ownerless(spool) is not None


def has_adoptable(spool: Spool, context: Context) -> bool:
    ownerless = _ownerless(spool)
    return bool(
        ownerless and spool.value(f"SELECT 1 FROM jobs WHERE {_adoptable(ownerless)}", system.boot_id(), *context)
    )


def adopt(spool: Spool, context: Context, owner: int) -> bool:
    """Take the ownerless rows of this context and boot. Returns whether there were any."""
    if not has_adoptable(spool, context):
        return False
    with spool.transaction():  # Of two dispatchers, the second finds that the rows have a live owner.
        if ownerless := _ownerless(spool):
            taken = f"owner = ?, held = nullif(held, '{holds.STRANDED}')"
            spool.execute(f"UPDATE jobs SET {taken} WHERE {_adoptable(ownerless)}", owner, system.boot_id(), *context)
    return True


def _adoptable(ownerless: str) -> str:
    return f"{ownerless} AND stored AND NOT foreground AND {_RUNNABLE} AND boot = ? AND place = ? AND terms = ?"


def _ownerless(spool: Spool) -> str | None:
    """The condition for a live job or sweep whose owner is dead, or None if there is none."""
    owners = spool.column(f"SELECT DISTINCT owner FROM jobs WHERE {LIVE} ORDER BY owner")
    dead = [str(owner or 0) for owner in owners if not spool.is_alive(owner)]
    return f"{LIVE} AND coalesce(owner, 0) IN ({', '.join(dead)})" if dead else None


def _result_without_owner(spool: Spool, row: Row) -> Result:
    if row.cause:
        return Result(row.cause, row.status, row.detail)
    if row.kind == SWEEP:
        counts = queries.counts(spool, row.key)
        if not counts.left and not counts.running:
            return sweep_report.failed(counts) if counts.failed else Result(EXITED, 0)
    if row.boot != system.boot_id():
        return Result(LOST, detail="the machine went down")
    return Result(
        LOST, detail="its process was killed" if row.foreground else "it was not stored, and its dispatcher died"
    )


def finish_unsupervised(spool: Spool, machine: Machine) -> list[int]:
    """Record the end of each run whose supervisor is dead. Returns the keys of their jobs and sweeps."""
    changed = []
    for row in spool.rows("key IN (SELECT key FROM jobs INDEXED BY running WHERE run IS NOT NULL)"):
        if row.state == RUNNING and row.run and not spool.is_alive(row.run) and (result := _result_of(machine, row)):
            transitions.finish(spool, row.key, row.run, result)
            changed.append(row.key if row.kind == JOB else row.sweep or 0)
    return changed


def _is_alive(machine: Machine, job_id: int, entry: Entry | None) -> bool:
    if entry is None:  # Its ticket may have been deleted.
        return job_id in machine.scanner.backup.held()
    if entry.ticket.opaque:  # Its ticket has been damaged.
        return entry.kept or entry.job_locked
    return _is_own(entry) and (entry.kept or job_id in machine.scan().live)


def _is_own(entry: Entry) -> bool:
    return entry.ticket.uid == os.geteuid() and entry.ticket.request.spooled


def _result_of(machine: Machine, row: Row) -> Result | None:
    """What the ledger knows of a run's end, or None while the job is alive."""
    machine.folder.refresh()
    entry = machine.entry(row.id)
    if _is_alive(machine, row.id, entry):
        return None
    record = history.find(machine.folder, row.id, os.geteuid(), since=row.started or 0)
    if not record or record.started is None or record.cause == SUSPENDED or record.ended + 0.01 < (row.started or 0):
        record = accounting.lost_record(machine, entry.ticket) if entry and _is_own(entry) else None
    if record is None:
        return Result(LOST, detail="its supervisor was killed, or the machine went down")
    return Result(record.cause, record.status, record.detail)
