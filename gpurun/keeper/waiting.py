"""The first half of a lease: from the request to the grant."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial

from gpurun import places
from gpurun.errors import Cancelled, DriverError, GpurunError, LedgerError, Unavailable, UsageError
from gpurun.host import processes, system, users
from gpurun.host.processes import Pinned
from gpurun.keeper import books, drafting, explain
from gpurun.keeper.lookout import TAKE_WITHIN, Lookout
from gpurun.keeper.machine import Machine, Survey
from gpurun.keeper.notices import Notices
from gpurun.keeper.post import Post, answer
from gpurun.keeper.protocol import CANCEL, Ask, Channel, Granted, Queued, Refused, ready
from gpurun.keeper.reader import SLOW, SLOW_NOTICE
from gpurun.keeper.sensor import Sensor
from gpurun.ledger import locks, tickets
from gpurun.model import plan as why
from gpurun.model import ticket as causes
from gpurun.model.gpu import Reading
from gpurun.model.plan import Plan, Wait
from gpurun.model.ticket import Record, Ticket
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
    def __init__(
        self, machine: Machine, sensor: Sensor, client: Channel, ask: Ask, process: Pinned, post: Post | None
    ) -> None:
        self._machine = machine
        self._sensor = sensor
        self._client = client
        self._ask = ask
        self._post = post
        self._ticket = post.ticket if post else drafting.first_draft(ask, process.start)
        self._process = process
        self._lookout = Lookout(machine)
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

    def run(self) -> Post:
        """Returns once the client has its grant. Raises Done otherwise."""
        try:
            while True:
                self._try_look()
                if self._granted:
                    break
                self._sleep()
            if self._post is None:  # A dry run.
                self._client.send(self._granted)
                raise Done
            self._hand_over(self._post, self._granted)
            return self._post
        except GpurunError as error:
            raise self._give_up(causes.LEFT, str(error).partition("\n")[0], Refused.of(error)) from None
        finally:
            self._lookout.close()

    def _try_look(self) -> None:
        if not self._machine.folder.enforced and places.is_enforced():  # The client will start root's keeper instead.
            raise self._give_up(causes.LEFT, "moved to the enforced queue", None)
        try:
            self._sensor.collect()
            while self._needed is not None and not self._granted:
                reading = self._sensor.fetch(self._needed, shared=not self._urgent)
                if reading is None:
                    return
                self._needed, self._urgent = None, False
                self._look(reading)
        except (DriverError, LedgerError) as error:
            if self._post is None or not self._ask.request.wait:
                raise
            # Hours of waiting are not thrown away for a fault that may pass.
            self._needed, self._next_look = None, system.now() + _LIVE_POLL
            self._post.update(self._ticket._replace(paused=causes.TROUBLE))
            place = self._told.place if self._told else 1
            self._tell(Queued(self._ticket.id, place, str(error).partition("\n")[0].rstrip("."), ""))

    def _look(self, reading: Reading) -> None:
        began, self._slow_at = system.now(), None
        fresh = began - reading.finished <= _FRESH
        if self._post:
            self._post.mend()
            self._ticket = self._post.ticket
        else:
            self._machine.folder.refresh()
        self._check_dependencies()
        was_paused = self._ticket.paused
        with locks.mutex(self._machine.folder):
            survey = self._machine.survey(reading)
            if self._resume(survey):
                return
            if survey.census.dead or self._post is None:
                books.tidy(self._machine, survey.census)
            ticket = self._redraft(survey)
            plan = self._lookout.plan(survey, ticket)
            grant = (drafting.adoption(ticket, survey) if self._ask.adopt else None) or plan.grants.get(ticket.id)
            if self._must_reread(reading, fresh, survey, grant.gpus if grant else ticket.eligible, bool(grant)):
                return
            if grant:
                self._enter(drafting.granted(ticket, grant, survey), survey)
                self._granted = drafting.announcement(self._ticket, self._ask, survey)
                self._wake_others = partial(self._lookout.wake_others, survey, plan, ticket.id)
                return
            wait = plan.waits[ticket.id]
            if self._ask.request.wait or wait.cause == why.EVICTING:
                self._enter(ticket._replace(claim=plan.claims.get(ticket.id)), survey)
            self._next_look = survey.now + self._lookout.keep_watch(ticket, survey, plan, self._after)
            if self._ask.live:
                self._next_look = min(self._next_look, survey.now + max(_LIVE_POLL, wait.place**2 / 4))
        if not wait.front and self._next_look > survey.now:  # Or on a slow machine, timers alone keep the mutex busy.
            self._next_look += _BACK_OFF * (system.now() - began)
        self._lookout.wake_others(survey, plan, ticket.id)
        if self._post and was_paused != ticket.paused:
            self._post.door.ring()
        self._report(ticket, wait, survey, plan)
        if wait.front or not self._ask.request.wait:
            self._sensor.warm()
        else:
            self._sensor.dismiss()

    def _must_reread(self, reading: Reading, fresh: bool, survey: Survey, gpus: Sequence[str], granted: bool) -> bool:
        """A reading from before a release can miss what the job left on the GPU, or show the job as unmanaged work."""
        released = max((survey.released.get(uuid, 0) for uuid in gpus), default=0)
        if (granted and not fresh) or (released > reading.begun and (granted or self._rereads < 2)):
            self._rereads += 1
            self._needed = max(released, 0 if fresh else survey.now - _FRESH / 2)
            return True
        self._rereads = 0
        return False

    def _resume(self, survey: Survey) -> bool:
        """Take over the ticket of an earlier keeper of this request. True if that had been granted already."""
        for number in survey.census.unkept if self._post is None else ():
            left = survey.tickets[number]
            if (left.uid, left.job.mark, left.job.pid) == (self._ticket.uid, self._ask.mark, self._ask.pid) and (
                left.job.start == self._process.start
            ):
                state = causes.WAITING if left.started is None else causes.RUNNING
                self._ticket = left._replace(keeper=os.getpid(), state=state, ending=None)
                self._post = Post(self._machine, self._ticket, revived=True)
                if left.started is not None:
                    self._granted = drafting.announcement(left, self._ask, survey)
        return self._granted is not None

    def _redraft(self, survey: Survey) -> Ticket:
        ticket = self._ticket
        try:
            ticket = drafting.admitted(ticket, self._ask, survey)
        except UsageError:
            if self._post is None or all(gpu.capacity or gpu.partitioned for gpu in survey.gpus):
                raise  # Otherwise the GPU that it needs may be the one that cannot be read just now.
        return ticket._replace(paused=causes.AFTER if self._after else causes.STOPPED if self._stopped() else None)

    def _enter(self, ticket: Ticket, survey: Survey) -> None:
        if self._post is None and not self._ask.dry_run:
            ticket = ticket._replace(id=self._machine.accounts.next_id())
        if ticket.gpus and self._machine.folder.enforced:
            from gpurun.keeper import enclosure

            ticket = enclosure.placed(ticket, survey.tickets.get(ticket.parent or 0))
        if self._post:
            self._post.commit(ticket)
        elif not self._ask.dry_run:
            self._post = Post(self._machine, ticket)
        self._ticket = ticket

    def _hand_over(self, post: Post, granted: Granted) -> None:
        lock = None
        if post.ticket.job.cgroup:
            from gpurun.keeper.enclosure import Enclosure

            post.enclosure = Enclosure(self._machine, post.ticket, self._process)
        elif granted.uuids:
            lock = tickets.job_lock(self._machine.folder, granted.id, granted.uuids)
        self._client.send(granted, lock)
        if lock is not None:
            os.close(lock)
        if not (self._ask.supervised or self._ask.in_process):
            # The exec hangs up. Until then, those whom we wake would compete with it.
            ready([self._client.fileno()], _EXEC_WITHIN)
        self._wake_others()
        post.door.ring()
        self._sensor.dismiss()

    def _check_dependencies(self) -> None:
        for number in sorted(self._after):
            fate = books.fate(self._machine, number)
            if fate is None or number == self._ticket.id:
                raise UsageError(
                    f"--after {number}: there is no such job.\nTo see the ids: gpuctl status, gpuctl history"
                )
            if isinstance(fate, Record):
                if not fate.succeeded:
                    detail = f"job {number} did not succeed ({explain.outcome(fate)})"
                    raise self._give_up(causes.DEPENDENCY, detail, Refused.of(GpurunError(f"cancelled: {detail}.")))
                self._after.remove(number)

    def _report(self, ticket: Ticket, wait: Wait, survey: Survey, plan: Plan) -> None:
        """Tell the client how things stand, or refuse it if it will not wait."""
        seats = explain.seats_for(ticket, survey)
        news = Queued(
            self._ticket.id,
            wait.place,
            explain.reason(ticket, wait, survey),
            explain.summary(seats, survey),
            explain.holders(ticket, seats, survey, plan),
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
        closing = (survey.tickets[number] for number in survey.census.closing)
        unsettled = plan.grants or any(other.state == causes.RUNNING for other in closing) or ticket.paused
        patience = _SETTLE + survey.policy.grace if wait.cause == why.EVICTING else _SETTLE if unsettled else 0
        if self._post and wait.cause == why.EVICTING:
            self._tell(news)
        self._refusable_since = self._refusable_since or survey.now
        if survey.now - self._refusable_since >= patience and ticket.paused != causes.STOPPED:
            raise self._refuse(news, "")

    def _tell(self, news: Queued) -> None:
        if news != self._told:
            self._client.send(news, droppable=True)
            self._told = news

    def _refuse(self, news: Queued, preface: str) -> Done:
        message = "\n  ".join((f"{preface}{news.reason}.", *news.holders))
        return self._give_up(causes.WAIT_TIMEOUT, "", Refused(Unavailable.__name__, message, news.fits_within))

    def _give_up(self, cause: str, detail: str, refusal: Refused | None) -> Done:
        if self._post:
            record = books.record_of(self._post.ticket, cause, time.time(), system.epoch())
            self._post.leave(record._replace(detail=detail))
        if refusal:
            self._client.send(refusal)
        return Done()

    def _stopped(self) -> bool:
        found = processes.process(self._ask.pid)
        return found is not None and found.stopped

    def _sleep(self) -> None:
        timeout = self._ask.request.wait_timeout
        limit = None if timeout is None else self._ticket.arrived + max(timeout, 0 if self._told else _FIRST_LOOK)
        stopped = self._ticket.paused == causes.STOPPED
        alarms = (
            self._next_look if self._needed is None else None,
            self._sensor.deadline,
            limit,
            self._slow_at,
            system.now() + 0.5 if stopped else None,  # Nothing tells us of a SIGCONT.
        )
        fds = [self._client.fileno(), *self._sensor.fds(), *self._lookout.fds()]
        fds += self._post.door.fds() if self._post else []
        fds += [] if self._process.fd is None else [self._process.fd]
        woken = ready(fds, min(alarm for alarm in alarms if alarm is not None) - system.now())

        if self._client.fileno() in woken or not self._process.alive:  # A waiting client says nothing, but by leaving.
            raise self._give_up(causes.LEFT, "", None)
        poked, noticed, now = self._obey(), self._lookout.noticed(woken), system.now()
        if noticed:
            self._urgent = self._sensor.is_warm
            self._needed = max(self._needed or 0, now if self._urgent else now - _FRESH)
        elif self._needed is None and (poked or now >= self._next_look or (stopped and not self._stopped())):
            self._needed = max(now - (_FRESH if self._sensor.is_warm else _LIVE_POLL), self._ask.arrived)
        if self._slow_at is not None and now >= self._slow_at:
            self._slow_at = None
            Notices(self._ask.quiet).advise("slow driver", SLOW_NOTICE)
        if limit is not None and now >= limit:
            news = self._told or Queued(0, 0, "the NVIDIA driver has not answered yet", "")
            raise self._refuse(news, f"gave up after {format_duration(round(limit - self._ticket.arrived, 3))}: ")

    def _obey(self) -> bool:
        if self._post is None:
            return False
        poked, commands = self._post.commands()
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
