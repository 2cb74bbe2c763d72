"""Suspending one job, and resuming it.

A job is saved while it holds its GPUs. Its processes are then stopped, and once the driver shows that it has left the
GPUs, its ticket becomes a waiter for them. With its next grant, the processes go on and are restored. Whenever a step
fails, or a keeper finds one unfinished, the job is restored.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gpurun import log
from gpurun.driver.checkpoints import BROKEN, ON_GPU, ON_HOST, Outcome
from gpurun.errors import GpurunError
from gpurun.host import system
from gpurun.keeper import checkpointing
from gpurun.keeper import events as on
from gpurun.keeper.helpers import Helper
from gpurun.keeper.mutex import Busy
from gpurun.keeper.registration import answer
from gpurun.keeper.states import State
from gpurun.ledger import history
from gpurun.ledger.locks import HeldMutex
from gpurun.ledger.sockets import Call
from gpurun.model.gpu import Reading
from gpurun.model.ticket import MAKING_WAY, NOT_RESUMED, RESTORING, SAVING, SUSPENDED, Suspension
from gpurun.protocol import wire
from gpurun.state import accounting, suspendability
from gpurun.state.snapshot import Snapshot
from gpurun.text import first_sentence

if TYPE_CHECKING:
    from gpurun.keeper.job import KeptJob
    from gpurun.keeper.running import RunningJob

_POLL = 0.1
_FIRST_PAUSE = 1.0  # Before another attempt to restore. It doubles each time.
_MAX_PAUSE = 60.0
_MAKE_WAY_FOR = 10.0
_PAUSE_AFTER_FAILURE = 600.0  # A failed attempt to suspend has held the job up, so it is not soon repeated.


class Suspender:
    """Takes one run of a job through the steps of `Suspension`."""

    def __init__(self, job: "KeptJob", running: "RunningJob") -> None:
        assert job.registration is not None
        self.resume_at = 0.0  # After a failed attempt, the job is passed over until then.
        self.makes_way_until = 0.0
        self._job = job
        self._running = running
        self._registration = job.registration
        self._keeper = job.keeper
        self._loop = job.keeper.loop
        self._helper: Helper | None = None
        self._calls: list[Call] = []  # Of `gpuctl suspend`, which waits for the outcome.
        self._reason = ""  # Why the job is suspended, worded to follow "suspended".
        self._failure = "", 0.0  # Why the last attempt to suspend failed, and until when that counts.
        self._pause = _FIRST_PAUSE
        self._look_again_in = _FIRST_PAUSE
        self._stopped_at: float | None = None
        self._give_up_at = 0.0
        self._unlisted_before: int | None = None  # None once the job's memory is known to have left.
        self._has_worked = True  # It has run since its last grant.

    @property
    def is_busy(self) -> bool:
        return self._job.ticket.suspension is not None and not self._job.ticket.is_suspended

    def close(self) -> None:
        self._loop.forget(self._call_driver, self._stop, self._read, self._look_again)
        self._keeper.gpus.cancel(self._confirm)
        if self._helper:
            self._helper.close()
        self._answer(GpurunError(f"job {self._job.ticket.id} has ended."))

    # Whether the job can be suspended.

    def note_sample(self, snapshot: Snapshot, reading: Reading) -> None:
        """Tell the scheduler and the owner of any obstacle before the GPU is needed, and notice when one has gone."""
        ticket = self._job.ticket
        if ticket.request.suspendable and ticket.suspension is None:
            self._examine(snapshot, reading, is_needed=False)

    def _examine(self, snapshot: Snapshot, reading: Reading, *, is_needed: bool) -> Suspension | None:
        ticket = self._job.ticket
        failure, until = self._failure
        lasting = suspendability.lasting_obstacle(ticket, snapshot, reading.driver)
        found: Suspension | str = lasting or (failure if snapshot.now < until else "")
        if not found and (is_needed or ticket.cannot_suspend):
            found = suspendability.check(ticket, snapshot)
            if isinstance(found, str):  # Such an obstacle may soon be gone, as when the job is only starting.
                self._loop.schedule(self._look_again, snapshot.now + self._look_again_in)
            else:
                self._look_again_in = _FIRST_PAUSE
        self._set_obstacle(found if isinstance(found, str) else "", is_lasting=bool(lasting))
        return found if isinstance(found, Suspension) else None

    def _look_again(self) -> None:
        self._look_again_in = min(1.5 * self._look_again_in, _MAX_PAUSE)
        self._running.sample_now()

    def _set_obstacle(self, reason: str, *, is_lasting: bool) -> None:
        ticket = self._job.ticket
        self._registration.update(ticket._replace(cannot_suspend=reason, full_charge=ticket.full_charge or is_lasting))
        if reason:  # A notice is never written under the mutex.
            text = f"job {ticket.id} cannot be suspended, because {reason}."
            self._loop.soon(lambda: self._job.notices.warn_once(reason, text))

    # Suspending.

    def suspend(
        self, mutex: HeldMutex, snapshot: Snapshot, reading: Reading, reason: str, for_job: int | None = None
    ) -> bool:
        """Begin to suspend the job. Returns False if it cannot be, and its ticket then says why. Raises LedgerError."""
        suspension = self._examine(snapshot, reading, is_needed=True)
        if suspension is None:
            return False
        suspension = suspension._replace(for_job=for_job, watched=self._running.signaller.watched())
        self._registration.commit(self._job.ticket._replace(suspension=suspension))
        self._reason, self._unlisted_before = reason, suspendability.unlisted_on(self._job.ticket, snapshot)
        self._loop.soon(self._call_driver)
        return True

    def suspend_soon(self, reason: str) -> None:
        """Try once to suspend the job, although no waiter needs its GPUs."""

        def take_reading(reading: Reading | GpurunError) -> None:
            job = self._job
            if isinstance(reading, Reading) and job.life.state is State.RUNNING and job.ticket.suspension is None:
                with suppress(Busy, GpurunError), self._keeper.mutex.held() as mutex:
                    self.suspend(mutex, self._keeper.machine.snapshot(reading), reading, reason)

        self._keeper.gpus.want(take_reading, system.now())

    def forget_failure(self) -> None:
        self._failure = "", 0.0

    def answer_when_done(self, call: Call) -> None:
        self._calls.append(call)
        if self._job.ticket.is_suspended:
            self._answer("suspended")

    def refusal(self) -> GpurunError:
        ticket = self._job.ticket
        return GpurunError(f"job {ticket.id} cannot be suspended, because {ticket.cannot_suspend}. It keeps its GPU.")

    def _saved(self, outcome: Outcome) -> None:
        if outcome.where == ON_HOST:
            self._leave_gpus()
        else:
            self._fail(outcome.problem, is_touched=outcome.where != ON_GPU)

    def _fail(self, problem: str, *, is_touched: bool = True) -> None:
        log.warning(f"cannot suspend job {self._job.ticket.id}, because {problem}")
        self._failure = problem, system.now() + _PAUSE_AFTER_FAILURE
        self._set_obstacle(problem, is_lasting=True)
        self._answer(self.refusal())
        if is_touched:
            self.restore()
        else:
            self._finish()

    def _leave_gpus(self) -> None:
        self._stopped_at, self._give_up_at = None, system.now() + self._keeper.machine.policy.driver_timeout
        self._stop()

    def _stop(self) -> None:
        """A stopped process must not have the mutex, so we hold that. The driver is read only once all have stopped."""

        def step(_: HeldMutex) -> bool:
            if not self._running.signaller.stop(self._suspension):
                return False
            self._stopped_at = system.now()
            self._loop.soon(self._read)
            return True

        self._attempt(step, self._stop, "its processes did not stop")

    def _read(self) -> None:
        self._keeper.gpus.want(self._confirm, system.now())

    def _confirm(self, reading: Reading | GpurunError) -> None:
        def step(mutex: HeldMutex) -> bool:
            if isinstance(reading, GpurunError):
                raise reading
            self._keeper.files.restore_if_replaced(mutex)
            snapshot = self._keeper.machine.snapshot(reading)
            if suspendability.lasting_obstacle(self._job.ticket, snapshot, reading.driver):
                return False
            if not suspendability.has_left_gpus(self._job.ticket, snapshot, self._unlisted_before):
                return False
            self._give_gpus_back(mutex, snapshot)
            return True

        if self._attempt(step, self._read, "the driver still shows it on the GPU"):
            self._job.handle(on.Suspended(self._job.ticket.ran_before))
            self._registration.announce_change()
            self._answer("suspended")
            if self._has_worked:
                self._say_suspended()

    def _say_suspended(self) -> None:
        job_id, is_held = self._job.ticket.id, self._suspension.held_by is not None
        ways = f"To resume it: gpuctl release {job_id}. To end it" if is_held else "To end it instead"
        self._say(f"job {job_id} is suspended {self._reason}. {ways}: gpuctl cancel {job_id}")

    def _attempt(self, step: Callable[[HeldMutex], bool], again: Callable[[], None], problem: str) -> bool:
        """Make a step under the mutex. Until it succeeds, `again` is called, or else the job is restored."""
        is_ending = self._job.life.state is not State.RUNNING or self._job.ticket.signalled
        if is_ending:  # It needs its GPU to save its work.
            self._answer(GpurunError(f"job {self._job.ticket.id} is ending, so it cannot be suspended."))
            self.restore()
            return False
        try:
            with self._keeper.mutex.held() as mutex:
                if step(mutex):
                    return True
        except Busy:
            problem = "the ledger is locked"
        except (GpurunError, OSError) as error:
            problem = first_sentence(error)
        if system.now() < self._give_up_at:
            self._loop.schedule(again, system.now() + _POLL)
        else:
            self._fail(problem)
        return False

    def _give_gpus_back(self, mutex: HeldMutex, snapshot: Snapshot) -> None:
        """The time that the job has run is recorded and charged now, as for a job that is queued again."""
        machine, ticket, now = self._keeper.machine, self._job.ticket, snapshot.now
        waiter = ticket.suspended(now)
        # Version 0.1.0 does not know that its waiter goes first, and would leave the GPUs to the older ticket.
        taker = snapshot.tickets.get(self._suspension.for_job or 0)
        if taker and taker.protocol < wire.AGENT_VERSION and not taker.gpus:
            self.makes_way_until = now + _MAKE_WAY_FOR
            waiter = waiter._replace(paused=waiter.paused or MAKING_WAY)
        self._registration.commit(waiter if self._has_worked else waiter._replace(ran_before=ticket.ran_before))
        self._unlisted_before = None
        machine.scanner.released.update(dict.fromkeys(ticket.gpus, self._stopped_at or now))
        if self._has_worked:
            record = accounting.record_of(ticket, SUSPENDED, time.time(), system.epoch())
            record = self._running.sampler.added_to(record._replace(detail=self._reason, requeued=True))
            with log.on_failure(f"cannot record the time that job {ticket.id} has run", GpurunError, OSError):
                history.append(machine.folder, record)
                accounting.charge_job(mutex, machine, ticket, record, self._stopped_at)

    # Resuming.

    def recover(self) -> None:
        """Go on from the ticket that another keeper has left."""
        ticket = self._job.ticket
        if ticket.is_suspended:
            self._job.handle(on.Suspended(ticket.ran_before))
            self._keeper.standby.update()
            self._keeper.passes.note_change()
        elif ticket.suspension:
            self._reason = "again"
            self.restore()

    def resume(self) -> None:
        """The job has been granted its GPUs again."""
        self._has_worked = False
        self._job.handle(on.Resumed(self._job.ticket.started or system.now()))
        self._running.begin_again()
        self._registration.wake_watchers()
        self.restore()

    def restore(self) -> None:
        self._change(step=RESTORING, held_by=None)
        self._call_driver()

    def _restored(self, outcome: Outcome) -> None:
        job = self._job
        if outcome.where == ON_GPU:
            if not self._has_worked:
                self._say(f"job {job.ticket.id} has resumed.")
            self._finish()
        elif outcome.where == BROKEN:
            self._finish()
            job.handle(on.Evicted(NOT_RESUMED, f"it could not be resumed, because {outcome.problem}"))
        else:
            log.warning(f"cannot resume job {job.ticket.id} yet, because {outcome.problem}")
            job.notices.warn_once("resume", f"job {job.ticket.id} cannot resume yet, because {outcome.problem}.")
            self._change(problem=outcome.problem)
            self.resume_at, self._pause = system.now() + self._pause, min(2 * self._pause, _MAX_PAUSE)
            if outcome.where == ON_HOST and job.life.state is State.RUNNING:  # Others may use the GPU meanwhile.
                self._leave_gpus()
            else:
                self._registration.update(job.ticket._replace(cannot_suspend=outcome.problem))
                self._loop.schedule(self._call_driver, self.resume_at)

    def _finish(self) -> None:
        self._has_worked, self._pause = True, _FIRST_PAUSE
        self._job.notices.forget("resume")
        lease_left = self._suspension.lease_left
        self._registration.update(self._job.ticket._replace(suspension=None))
        self._keeper.standby.update()
        self._running.sample_now()
        if lease_left:
            self._running.release_process()

    # Both directions.

    @property
    def _suspension(self) -> Suspension:
        assert self._job.ticket.suspension is not None
        return self._job.ticket.suspension

    def _call_driver(self) -> None:
        suspension = self._suspension
        on_end = self._saved if suspension.step == SAVING else self._restored
        try:
            has_standby = self._keeper.standby.update()
            if suspension.step == SAVING and not has_standby:
                on_end(Outcome(ON_GPU, "no process can be started to look after it"))
                return
            if suspension.step == RESTORING:
                # If its ticket was deleted while it had no GPUs, another keeper may have removed its device rules.
                machine = self._keeper.machine
                machine.confinement.confine(machine, self._job.ticket, None).close()
                self._running.signaller.go_on(suspension)
            self._helper = checkpointing.start(self._job, on_end)
        except (GpurunError, OSError) as error:
            on_end(Outcome(problem=first_sentence(error)))
            return
        if self._helper is None:
            self._loop.schedule(self._call_driver, system.now() + _POLL)

    def _change(self, **changes: Any) -> None:
        self._registration.update(self._job.ticket._replace(suspension=self._suspension._replace(**changes)))

    def _answer(self, outcome: str | GpurunError) -> None:
        while self._calls:
            answer(self._calls.pop(), outcome)

    def _say(self, text: str) -> None:
        self._job.notices.forget("suspension")
        self._job.notices.advise("suspension", text)
