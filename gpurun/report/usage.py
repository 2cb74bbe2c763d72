"""GPU usage summed by user, for `gpuctl report`."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from gpurun.host import system, users
from gpurun.ledger import history
from gpurun.model.ticket import EXITED, EXPIRED, RELEASED, Record
from gpurun.report import records
from gpurun.report.documents import UsageRow
from gpurun.state import accounting
from gpurun.state.machine import Machine


@dataclass
class _Totals:
    """The running totals of one user."""

    jobs: int = 0
    failed: int = 0
    gpu_hours: float = 0
    busy_hours: float = 0
    unknown_hours: float = 0
    reserved_hours: float = 0
    total_wait: float = 0
    longest_wait: float = 0
    peak_memory: int | None = None

    def add(self, record: Record, since: float) -> None:
        """Count a record, with only its hours from `since` on. A nested job is already counted in its parent."""
        if record.started is None or not record.gpus or record.parent is not None or record.ended < since:
            return
        # Any user can write a record, so its numbers are kept within their ranges.
        seconds = max(record.ended - max(record.started, since), 0)
        hours = max(record.weight, 0) * seconds / 3600
        if record.cause in (EXPIRED, RELEASED):
            self.reserved_hours += hours
            return
        self.gpu_hours += hours
        if record.busy is None:
            self.unknown_hours += hours
        else:
            self.busy_hours += hours * min(max(record.busy, 0), 1)
        if record.peak_memory is not None:
            self.peak_memory = max(self.peak_memory or 0, record.peak_memory)
        if record.requeued:  # The job is counted once, with its last run.
            return
        self.jobs += 1
        if record.cause != EXITED or record.status not in (0, None):
            self.failed += 1
        wait = record.started - record.submitted
        self.total_wait += wait
        self.longest_wait = max(self.longest_wait, wait)

    def row(self, uid: int) -> UsageRow:
        return {
            "user": users.name_of(uid),
            "uid": uid,
            "jobs": self.jobs,
            "failed": self.failed,
            "gpu_hours": round(self.gpu_hours, 6),
            "busy_hours": round(self.busy_hours, 6),
            "reserved_hours": round(self.reserved_hours, 6),
            "mean_wait": round(self.total_wait / self.jobs, 3) if self.jobs else None,
            "longest_wait": round(self.longest_wait, 3) if self.jobs else None,
            "peak_memory": self.peak_memory,
            "unknown_hours": round(self.unknown_hours, 6),
        }


def by_user(machine: Machine, since: float) -> list[UsageRow]:
    """One row for each user, with the most GPU-hours first. The history is read once, in constant memory."""
    by_uid: defaultdict[int, _Totals] = defaultdict(_Totals)
    for record in _all_records(machine, since):
        by_uid[record.uid].add(record, since)
    ranked = sorted(by_uid.items(), key=lambda item: (-item[1].gpu_hours, item[0]))
    return [totals.row(uid) for uid, totals in ranked if totals.jobs or totals.gpu_hours or totals.reserved_hours]


def _all_records(machine: Machine, since: float) -> Iterator[Record]:
    """The history, followed by the current jobs and reservations as if they ended now."""
    for file in history.files(machine.folder, *machine.other_ledgers()):
        if file.written + 1 >= since:
            yield from history.read(file)
    yield from records.unrecorded(machine)
    snapshot = machine.snapshot(None)
    now, epoch = time.time(), system.epoch()
    for ticket in snapshot.tickets.values():
        yield accounting.record_of(ticket, EXITED, now, epoch)
    for reservation in snapshot.reservations:
        in_unix_time = reservation._replace(start=reservation.start + epoch, end=reservation.end + epoch)
        yield accounting.reservation_record(in_unix_time, now)
