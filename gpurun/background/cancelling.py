"""Cancelling jobs of any kind: rows of one's own spool, other users' background jobs, and plain tickets."""

from collections.abc import Sequence

from gpurun.background import steering
from gpurun.control.queue import Queue
from gpurun.model.listing import CANCEL, Listing
from gpurun.model.ticket import Ticket
from gpurun.spool.database import SpoolError
from gpurun.spool.rows import ENDED


def cancel(queue: Queue, jobs: Sequence[Ticket | Listing], reason: str) -> dict[int, str]:
    """Returns what happened to each job, by its id, worded to follow "job 41"."""
    answers: dict[int, str] = {}
    _record_own(queue, jobs, reason)
    # Waiters are cancelled first. Otherwise one could start on the GPU of a job that was cancelled just before.
    for job in jobs:
        if isinstance(job, Ticket) and job.started is None and not job.request.job_id:
            answers[job.id] = queue.cancel(job.id, reason)
    listed = [job for job in jobs if isinstance(job, Listing) or job.request.job_id]
    answers |= _cancel_own_rows(queue, [job.id for job in listed if job.uid == queue.machine.caller.uid], reason)
    if others := [job for job in listed if job.id not in answers]:
        answers |= _cancel_by_order(queue, others, reason)
    for job in sorted(jobs, key=lambda job: job.started is not None):
        if job.id not in answers:
            answers[job.id] = queue.cancel(job.id, reason)
    return answers


def _record_own(queue: Queue, jobs: Sequence[Ticket | Listing], reason: str) -> None:
    """This comes first, because only a job that has not ended can be shown to be the caller's."""
    own = [job for job in jobs if job.uid == queue.machine.caller.uid]
    if spooled := [job.id for job in own if isinstance(job, Listing) or job.request.spooled]:
        queue.record_own(spooled, CANCEL, reason)


def _cancel_by_order(queue: Queue, jobs: Sequence[Ticket | Listing], reason: str) -> dict[int, str]:
    """Keep these jobs from ever starting again, and end the lines of the sweeps among them."""
    queue.order([job.id for job in jobs], CANCEL, reason)
    owners = {job.id: job.uid for job in jobs}
    lines = [each for each in queue.machine.scan().live.values() if owners.get(each.request.sweep or 0) == each.uid]
    for line in sorted(lines, key=lambda ticket: ticket.started is not None):
        queue.cancel(line.id, reason)
    return {job.id: "cancelled" for job in jobs if isinstance(job, Listing)}


def _cancel_own_rows(queue: Queue, job_ids: Sequence[int], reason: str) -> dict[int, str]:
    """If the spool cannot be written, as on a full disk, the jobs are cancelled through the ledger instead."""
    try:
        own = steering.open_own(queue) if job_ids else None
        rows = [row for job_id in job_ids if own and (row := own.spool.find(job_id)) and row.state != ENDED]
        return own.cancel(rows, reason) if own and rows else {}
    except SpoolError:
        return {}
