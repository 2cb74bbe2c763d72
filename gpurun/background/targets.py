"""From a selection of jobs to the rows of one's own spool, and to other users' listings."""

from collections.abc import Callable
from typing import NoReturn

from gpurun.background import conditions
from gpurun.background.steering import Steering
from gpurun.control import jobs, selecting
from gpurun.control.permissions import require_owner
from gpurun.control.selecting import Selection
from gpurun.errors import UsageError
from gpurun.model.listing import Listing
from gpurun.model.request import Request
from gpurun.model.ticket import CANCELLED, Record, Reservation, Ticket
from gpurun.spool import queries
from gpurun.spool.database import Spool
from gpurun.spool.rows import ENDED, SWEEP, Row
from gpurun.state import outcomes
from gpurun.state.machine import Machine


def live_rows(steering: Steering | None, machine: Machine, selection: Selection, action: str) -> list[Row]:
    """The caller's selected jobs and sweeps that have not ended. Raises UsageError for an id that is not such a job."""
    rows = []
    for job_id in dict.fromkeys(selection.ids):
        row = steering.spool.find(job_id) if steering else None
        if row and row.state == ENDED:
            raise UsageError(outcomes.already_ended(job_id, conditions.result_in(row)))
        rows.append(row or _refuse(machine, job_id, action))
    if steering and selection.searches and selection.uid == machine.caller.uid:
        rows += _matching(steering.spool, selection, queries.LIVE)
    return list({row.key: row for row in rows}.values())


def others_listings(machine: Machine, selection: Selection) -> list[int]:
    """The ids of the selected background jobs that are other users'."""
    listed = machine.backlog.find_all(set(selection.ids)) if selection.ids else {}
    job_ids = [job_id for job_id, listing in listed.items() if listing.uid != machine.caller.uid]
    if selection.uid != machine.caller.uid:
        found = selecting.live(machine, selection._replace(ids=())) if selection.searches else []
        job_ids += [
            job.id for job in found if isinstance(job, Listing) or (isinstance(job, Ticket) and job.request.job_id)
        ]
    return job_ids


def foreground_waiters(machine: Machine, selection: Selection) -> list[int]:
    """The ids of the matching jobs that wait in somebody's terminal, and are in no spool."""
    found = selecting.live(machine, selection._replace(ids=()))
    return [job.id for job in found if isinstance(job, Ticket) and not job.has_started and not job.request.spooled]


def rows_to_retry(
    steering: Steering | None, machine: Machine, selection: Selection, say: Callable[[str], None]
) -> list[Row]:
    """The selected jobs that have ended without success, and the selected sweeps that have failed lines."""
    rows = []
    for job_id in dict.fromkeys(selection.ids):
        row = steering.spool.find_latest(job_id) if steering else None
        if steering is None or row is None:
            _refuse(machine, job_id, "retry")
        if obstacle := _obstacle_to_retry(steering.spool, row):
            renumbered = (
                f"job {job_id} has been retried as job {row.id}, which" if row.id != job_id else f"job {job_id}"
            )
            if row.kind == SWEEP and row.stored:  # The user wants every line to succeed, and none needs a retry.
                say(f"{renumbered} {obstacle}")
                continue
            raise UsageError(f"{renumbered} {obstacle}")
        rows.append(row)
    if steering and selection.searches:
        found = _matching(steering.spool, selection, "kind != 'line' AND (state = 'ended' OR kind = 'sweep')")
        if selection.everything:  # Whoever cancelled a job had a reason.
            found = [row for row in found if row.cause != CANCELLED]
        rows += [row for row in found if not _obstacle_to_retry(steering.spool, row)]
    return list({row.key: row for row in rows}.values())


def _obstacle_to_retry(spool: Spool, row: Row) -> str | None:
    if row.succeeded:
        return "has succeeded, so its command and environment have been erased."
    if row.state == ENDED:
        return None if row.stored else "was not stored, so its command is gone.\nSubmit it again."
    if row.kind == SWEEP and not row.cause and (row.held or queries.counts(spool, row.key).failed):
        return None
    return "has no failed line so far." if row.kind == SWEEP and not row.cause else "has not ended."


def _matching(spool: Spool, selection: Selection, condition: str) -> list[Row]:
    rows = spool.rows(f"{condition} ORDER BY id")
    return [row for row in rows if selection.matches(row.id, _shown(row) if selection.name else Request())]


def _shown(row: Row) -> Request:
    return row.request._replace(command=row.shown_command)


def _refuse(machine: Machine, job_id: int, action: str) -> NoReturn:
    """Raise the error that says why this job is not in the caller's spool."""
    job = jobs.find(machine, job_id)
    if isinstance(job, Reservation):
        raise UsageError(f"{job_id} is a reservation, and not a job.")
    require_owner(machine, job, action)
    if job.uid != machine.caller.uid:
        raise UsageError(f"job {job_id} is in its owner's spool, which only they read. Only they can {action} it.")
    shown = job if isinstance(job, Record) else job.request
    if shown.sweep:
        raise UsageError(
            f"job {job_id} is a line of sweep {shown.sweep}.\nFor the whole sweep: gpuctl {action} {shown.sweep}"
        )
    if isinstance(job, Record) and action != "retry":
        raise UsageError(outcomes.already_ended(job_id, job))
    if not shown.log:
        raise UsageError(f"job {job_id} is not a background job, so gpurun does not have its command.\nUse gpurun -d.")
    raise UsageError(
        f"job {job_id} is not in your spool.\n"
        "It may have ended over a week ago, be from gpurun 0.1.0, or have had another HOME or XDG_STATE_HOME."
    )
