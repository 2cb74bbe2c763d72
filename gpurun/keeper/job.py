"""One job of a keeper. It gives events to the state machine in `keeper.states`, and performs the actions."""

import os
from collections import deque
from typing import TYPE_CHECKING

from gpurun import log
from gpurun.errors import Cancelled, GpurunError, LedgerError, UsageError
from gpurun.host import system, users
from gpurun.host.processes import ProcessHandle
from gpurun.keeper import events as on
from gpurun.keeper import memory_limit, states, suspend_commands, transitions
from gpurun.keeper.clients import Client, ClientMessage
from gpurun.keeper.events import Action, Event
from gpurun.keeper.extension import Extension, is_below_max_time
from gpurun.keeper.helpers import Helper
from gpurun.keeper.job_hooks import JobHooks
from gpurun.keeper.late_grant import LateGrant
from gpurun.keeper.mutex import Busy
from gpurun.keeper.notices import Notices
from gpurun.keeper.recorder import Recorder
from gpurun.keeper.refusals import as_refusal
from gpurun.keeper.registration import Registration, answer
from gpurun.keeper.running import RunningJob
from gpurun.keeper.states import Life, State
from gpurun.keeper.suspend_commands import SuspendByHand
from gpurun.keeper.waiter import Waiter
from gpurun.ledger.locks import HeldMutex
from gpurun.ledger.sockets import Call
from gpurun.model import signals
from gpurun.model import ticket as causes
from gpurun.model.ticket import Ticket
from gpurun.protocol import wire
from gpurun.protocol.messages import (
    CANCEL,
    HAND_OVER,
    RELEASE,
    SUSPEND,
    Command,
    Ending,
    Exited,
    Granted,
    LeaseRequest,
    Refused,
    Released,
)
from gpurun.scheduler.gpu_state import eviction_grace
from gpurun.state import accounting, outcomes
from gpurun.text import with_reason
from gpurun.units import format_duration

if TYPE_CHECKING:
    from gpurun.keeper.keeper import Keeper

_NEXT_GRANT_WITHIN = 0.05


class KeptJob:
    """One request, from its arrival until it is in the history."""

    def __init__(
        self, keeper: "Keeper", client: Client, asked: LeaseRequest, process: ProcessHandle, draft: Ticket
    ) -> None:
        self.keeper = keeper
        self.client = client
        self.asked = asked
        self.process = process
        self.notices = Notices(client, asked.quiet)
        self.registration: Registration | None = None
        self.running: RunningJob | None = None
        self.waiter = Waiter(self)
        self.hooks = JobHooks(self)
        self.late_grant = LateGrant(self)
        self._limit_setter: Helper | None = None
        request = asked.request
        self.life = Life(draft.arrived, 0.0, request.wait_timeout, asked.supervised, request.kill_leftovers)
        self.life = self.life._replace(signal=request.signal, signal_lead=request.signal_lead)
        self._draft = draft
        self._events: deque[Event] = deque()
        self._next_run: tuple[LeaseRequest, ProcessHandle, Ticket] | None = None  # After a preemption.
        self._next_run_withdrawn = False  # The supervisor gave it up before the last run had been recorded.
        self._recorder = Recorder(self)
        self._has_failed = False
        keeper.loop.schedule(self._tick, states.deadline(self.life))

    @property
    def ticket(self) -> Ticket:
        return self.registration.ticket if self.registration else self._draft

    def handle(self, event: Event) -> None:
        """Advance the job. An event that one of the actions causes is handled after the remaining actions."""
        self._events.append(event)
        if len(self._events) > 1:
            return
        try:
            while self._events:
                longer = eviction_grace(self.ticket.request, self.keeper.machine.policy)
                life = self.life._replace(grace=self._grace(), eviction_grace=longer)
                self.life, actions = states.step(life, self._events[0], system.now())
                for action in actions:
                    self._try(action)
                self._events.popleft()
        finally:
            self._events.clear()
            self.keeper.loop.schedule(self._tick, states.deadline(self.life))

    def _grace(self) -> float:
        """A sweep of 0.1.0 ends its own jobs and then reports, which takes it longer."""
        return self.keeper.machine.policy.grace + (2 * states.REPORT_WITHIN if self.ticket.request.is_old_sweep else 0)

    def _tick(self) -> None:
        self.handle(on.Tick())

    # From the request to the grant.

    def register(self, mutex: HeldMutex, ticket: Ticket) -> None:
        """Write the job's first ticket."""
        keeper = self.keeper
        self.registration = Registration(mutex, keeper.machine, keeper.loop, ticket, self, keeper.passes.note_change)
        self.handle(on.Entered())

    def reject(self, error: Exception) -> None:
        refusal = as_refusal(error)
        log.debug(f"refused the request: {refusal}")
        self.handle(on.Rejected(causes.LEFT, str(refusal).partition("\n")[0], Refused.of(refusal)))

    def try_start(self, granted: Granted) -> None:
        try:
            self.start(granted)
        except Exception as error:
            self.reject(error)
        else:
            if self.registration:
                self.registration.wake_watchers()

    def start(self, granted: Granted | None) -> None:
        """Follow a job whose ticket has its GPUs. With `granted`, the client is waiting to be told."""
        ticket, machine = self.ticket, self.keeper.machine
        confined = machine.confinement.confine(machine, ticket, self.process if granted else None)
        self.running = RunningJob(self, confined, since_grant=granted is not None and not self.asked.adopt)
        if ticket.limits_pending:
            self._limit_setter = memory_limit.start_setting(self)
        elif granted:
            self.send_grant(granted, confined.descriptor)
        started = ticket.started or system.now()
        self.handle(on.Started(started, ticket.request.time, bool(ticket.hook), ticket.ran_before, ticket.signalled))
        self.running.begin()
        log.debug(f"job {ticket.id} was granted GPUs {list(ticket.labels)}")

    def send_grant(self, granted: Granted, lock: int | None) -> None:
        """Send the grant, with the descriptors for the job to inherit. `lock` is then closed."""
        fds = []
        if lock is not None:
            backup_fd = self.registration.backup_fd if self.registration else None
            fds = [lock] if backup_fd is None else [lock, backup_fd]
        try:
            self.client.send(granted, fds)
        finally:
            if lock is not None:
                os.close(lock)

    # What the client and gpuctl send.

    def reconnect(self, client: Client, asked: LeaseRequest) -> None:
        self.client.close()
        self.client = self.notices.client = client
        self.asked = asked
        self.notices.quiet = asked.quiet
        self.waiter.close()
        self.waiter = Waiter(self)
        self.handle(on.Connected(asked.supervised))
        if self.life.run and self.life.run.exited is not None and not asked.supervised:
            client.close_stderr()

    def receive(self, message: ClientMessage) -> None:
        if self.life.state in states.UNSTARTED:  # A waiting client sends something only to leave.
            self.handle(on.Disconnected())
        elif isinstance(message, Exited) and message.unused and self._next_run:
            self._next_run_withdrawn = True
        elif isinstance(message, Exited):
            if message.failure and self.running:
                self.running.failure.note_report(message.failure)
            self.handle(on.Reported(None if message.unused else message.status, message.again))
        elif isinstance(message, LeaseRequest):
            self._prepare_next_run(message)
        elif self.running and self.asked.in_process:
            self.running.release_process()

    def _prepare_next_run(self, asked: LeaseRequest) -> None:
        """Take the request with which a supervisor queues its preempted job again."""
        machine = self.keeper.machine
        if self._next_run or not self.life.supervised:
            return
        process = None
        try:
            asked, process = machine.confinement.accept(machine, asked)
            self._next_run = asked, process, transitions.new_ticket(machine, asked, process.start)
        except GpurunError as error:
            if process:
                process.close()
            log.warning("a preempted job cannot be queued again", error)
            self.handle(on.Disconnected())
        else:
            self.handle(on.AskedAgain())

    def wake(self) -> None:
        """Another keeper has a plan that concerns this job."""
        if self.life.state in (State.WAITING, State.SUSPENDED):
            self.keeper.passes.note_change()
        elif self.running:
            self.running.sample_now()

    def obey(self, command: Command, call: Call) -> None:
        is_waiting = self.life.state in states.UNSTARTED
        if command.verb == CANCEL:
            has_ended = self.life.state not in states.HOLDING and self.life.cause != causes.PREEMPTED
            self.handle(on.Cancel(with_reason(users.name_of(call.uid), command.reason)))
            answer(
                call, "cancelled before it started" if is_waiting else "had just ended" if has_ended else "cancelled"
            )
        elif command.verb == HAND_OVER:
            # The other keeper asks again until a hook, or a step of a suspension, has finished.
            is_busy = self.life.state in states.IN_HOOK or (self.running and self.running.suspender.is_busy)
            if not is_busy:
                self.hand_over()
            answer(call, "is busy" if is_busy else "handed over")
        elif command.verb == SUSPEND:
            SuspendByHand(self, call, command.reason).begin()
        elif command.verb == RELEASE:
            suspend_commands.release(self, call)
        elif is_waiting:
            job_id = self.ticket.request.job_id
            fix = f"Use: gpuctl edit {job_id} -t DURATION" if job_id else "Cancel it, and ask again with a longer -t."
            answer(call, GpurunError(f"job {self.ticket.id} has not started. {fix}"))
        elif self.running:
            Extension(self, command.seconds, call).begin()
        else:
            answer(call, UsageError(f"job {self.ticket.id} has already ended."))

    def hand_over(self) -> None:
        if self.ticket.has_started:
            self.keeper.takeovers.leave_alone(self.ticket.id)
        self.handle(on.HandedOver())

    # Internal errors.

    def report_failure(self, error: Exception) -> None:
        """Log an unexpected error. The first is told to the user, and noted in the ticket for `gpuctl why`."""
        self.keeper.loop.log_once(error)
        if not self._has_failed and self.registration:
            self._has_failed = True
            with log.on_failure(f"cannot report the failure of the keeper of job {self.ticket.id}", Exception):
                self.notices.say(
                    f"the keeper of job {self.ticket.id} hit an internal error. The job goes on. {log.HINT}"
                )
                self.registration.update(self.ticket._replace(keeper_failed=True))

    def _try(self, action: Action) -> None:
        """An action that fails must not keep the next from being performed, since that may be the KILL."""
        try:
            self._perform(action)
        except Exception as error:
            self.report_failure(error)
            if isinstance(action, on.CleanUp | on.WriteRecord):  # Other keepers will record it as lost.
                self.hand_over()

    # The actions.

    def _perform(self, action: Action) -> None:
        job_id = self.ticket.id
        match action:
            case on.Refuse(refusal):
                self.client.send(refusal)
            case on.RefuseLate(waited):
                self.client.send(self.waiter.refusal(f"gave up after {format_duration(round(waited, 3))}: "))
            case on.ReportCancel(text):
                self.client.send(Refused.of(Cancelled(f"job {job_id}{text}")))
            case on.WarnOfLimit(left):
                self._warn_of_limit(left)
            case on.SignalAhead(signal, left) if self.running:
                name = signals.NAMES.get(signal or 0)
                self.notices.say(
                    f"sending job {job_id} SIG{name}: its time limit is in {format_duration(round(left))}."
                )
                self.running.terminate(signal)
            case on.TellSupervisor(cause):
                self.client.send(Ending(cause), droppable=True)
            case on.SayEnding(detail):
                self.notices.say(f"ending job {job_id}: {detail}.")
            case on.Terminate(signal) if self.running:
                self.running.terminate(signal)
            case on.Kill() if self.running:
                self.running.kill()
            case on.Publish():
                self._publish()
            case on.CleanUp():
                self.hooks.clean_up()
            case on.WriteRecord(requeue):
                self._write_record(requeue)
            case on.Close():
                self._close()

    def _warn_of_limit(self, left: float) -> None:
        ticket, request = self.ticket, self.ticket.request
        fate = "be told to save its work" if request.signal_lead else "be ended"
        text = f"job {ticket.id} will {fate} in {format_duration(round(left) or left)}."
        if not request.requeue and is_below_max_time(ticket, self.keeper.machine.policy):
            text += f" For more time: gpuctl extend {ticket.id} 1h"
        self.notices.forget("limit")
        self.notices.advise("limit", text)

    def _publish(self) -> None:
        run = self.life.run
        if self.registration is None or run is None:
            return
        ticket = self.ticket._replace(signalled=run.signalled)
        if self.life.cause:
            ticket = ticket._replace(ending=self.life.cause, ends=run.kill_at)
        if ticket.is_suspended:  # It is being ended, and must not be granted its GPUs.
            ticket = ticket._replace(paused=causes.HELD, claim=None)
        elif run.lingers:
            ticket = ticket._replace(state=causes.LINGERING)
        self.registration.update(ticket)

    def _write_record(self, requeue: bool) -> None:
        """The record is written before the ticket is removed, so a job is always in the ledger or in the history."""
        registration, machine = self.registration, self.keeper.machine
        assert registration is not None
        registration.note_end()
        if self.life.cause == causes.LEFT and not self.life.detail and accounting.stays_in_spool(self.ticket):
            self.keeper.places.keep(self.ticket)
            registration.remove()
            self.handle(on.Recorded(requeued=False))
            return
        if until := self._record_postponed_until(registration):
            self.handle(on.Postponed(until))
            return
        record = self._recorder.write(requeue)
        if record is None:
            return
        ticket = self.ticket
        try:
            with self.keeper.mutex.held() as mutex:
                if requeue:
                    self._requeue(mutex, registration)
                else:
                    accounting.unlist(mutex, machine, ticket, record)
                    registration.remove()
                accounting.charge_job(mutex, machine, ticket, record, registration.released)
        except (Busy, LedgerError) as error:
            can_wait = isinstance(error, Busy) and not error.stuck and record.started is not None
            if requeue or can_wait or (self.ticket.request.job_id and os.path.isdir(machine.folder.path)):
                if isinstance(error, Busy):
                    self.handle(on.Postponed(error.retry_at))
                return
            if record.started is not None:
                log.warning(f"job {record.id} is released without being charged", error)
            registration.remove()
        log.debug(f"job {record.id} has ended: {outcomes.label(record)}")
        self._go_on_after_record(requeue)

    def _go_on_after_record(self, requeued: bool) -> None:
        self.handle(on.Recorded(requeued))
        if requeued and self._next_run_withdrawn:
            self.handle(on.Disconnected())

    def _record_postponed_until(self, registration: Registration) -> float | None:
        """If a waiter of ours may start now, it goes first, since its GPU is idle meanwhile."""
        granted_by = (registration.released or 0) + _NEXT_GRANT_WITHIN
        if self.life.run and self.keeper.passes.expects_grant and system.now() < granted_by:
            return granted_by
        return self.running.failure.pending_until() if self.running else None

    def _requeue(self, mutex: HeldMutex, registration: Registration) -> None:
        """Queue again with the same id and time of arrival."""
        assert self._next_run is not None
        asked, process, ticket = self._next_run
        old = registration.ticket
        registration.restart(
            mutex, ticket._replace(id=old.id, request=old.request._replace(saved_memory=None), arrived=old.arrived)
        )
        self._stop_following()
        self.asked, self.process = asked, process
        self._next_run = None
        self._recorder = Recorder(self)
        self.waiter = Waiter(self)
        self.hooks = JobHooks(self)
        self.keeper.passes.note_change()

    def _stop_following(self) -> None:
        self.waiter.close()
        self.hooks.close()
        if self._limit_setter:
            self._limit_setter.close()
        if self.running:
            self.running.close()
            self.running = None
        self.process.close()

    def _close(self) -> None:
        self.keeper.forget(self)
        expects_release = self.asked.in_process and self.life.run and self.client.version >= wire.AGENT_VERSION
        if expects_release and self._recorder.written:
            self.client.send(Released(), droppable=True)
        self._stop_following()
        if self._next_run:
            self._next_run[1].close()
        if self.registration:
            self.registration.close()
        self.client.close()
