"""Adding to a job's details what only its owner may know, from the spool, the log and /proc."""

import os
import shlex
from contextlib import closing, suppress

from gpurun import log
from gpurun.background import lines
from gpurun.background.sweep_lines import SweepLines
from gpurun.control import logs
from gpurun.errors import GpurunError
from gpurun.host import processes
from gpurun.model.listing import Listing
from gpurun.model.ticket import Record, Ticket
from gpurun.report import details as public
from gpurun.report import options, summaries
from gpurun.report.documents import Details
from gpurun.spool import location, payloads
from gpurun.spool.database import Spool
from gpurun.spool.rows import ENDED, SWEEP, Payload, Row
from gpurun.state.machine import Machine

_TAIL_LINES = 10


def add_private(details: Details, machine: Machine, job: Ticket | Listing | Record) -> None:
    """Root may read any job's log, as with `gpuctl logs`, but never reads another user's spool."""
    with suppress(GpurunError):  # It has no log, the log is gone, or it is another user's.
        details["log_tail"] = logs.tail(machine, job, _TAIL_LINES)
    if job.uid != machine.caller.uid:
        return
    if isinstance(job, Ticket):
        _add_from_process(details, job)
    if where := location.existing():
        with log.on_failure("cannot read the spool", GpurunError), closing(Spool(where.path)) as spool:
            _add_from_spool(details, machine, spool, job)


def _add_from_process(details: Details, ticket: Ticket) -> None:
    """A foreground job's command and directory are stored nowhere, but its process has them."""
    pid = ticket.job.pid
    if ticket.request.log or ticket.hidden or processes.process(pid, ticket.job.start) is None:
        return
    with suppress(OSError):  # It has just ended, or has changed its user.
        details["directory"] = os.readlink(f"/proc/{pid}/cwd")
    if ticket.has_started and (words := processes.command_line(pid)):  # Until then, it is gpurun itself.
        details["command"] = shlex.join(words)


def _add_from_spool(details: Details, machine: Machine, spool: Spool, job: Ticket | Listing | Record) -> None:
    shown = job if isinstance(job, Record) else job.request
    row = spool.find_latest(shown.sweep or job.id)
    if row is None or (not shown.sweep and row.shown_command != shown.command):  # The id has been issued again.
        return
    payload = payloads.load(spool, row.key)
    details["directory"] = row.handling.directory or None
    if row.kind == SWEEP and row.id == job.id:
        details["log"] = row.request.log or row.handling.folder  # In the foreground, only its lines have logs.
    if payload and (command := _command(spool, row, payload, shown.line)):
        details["command"] = command
    if row.id != (shown.sweep or job.id):
        details["retried_as"] = row.id
        return
    details["options"] = _options(row, job, payload)
    if payload and (details["failed_lines"] or _has_failed(row, job)):
        _add_retry(details, machine, row.id, is_line=bool(shown.sweep))


def _add_retry(details: Details, machine: Machine, job_id: int, *, is_line: bool) -> None:
    if is_line:  # The command runs the sweep's other failed lines too.
        details["suggested_options"] = public.options_for_sweep(machine, job_id) or details["suggested_options"]
    details["retry"] = summaries.retry_command(job_id, details)


def _options(row: Row, job: Ticket | Listing | Record, payload: Payload | None) -> list[str]:
    request = job.request if isinstance(job, Ticket) else row.request  # A ticket has what `gpuctl extend` has added.
    hooks = options.of_hooks(payload.program.hooks) if payload and payload.program.hooks else []
    return options.of_request(request) + options.of_handling(row.handling) + hooks


def _has_failed(row: Row, job: Ticket | Listing | Record) -> bool:
    if isinstance(job, Record) and job.sweep:
        return job.failed and not job.requeued
    return row.id == job.id and row.state == ENDED and not row.succeeded


def _command(spool: Spool, row: Row, payload: Payload, line_number: int | None) -> str | None:
    if row.kind != SWEEP or line_number is None:
        return shlex.join(payload.program.words)
    source = SweepLines(spool, row.key, payload)
    for line_row in spool.rows("sweep = ? AND line = ?", row.key, line_number):  # One that has succeeded has none.
        line = source.line_of(line_row)
        return shlex.join(lines.words(line, source.template)) if source.template.words else line.text
    return None
