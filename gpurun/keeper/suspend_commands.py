"""What a keeper does for `gpuctl suspend`, and for `gpuctl release` of a suspended job."""

from typing import TYPE_CHECKING

from gpurun.errors import Unavailable, UsageError
from gpurun.host import system, users
from gpurun.keeper.commands import with_reading
from gpurun.keeper.registration import answer
from gpurun.keeper.states import State
from gpurun.ledger.sockets import Call
from gpurun.model.gpu import Reading
from gpurun.model.ticket import HELD, RESTORING
from gpurun.text import with_reason

if TYPE_CHECKING:
    from gpurun.keeper.job import KeptJob


class SuspendByHand:
    """One `gpuctl suspend`, which is answered once the job has left its GPUs, or has failed to."""

    def __init__(self, job: "KeptJob", call: Call, reason: str) -> None:
        self._job = job
        self._call = call
        self._reason = with_reason(f"by {users.name_of(call.uid)}", reason)

    def begin(self) -> None:
        with_reading(self._job.keeper, self._call, self._suspend)

    def _suspend(self, reading: Reading) -> None:
        job, ticket = self._job, self._job.ticket
        if not ticket.request.suspendable:
            raise UsageError(f"job {ticket.id} was started without --suspendable, so it cannot be suspended.")
        if job.running is None or job.life.state not in (State.RUNNING, State.SUSPENDED):
            raise UsageError(f"job {ticket.id} is not running, so it cannot be suspended.")
        if ticket.suspension and ticket.suspension.step == RESTORING:
            raise Unavailable(f"job {ticket.id} is being resumed. Try again in a moment.")
        suspender = job.running.suspender
        if ticket.suspension is None:
            suspender.forget_failure()
            with job.keeper.mutex.held() as mutex:
                if not suspender.suspend(mutex, job.keeper.machine.snapshot(reading), reading, self._reason):
                    raise suspender.refusal()
        if not _is_held_against(job, self._call.uid):
            _set_holder(job, self._call.uid)
        suspender.answer_when_done(self._call)


def release(job: "KeptJob", call: Call) -> None:
    suspension = job.ticket.suspension
    if suspension is None or suspension.step == RESTORING or job.life.cause:
        answer(call, "is not suspended")
    elif _is_held_against(job, call.uid):
        holder = users.name_of(suspension.held_by or 0)
        answer(
            call, UsageError(f"job {job.ticket.id} was suspended by {holder}. Only an administrator may release it.")
        )
    elif suspension.held_by is None:
        answer(call, "is in line already, and resumes when it is its turn")
    else:
        _set_holder(job, None)
        answer(call, "released; it resumes when its GPU is free")


def _is_held_against(job: "KeptJob", uid: int) -> bool:
    """Whether this is the owner, who may not undo an administrator's suspension."""
    ticket = job.ticket
    held_by = ticket.suspension.held_by if ticket.suspension else None
    return uid == ticket.uid and held_by not in (None, uid) and not job.keeper.machine.is_administrator(uid)


def _set_holder(job: "KeptJob", uid: int | None) -> None:
    """The time for which a job was held does not count towards `max_wait`."""
    ticket = job.ticket
    assert ticket.suspension is not None and job.registration is not None
    paused = HELD if uid is not None and ticket.is_suspended else None
    job.registration.update(
        ticket._replace(
            suspension=ticket.suspension._replace(held_by=uid, since=system.now(), for_job=None), paused=paused
        )
    )
