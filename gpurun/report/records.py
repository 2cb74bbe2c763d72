"""The past: history as rows, and usage summed by user."""

import heapq
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from gpurun.host import system, users
from gpurun.ledger import history, reservations
from gpurun.model import ticket as causes
from gpurun.model.ticket import Record
from gpurun.report.overview import Json
from gpurun.state import accounting, explain
from gpurun.state.machine import Machine
from gpurun.units import GIB

_HEADROOM = 1.1  # Samples can miss a peak.
_BY_GPURUN = (causes.CANCELLED, causes.TIME_LIMIT, causes.PREEMPTED, causes.IDLE, causes.DEPENDENCY)


def latest(machine: Machine, limit: int | None, since: float, uid: int | None) -> list[Record]:
    """The last `limit` records, oldest first, reading no more of the history than that takes."""
    found = [record for record in _unburied(machine) if uid in (None, record.uid) and record.ended >= since]
    for file in history.files(machine.folder, *machine.former_ledgers()):
        if uid in (None, file.uid) and file.written + 1 >= since:
            found += islice((record for record in history.read(file) if record.ended >= since), limit)
        if limit is not None and len(found) >= limit:
            found = heapq.nlargest(limit, found, key=lambda record: record.ended)
            since = found[-1].ended
    return sorted(found, key=lambda record: (record.ended, record.id))[-(limit or 0) :]


def _unburied(machine: Machine) -> Iterator[Record]:
    """Jobs and reservations that have ended, but whose owners have not been back to enter them in the history."""
    names, today = machine.folder.names(), time.time()
    for ticket in machine.scan_files(names).dead:
        if not ticket.opaque and not accounting.is_recorded(machine, ticket):
            yield accounting.lost_record(machine, ticket)
    overrides = machine.overrides(names)
    for held in reservations.load(machine.folder, names):
        if (end := overrides.end_of(held)) <= today and not accounting.is_recorded(machine, held):
            yield accounting.reservation_record(held, end)


def row(record: Record) -> Json:
    return {
        "id": record.id,
        "user": users.name_of(record.uid),
        "uid": record.uid,
        "name": record.name or record.command,
        "command": record.command,
        "gpus": [int(label.partition(":")[0]) for label in record.labels if label.partition(":")[0].isdecimal()],
        "labels": list(record.labels),
        "uuids": list(record.gpus),
        "submitted": record.submitted,
        "started": record.started,
        "ended": record.ended,
        "waited": round((record.ended if record.started is None else record.started) - record.submitted, 3),
        "ran": None if record.started is None else round(record.ended - record.started, 3),
        "cause": record.cause,
        "ended_by_gpurun": record.cause in _BY_GPURUN,
        "exit_status": record.status if record.status is not None and record.status >= 0 else None,
        "signal": -record.status if record.status is not None and record.status < 0 else None,
        "outcome": explain.outcome(record),
        "requeued": record.requeued,
        "late": record.late,
        "busy": record.busy,
        "peak_memory": record.peak_memory,
        "suggested_booking": math.ceil(record.peak_memory * _HEADROOM / GIB) * GIB if record.peak_memory else None,
        "parent": record.parent,
        "sweep": record.sweep,
        "log": record.log,
    }


@dataclass
class Sum:
    jobs: int = 0
    failed: int = 0
    held: float = 0
    busy: float = 0
    reserved: float = 0
    waited: float = 0
    longest_wait: float = 0
    peak_memory: int | None = None

    def add(self, record: Record, since: float) -> None:
        if record.started is None or not record.gpus or record.parent is not None or record.ended < since:
            return
        hours = max(record.weight, 0) * max(record.ended - max(record.started, since), 0) / 3600
        if record.cause in (causes.EXPIRED, causes.RELEASED):
            self.reserved += hours
            return
        self.held += hours
        self.busy += hours * min(max(record.busy or 0, 0), 1)  # Any user can write a record.
        if record.peak_memory is not None:
            self.peak_memory = max(self.peak_memory or 0, record.peak_memory)
        if not record.requeued:
            self.jobs += 1
            self.failed += record.cause != causes.EXITED or record.status not in (0, None)
            self.waited += record.started - record.submitted
            self.longest_wait = max(self.longest_wait, record.started - record.submitted)

    def row(self, uid: int) -> Json:
        return {
            "user": users.name_of(uid),
            "uid": uid,
            "jobs": self.jobs,
            "failed": self.failed,
            "gpu_hours": round(self.held, 6),
            "busy_hours": round(self.busy, 6),
            "reserved_hours": round(self.reserved, 6),
            "mean_wait": round(self.waited / self.jobs, 3) if self.jobs else None,
            "longest_wait": round(self.longest_wait, 3) if self.jobs else None,
            "peak_memory": self.peak_memory,
        }


def report(machine: Machine, since: float) -> list[Json]:
    """One row for each user, the heaviest first. One pass, in constant memory. Running jobs count up to now."""
    sums: defaultdict[int, Sum] = defaultdict(Sum)
    for record in _everything(machine, since):
        sums[record.uid].add(record, since)
    ranked = sorted(sums.items(), key=lambda item: (-item[1].held, item[0]))
    return [total.row(uid) for uid, total in ranked if total.jobs or total.held or total.reserved]


def _everything(machine: Machine, since: float) -> Iterator[Record]:
    for file in history.files(machine.folder, *machine.former_ledgers()):
        if file.written + 1 >= since:
            yield from history.read(file)
    yield from _unburied(machine)
    snapshot, today, epoch = machine.snapshot(None), time.time(), system.epoch()
    for ticket in snapshot.tickets.values():
        yield accounting.record_of(ticket, causes.EXITED, today, epoch)._replace(busy=ticket.busy)
    for held in snapshot.reservations:
        yield accounting.reservation_record(held._replace(start=held.start + epoch, end=held.end + epoch), today)
