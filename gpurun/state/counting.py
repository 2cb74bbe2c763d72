"""Adding jobs to their owners' totals."""

import math
import time
from collections import Counter
from collections.abc import Sequence

from gpurun.host import local_time
from gpurun.ledger import totals
from gpurun.ledger.folder import Folder
from gpurun.ledger.locks import HeldMutex
from gpurun.ledger.totals import WAIT_BOUNDS, Totals
from gpurun.model.ticket import EXITED, SUSPENDED, Record, Ticket


def outcome_of(record: Record) -> str:
    """`succeeded`, `failed` or `unknown` for a job that exited by itself, and otherwise why it ended."""
    if record.cause != EXITED:
        return record.cause
    if record.status is None:
        return "unknown"
    return "failed" if record.status else "succeeded"


def progress(ticket: Ticket, seconds: float, busy: float | None) -> tuple[float, float]:
    """The held and busy GPU-seconds of a job that has run this long. Neither is less than has been counted of it."""
    held = ticket.weight * seconds if ticket.gpus and ticket.parent is None else 0.0
    return max(round(held, 3), ticket.counted[0]), max(round(held * (busy or 0), 3), ticket.counted[1])


def count_progress(mutex: HeldMutex, folder: Folder, ticket: Ticket, counted: tuple[float, float]) -> None:
    """Add what a running job has used since `ticket.counted`."""
    totals.save(mutex, folder, ticket.uid, _with_progress(totals.own(folder, ticket.uid), ticket, counted))


def count_outcomes(mutex: HeldMutex, folder: Folder, uid: int, records: Sequence[Record]) -> None:
    """Add jobs that have ended without a ticket."""
    if records:
        totals.save(mutex, folder, uid, _with_outcomes(totals.own(folder, uid), records))


def count_end(mutex: HeldMutex, folder: Folder, record: Record, ticket: Ticket) -> None:
    """Add one run of a job."""
    own = _with_outcomes(totals.own(folder, record.uid), [] if record.cause == SUSPENDED else [record])
    if ticket.gpus and ticket.parent is None and record.started is not None:
        own = _with_progress(own, ticket, progress(ticket, record.ended - record.started, record.busy))
        if not record.requeued:
            own = _with_wait(own, max(record.waited, 0))
        if ticket.is_budgeted:
            own = _with_week(own, record.weight, record.started, record.ended)
    totals.save(mutex, folder, record.uid, own)


def _with_outcomes(own: Totals, records: Sequence[Record]) -> Totals:
    return own._replace(outcomes=tuple((Counter(dict(own.outcomes)) + Counter(map(outcome_of, records))).items()))


def _with_progress(own: Totals, ticket: Ticket, counted: tuple[float, float]) -> Totals:
    held, busy = counted[0] - ticket.counted[0], counted[1] - ticket.counted[1]
    return own._replace(held=own.held + held, busy=own.busy + busy)


def _with_wait(own: Totals, wait: float) -> Totals:
    bounds = (*WAIT_BOUNDS, math.inf)
    before = own.waits if len(own.waits) == len(bounds) else (0,) * len(bounds)
    waits = tuple(count + 1 if wait <= bound else count for count, bound in zip(before, bounds, strict=True))
    return own._replace(waits=waits, waited=own.waited + wait)


def _with_week(own: Totals, weight: float, started: float, ended: float) -> Totals:
    now = time.time()
    if not own.week_start <= now < own.week_end:
        start, end = local_time.week_around(now)
        own = own._replace(week_start=start, week_end=end, week_used=0.0)
    return own._replace(week_used=own.week_used + max(weight, 0) * max(ended - max(started, own.week_start), 0))
