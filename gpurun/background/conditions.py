"""What other than its turn decides whether a row may start: other jobs, the clock, and an operator's orders."""

import os

from gpurun.errors import UsageError
from gpurun.host import system
from gpurun.model import listing as holds
from gpurun.model import ticket as causes
from gpurun.model.listing import CANCEL, Listing
from gpurun.model.request import Request
from gpurun.model.ticket import Record, Ticket
from gpurun.spool import dependencies, queries, transitions
from gpurun.spool.database import Spool
from gpurun.spool.rows import ENDED, Row
from gpurun.spool.transitions import Result
from gpurun.state import accounting, explain, outcomes
from gpurun.state.machine import Machine

_PAUSE_CHECK_INTERVAL = 10.0


class NoSuchJob(UsageError):
    """Neither the spool nor the ledger knows a job that another is to wait for."""


def result_of(spool: Spool, machine: Machine, job_id: int) -> Result | None:
    """How any user's job has ended, or None if it has not. Raises NoSuchJob."""
    row = spool.find(job_id)
    if row and row.state != ENDED:
        return None
    job = accounting.find_job(machine, job_id)
    if row and (job is None or _is_of(row, job)):  # Otherwise the id has been issued again since the row ended.
        # The job goes on while processes that its command has left are alive. The spool knows its status best.
        return None if isinstance(job, Ticket) else result_in(row)
    if job is None:
        raise NoSuchJob(explain.no_such_dependency(job_id))
    return Result(job.cause, job.status, job.detail) if isinstance(job, Record) else None


def _is_of(row: Row, job: Ticket | Listing | Record) -> bool:
    shown = job if isinstance(job, Record) else job.request
    return (job.uid, shown.command, shown.log) == (os.geteuid(), row.shown_command, row.request.log)


def result_in(row: Row) -> Result:
    return Result(row.cause or causes.LOST, row.status, row.detail)


def failed_dependency(job_id: int, result: Result) -> Result:
    """The result of a job that had to wait for the success of this one."""
    return Result(causes.DEPENDENCY, detail=outcomes.failed_dependency(job_id, result))


def require_possible(spool: Spool, machine: Machine, request: Request) -> None:
    """Raise an error if a job that the request waits for does not exist, or had to succeed and has failed."""
    for job_id in (*request.after, *request.after_any):
        result = result_of(spool, machine, job_id)
        if result and not result.succeeded and job_id in request.after:
            latest = spool.find_latest(job_id)
            hint = f"\nIt has since been retried as job {latest.id}." if latest and latest.id != job_id else ""
            raise UsageError(f"cancelled: {failed_dependency(job_id, result).detail}.{hint}")


class Conditions:
    """Checks the conditions of one dispatcher's rows. Each method returns the keys of the rows that it has changed."""

    def __init__(self, spool: Spool, owner: int) -> None:
        self._spool = spool
        self._owner = owner
        self._missing_since: dict[int, float] = {}
        self._next_pause_check = 0.0

    def check_dependencies(self, machine: Machine) -> list[int]:
        spool, changed = self._spool, []
        while targets := dependencies.due_targets(spool, self._owner):  # A failure may end a whole chain.
            results = {job_id: result for job_id in targets if (result := self._result_of(machine, job_id))}
            if not results:
                break
            with spool.transaction():
                for job_id, result in results.items():
                    for each in dependencies.due(spool, self._owner, job_id):  # None, if it has just been retried.
                        changed.append(each.job)
                        if each.must_succeed and not result.succeeded:
                            transitions.end(spool, each.job, failed_dependency(job_id, result))
                        else:
                            dependencies.remove(spool, each)
        return changed

    def _result_of(self, machine: Machine, job_id: int) -> Result | None:
        try:
            result = result_of(self._spool, machine, job_id)
        except NoSuchJob:
            missing_for = system.now() - self._missing_since.setdefault(job_id, system.now())
            is_overdue = missing_for > accounting.RESTORE_WITHIN
            return Result(causes.LOST, detail="it is no longer in the ledger") if is_overdue else None
        self._missing_since.pop(job_id, None)
        return result

    def check_times(self, offered: set[int]) -> list[int]:
        """The keeper of a row that is `offered` checks its --wait-timeout, and says what it has waited for."""
        changed = queries.begin_due(self._spool)
        if system.now() >= self._next_pause_check:
            self._next_pause_check = system.now() + _PAUSE_CHECK_INTERVAL
            changed += transitions.end_overlong_pauses(self._spool)
        if expired := [row.key for row in queries.expired(self._spool, self._owner) if row.key not in offered]:
            with self._spool.transaction():
                for key in expired:
                    transitions.end(self._spool, key, Result(causes.WAIT_TIMEOUT))
        return changed + expired


def obey_orders(spool: Spool, machine: Machine) -> list[int]:
    """Carry out what operators have ordered for any of the spool's rows. Returns the keys of those that changed."""
    ordered = {listing.id: listing for listing in machine.backlog.with_orders(os.geteuid())}
    is_held = f"{queries.LIVE} AND held = '{holds.BY_OPERATOR}'"
    released = [row for row in spool.rows(is_held) if row.id not in ordered]
    rows = [row for job_id in ordered if (row := spool.find(job_id)) and row.state != ENDED and not row.cause]
    rows = [row for row in rows if row.held != holds.BY_OPERATOR or ordered[row.id].order == CANCEL]
    if not released and not rows:
        return []
    with spool.transaction():
        for row in released:
            transitions.release(spool, row)
        for row in rows:
            if cancelled := accounting.cancelled_by_operator(ordered[row.id]):
                transitions.end(spool, row.key, Result(cancelled.cause, detail=cancelled.detail))
            elif not row.held:
                transitions.hold(spool, row.key, holds.BY_OPERATOR)
    return [row.key for row in (*released, *rows)]
