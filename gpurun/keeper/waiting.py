"""The first half of a lease: from the request to the grant."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial

from gpurun import log
from gpurun.driver.timeouts import SLOW, SLOW_NOTICE
from gpurun.errors import Cancelled, DriverError, GpurunError, LedgerError, Unavailable, UsageError
from gpurun.host import processes, system, users
from gpurun.host.processes import ProcessHandle
from gpurun.host.system import ready
from gpurun.keeper import transitions
from gpurun.keeper.notices import Notices
from gpurun.keeper.registration import Registration, answer
from gpurun.keeper.wakeups import TAKE_WITHIN, Wakeups
from gpurun.ledger import locks
from gpurun.ledger.locks import HeldMutex
from gpurun.model import plan as why
from gpurun.model import ticket as causes
from gpurun.model.gpu import Reading
from gpurun.model.plan import Plan, Wait
from gpurun.model.ticket import Record, Ticket
from gpurun.protocol import wire
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import CANCEL, Granted, LeaseRequest, Queued, Refused
from gpurun.state import accounting, explain
from gpurun.state.machine import Machine
from gpurun.state.poller import GpuPoller
from gpurun.state.snapshot import Snapshot
from gpurun.units import format_duration

_LIVE_POLL = 5.0
_FIRST_LOOK = 10.0  # However short the timeout, the driver gets this long to say whether a GPU is free.
_EXEC_WITHIN = 0.02
_BACK_OFF = 20
_FRESH = 1.0  # How old a finished reading may be for a grant.
_SETTLE = TAKE_WITHIN + 2  # How long a request that will not wait lets the machine settle before it is refused.


class Done(Exception):
    """The request is over without a grant, and the client has been told why."""


class Waiting:
    """A keeper while its request waits."""

    def __init__(
        self,
        machine: Machine,
        poller: GpuPoller,
        client: Channel,
        ask: LeaseRequest,
        process: ProcessHandle,
        registration: Registration | None,
    ) -> None:
        self._machine = machine
        self._poller = poller
        self._client = client
        self._ask = ask
        self.registration = registration
        self._ticket = registration.ticket if registration else transitions.new_ticket(machine, ask, process.start)
        self._process = process
        self._wakeups = Wakeups(machine)
        self._needed: float | None = ask.arrived  # A look is due, on a reading begun at this time or later.
        self._urgent = False
        self._next_look = 0.0
        self._refusable_since: float | None = None
        self._rereads = 0
        self._told: Queued | None = None
        self._granted: Granted | None = None
        self._wake_others: Callable[[], None] = lambda: None
        self._after = set(ask.request.after)
        self._slow_at: float | None = system.now() + SLOW  # Until the first reading.

    def run(self) -> Registration:
        """Returns once the client has its grant. Raises Done otherwise."""
        try:
            while True:
                self._try_look()
                if self._granted:
                    break
                self._sleep()
            if self.registration is None:  # A dry run.
                self._client.send(self._granted)
                raise Done
            self._hand_over(self.registration, self._granted)
            return self.registration
        except GpurunError as error:
            raise self._give_up(causes.LEFT, str(error).partition("\n")[0], Refused.of(error)) from None
        finally:
            self._wakeups.close()

    def _try_look(self) -> None:
        if self._machine.confinement.is_superseded():  # The client will start root's keeper instead.
            raise self._give_up(causes.LEFT, "moved to the enforced queue", None)
        try:
            self._poller.collect()
            while self._needed is not None and not self._granted:
                reading = self._poller.fetch(self._needed, shared=not self._urgent)
                if reading is None:
                    return
                self._needed, self._urgent = None, False
                self._look(reading)
        except (DriverError, LedgerError) as error:
            if self.registration is None or not self._ask.request.wait:
                raise
            if self.registration.ticket.paused != causes.TROUBLE:
                log.warning(f"job {self._ticket.id} is passed over until this error clears", error)
            # Hours of waiting are not thrown away for a fault that may pass.
            self._needed, self._next_look = None, system.now() + _LIVE_POLL
            self.registration.update(self._ticket._replace(paused=causes.TROUBLE))
            place = self._told.place if self._told else 1
            self._tell(Queued(self._ticket.id, place, str(error).partition("\n")[0].rstrip("."), ""))

    def _look(self, reading: Reading) -> None:
        began, self._slow_at = system.now(), None
        fresh = began - reading.finished <= _FRESH
        if self.registration:
            self.registration.restore()
            self._ticket = self.registration.ticket
        else:
            self._machine.folder.refresh()
        self._check_dependencies()
        was_paused = self._ticket.paused
        with locks.mutex(self._machine.folder) as mutex:
            snapshot = self._machine.snapshot(reading)
            if self._resume(mutex, snapshot):
                return
            if snapshot.scan.dead or self.registration is None:
                accounting.reap(mutex, self._machine, snapshot.scan)
            ticket = self._redraft(snapshot)
            plan = self._wakeups.plan(snapshot, ticket)
            grant = (transitions.adoption(ticket, snapshot) if self._ask.adopt else None) or plan.grants.get(ticket.id)
            if self._must_reread(reading, fresh, snapshot, grant.gpus if grant else ticket.eligible, bool(grant)):
                return
            if grant:
                self._enter(mutex, transitions.granted(self._machine, ticket, grant, snapshot), snapshot)
                self._granted = transitions.announcement(self._machine, self._ticket, self._ask, snapshot)
                self._wake_others = partial(self._wakeups.wake_others, snapshot, plan, ticket.id)
                return
            wait = plan.waits[ticket.id]
            if self._ask.request.wait or wait.cause == why.EVICTING:
                self._enter(mutex, ticket._replace(claim=plan.claims.get(ticket.id)), snapshot)
            self._next_look = snapshot.now + self._wakeups.keep_watch(mutex, ticket, snapshot, plan, self._after)
            if self._ask.live:
                self._next_look = min(self._next_look, snapshot.now + max(_LIVE_POLL, wait.place**2 / 4))
        if not wait.front and self._next_look > snapshot.now:  # Or on a slow machine, timers alone keep the mutex busy.
            self._next_look += _BACK_OFF * (system.now() - began)
        self._wakeups.wake_others(snapshot, plan, ticket.id)
        if self.registration and was_paused != ticket.paused:
            self.registration.control_socket.wake_watchers()
        self._report(ticket, wait, snapshot, plan)
        if wait.front or not self._ask.request.wait:
            self._poller.warm()
        else:
            self._poller.stop()

    def _must_reread(
        self, reading: Reading, fresh: bool, snapshot: Snapshot, gpus: Sequence[str], granted: bool
    ) -> bool:
        """A reading from before a release can miss what the job left on the GPU, or show the job as unmanaged work."""
        released = max((snapshot.released.get(uuid, 0) for uuid in gpus), default=0)
        if (granted and not fresh) or (released > reading.begun and (granted or self._rereads < 2)):
            self._rereads += 1
            self._needed = max(released, 0 if fresh else snapshot.now - _FRESH / 2)
            return True
        self._rereads = 0
        return False

    def _resume(self, mutex: HeldMutex, snapshot: Snapshot) -> bool:
        """Take over the ticket of an earlier keeper of this request. True if that had been granted already."""
        for number in snapshot.scan.keeperless if self.registration is None else ():
            left = snapshot.tickets[number]
            if (left.uid, left.job.mark, left.job.pid) == (self._ticket.uid, self._ask.mark, self._ask.pid) and (
                left.job.start == self._process.start
            ):
                state = causes.WAITING if left.started is None else causes.RUNNING
                self._ticket = left._replace(keeper=os.getpid(), protocol=wire.VERSION, state=state, ending=None)
                self.registration = Registration(mutex, self._machine, self._ticket, revived=True)
                if left.started is not None:
                    self._granted = transitions.announcement(self._machine, left, self._ask, snapshot)
        return self._granted is not None

    def _redraft(self, snapshot: Snapshot) -> Ticket:
        ticket = self._ticket
        try:
            ticket = transitions.admitted(self._machine, ticket, self._ask, snapshot)
        except UsageError:
            if self.registration is None or all(gpu.capacity or gpu.partitioned for gpu in snapshot.gpus):
                raise  # Otherwise the GPU that it needs may be the one that cannot be read just now.
        return ticket._replace(paused=causes.AFTER if self._after else causes.STOPPED if self._stopped() else None)

    def _enter(self, mutex: HeldMutex, ticket: Ticket, snapshot: Snapshot) -> None:
        if self.registration is None and not self._ask.dry_run:
            ticket = ticket._replace(id=self._machine.accounts.next_id(mutex))
        if ticket.gpus:
            ticket = self._machine.confinement.place(ticket, snapshot)
        if self.registration:
            self.registration.commit(ticket)
        elif not self._ask.dry_run:
            self.registration = Registration(mutex, self._machine, ticket)
        self._ticket = ticket

    def _hand_over(self, registration: Registration, granted: Granted) -> None:
        registration.confined = self._machine.confinement.confine(self._machine, registration.ticket, self._process)
        lock = registration.confined.descriptor
        self._client.send(granted, lock)
        # The job runs from here on, so no error may keep us from enforcing its time limit.
        with log.on_failure(f"cannot wake the queue after the grant to job {granted.id}", Exception):
            if lock is not None:
                os.close(lock)
            if not (self._ask.supervised or self._ask.in_process):
                # The client's exec closes the connection. Until then, the keepers that we wake would compete with it.
                ready([self._client.fileno()], _EXEC_WITHIN)
            self._wake_others()
            registration.control_socket.wake_watchers()
            self._poller.stop()

    def _check_dependencies(self) -> None:
        for number in sorted(self._after):
            fate = accounting.find_job(self._machine, number)
            if fate is None or number == self._ticket.id:
                raise UsageError(
                    f"--after {number}: there is no such job.\nTo see the ids: gpuctl status, gpuctl history"
                )
            if isinstance(fate, Record):
                if not fate.succeeded:
                    detail = f"job {number} did not succeed ({explain.outcome(fate)})"
                    raise self._give_up(causes.DEPENDENCY, detail, Refused.of(GpurunError(f"cancelled: {detail}.")))
                self._after.remove(number)

    def _report(self, ticket: Ticket, wait: Wait, snapshot: Snapshot, plan: Plan) -> None:
        """Tell the client how things stand, or refuse it if it will not wait."""
        gpu_states = explain.gpu_states_for(ticket, snapshot)
        news = Queued(
            self._ticket.id,
            wait.place,
            explain.reason(ticket, wait, snapshot),
            explain.summary(gpu_states, snapshot),
            explain.holders(ticket, gpu_states, snapshot, plan),
            wait.start,
            wait.fits_within,
            plain=wait.cause == why.BUSY and ticket.request.mask is None,
        )
        if self._ask.request.wait or self._ask.dry_run:
            self._tell(news)
            if self._ask.dry_run:
                raise Done
            return
        # Somebody ahead may fail to take a grant, and the helpers of a command that has just ended will follow it.
        closing = (snapshot.tickets[number] for number in snapshot.scan.closing)
        unsettled = plan.grants or any(other.state == causes.RUNNING for other in closing) or ticket.paused
        patience = _SETTLE + snapshot.policy.grace if wait.cause == why.EVICTING else _SETTLE if unsettled else 0
        if self.registration and wait.cause == why.EVICTING:
            self._tell(news)
        self._refusable_since = self._refusable_since or snapshot.now
        if snapshot.now - self._refusable_since >= patience and ticket.paused != causes.STOPPED:
            raise self._refuse(news, "")

    def _tell(self, news: Queued) -> None:
        if news != self._told:
            log.debug(f"job {news.id} waits in place {news.place}: {news.reason}")
            self._client.send(news, droppable=True)
            self._told = news

    def _refuse(self, news: Queued, preface: str) -> Done:
        message = "\n  ".join((f"{preface}{news.reason}.", *news.holders))
        return self._give_up(causes.WAIT_TIMEOUT, "", Refused(Unavailable.__name__, message, news.fits_within))

    def _give_up(self, cause: str, detail: str, refusal: Refused | None) -> Done:
        if self.registration:
            record = accounting.record_of(self.registration.ticket, cause, time.time(), system.epoch())
            self.registration.leave(record._replace(detail=detail))
        if refusal:
            self._client.send(refusal)
        return Done()

    def _stopped(self) -> bool:
        found = processes.process(self._ask.pid)
        return found is not None and found.stopped

    def _sleep(self) -> None:
        timeout = self._ask.request.wait_timeout
        limit = None if timeout is None else self._ticket.arrived + max(timeout, 0 if self._told else _FIRST_LOOK)
        woken = self._wait_for_event(limit)
        if self._client.fileno() in woken or not self._process.alive:  # A waiting client sends nothing, so it has left.
            raise self._give_up(causes.LEFT, "", None)
        poked, noticed, now = self._obey(), self._wakeups.noticed(woken), system.now()
        self._schedule_pass(poked, noticed, now)
        if self._slow_at is not None and now >= self._slow_at:
            self._slow_at = None
            Notices(self._ask.quiet).advise("slow driver", SLOW_NOTICE)
        if limit is not None and now >= limit:
            news = self._told or Queued(0, 0, "the NVIDIA driver has not answered yet", "")
            raise self._refuse(news, f"gave up after {format_duration(round(limit - self._ticket.arrived, 3))}: ")

    def _wait_for_event(self, limit: float | None) -> set[int]:
        alarms = (
            self._next_look if self._needed is None else None,
            self._poller.deadline,
            limit,
            self._slow_at,
            system.now() + 0.5 if self._ticket.paused == causes.STOPPED else None,  # Nothing tells us of a SIGCONT.
        )
        fds = [self._client.fileno(), *self._poller.fds(), *self._wakeups.fds()]
        fds += self.registration.control_socket.fds() if self.registration else []
        fds += [] if self._process.fd is None else [self._process.fd]
        return ready(fds, min(alarm for alarm in alarms if alarm is not None) - system.now())

    def _schedule_pass(self, poked: bool, noticed: bool, now: float) -> None:
        stopped = self._ticket.paused == causes.STOPPED
        if noticed:
            self._urgent = self._poller.is_warm
            self._needed = max(self._needed or 0, now if self._urgent else now - _FRESH)
        elif self._needed is None and (poked or now >= self._next_look or (stopped and not self._stopped())):
            self._needed = max(now - (_FRESH if self._poller.is_warm else _LIVE_POLL), self._ask.arrived)

    def _obey(self) -> bool:
        if self.registration is None:
            return False
        poked, commands = self.registration.commands()
        for command, call in commands:
            if command.verb == CANCEL:
                detail = f"cancelled by {users.name_of(call.uid)}"
                done = self._give_up(
                    causes.CANCELLED, detail, Refused.of(Cancelled(f"job {self._ticket.id} was {detail}."))
                )
                answer(call, "cancelled before it started")
                raise done
            answer(
                call, GpurunError(f"job {self._ticket.id} has not started. Cancel it, and ask again with a longer -t.")
            )
        return poked
