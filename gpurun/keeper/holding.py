"""The second half of a lease: from the grant until the job's last process has ended."""

import time
from contextlib import suppress

from gpurun import log
from gpurun.errors import GpurunError
from gpurun.host import system, users
from gpurun.host.processes import ProcessHandle
from gpurun.host.system import ready
from gpurun.keeper import extension
from gpurun.keeper.notices import Notices
from gpurun.keeper.registration import Registration, answer
from gpurun.keeper.sampler import Sampler
from gpurun.keeper.signals import Signaller
from gpurun.ledger import locks
from gpurun.model import ticket as causes
from gpurun.model.gpu import Reading
from gpurun.model.ticket import Record, Ticket
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import CANCEL, Ending, Exited, LeaseRequest, Release, Reply
from gpurun.scheduler.job_use import family
from gpurun.state import accounting, explain
from gpurun.state.poller import GpuPoller
from gpurun.units import format_duration

_STRAGGLERS = 1.0  # Helpers that follow the command within this time do not make the lease lingering.
_POLL = 0.5  # For processes that we cannot pin.
_MAX_HANDLES = 64
_NOTICE = 300.0  # Before the time limit, or a tenth of the limit if that is less.
_REPORT_WITHIN = 5.0
_MAX_FAILURES_AFTER_EXIT = 10


class Holding:
    """A keeper while its job runs."""

    def __init__(
        self, registration: Registration, poller: GpuPoller, client: Channel, ask: LeaseRequest, launched: ProcessHandle
    ) -> None:
        ticket = registration.ticket
        self._registration = registration
        self._machine = registration.machine
        self._poller = poller
        self._client = client
        self._ask = ask
        self._started = ticket.started or system.now()
        self._launched = launched
        self._leftovers: list[ProcessHandle] = []
        self._signaller = Signaller(self._machine.confinement, ticket)
        self._notices = Notices(ask.quiet)
        self._sampler = Sampler(self._started, self._notices)
        self._next_sample = system.now() + self._sampler.interval(system.now(), self._machine.policy)
        self._needed: float | None = None  # A sample is due, on a reading begun at this time or later.
        self._exited: float | None = None
        self._status: int | None = None
        self._kill_at: float | None = None
        self._detail = ""
        self._released = False
        self._listening = ask.in_process
        self._last_read = 0.0
        self._logged_errors: set[str] = set()
        self._failures_after_exit = 0  # Since the keeper last could tell whether the job has ended.

    @property
    def _ticket(self) -> Ticket:
        return self._registration.ticket

    @property
    def _limit(self) -> float | None:
        time = self._ticket.request.time
        being_ended = self._ticket.ending and self._kill_at is not None
        return None if time is None or not self._ticket.gpus or being_ended else self._started + time

    @property
    def _program_runs(self) -> bool:
        """The guard's lease may be for a worker, while the program that it worked for has joined and goes on."""
        job = self._ticket.job
        return job.program not in (0, job.pid) and self._machine.confinement.contains(self._ticket, job.program)

    def run(self) -> Record:
        with log.on_failure(f"cannot list the processes of job {self._ticket.id}", Exception):
            self._signaller.members.scan()  # Now, so that the scan at the end has little to read.
        while not self._released:
            try:
                self._step()
            except Exception as error:
                self._recover(error)
        self._poller.stop()
        record = accounting.record_of(self._ticket, self._ticket.ending or causes.EXITED, time.time(), system.epoch())
        sampler = self._sampler
        return record._replace(
            status=self._status, detail=self._detail, busy=sampler.busy, peak_memory=sampler.peak_memory
        )

    def _step(self) -> None:
        if not self._job_lives() and self._registration.confined.release():
            self._released = True
            return
        self._failures_after_exit = 0
        last_read = self._last_read
        self._keep_time()
        self._try_sample()
        # After a new reading we do not sleep, because the job may be over by what it shows.
        if not self._released and self._last_read == last_read:
            self._sleep()

    def _recover(self, error: Exception) -> None:
        """Go on after an internal error. Whichever step fails, the time limit and `gpuctl cancel` must still work."""
        self._report_error(error)
        if not self._launched.alive:
            self._failures_after_exit += 1
        if self._failures_after_exit > _MAX_FAILURES_AFTER_EXIT:  # Other keepers can tell when the job has ended.
            raise error
        time.sleep(_POLL)
        for step in (self._keep_time, self._obey):
            try:
                step()
            except Exception as another:
                self._report_error(another)

    def _report_error(self, error: Exception) -> None:
        """Tell the user about the first error, and log each different error once."""
        if not self._logged_errors:
            self._notices.say(f"the keeper of job {self._ticket.id} hit an internal error. The job goes on. {log.HINT}")
            self._registration.note_failure()
        origin = log.origin_of(error)
        if origin not in self._logged_errors:
            self._logged_errors.add(origin)
            log.error(f"the keeper of job {self._ticket.id} hit an internal error, and goes on", error)

    def _job_lives(self) -> bool:
        if self._exited is None:
            if self._launched.alive:
                return True
            self._registration.expect_release()
            self._note_exit()
        for pinned in self._leftovers:
            pinned.close()
        members = self._signaller.members.scan() if self._ticket.gpus else []
        self._leftovers = [ProcessHandle(found.pid, found.start) for found, *_ in members[:_MAX_HANDLES]]
        if not members and not self._registration.is_occupied:
            return False
        self._registration.still_held()
        if self._ticket.request.kill_leftovers and self._kill_at is None:
            self._terminate()
        # What merely carries the mark has until the KILL to show itself on the GPU. After that it keeps no ended lease.
        overdue = self._ticket.ending and self._kill_at is not None and self._last_read >= self._kill_at
        return not overdue or self._machine.confinement.exact or bool(self._signaller.targets())

    def _note_exit(self) -> None:
        self._exited = system.now()
        if not self._ask.supervised:
            self._notices.close()
            self._status = self._launched.exit_status()
            return
        with suppress(EOFError):
            report = self._client.receive(Exited, timeout=_REPORT_WITHIN)
            self._status = report.status if report else None
        if self._status is None:
            self._status = self._launched.exit_status()

    def _keep_time(self) -> None:
        ending = self._ticket.ending
        if ending and ending != causes.LINGER and self._kill_at is None:  # An error has interrupted `_give_way`.
            self._end(ending, "another job needs its GPU")
        now, limit, number = system.now(), self._limit, self._ticket.id
        if limit is not None and now >= limit:
            self._end(causes.TIME_LIMIT, f"time limit of {format_duration(limit - self._started + 1e-3)}")
        elif limit is not None and now >= self._notice_at(limit):
            left = format_duration(round(limit - now) or limit - now)
            self._notices.advise(
                "limit", f"job {number} will be ended in {left}. For more time: gpuctl extend {number} 1h"
            )
        if self._kill_at is not None and now >= self._kill_at:
            self._signaller.kill()
            if self._last_read < self._kill_at and self._ticket.gpus:
                self._needed = self._kill_at
        elif self._exited is None and self._ticket.request.kill_leftovers:
            self._signaller.members.scan()  # A worker that we see while its parent lives is one that we may end.
        if self._exited is not None and now >= self._exited + _STRAGGLERS and self._ticket.state == causes.RUNNING:
            self._registration.update(self._ticket._replace(state=causes.LINGERING))
            self._next_sample = min(self._next_sample, self._exited + self._machine.policy.linger)

    def _notice_at(self, limit: float) -> float:
        return limit - min(_NOTICE, (limit - self._started) / 10)

    def _try_sample(self) -> None:
        now, policy = system.now(), self._machine.policy
        interval = self._sampler.interval(now, policy)
        if now >= self._next_sample:
            self._next_sample = now + interval
            if self._exited is not None and now < self._exited + policy.linger:
                self._next_sample = min(self._next_sample, self._exited + policy.linger)
            self._registration.lock.touch()
            with log.on_failure(f"cannot restore the files of job {self._ticket.id}", GpurunError, OSError):
                self._registration.restore()
            self._publish_members()
            if self._ticket.gpus and self._needed is None:
                self._needed = max(now - interval / 2, self._started)  # Other keepers' readings will often do.
        if (needed := self._needed) is not None:
            self._needed = None
            try:
                if (reading := self._poller.fetch(needed)) is None:
                    self._needed = needed
                    return
                self._sample(reading)
            except (GpurunError, OSError) as error:  # Trouble with the driver or the ledger never ends a running job.
                log.warning(f"cannot sample job {self._ticket.id}", error)
            self._last_read = needed
            self._poller.stop()

    def _publish_members(self) -> None:
        """If we are killed, others can find the rest of the job by its mark, but not these."""
        unmarked = (found for found, marked, certain in self._signaller.members.scan() if certain and not marked)
        members = tuple((found.pid, found.start) for found in unmarked)[:_MAX_HANDLES]
        self._registration.update(self._ticket._replace(job=self._ticket.job._replace(members=members)))

    def _sample(self, reading: Reading) -> None:
        snapshot = self._machine.snapshot(reading)
        goes_on = self._program_runs or (self._exited and self._registration.confined.has_gpu_open())
        self._registration.update(self._sampler.sample(self._ticket, snapshot, None if goes_on else self._exited))
        self._signaller.confirm(self._sampler.pids)
        if self._kill_at is not None:
            self._signaller.follow(family(self._ticket, snapshot.tickets.values()))
            self._signaller.confirm(self._sampler.pids)  # Again, for the nested jobs that the first has let us follow.
            self._signaller.terminate(only=self._sampler.pids)
        ticket = self._ticket
        if (
            self._machine.confinement.exact
            and ticket.parent
            and ticket.parent not in snapshot.tickets
            and not ticket.ending
        ):
            self._end(causes.CANCELLED, f"job {ticket.parent}, which it ran inside, has ended")  # With its limits.
        waiters = any(other.state == causes.WAITING for other in snapshot.tickets.values())
        if waiters and not ticket.ending and (ticket.yields or ticket.request.preemptible):
            self._give_way(reading)

    def _give_way(self, reading: Reading) -> None:
        ticket = self._ticket
        with locks.mutex(self._machine.folder):
            snapshot = self._machine.snapshot(reading)
            eviction = snapshot.plan().evictions.get(self._ticket.id)
            if eviction is None:
                return
            self._registration.update(
                self._ticket._replace(ending=eviction.cause, ends=snapshot.now + snapshot.policy.grace)
            )
        needy = explain.job(snapshot.tickets[eviction.for_job])
        if eviction.cause == causes.LINGER:  # The command is long over, so this is no failure, and nobody is signalled.
            if self._registration.confined.release():
                self._registration.ticket = self._ticket._replace(ending=None)
                self._detail, self._released = f"its leftover processes lost the GPU to {needy}", True
            else:
                self._registration.update(ticket._replace(yields=None))
        elif eviction.cause == causes.IDLE:
            idle = format_duration(snapshot.now - (self._ticket.idle_since or self._started))
            self._end(causes.IDLE, f"no GPU work for {idle} while {needy} waited")
        else:
            self._end(causes.PREEMPTED, f"preempted by {needy}")

    def _end(self, cause: str, detail: str) -> None:
        self._detail = detail
        if self._ask.supervised:
            self._client.send(Ending(cause), droppable=True)
        if self._kill_at is None:
            self._notices.say(f"ending job {self._ticket.id}: {detail}.")
            self._terminate()
        self._registration.update(self._ticket._replace(ending=cause, ends=self._kill_at))

    def _terminate(self) -> None:
        now = system.now()
        self._kill_at = now + self._machine.policy.grace
        with log.on_failure(f"cannot find the jobs nested in job {self._ticket.id}", GpurunError):
            tickets = self._machine.scan().live
            self._signaller.follow(family(self._ticket, tickets.values()))
        if self._ticket.gpus:
            self._signaller.terminate()
            self._needed = now  # To find those that are known only by their use of the GPU.
        else:  # A sweep ends its own jobs, through their keepers, and then reports.
            self._signaller.terminate(only=[self._ticket.job.pid])
            self._kill_at += 2 * _REPORT_WITHIN

    def _sleep(self) -> None:
        now, limit = system.now(), self._limit
        watched = self._leftovers if self._exited is not None else [self._launched]
        pinned = [each.fd for each in watched if each.fd is not None]
        alarms = [self._next_sample, self._poller.deadline, limit]
        if limit is not None and now < self._notice_at(limit):
            alarms.append(self._notice_at(limit))
        if self._kill_at is not None:
            alarms.append(self._kill_at if now < self._kill_at else now + _POLL)
        if self._exited is not None and self._ticket.state == causes.RUNNING:
            alarms.append(self._exited + _STRAGGLERS)
        if self._exited is None and self._ticket.request.kill_leftovers:
            alarms.append(now + min(max((now - self._started) / 10, 0.05), 2.0))
        if len(pinned) < len(watched) or not watched:
            delay = _POLL
            if self._machine.confinement.exact and self._exited:  # A cgroup counts a process briefly after its end.
                delay = min(max(now - self._exited, 0.001), _POLL)
            alarms.append(now + delay)
        timeout = min(alarm for alarm in alarms if alarm is not None) - now
        client = [self._client.fileno()] * self._listening
        woken = ready([*pinned, *client, *self._poller.fds(), *self._registration.control_socket.fds()], timeout)
        if woken & set(client):
            self._hear_release()
        if woken - set(pinned):
            self._obey()

    def _hear_release(self) -> None:
        """The process goes on, but is no longer the job. What it started meanwhile carries the mark, and still is."""
        self._listening = False
        with suppress(EOFError):  # An exec hangs up too, and keeps the lease.
            if self._client.receive(Release, timeout=1) is None:
                return
            self._registration.confined.let_out(self._ticket.job.pid)
            self._signaller = Signaller(
                self._machine.confinement, self._ticket._replace(job=self._ticket.job._replace(pid=-1, members=()))
            )
            self._exited, self._status = system.now(), 0
            self._notices.close()
            if self._job_lives():
                self._client.send(Reply("lingering"))

    def _obey(self) -> None:
        poked, commands = self._registration.commands()
        if poked and self._ticket.gpus:
            self._needed = system.now()
        for command, call in commands:
            if command.verb == CANCEL:
                self._end(causes.CANCELLED, f"cancelled by {users.name_of(call.uid)}")
                answer(call, "cancelled")
                continue
            try:
                answer(call, extension.extend(self._registration, self._poller, command.seconds))
                self._notices.forget("limit")
            except GpurunError as error:
                answer(call, error)
