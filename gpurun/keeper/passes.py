"""When a keeper makes a scheduling pass, and what it does before and after one."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from gpurun.errors import GpurunError
from gpurun.host import system
from gpurun.keeper import events as on
from gpurun.keeper import sightings
from gpurun.keeper.grants import Pass
from gpurun.keeper.job import KeptJob
from gpurun.keeper.mutex import Busy
from gpurun.keeper.refusals import as_refusal
from gpurun.keeper.reports import Reports
from gpurun.keeper.states import IN_LINE, QUEUED
from gpurun.keeper.waiter import RETRY_INTERVAL
from gpurun.keeper.wakeups import FRESH, Wakeups
from gpurun.ledger.locks import HeldMutex
from gpurun.model import ticket as causes
from gpurun.model.gpu import Reading
from gpurun.state import accounting
from gpurun.state.snapshot import Snapshot

if TYPE_CHECKING:
    from gpurun.keeper.keeper import Keeper

_MAX_REREADS = 2
_EXEC_WITHIN = 0.005  # The keepers and clients that we wake would compete with a job that is starting.
_STOPPED_POLL = 0.5  # Nothing tells us of a SIGCONT.
_MUTEX_BACK_OFF = 20
_DRIVER_BACK_OFF = 10
_MAX_DRIVER_BACK_OFF = 30.0


class Passes:
    """Runs a pass whenever something may have changed for a waiter. Requests that arrive together share one."""

    def __init__(self, keeper: "Keeper") -> None:
        self._keeper = keeper
        self._loop = keeper.loop
        self._wakeups = Wakeups(keeper.machine, keeper.wake)
        self._needed = 0.0  # The next pass needs a reading begun at this time or later.
        self._poll_age = FRESH  # How old a reading will do when the timer asks for a pass.
        self._thorough = False
        self._rereads = 0
        self._conditions: object = None
        self._unreported: Pass | None = None
        self._owes_full_pass = False  # A short pass has put it off. A second one must not put it off again.

    @property
    def expects_grant(self) -> bool:
        """Whether one of our waiters is first in line for some GPU."""
        return self._wakeups.is_front

    def request(self, not_before: float, *, urgent: bool = False) -> None:
        """Make a pass soon. `urgent` is for a launch or a job's end, which another may soon follow."""
        if urgent:
            self._keeper.gpus.keep_open()
        if any(job.life.state in IN_LINE for job in self._keeper.jobs):
            self._needed = max(self._needed, not_before)
            self._keeper.gpus.want(self._take_reading, self._needed)
        else:
            self._loop.forget(self._on_timer, self._on_wakeup, self._check_stopped)
            self._wakeups.close()

    def note_release(self, uuids: Collection[str], when: float) -> None:
        """A job's command has ended. Its GPUs are read first, so that the next job need not wait for the others."""
        if uuids and self._wakeups.is_front and not self._owes_full_pass:
            self._keeper.gpus.want_only(self._start_first, uuids)
        self.request(when, urgent=True)

    def note_change(self) -> None:
        """This may be called under the mutex, so it starts nothing itself."""
        self._loop.soon(self._on_change)

    def intern(self, conditions: object) -> object:
        """The same object for as long as the value stays equal, so that each waiter can compare it quickly."""
        if conditions != self._conditions:
            self._conditions = conditions
        return self._conditions

    def _on_change(self) -> None:
        self.request(system.now() - FRESH)

    def _on_timer(self) -> None:
        self._thorough = True
        self.request(system.now() - self._poll_age)

    def _on_wakeup(self) -> None:
        released = self._wakeups.noticed()
        if released is None:
            return
        self._loop.watch(self._on_wakeup, self._wakeups.fds())
        if self._wakeups.is_front:
            self.note_release(released, system.now())
        else:
            self.request(system.now() - FRESH)

    def _check_stopped(self) -> None:
        stopped = [job for job in self._queued() if job.ticket.paused == causes.STOPPED]
        if any(job.waiter.paused() != causes.STOPPED for job in stopped):
            self.note_change()
        elif stopped:
            self._loop.schedule(self._check_stopped, system.now() + _STOPPED_POLL)

    def _queued(self) -> list[KeptJob]:
        return [job for job in self._keeper.jobs if job.life.state in IN_LINE]

    def _start_first(self, reading: Reading, uuids: Collection[str]) -> None:
        """Make a short pass, for the first waiter only. A full pass follows, and reports any error that persists."""
        if self._keeper.machine.confinement.is_superseded():
            return
        scheduling = None
        with suppress(Busy, GpurunError, OSError), self._keeper.mutex.held() as mutex:
            scheduling = Pass(self._keeper, self._wakeups, mutex, reading, self._snapshot(mutex, reading, reap=False))
            scheduling.run_for_first(uuids)
        if scheduling and scheduling.has_granted:
            for step in scheduling.afterwards:
                self._loop.call(step)
            self._put_off_full_pass(scheduling.snapshot)

    def _put_off_full_pass(self, snapshot: Snapshot) -> None:
        """Leave the processor to the job that is starting."""
        self._owes_full_pass = True
        self._keeper.gpus.cancel(self._take_reading)
        later = system.now() + _EXEC_WITHIN
        self._loop.schedule(self._retry, later)
        self._loop.schedule(partial(self._wake_others_if_last, snapshot), later)

    def _wake_others_if_last(self, snapshot: Snapshot) -> None:
        """No full pass follows the start of our last waiter."""
        if not self._queued():
            self._wakeups.wake_others(snapshot, self._wakeups.plan(snapshot))

    def _take_reading(self, reading: Reading | GpurunError) -> None:
        self._loop.schedule(self._on_timer, system.now() + RETRY_INTERVAL)  # A successful pass sets its own time.
        try:
            self._prepare()
            if isinstance(reading, GpurunError):
                raise reading
            self._run(reading)
        except Busy as busy:
            self._loop.schedule(self._retry, busy.retry_at)
            if busy.stuck:
                for job in self._queued():
                    job.waiter.report_stuck_mutex(busy.stuck)
            return
        except Exception as error:
            refusal = as_refusal(error)
            for job in self._queued():
                job.waiter.fail(refusal)
            self._loop.schedule(self._on_change, None)  # Pausing the waiters is no reason for another pass.
            return
        if reading.begun < self._needed:
            self.request(self._needed)

    def _retry(self) -> None:
        self.request(self._needed)

    def _prepare(self) -> None:
        """The checks that need no mutex."""
        if self._keeper.machine.confinement.is_superseded():  # The clients will go to root's keeper instead.
            for job in self._queued():
                job.handle(on.Rejected(causes.LEFT, "moved to the enforced queue", None))
        for job in [job for job in self._keeper.jobs if job.running or job.waiter.after]:
            if job.running and job.process.fd is None:  # Without a pidfd, we may not know yet that it has ended.
                job.running.check()
            elif job.life.state in QUEUED:
                try:
                    job.waiter.check_dependencies()
                except GpurunError as error:
                    (job.waiter.fail if error.transient else job.reject)(error)

    def _run(self, reading: Reading) -> None:
        waiting, new = [], []
        for job in self._queued():
            if job.registration:
                waiting.append(job)
            elif job.asked.arrived <= reading.begun:  # A grant needs a reading that began after the request arrived.
                new.append(job)
        if not waiting and not new:
            return
        for job in new:
            job.waiter.note_reading()
        self._loop.schedule(self._on_change, None)  # This pass sees every change so far.
        scheduling = None
        try:
            with self._keeper.mutex.held() as mutex:
                began = system.now()
                snapshot = self._snapshot(mutex, reading, reap=bool(new))
                if self._is_outdated(reading, snapshot):
                    return
                scheduling = Pass(self._keeper, self._wakeups, mutex, reading, snapshot)
                scheduling.run(waiting, new, thorough=self._thorough)
                self._thorough = self._owes_full_pass = False
                self._keep_watch(mutex, scheduling, began)
        finally:
            if scheduling:
                self._conclude(scheduling)
                sightings.note(self._keeper.machine, reading, scheduling.snapshot, self._keeper.mutex.held)

    def _snapshot(self, mutex: HeldMutex, reading: Reading, *, reap: bool) -> Snapshot:
        machine, files = self._keeper.machine, self._keeper.files
        files.restore_if_replaced(mutex)
        snapshot = machine.snapshot(reading)
        files.restore_missing(mutex)
        if snapshot.scan.dead or reap:
            accounting.reap(mutex, machine, snapshot.scan)
        if snapshot.scan.keeperless:
            self._keeper.takeovers.look_soon()
        if any(gpu.drained for gpu in snapshot.gpus):  # An administrator may be about to reset it.
            self._keeper.gpus.close_now()
        return snapshot

    def _is_outdated(self, reading: Reading, snapshot: Snapshot) -> bool:
        """A reading from before a release shows the ended job as unmanaged work, so a newer one is needed.

        On a busy machine every reading may be outdated, so one is accepted after `_MAX_REREADS` attempts.
        """
        released = max(snapshot.released.values(), default=0)
        if released > reading.begun and self._rereads < _MAX_REREADS:
            self._rereads += 1
            self._needed = max(self._needed, released)
            return True
        self._rereads = 0
        return False

    def _keep_watch(self, mutex: HeldMutex, scheduling: Pass, began: float) -> None:
        waiting: Sequence[KeptJob] = list(scheduling.waiting.values())
        impatient = bool(scheduling.unanswered) or not all(job.asked.request.wait or job.running for job in waiting)
        after = {job_id for job in waiting if job.waiter.after for job_id in job.waiter.after}
        poll = self._wakeups.keep_watch(
            mutex, scheduling.snapshot, scheduling.plan, scheduling.waiting, after, impatient
        )
        self._loop.watch(self._on_wakeup, self._wakeups.fds())
        self._poll_age, now = poll.max_age, system.now()
        delays = [poll.interval + (self._back_off(now - began) if poll.may_be_later else 0)]
        delays += [begin - now for job in waiting if (begin := job.asked.request.begin) and begin > began]
        short_pauses = causes.TROUBLE, causes.MAKING_WAY
        if scheduling.has_errors or any(job.running and job.ticket.paused in short_pauses for job in waiting):
            delays.append(RETRY_INTERVAL)
        if self._wakeups.is_front:
            times = (time for each in scheduling.snapshot.reservations for time in (each.start, each.end))
            delays += [time - now for time in times if time > began]
        self._loop.schedule(self._on_timer, now + min(delays))

    def _back_off(self, pass_took: float) -> float:
        """Timers alone must keep neither the mutex busy, nor a driver that is slow to start open most of the time."""
        if self._wakeups.is_front:
            return min(_DRIVER_BACK_OFF * self._keeper.gpus.start_took, _MAX_DRIVER_BACK_OFF)
        return _MUTEX_BACK_OFF * pass_took

    def _conclude(self, scheduling: Pass) -> None:
        for step in scheduling.afterwards:
            self._loop.call(step)
        self._needed = max(self._needed, scheduling.needs_reading or 0)
        if self._unreported is None:
            self._loop.schedule(self._report, system.now() + _EXEC_WITHIN if scheduling.has_granted else 0)
        self._unreported = scheduling

    def _report(self) -> None:
        scheduling, self._unreported = self._unreported, None
        if scheduling is None:
            return
        self._wakeups.wake_others(scheduling.snapshot, scheduling.plan)
        Reports(scheduling.snapshot).send(scheduling)
        self._check_stopped()
