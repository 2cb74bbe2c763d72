"""The history of ended jobs and reservations, for `gpuctl history`."""

import heapq
import time
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice
from typing import NamedTuple

from gpurun.host import users
from gpurun.ledger import history, recurrence, reservations
from gpurun.model import ticket as causes
from gpurun.model.failure import Failure
from gpurun.model.ticket import Progress, Record, Ticket
from gpurun.report import advice
from gpurun.report.documents import HistoryRow, Lines
from gpurun.state import accounting, outcomes
from gpurun.state.machine import Machine

_ENDED_BY_GPURUN = (
    causes.CANCELLED,
    causes.TIME_LIMIT,
    causes.PREEMPTED,
    causes.IDLE,
    causes.OVER_BOOKING,
    causes.NOT_RESUMED,
    causes.DEPENDENCY,
    causes.BUDGET,
    causes.RESERVATION,
)


class Filter(NamedTuple):
    """Which records to list. None matches all."""

    uid: int | None = None
    sweep: int | None = None
    name: str | None = None  # A pattern, as in the shell.
    failed: bool = False

    def matches(self, record: Record) -> bool:
        if self.uid not in (None, record.uid) or self.sweep not in (None, record.sweep):
            return False
        is_named = self.name is None or fnmatchcase(record.name or record.command, self.name)
        return is_named and (record.failed or not self.failed)


def latest(machine: Machine, limit: int | None, since: float, wanted: Filter) -> list[Record]:
    """The last `limit` wanted records that ended from `since` on, oldest first.

    None means no limit. Only as much of the history is read as is needed.
    """
    records = [record for record in unrecorded(machine) if wanted.matches(record) and record.ended >= since]
    containing = b"" if wanted.sweep is None else b'"sweep":%d' % wanted.sweep
    for file in history.files(*machine.trusted_ledgers()):
        if wanted.uid in (None, file.uid) and file.written_since(since):
            found = filter(wanted.matches, history.read(file, containing))
            records += islice((record for record in found if record.ended >= since), limit)
        if limit is not None and len(records) >= limit:
            records = heapq.nlargest(limit, records, key=lambda record: record.ended)
            since = records[-1].ended  # Anything older can no longer be among the last `limit`.
    records.sort(key=lambda record: (record.ended, record.id))
    return records[-limit:] if limit else records


def unrecorded(machine: Machine) -> Iterator[Record]:
    """Jobs and reservations that have ended, but that no process of their owner has written to the history yet."""
    names = machine.folder.names()
    now = time.time()
    for ticket in machine.scan_files(names).dead:
        if not ticket.opaque and not accounting.stays_in_spool(ticket) and not accounting.is_recorded(machine, ticket):
            yield accounting.lost_record(machine, ticket)
    overrides = machine.overrides(names)
    for reservation in reservations.load(machine.folder, names):
        end = overrides.end_of(reservation)
        if end <= now and not accounting.is_recorded(machine, reservation):
            yield from accounting.reservation_records(reservation, end)
        elif end > now:  # The occurrences of one that repeats are recorded only after the last.
            over = (each for each in recurrence.begun_before(reservation, now) if each.end <= now)
            yield from (accounting.reservation_record(each, each.end)._replace(requeued=True) for each in over)


def row(record: Record) -> HistoryRow:
    """A record in the form that gpuctl prints."""
    indices = [label.partition(":")[0] for label in record.labels]
    failure = record.failure or Failure()
    return {
        "id": record.id,
        "user": users.name_of(record.uid),
        "uid": record.uid,
        "name": record.name or record.command,
        "command": record.command,
        "gpus": [int(index) for index in indices if index.isdecimal()],
        "labels": list(record.labels),
        "uuids": list(record.gpus),
        "submitted": record.submitted,
        "started": record.started,
        "ended": record.ended,
        "waited": round(record.waited, 3),
        "ran": None if record.started is None else round(record.ended - record.started, 3),
        "cause": record.cause,
        "ended_by_gpurun": record.cause in _ENDED_BY_GPURUN,
        "exit_status": record.status if record.status is not None and record.status >= 0 else None,
        "signal": -record.status if record.status is not None and record.status < 0 else None,
        "outcome": outcomes.label(record),
        "requeued": record.requeued,
        "late": record.late,
        "busy": record.busy,
        "peak_memory": record.peak_memory,
        "suggested_booking": advice.suggested_booking(record),
        "parent": record.parent,
        "sweep": record.sweep,
        "log": record.log,
        "gpu_busy": busy_by_gpu(record),
        "line": record.line,
        "failure": failure.kind or None,
        "memory_needed": failure.needed,
        "neighbour": failure.neighbour or None,
        "ran_before": record.ran_before,
    }


def lines_of(progress: Progress | None) -> Lines | None:
    if progress is None:
        return None
    total, done, failed, running = progress
    return {"total": total, "done": done, "failed": failed, "running": running, "left": progress.left}


def busy_by_gpu(job: Ticket | Record) -> list[float | None]:
    """The busy part of each of the job's GPUs. Version 0.1.0 did not store that for a job with several."""
    if len(job.gpu_busy) == len(job.gpus):
        return list(job.gpu_busy)
    return [job.busy] if len(job.gpus) == 1 else [None] * len(job.gpus)
