"""GPU usage in a period, summed by user, group, pool, GPU or day, for `gpuctl report`."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpurun.host import system
from gpurun.ledger import history, unmanaged
from gpurun.model.ticket import EXITED, EXPIRED, RELEASED, Record
from gpurun.report import records
from gpurun.report.documents import Usage
from gpurun.report.usage_keys import UNKNOWN_USER, Key, Part, Splitter
from gpurun.state import accounting
from gpurun.state.machine import Machine

_UNMANAGED = "unmanaged"  # The cause of a record that stands for processes without a lease.


class Report(NamedTuple):
    """The rows, each with its key's fields and then those of Usage, and the totals of the whole machine."""

    rows: list[dict[str, Any]]
    total: Usage


@dataclass
class _Totals:
    """The running totals of one row."""

    jobs: int = 0
    failed: int = 0
    gpu_hours: float = 0
    busy_hours: float = 0
    unknown_hours: float = 0
    reserved_hours: float = 0
    unmanaged_hours: float = 0
    total_wait: float = 0
    longest_wait: float = 0
    peak_memory: int | None = None

    def add(self, record: Record, part: Part) -> None:
        """Any user can write a record, so its numbers are kept within their ranges."""
        hours = max(record.weight, 0) * part.share * max(part.end - part.start, 0) / 3600
        if record.cause in (EXPIRED, RELEASED):
            self.reserved_hours += hours
            return
        if record.cause == _UNMANAGED:
            self.unmanaged_hours += hours
            return
        self.gpu_hours += hours
        if part.busy is None:
            self.unknown_hours += hours
        else:
            self.busy_hours += hours * min(max(part.busy, 0), 1)
        if record.peak_memory is not None:
            self.peak_memory = max(self.peak_memory or 0, record.peak_memory)
        if record.requeued or not part.counts_job:  # The job is counted once, with its last run.
            return
        self.jobs += 1
        if record.cause != EXITED or record.status not in (0, None):
            self.failed += 1
        self.total_wait += record.waited
        self.longest_wait = max(self.longest_wait, record.waited)

    @property
    def is_empty(self) -> bool:
        return not (self.jobs or self.gpu_hours or self.reserved_hours or self.unmanaged_hours)

    def usage(self) -> Usage:
        return {
            "jobs": self.jobs,
            "failed": self.failed,
            "gpu_hours": round(self.gpu_hours, 6),
            "busy_hours": round(self.busy_hours, 6),
            "reserved_hours": round(self.reserved_hours, 6),
            "mean_wait": round(self.total_wait / self.jobs, 3) if self.jobs else None,
            "longest_wait": round(self.longest_wait, 3) if self.jobs else None,
            "peak_memory": self.peak_memory,
            "unknown_hours": round(self.unknown_hours, 6),
            "unmanaged_hours": round(self.unmanaged_hours, 6),
        }


def report(machine: Machine, by: str, since: float, until: float) -> Report:
    """GPUs and days are in their own order, and other rows have the most GPU-hours first.

    The history is read once, in constant memory. A nested job is left out, because its parent is counted.
    """
    splitter, total = Splitter(by, machine.policy), _Totals()
    by_key: defaultdict[Key, _Totals] = defaultdict(_Totals)
    for record in _all_records(machine, since):
        if record.started is None or not record.gpus or record.parent is not None:
            continue
        if record.ended < since or record.started >= until:
            continue
        whole = Part(max(record.started, since), min(record.ended, until), record.busy, counts_job=record.ended < until)
        total.add(record, whole)
        for key, part in splitter.split(record, whole):
            by_key[key].add(record, part)
    keys = sorted((key for key, totals in by_key.items() if not totals.is_empty), key=splitter.order)
    if by not in ("gpu", "day"):
        keys.sort(key=lambda key: -by_key[key].gpu_hours)
    return Report([{**splitter.fields(key), **by_key[key].usage()} for key in keys], total.usage())


def _all_records(machine: Machine, since: float) -> Iterator[Record]:
    """The history, the current jobs and reservations as if they ended now, and unmanaged use."""
    for file in history.files(*machine.trusted_ledgers()):
        if file.written_since(since):
            yield from history.read(file)
    yield from records.unrecorded(machine)
    snapshot = machine.snapshot(None)
    now, epoch = time.time(), system.epoch()
    for ticket in snapshot.tickets.values():
        yield accounting.record_of(ticket, EXITED, now, epoch)
    for reservation in snapshot.reservations:
        in_unix_time = reservation._replace(start=reservation.start + epoch, end=reservation.end + epoch)
        yield accounting.reservation_record(in_unix_time, now)
    yield from _unmanaged_records(unmanaged.spans(machine.trusted_ledgers(), since))


def _unmanaged_records(spans: Iterable[unmanaged.Span]) -> Iterator[Record]:
    """A user's processes on one GPU count as one whole GPU, however many there are at a time."""
    counted_until: dict[tuple[int | None, str], float] = {}
    for span in sorted(spans, key=lambda span: span.first):
        start = max(span.first, counted_until.get((span.user, span.uuid), span.first))
        if start < span.last:
            counted_until[span.user, span.uuid] = span.last
            uid = UNKNOWN_USER if span.user is None else span.user
            yield Record(0, uid, _UNMANAGED, start, span.last, start, gpus=(span.uuid,), labels=(span.label,), weight=1)
