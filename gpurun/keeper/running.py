"""Following a job's processes, from the grant until the last has ended."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from gpurun import log
from gpurun.errors import GpurunError
from gpurun.host import system
from gpurun.host.processes import ProcessHandle
from gpurun.keeper import events as on
from gpurun.keeper import sightings
from gpurun.keeper.cutoff import CutoffWatch
from gpurun.keeper.failures import FailureCheck
from gpurun.keeper.mutex import Busy
from gpurun.keeper.sampler import Sampler
from gpurun.keeper.signals import Signaller
from gpurun.keeper.states import HOLDING, Run, State
from gpurun.keeper.suspender import Suspender
from gpurun.model import ticket as causes
from gpurun.model.gpu import Reading
from gpurun.model.plan import Eviction
from gpurun.protocol.messages import Reply
from gpurun.scheduler.gpu_state import eviction_grace
from gpurun.scheduler.job_use import family
from gpurun.scheduler.pools import longest_time
from gpurun.state import counting, explain
from gpurun.state.confinement import ConfinedJob
from gpurun.state.snapshot import Snapshot
from gpurun.units import format_duration

if TYPE_CHECKING:
    from gpurun.keeper.job import KeptJob

_POLL = 0.5  # For processes that have no pidfd.
_MAX_HANDLES = 8  # The job goes on while any of its leftovers does, so a few are enough to watch.
_MAX_PUBLISHED = 64
_STDERR_DELAY = 0.02
_MAX_FAILURES_AFTER_EXIT = 10
_COUNT_INTERVAL = 50.0  # So the counters of `gpuctl metrics` grow at every second sample.


class RunningJob:
    """Watches, samples and signals the processes of one run."""

    def __init__(self, job: "KeptJob", confined: ConfinedJob, *, since_grant: bool) -> None:
        assert job.registration is not None
        self.confined = confined
        self.sampler = Sampler(job.ticket, job.notices)
        self.failure = FailureCheck(job)
        self.suspender = Suspender(job, self)
        self._cutoff = CutoffWatch(job)
        self._job = job
        self._registration = job.registration
        self._keeper = job.keeper
        self._loop = job.keeper.loop
        self._machine = job.keeper.machine
        self.signaller = Signaller(self._machine.confinement, job.ticket, since_grant=since_grant)
        self._leftovers: list[ProcessHandle] = []
        self._next_sample = system.now() + self.sampler.interval(system.now(), self._machine.policy)
        self._needed = 0.0  # The next sample's reading must begin at this time or later.
        self._last_read = 0.0
        self._is_terminating = False
        self._failures_after_exit = 0
        self._next_count = system.now() + _COUNT_INTERVAL

    def begin(self) -> None:
        self._loop.soon(self.failure.note_time)
        self._loop.schedule(self._sample_when_due, self._next_sample)
        self._loop.soon(self.check)

    def begin_again(self) -> None:
        """The job has been resumed. Its time until then has been recorded, so its samples start afresh."""
        peak_memory, self.sampler = self.sampler.peak_memory, Sampler(self._job.ticket, self._job.notices)
        self.sampler.peak_memory = peak_memory
        self._loop.soon(self._sample_when_due)

    def close(self) -> None:
        self.suspender.close()
        self._loop.forget(self.check, self.sample_now, self._sample_when_due, self._request_reading)
        self._cutoff.close()
        self._keeper.gpus.cancel(self._take_reading)
        self._close_leftovers()
        self.confined.close()

    @property
    def _run(self) -> Run:
        assert self._job.life.run is not None
        return self._job.life.run

    @property
    def _is_holding(self) -> bool:
        return self._job.running is self and self._job.life.state in HOLDING

    @contextmanager
    def _reporting_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._job.report_failure(error)
            raise

    # Whether the job has ended.

    def check(self) -> None:
        """Find out whether the job has ended. If it has not, arrange to be called when it may have."""
        try:
            with self._reporting_failures():
                self._loop.forget(self.check)
                if self._is_holding and not self._lives() and self.confined.release():
                    self._finish("")
                if self._is_holding:
                    self._watch()
        except Exception:
            self._failures_after_exit += not self._job.process.alive
            if self._failures_after_exit <= _MAX_FAILURES_AFTER_EXIT or self._job.ticket.ends is not None:
                raise
            self._job.hand_over()  # Other keepers can tell when it has ended, and it has no time limit to keep.

    def _lives(self) -> bool:
        job = self._job
        if self._run.exited is None:
            if job.process.alive:
                if job.life.kill_leftovers:
                    self.signaller.members.scan()  # We may end a worker that we have seen while its parent lived.
                return True
            self._note_exit()
        self._close_leftovers()
        if not (job.ticket.gpus or job.ticket.suspension or job.life.cause or job.life.kill_leftovers):
            return False  # Its leftovers keep nothing from others.
        members = [] if job.ticket.request.is_old_sweep else self.signaller.members.scan()
        self._leftovers = [ProcessHandle(found.pid, found.start) for found, *_ in members[:_MAX_HANDLES]]
        if not members and not self._registration.lock.job_locked and not self.confined.is_populated():
            return False
        self._registration.released = None
        job.handle(on.LeftoversSeen())
        # What merely carries the mark has until the KILL to show itself on the GPU. After that it keeps no ended lease.
        kill_at = self._run.kill_at
        overdue = job.life.cause and kill_at is not None and self._last_read >= kill_at
        return not overdue or self._machine.confinement.exact or bool(self.signaller.targets())

    def _note_exit(self, status: int | None = None) -> None:
        job, now = self._job, system.now()
        self._keeper.passes.note_release(job.ticket.gpus, now)
        self._registration.note_command_end(now)
        if not job.life.supervised:  # The next job's start goes first.
            self._loop.schedule(
                job.client.close_stderr, now + _STDERR_DELAY if self._keeper.passes.expects_grant else 0
            )
        job.handle(on.CommandEnded(job.process.exit_status() if status is None else status))
        self._next_sample = min(self._next_sample, now + max(self._machine.policy.linger, _POLL))
        self._loop.schedule(self._sample_when_due, self._next_sample)

    def _finish(self, detail: str) -> None:
        parent = self._job.ticket.parent
        self._loop.forget(self.check, self._sample_when_due, self._request_reading)
        self.confined.close()
        self.suspender.close()
        self._cutoff.close()
        if self._job.ticket.hook:  # It keeps its GPUs until the administrator's hook has finished.
            self._registration.released = self._registration.released or system.now()
        else:
            self._registration.note_end()
        self._job.handle(on.Emptied(detail))
        if parent:
            self._keeper.wake(parent)

    def _watch(self) -> None:
        now, run = system.now(), self._run
        watched = [self._job.process] if run.exited is None else self._leftovers
        fds = [each.fd for each in watched if each.fd is not None]
        delays = []
        if run.exited is None and self._job.life.kill_leftovers:
            delays.append(min(max((now - run.started) / 10, 0.05), 2.0))
        if run.exited is not None and not fds:  # A cgroup, or a lock, counts a process briefly after its end.
            delays.append(min(max(now - run.exited, 0.001), _POLL))
        elif len(fds) < len(watched):
            delays.append(_POLL)
        self._loop.watch(self.check, fds)
        self._loop.schedule(self.check, now + min(delays) if delays else None)

    def _close_leftovers(self) -> None:
        while self._leftovers:
            self._leftovers.pop().close()

    def release_process(self) -> None:
        """The process goes on, but is no longer the job. What it started meanwhile carries the mark, and still is."""
        if not self._is_holding:
            return
        ticket = self._job.ticket
        if ticket.suspension:  # A process that it has started is saved, and must be resumed first.
            self._registration.update(ticket._replace(suspension=ticket.suspension._replace(lease_left=True)))
        elif self._run.exited is None:
            self.confined.let_out(ticket.job.pid)
            without_process = ticket._replace(job=ticket.job._replace(pid=-1, members=()))
            self.signaller = Signaller(self._machine.confinement, without_process)
            self._note_exit(0)
        self.check()
        if self._is_holding:
            self._job.client.send(Reply("lingering"), droppable=True)

    # Signals.

    def terminate(self, signal: int | None) -> None:
        ticket = self._job.ticket
        self._is_terminating = True
        self.signaller.terminate_with(signal)
        with log.on_failure(f"cannot find the jobs nested in job {ticket.id}", GpurunError):
            self.signaller.follow(family(ticket, self._machine.scan().live.values()))
        if ticket.request.is_old_sweep:  # It ends its own jobs, through their keepers, and then reports.
            self.signaller.terminate(only=[ticket.job.pid])
        else:
            self.signaller.terminate()
            self._want_reading(system.now())  # To find the processes that are known only by their use of the GPU.

    def kill(self) -> None:
        self.signaller.kill()
        self._loop.soon(self.check)
        kill_at = self._run.kill_at or 0
        if self._job.ticket.is_suspended:  # No reading could show any more of it.
            self._last_read = kill_at
        elif self._last_read < kill_at:
            self._want_reading(kill_at)

    # Samples.

    def sample_now(self) -> None:
        self._loop.soon(self.check)
        if self._run.exited is None or self._job.ticket.state == causes.LINGERING:
            self._want_reading(system.now())

    def _sample_when_due(self) -> None:
        now, policy, exited = system.now(), self._machine.policy, self._run.exited
        interval = self.sampler.interval(now, policy)
        self._next_sample = now + interval
        if exited is not None and now < exited + policy.linger:
            self._next_sample = min(self._next_sample, exited + policy.linger)
        self._loop.schedule(self._sample_when_due, self._next_sample)
        self._want_reading(max(now - interval / 2, self._run.started))  # A reading made for others will often do.
        with self._reporting_failures():
            self._registration.lock.touch()
            if exited is None:
                self.failure.note_time()
            self._publish_members()

    def _publish_members(self) -> None:
        """If we are killed, others can find the rest of the job by its mark, but not these."""
        ticket = self._job.ticket
        unmarked = (found for found, marked, certain in self.signaller.members.scan() if certain and not marked)
        members = tuple((found.pid, found.start) for found in unmarked)[:_MAX_PUBLISHED]
        self._registration.update(ticket._replace(job=ticket.job._replace(members=members)))

    def _want_reading(self, not_before: float) -> None:
        self._needed = max(self._needed, not_before)
        self._request_reading()

    def _request_reading(self) -> None:
        if self._job.ticket.gpus and self._is_holding:
            self._keeper.gpus.want(self._take_reading, self._needed)

    def _take_reading(self, reading: Reading | GpurunError) -> None:
        if not self._is_holding or not self._job.ticket.gpus:
            return
        needed = self._needed
        self._loop.soon(self.check)  # The job may be over by what the reading shows.
        try:
            if isinstance(reading, GpurunError):
                raise reading
            if reading.begun < needed:
                needed = reading.begun
                self._request_reading()
            self._sample(reading)
        except Busy as busy:
            self._loop.schedule(self._request_reading, max(busy.retry_at, system.now() + _POLL / 10))
        except (GpurunError, OSError) as error:  # Trouble with the driver or the ledger never ends a running job.
            log.warning(f"cannot sample job {self._job.ticket.id}", error)
            self._loop.soon(self._cutoff.check)
        except Exception as error:
            self._job.report_failure(error)
        self._last_read = max(self._last_read, needed)

    def _sample(self, reading: Reading) -> None:
        job, exited = self._job, self._run.exited
        snapshot = self._machine.snapshot(reading)
        goes_on = self._program_runs() or (exited and self.confined.has_gpu_open())
        self._registration.update(self.sampler.sample(job.ticket, snapshot, None if goes_on else exited))
        if exited is None:
            self.failure.note_sample(snapshot)
        self.signaller.confirm(self.sampler.pids)
        if self._is_terminating:
            self.signaller.follow(family(job.ticket, snapshot.tickets.values()))
            self.signaller.confirm(self.sampler.pids)  # Again, for the nested jobs that the first has let us follow.
            self.signaller.terminate(only=self.sampler.pids)
        ticket = job.ticket
        if ticket.parent and ticket.parent not in snapshot.tickets:
            self._handle_ended_parent(snapshot)
        self._cutoff.note(snapshot)
        self._check_booking(snapshot, reading)
        sightings.note(self._machine, reading, snapshot, self._keeper.mutex.held)
        if snapshot.now >= self._next_count and exited is None:
            self._count_progress(snapshot.now)
        if exited is None and not job.life.cause:
            self.suspender.note_sample(snapshot, reading)
        if self._may_have_to_give_way(snapshot):
            self._give_way(reading)

    def _may_have_to_give_way(self, snapshot: Snapshot) -> bool:
        ticket, request = self._job.ticket, self._job.ticket.request
        if self._job.life.cause or not (ticket.yields or request.preemptible or request.suspendable):
            return False
        if ticket.suspension and not (ticket.suspension.problem and ticket.cannot_suspend):
            return False  # Until it has been restored it cannot save its work, so it is left alone unless that fails.
        return any(other.state == causes.WAITING for other in snapshot.tickets.values())

    def _check_booking(self, snapshot: Snapshot, reading: Reading) -> None:
        self.sampler.check_booking(self._job.ticket, snapshot, reading.begun)
        if self.sampler.excess:
            self._job.handle(on.Evicted(causes.OVER_BOOKING, self.sampler.excess))
        self._loop.schedule(self.sample_now, self.sampler.second_look_at)

    def _count_progress(self, now: float) -> None:
        """The ticket is written first, so a crash in between loses a minute, and never counts one twice."""
        ticket = self._job.ticket
        counted = counting.progress(ticket, now - self._run.started, self.sampler.busy_time.overall(digits=6))
        if counted != ticket.counted:
            with suppress(Busy), self._keeper.mutex.held() as mutex:
                self._registration.update(ticket._replace(counted=counted))
                counting.count_progress(mutex, self._machine.folder, ticket, counted)
                self._next_count = now + _COUNT_INTERVAL

    def _handle_ended_parent(self, snapshot: Snapshot) -> None:
        """End a nested job with its parent, or at `max_time` if it is not certain that it ran inside that job."""
        job, ticket = self._job, self._job.ticket
        if self._machine.confinement.exact:
            job.handle(on.Evicted(causes.CANCELLED, f"job {ticket.parent}, which it ran inside, has ended"))
            return
        longest = longest_time(ticket.gpus, snapshot.gpus, snapshot.policy)
        if snapshot.now - self._run.started >= longest and not ticket.request.allocation:
            job.handle(on.Evicted(causes.TIME_LIMIT, f"time limit of {format_duration(longest)}"))

    def _program_runs(self) -> bool:
        """The guard's lease may be for a worker, while the program that it worked for has joined and goes on."""
        ticket = self._job.ticket
        program = ticket.job.program
        return program not in (0, ticket.job.pid) and self._machine.confinement.contains(ticket, program)

    def _give_way(self, reading: Reading) -> None:
        ticket = self._job.ticket
        with self._keeper.mutex.held() as mutex:
            snapshot = self._machine.snapshot(reading)
            eviction = snapshot.plan().evictions.get(ticket.id)
            if eviction is None:
                return
            if eviction.cause == causes.SUSPENDED:
                waiter = explain.job(snapshot.tickets[eviction.for_job])
                can_begin = self._job.life.state is State.RUNNING
                if can_begin and not self.suspender.suspend(
                    mutex, snapshot, reading, f"for {waiter}", eviction.for_job
                ):
                    self._loop.soon(self.sample_now)  # The next plan knows that, and may evict it instead.
                return
            kill_at = min(snapshot.now + eviction_grace(ticket.request, snapshot.policy), ticket.ends or math.inf)
            self._registration.update(ticket._replace(ending=eviction.cause, ends=kill_at))
        detail = "another job needs its GPU"
        try:
            detail = self._why_evicted(eviction, snapshot)
        finally:
            if eviction.cause != causes.LINGER:
                self._job.handle(on.Evicted(eviction.cause, detail, kill_at))
            elif self.confined.release():  # The command is long over, so this is no failure, and nobody is signalled.
                self._finish(detail)
            else:
                self._registration.update(ticket._replace(yields=None))

    def _why_evicted(self, eviction: Eviction, snapshot: Snapshot) -> str:
        waiter = explain.job(snapshot.tickets[eviction.for_job])
        if eviction.cause == causes.LINGER:
            return f"its leftover processes lost the GPU to {waiter}"
        if eviction.cause == causes.IDLE:
            idle = format_duration(snapshot.now - (self._job.ticket.idle_since or self._run.started))
            return f"no GPU work for {idle} while {waiter} waited"
        return f"preempted by {waiter}"
