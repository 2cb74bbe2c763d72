"""The changes of a row's state. Each checks the row in its own transaction, so any process may make any of them."""

import hashlib
import time
from typing import Any, NamedTuple

from gpurun.host import system
from gpurun.model import hooks
from gpurun.model import listing as holds
from gpurun.model import ticket as causes
from gpurun.model.handling import Handling
from gpurun.model.request import Request
from gpurun.spool import dependencies, events, queries
from gpurun.spool.database import Spool
from gpurun.spool.rows import ENDED, JOB, LINE, RETRY_PAUSE, RUNNING, SWEEP, WAITING, Row, as_json
from gpurun.text import printable

_FIRST_PAUSE = 2.0  # Before a retry. It doubles with each failure.
_MAX_PAUSE = 600.0
_MAX_DETAIL_LENGTH = 500


class Result(NamedTuple):
    """How a run has ended, in the words of the history."""

    cause: str
    status: int | None = None
    detail: str = ""

    @property
    def succeeded(self) -> bool:
        return self.cause == causes.EXITED and self.status == 0

    @property
    def may_be_retried(self) -> bool:
        """A job that gpurun has ended would only be ended again."""
        return self.cause in (causes.EXITED, causes.LOST, causes.NOT_RESUMED) and not self.succeeded


def shape_of(request: Request) -> str:
    alike = request._replace(name="", command="", log=None, wait=True, after=(), after_any=(), begin=None)
    text = f"{as_json(alike._replace(deadline=None))} {request.deadline is None}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def option_columns(request: Request, handling: Handling) -> dict[str, Any]:
    """The columns for these options. Dependencies and the time to begin have places of their own."""
    stored = request._replace(wait=True, after=(), after_any=(), begin=None)
    return {"request_json": as_json(stored), "handling_json": as_json(handling), "shape": shape_of(request)}


def begin_column(request: Request) -> float | None:
    return None if request.begin is None or request.begin <= system.now() else request.begin + system.epoch()


def expiry_column(request: Request) -> float | None:
    return None if request.wait_timeout is None else time.time() + request.wait_timeout


def start(spool: Spool, key: int, owner: int, revision: int, job_id: int, run: int) -> int | None:
    """Record that a job or a line starts now, and return the number of this attempt.

    None means that it must not start: it has been held, cancelled or edited, or another dispatcher has it.
    """
    with spool.transaction():
        row = spool.row(key)
        top = spool.row(row.sweep) if row and row.sweep else row
        if row is None or top is None or (top.owner, top.revision) != (owner, revision):
            return None
        if not _may_start(spool, row, top):
            return None
        now = time.time()
        spool.update(key, state=RUNNING, id=job_id, run=run, started=now, expires=None, attempts=row.attempts + 1)
        if top.kind == SWEEP and top.state == WAITING:
            spool.update(top.key, state=RUNNING, started=now, expires=None, attempts=top.attempts + 1)
        if top.started is None:
            events.add(spool, top, hooks.START)
        return row.attempts + 1


def _may_start(spool: Spool, row: Row, top: Row) -> bool:
    if row.state != WAITING or row.begins or top.held or top.cause or top.blockers or top.begins:
        return False
    limit = top.handling.max_parallel if row.kind == LINE else None
    return limit is None or queries.running_lines(spool, top.key) < limit


def finish(spool: Spool, key: int, run: int, result: Result) -> bool:
    """Record how a run has ended. Returns whether the job waits again: it is requeued, or has a retry left."""
    with spool.transaction():
        row = spool.row(key)
        if row is None or row.run != run:  # It has been recorded already.
            return row is not None and row.state == WAITING
        top = (spool.row(row.sweep) if row.sweep else None) or row
        if causes.queues_again(top.request, result.cause) and not top.cause:
            spool.update(key, state=WAITING, run=None)
            return True
        if result.may_be_retried and row.failures < top.handling.retries and not top.cause:
            pause = min(_FIRST_PAUSE * 2 ** min(row.failures, 16), _MAX_PAUSE)
            begins = time.time() + pause
            spool.update(key, state=WAITING, run=None, failures=row.failures + 1, begins=begins, detail=RETRY_PAUSE)
            return True
        close(spool, row, result)
        return False


def end_overlong_pauses(spool: Spool) -> list[int]:
    """End each pause before a retry that is too long because the clock was set back. Returns the rows' keys."""
    return queries.clear_begins(spool, "begins > ? AND detail = ?", time.time() + _MAX_PAUSE, RETRY_PAUSE)


def end(spool: Spool, key: int, result: Result) -> None:
    """End a row that waits. A running job, and any sweep, is only marked as being ended, so that no more starts."""
    with spool.transaction():
        row = spool.row(key)
        if row is None or row.state == ENDED or row.cause:
            return
        if row.state == WAITING and row.kind != SWEEP:
            close(spool, row, result)
        else:
            spool.update(key, cause=result.cause, status=result.status, detail=_detail(result), expires=None)


def close(spool: Spool, row: Row, result: Result) -> None:
    """Give a row its final result."""
    with spool.transaction():
        final = {"cause": result.cause, "status": result.status, "detail": _detail(result), "ended": time.time()}
        spool.update(row.key, state=ENDED, run=None, held=None, begins=None, expires=None, **final)
        if row.kind == LINE:
            _count_line(spool, row, result)
            return
        dependencies.note_end(spool, row)
        events.add(spool, row, hooks.END)
        if result.succeeded:
            events.erase_payload_unless_needed(spool, row.key)


def _count_line(spool: Spool, line: Row, result: Result) -> None:
    sweep = spool.row(line.sweep or 0)
    assert sweep is not None
    if result.succeeded:
        spool.execute("DELETE FROM jobs WHERE key = ?", line.key)
        spool.update(sweep.key, done=sweep.done + 1)
        return
    limit = sweep.handling.max_failures
    is_too_many = limit is not None and sweep.failures + 1 >= limit and sweep.state != ENDED
    spool.update(sweep.key, failures=sweep.failures + 1, held=sweep.held or (holds.FAILURES if is_too_many else None))


def _detail(result: Result) -> str:
    return printable(result.detail)[:_MAX_DETAIL_LENGTH]


def hold(spool: Spool, key: int, why: str) -> bool:
    """Keep a waiting job, or the rest of a sweep, from starting. Returns False if there is nothing to hold."""
    with spool.transaction():
        row = spool.row(key)
        if row is None or row.state == ENDED or (row.kind == JOB and row.state == RUNNING):
            return False
        if row.held != holds.BY_OPERATOR:
            spool.update(key, held=why)
        return True


def release(spool: Spool, row: Row) -> None:
    """The time for which it was held does not count towards its --wait-timeout."""
    expires = None if row.expires is None else expiry_column(row.request)
    failures = 0 if row.kind == SWEEP else row.failures
    spool.update(row.key, held=None, boot=system.boot_id(), expires=expires, failures=failures)


def renumber(spool: Spool, row: Row, job_id: int) -> None:
    """Give a row a new id, for which the rows that depend on it wait from now on."""
    spool.update(row.key, id=job_id, revision=row.revision + 1)
    spool.execute("UPDATE OR REPLACE dependencies SET on_id = ?, due = 0 WHERE on_id = ?", job_id, row.id)


def reopen(spool: Spool, row: Row, job_id: int) -> None:
    """Make an ended job or sweep wait again, under a new id."""
    renumber(spool, row, job_id)
    spool.execute("INSERT OR REPLACE INTO former_ids VALUES (?, ?)", row.id, row.key)
    cleared = dict.fromkeys(("held", "started", "ended", "cause", "status"))
    now, boot = time.time(), system.boot_id()
    spool.update(row.key, state=WAITING, submitted=now, boot=boot, failures=0, promoted=0, detail="", **cleared)
    spool.execute("UPDATE dependencies SET due = 1 WHERE job = ?", row.key)


def reopen_lines(spool: Spool, sweep: int, only: int | None = None) -> int:
    """Make a sweep's failed lines wait again, or only the one with this number. Returns how many there were."""
    failed = "sweep = ? AND state = 'ended' AND line = coalesce(?, line)"
    with spool.transaction():
        count: int = spool.value(f"SELECT count(*) FROM jobs WHERE {failed}", sweep, only)
        waiting = "state = 'waiting', failures = 0, ended = NULL, cause = NULL, status = NULL, detail = ''"
        spool.execute(f"UPDATE jobs SET {waiting} WHERE {failed}", sweep, only)
        spool.execute("UPDATE jobs SET failures = max(failures - ?, 0) WHERE key = ?", count, sweep)
        return count
