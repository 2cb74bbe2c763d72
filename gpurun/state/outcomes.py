"""Words that say how a job has ended."""

import signal
from typing import Protocol

from gpurun.errors import GpurunError, Unavailable
from gpurun.host import users
from gpurun.model import ticket as causes
from gpurun.model.ticket import Record
from gpurun.text import printable, with_reason

_LABELS = {
    causes.LEFT: "left the queue",
    causes.WAIT_TIMEOUT: "gave up waiting",
    causes.DEPENDENCY: "did not run",
    causes.HOOK: "did not start",
    causes.LOST: "lost",
    causes.EXPIRED: "reservation ended",
    causes.RELEASED: "reservation released",
}
_PREDICATES = {
    **_LABELS,
    causes.CANCELLED: "was cancelled",
    causes.PREEMPTED: "was preempted",
    causes.LOST: "was lost",
    causes.EXPIRED: "was a reservation, which has ended",
    causes.RELEASED: "was a reservation, which has been released",
}


class Ended(Protocol):
    """A record in the history, or a result in the spool."""

    @property
    def cause(self) -> str: ...
    @property
    def status(self) -> int | None: ...
    @property
    def detail(self) -> str: ...


def label(record: Record) -> str:
    """For a table: `exit 0`, `killed by SIGKILL` or `ended by gpurun: time limit of 30m`."""
    if record.cause == causes.SUSPENDED:
        return f"suspended {printable(record.detail)}"
    if record.cause == causes.EXITED:
        text = _status_and_detail(record)
    else:
        text = _with_detail(_LABELS.get(record.cause, "ended by gpurun"), record)
    if record.requeued and record.cause != causes.EXPIRED:  # For a reservation, it means that others followed.
        return f"{text}, queued again"
    return text


def what_happened(job: Ended) -> str:
    """Worded to follow "job 41": `failed with exit 1` or `reached its time limit of 30m`."""
    detail = printable(job.detail)
    if job.cause == causes.EXITED:
        if not job.status:
            return "succeeded" if job.status == 0 else "ended with an unknown exit status"
        return f"{'failed with' if job.status > 0 else 'was'} {_status_and_detail(job)}"
    if job.cause == causes.TIME_LIMIT:
        return f"reached its {detail or 'time limit'}"
    if job.cause == causes.DEPENDENCY:
        return f"did not run, because {detail}"
    if detail.startswith(("cancelled", "interrupted", "preempted")):
        return f"was {detail}"
    return _with_detail(_PREDICATES.get(job.cause, "was ended"), job)


def failed_dependency(job_id: int, job: Ended) -> str:
    """Why a job that waits for the success of this one cannot run. Along a chain, the first failure is passed on."""
    return job.detail if job.cause == causes.DEPENDENCY else f"job {job_id} {what_happened(job)}"


def already_ended(job_id: int, job: Ended) -> str:
    return f"job {job_id} has already ended: it {what_happened(job)}."


def cancelled_by(uid: int, reason: str) -> str:
    """The detail in the record of a job that this user has cancelled."""
    return with_reason(f"cancelled by {users.name_of(uid)}", reason)


def exit_status(cause: str, status: int | None) -> int:
    """A job's exit status, as a shell would report it."""
    if status is None:
        return Unavailable.status if cause == causes.WAIT_TIMEOUT else GpurunError.status
    if status == 0 and cause != causes.EXITED:  # It saved its work on TERM, but it did not finish.
        return 128 + signal.SIGTERM
    return status if status >= 0 else 128 - status


def status_words(status: int | None) -> str:
    """`status` is an exit status, or minus the number of a signal."""
    if status is None:
        return "exit status unknown"
    if status >= 0:
        return f"exit {status}"
    try:
        return f"killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"killed by signal {-status}"


def _status_and_detail(job: Ended) -> str:
    words = status_words(job.status)
    return f"{words} ({printable(job.detail)})" if job.status and job.detail else words


def _with_detail(text: str, job: Ended) -> str:
    return f"{text}: {printable(job.detail)}" if job.detail else text
