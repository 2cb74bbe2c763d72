"""Ending a running job for a reservation or for its owner's budget, with notice."""

from typing import TYPE_CHECKING

from gpurun import log
from gpurun.errors import GpurunError
from gpurun.host import system
from gpurun.keeper import events as on
from gpurun.keeper import transitions
from gpurun.keeper.mutex import Busy
from gpurun.keeper.states import HOLDING, WARN_BEFORE
from gpurun.state import cutoffs
from gpurun.state.snapshot import Snapshot

if TYPE_CHECKING:
    from gpurun.keeper.job import KeptJob

_RETRY_INTERVAL = 2.0
_MIN_INTERVAL = 0.05
_SUSPEND_WITHIN = 900.0  # A job that still has its GPU after this is ended.


class CutoffWatch:
    """Works out a job's cutoff again at each sample, because reservations, limits and the owner's other jobs change."""

    def __init__(self, job: "KeptJob") -> None:
        self._job = job
        self._loop = job.keeper.loop
        self._told: tuple[str, bool] | None = None  # The event that the user was told of, and whether it was near.

    def close(self) -> None:
        self._loop.forget(self.check)

    def note(self, snapshot: Snapshot) -> None:
        """Warn the user of the cutoff in this snapshot, and check again when it is near and when it is due."""
        cutoff, job = self._cutoff(snapshot), self._job
        if cutoff is None:
            self._loop.schedule(self.check, None)
            self._told = None
            return
        is_near = cutoff.at - snapshot.now <= WARN_BEFORE
        if self._told != (cutoff.event, is_near) and cutoff.at > snapshot.now:
            self._told = cutoff.event, is_near
            job.notices.forget("cutoff")
            job.notices.advise("cutoff", f"job {job.ticket.id} {cutoff.notice(snapshot.now)}.")
        self._loop.schedule(
            self.check, max(cutoff.at if is_near else cutoff.at - WARN_BEFORE, system.now() + _MIN_INTERVAL)
        )

    def check(self) -> None:
        """This needs no driver. Under the mutex, a job of the owner's that is just ending is not counted twice."""
        job = self._job
        try:
            with job.keeper.mutex.held():
                snapshot = job.keeper.machine.snapshot(None)
        except Busy as busy:
            self._loop.schedule(self.check, busy.retry_at)
            return
        except (GpurunError, OSError) as error:
            log.warning(f"cannot tell whether job {job.ticket.id} must end", error)
            self._loop.schedule(self.check, system.now() + _RETRY_INTERVAL)
            return
        cutoff = self._cutoff(snapshot)
        if cutoff is None or cutoff.at > snapshot.now:
            self.note(snapshot)
        elif cutoff.suspends and job.running and (snapshot.now < cutoff.at + _SUSPEND_WITHIN or not cutoff.may_end):
            job.running.suspender.suspend_soon(f"because {cutoff.detail}")
            self._loop.schedule(self.check, system.now() + _RETRY_INTERVAL)
        else:
            kill_at = max(cutoff.at + cutoff.lead, snapshot.now) + snapshot.policy.grace
            job.handle(on.Evicted(cutoff.cause, cutoff.detail, kill_at))

    def _cutoff(self, snapshot: Snapshot) -> cutoffs.Cutoff | None:
        job = self._job
        if job.registration is None or job.life.state not in HOLDING or job.life.cause:
            return None
        job.registration.update(transitions.with_reservations_and_limits(job.keeper.machine, job.ticket, snapshot))
        return cutoffs.first(job.ticket, snapshot)
