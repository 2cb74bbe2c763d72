"""What every user may know about one job or sweep, for `gpuctl show`, `gpuctl why` and messages."""

import time
from collections.abc import Iterator

from gpurun.ledger import history
from gpurun.model.listing import Listing
from gpurun.model.ticket import Progress, Record, Ticket
from gpurun.report import advice, options, records
from gpurun.report.advice import Advice
from gpurun.report.documents import VERSION, Details, Why
from gpurun.state import accounting, outcomes
from gpurun.state.machine import Machine

_MAX_FAILED_LINES = 1000
_MAX_RUNS = 100


def of_ended(machine: Machine, record: Record) -> Details:
    details = _common(machine, record, "ended", record.submitted)
    details["result"] = records.row(record)
    details["summary"] = f"{_subject(record)} {outcomes.what_happened(record)}."
    details["command"], details["log"] = record.command, record.log
    details["options"] = options.of_request(record.request) if record.request else []
    sentences, change = advice.for_job(record, machine.policy)
    details["advice"], details["suggested_options"] = list(sentences), change.as_options()
    _add_sweep(details, machine, record, record.progress, record.submitted)
    return details


def options_for_sweep(machine: Machine, sweep_id: int) -> list[str]:
    """The options with which all the sweep's failed lines should be run again."""
    sweep = accounting.find_job(machine, sweep_id)
    if not isinstance(sweep, Listing | Record) or sweep.progress is None:
        return []
    return _retry_options(_failed_lines(machine, sweep, sweep.progress, sweep.submitted))


def of_live(machine: Machine, job: Ticket | Listing, status: Why) -> Details:
    submitted = status["submitted"] or 0
    details = _common(machine, job, status["state"], submitted)
    details["status"], details["summary"] = status, f"{_subject(job)} is {status['state']}."
    details["command"], details["log"] = job.request.command, job.request.log
    details["options"] = options.of_request(job.request)
    if isinstance(job, Listing):
        _add_sweep(details, machine, job, job.progress, submitted)
    elif job.has_started and not job.hidden and not job.opaque:
        details["pids"] = sorted(member.process.pid for member in machine.confinement.members(job).scan())
    details["pids"] = details["pids"] or list(filter(None, [status["pid"]]))
    return details


def _subject(job: Ticket | Listing | Record) -> str:
    shown = job if isinstance(job, Record) else job.request
    if not isinstance(job, Ticket) and job.progress:
        return f"Sweep {job.id}"
    return f"Job {job.id}, line {shown.line} of sweep {shown.sweep}," if shown.line else f"Job {job.id}"


def _common(machine: Machine, job: Ticket | Listing | Record, state: str, submitted: float) -> Details:
    runs = [each for each in _records(machine, job.uid, b'"id":%d,' % job.id, submitted) if each.id == job.id]
    return {
        "version": VERSION,
        "time": round(time.time(), 3),
        "id": job.id,
        "state": state,
        "status": None,
        "result": None,
        "summary": "",
        "command": None,
        "directory": None,
        "options": [],
        "pids": [],
        "runs": [records.row(each) for each in reversed(runs[:_MAX_RUNS]) if each.started is not None],
        "log": None,
        "log_tail": None,
        "lines": None,
        "failed_lines": [],
        "advice": [],
        "suggested_options": [],
        "retry": None,
        "retried_as": None,
    }


def _add_sweep(
    details: Details, machine: Machine, sweep: Listing | Record, progress: Progress | None, submitted: float
) -> None:
    if progress is None:
        return
    failed = _failed_lines(machine, sweep, progress, submitted)
    details["lines"] = records.lines_of(progress)
    details["failed_lines"] = [{**records.row(record), "advice": list(each.sentences)} for record, each in failed]
    details["suggested_options"] = _retry_options(failed)


def _retry_options(failed: list[tuple[Record, Advice]]) -> list[str]:
    return advice.combined(each.change for _, each in failed).as_options()


def _failed_lines(
    machine: Machine, sweep: Listing | Record, progress: Progress, submitted: float
) -> list[tuple[Record, Advice]]:
    """The last runs of the lines that have failed most recently, each with its advice, in the order of the lines."""
    count = min(progress.failed, _MAX_FAILED_LINES)
    failed: list[Record] = []
    seen = set()
    for record in _records(machine, sweep.uid, b'"sweep":%d' % sweep.id, submitted):
        if len(failed) >= count:
            break
        if record.sweep == sweep.id and record.started is not None and record.line not in seen:
            seen.add(record.line)
            if record.failed and not record.requeued:
                failed.append(record)
    failed.sort(key=lambda record: record.line or 0)
    return [(record, advice.for_job(record, machine.policy)) for record in failed]


def _records(machine: Machine, uid: int, containing: bytes, since: float) -> Iterator[Record]:
    """Some of a user's records, the newest first."""
    for file in history.files(*machine.trusted_ledgers()):
        if file.uid == uid and file.written_since(since):
            yield from (record for record in history.read(file, containing) if record.ended + 1 >= since)
