"""The part of a dispatcher that starts the hooks of its jobs and sweeps."""

import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from gpurun import log
from gpurun.agent import environment
from gpurun.background.offers import Offer
from gpurun.client.mode import open_machine
from gpurun.errors import GpurunError
from gpurun.hooks import messages
from gpurun.hooks.messages import Message
from gpurun.hooks.runner import Runner
from gpurun.host import system
from gpurun.ledger.tickets import Tickets
from gpurun.model import hooks as kinds
from gpurun.model.listing import Listing
from gpurun.model.ticket import LOST, Record, Ticket
from gpurun.spool import context, events, payloads
from gpurun.spool.database import Spool
from gpurun.spool.events import Event
from gpurun.spool.rows import ENDED, SWEEP, Payload, Row
from gpurun.state import accounting, listings
from gpurun.state.machine import Machine

_MAX_EVENTS = 100  # For each update.
_MAX_AT_ONCE = 8
_COUNTED_FOR = 10.0  # A hook that takes longer no longer counts towards that limit, so it holds up no other.
_WARNING_INTERVAL = 2.0
_LINES_INTERVAL = 1.0


class _Process(NamedTuple):
    """A process that runs hooks. `fd` becomes readable when it has exited."""

    job: int
    fd: int
    started: float


class Announcer:
    """Forks a process for each event in the spool, and for each warning about idle GPUs."""

    def __init__(self, spool: Spool, owner: int) -> None:
        self.unstored: dict[int, Payload] = {}  # By key, for the rows that have hooks and are only in our memory.
        self.has_work = False
        self._spool = spool
        self._owner = owner
        self._context = context.own()
        self._processes: list[_Process] = []
        self._warnings: dict[int, str] = {}  # By key, the last that was sent.
        self._next_warning_check = 0.0

    def update(self, machine: Machine, offers: Iterable[Offer]) -> None:
        self._forget_processes()
        due = events.due(self._spool, self._context, self._owner, _MAX_EVENTS)
        taken = [event for event in due if len(self._processes) < _MAX_AT_ONCE and self._take(machine, event)]
        self.has_work = len(taken) < len(due) or len(due) == _MAX_EVENTS
        if system.now() >= self._next_warning_check:
            self._next_warning_check = system.now() + _WARNING_INTERVAL
            for offer in offers:
                if offer.task.has_hooks and offer.granted and offer.is_running:
                    self._pass_on_warning(offer.row, Tickets(machine.folder).load(offer.granted.id))

    def _take(self, machine: Machine, event: Event) -> bool:
        """Start the event's hooks. Returns False if that must wait, since the job is not yet in the history."""
        row = self._spool.row(event.job)
        if row is None:
            return True
        job = accounting.find_job(machine, event.id)
        if event.kind == kinds.END and isinstance(job, Ticket | Listing) and job.uid == os.geteuid():
            return False
        payload = self._payload_of(row.key)
        if events.take(self._spool, event) and payload:
            self._start(row.key, payload, partial(_announce, event, row, job))
        if event.kind == kinds.END:
            self.unstored.pop(row.key, None)
            self._warnings.pop(row.key, None)
        return True

    def _pass_on_warning(self, row: Row, ticket: Ticket | None) -> None:
        """A sweep's lines are alike, so only the first warning about any of them is sent."""
        key = row.sweep or row.key
        if ticket is None or (row.sweep and self._warnings.get(key)) or self._warnings.get(key, "") == ticket.warning:
            return
        self._warnings[key] = ticket.warning
        if ticket.warning and (payload := self._payload_of(key)):
            message = messages.idle(ticket.id, ticket.request.name or ticket.request.command, ticket.warning)
            self._start(key, payload, partial(_send, kinds.IDLE, ticket.id, message))

    def _payload_of(self, key: int) -> Payload | None:
        return self.unstored.get(key) or payloads.load(self._spool, key)

    def _start(self, key: int, payload: Payload, work: Callable[[Runner], None]) -> None:
        if payload.program.hooks is None:
            return
        variables = environment.parse(os.fsencode("\0".join(payload.environment.variables)))
        previous_fd = next((process.fd for process in reversed(self._processes) if process.job == key), None)

        def run(hooks: Runner) -> None:
            os.umask(payload.environment.umask)
            work(hooks)

        fd = Runner(payload.program.hooks, variables, payload.program.directory, previous_fd).fork(run)
        self._processes.append(_Process(key, fd, system.now()))

    def _forget_processes(self) -> None:
        if not self._processes:
            return
        ended = system.ready([process.fd for process in self._processes], 0)
        for process in list(self._processes):
            if process.fd in ended or system.now() > process.started + _COUNTED_FOR:
                self._processes.remove(process)
                os.close(process.fd)


def _announce(event: Event, row: Row, job: Ticket | Listing | Record | None, hooks: Runner) -> None:
    name = row.request.name or row.shown_command
    if event.kind == kinds.END:
        machine = open_machine(lenient=True)
        if row.kind == SWEEP:
            _await_lines(machine, event.id)
        hooks.finish(machine, _record_of(event.id, row, job), may_retry=bool(row.stored))
    elif event.kind == kinds.HELD:
        _send(
            event.kind, event.id, messages.held(event.id, name, listings.HOLDS.get(row.held or "", "it is held")), hooks
        )
    else:
        subject = f"{'sweep' if row.kind == SWEEP else 'job'} {event.id}"
        labels = job.labels if isinstance(job, Ticket | Record) else ()
        _send(event.kind, event.id, messages.started(subject, name, labels), hooks)


def _await_lines(machine: Machine, sweep_id: int) -> None:
    """A line is done when its command exits, but the processes that it has left may still be at work."""
    with log.on_failure(f"cannot tell whether the lines of sweep {sweep_id} have left processes", GpurunError):
        machine.folder.refresh()
        while any(ticket.request.sweep == sweep_id for ticket in machine.scan().live.values()):
            time.sleep(_LINES_INTERVAL)


def _send(kind: str, job_id: int, message: Message, hooks: Runner) -> None:
    if hooks.hooks.notifies(kind):
        hooks.send(job_id, message)


def _record_of(job_id: int, row: Row, job: Ticket | Listing | Record | None) -> Record:
    """The job's record. The spool knows the result even if the keeper was killed, or the ledger was deleted."""
    if not isinstance(job, Record) or job.uid != os.geteuid():
        request = row.request
        job = Record(job_id, os.geteuid(), LOST, row.submitted, row.ended or 0, row.started, name=request.name)
        job = job._replace(command=row.shown_command, log=request.log)
    if job.cause == LOST and row.id == job_id and row.state == ENDED:
        return job._replace(cause=row.cause or LOST, status=row.status, detail=row.detail)
    return job
