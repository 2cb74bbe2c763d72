"""Taking over the tickets of keepers that have died.

A keeper takes over each running job of its user that has no keeper, so that the job has its time limit and its record.
A waiting ticket is taken over only when its client comes back. If the client's job has found another keeper meanwhile,
that one is asked to hand it over.
"""

import os
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from gpurun import log
from gpurun.errors import GpurunError, UsageError
from gpurun.host import system
from gpurun.host.processes import ProcessHandle
from gpurun.keeper import events as on
from gpurun.keeper.clients import Client, ClientMessage, NoClient
from gpurun.keeper.job import KeptJob
from gpurun.keeper.mutex import Busy
from gpurun.ledger import sockets, tickets
from gpurun.ledger.locks import HeldMutex
from gpurun.model import ticket as causes
from gpurun.model.settings import JOB_START
from gpurun.model.ticket import Entry, Ticket
from gpurun.protocol import wire
from gpurun.protocol.messages import HAND_OVER, Command, LeaseRequest, Refused
from gpurun.state import accounting
from gpurun.state.scanner import is_hidden

if TYPE_CHECKING:
    from gpurun.keeper.keeper import Keeper

_INTERVAL = 5.0  # Nothing tells us that another keeper has died.
_RETRY_INTERVAL = 0.1
_ERROR_INTERVAL = 2.0
_LEFT_ALONE = 5.0  # For so long, a ticket that we have handed over is not taken back.
_MAX_MESSAGES = 4


class _Returning(NamedTuple):
    """A client that may have a ticket already, with what it has sent since its request."""

    asked: LeaseRequest
    process: ProcessHandle
    messages: list[ClientMessage]

    def owns(self, ticket: Ticket) -> bool:
        return ticket.job.identity == (self.asked.mark, self.asked.pid, self.process.start)


class Takeovers:
    """Finds tickets to take over, and connects returning clients to their jobs."""

    def __init__(self, keeper: "Keeper", *, repeat: bool) -> None:
        """With `repeat`, it looks for jobs without a keeper every few seconds."""
        self.returning: dict[Client, _Returning] = {}
        self._keeper = keeper
        self._machine = keeper.machine
        self._repeat = repeat
        self._left_alone: dict[int, float] = {}
        self._not_before = 0.0
        self.look_soon()

    def look_soon(self) -> None:
        self._keeper.loop.schedule(self._look, 0 if self.returning else self._not_before)

    @property
    def is_idle(self) -> bool:
        return not self.returning and not self._left_alone

    def leave_alone(self, job_id: int) -> None:
        """Give another keeper time to take this job. If none does, we take it back, or it would have no time limit."""
        self._left_alone[job_id] = system.now() + _LEFT_ALONE
        self.look_soon()

    def add(self, client: Client, asked: LeaseRequest, process: ProcessHandle) -> None:
        self.returning[client] = _Returning(asked, process, [])
        self.look_soon()

    def keep_for_later(self, client: Client, message: ClientMessage) -> None:
        messages = self.returning[client].messages
        if len(messages) < _MAX_MESSAGES:
            messages.append(message)

    def drop(self, client: Client) -> None:
        self.returning.pop(client).process.close()
        client.close()

    def _look(self) -> None:
        now = system.now()
        self._not_before = now + _RETRY_INTERVAL
        next_look = now + _INTERVAL if self._repeat else None
        try:
            self._take_over_and_connect()
            self._left_alone = {job_id: until for job_id, until in self._left_alone.items() if until > now}
            if self.returning:
                next_look = now + _RETRY_INTERVAL
            elif self._left_alone:
                next_look = min(self._left_alone.values())
        except Busy as busy:
            next_look = max(busy.retry_at, self._not_before)
        except GpurunError as error:
            log.warning("cannot take over the jobs of a dead keeper yet", error)
            next_look = now + _ERROR_INTERVAL
        self._keeper.loop.schedule(self._look, next_look)

    def _take_over_and_connect(self) -> None:
        if os.path.isdir(self._machine.folder.path):  # Only a request may create it again.
            self._machine.folder.refresh()
        entries = self._machine.scanner.others_of(self._machine.caller.uid)
        if wanted := [entry.ticket.id for entry in entries if self._is_wanted(entry)]:
            self._take_over(wanted)
            entries = self._machine.scanner.others_of(self._machine.caller.uid)
        own = {job.ticket.job.mark: job for job in self._keeper.jobs if job.registration}
        for client, returning in list(self.returning.items()):
            job = own.get(returning.asked.mark)
            elsewhere = next((entry for entry in entries if returning.owns(entry.ticket)), None)
            if job and returning.owns(job.ticket):
                self._connect(client, job)
            elif elsewhere is None:
                self._connect(client, None)
            elif elsewhere.kept and elsewhere.ticket.protocol >= wire.AGENT_VERSION:
                self._ask_for(elsewhere.ticket.id)

    def _is_wanted(self, entry: Entry) -> bool:
        """An older keeper's client would start another of its own, which expects to find the ticket free."""
        ticket = entry.ticket
        if entry.kept or ticket.opaque or is_hidden(ticket):
            return False
        if any(returning.owns(ticket) for returning in self.returning.values()):
            return True
        is_left_alone = system.now() < self._left_alone.get(ticket.id, 0)
        has_started = ticket.has_started and ticket.hook != JOB_START
        return has_started and ticket.protocol >= wire.AGENT_VERSION and not is_left_alone

    def _take_over(self, job_ids: list[int]) -> None:
        taken = []
        try:
            with self._keeper.mutex.held() as mutex:
                scan = self._machine.scan()
                accounting.reap(mutex, self._machine, scan)
                for job_id in scan.keeperless.intersection(job_ids):
                    if (entry := self._machine.entry(job_id)) and self._is_wanted(entry):
                        # Nobody knows whether its job_start hook has succeeded, so such a job waits again.
                        left = entry.ticket.without_grant() if entry.ticket.hook == JOB_START else entry.ticket
                        taken.append((self._register(mutex, left), left))
        finally:
            for job, ticket in taken:
                if ticket.has_started:
                    _resume(job, ticket)

    def _register(self, mutex: HeldMutex, left: Ticket) -> KeptJob:
        log.debug(f"taking over job {left.id}")
        tickets.mark_revived(self._machine.folder, left.id)
        ticket = left._replace(keeper=os.getpid(), protocol=wire.VERSION, ending=None)
        asked = LeaseRequest(left.request, left.job.pid, left.job.mark, left.arrived, granted=left.has_started)
        job = KeptJob(self._keeper, NoClient(), asked, ProcessHandle(left.job.pid, left.job.start), ticket)
        try:
            job.register(mutex, ticket)
        except Exception:
            job.handle(on.HandedOver())
            raise
        job.waiter.note_reading()
        self._keeper.add(job)
        return job

    def _ask_for(self, job_id: int) -> None:
        if connection := sockets.connect(self._machine.folder, job_id):
            with closing(connection):
                sockets.send(connection, wire.encode(Command(HAND_OVER)))

    def _connect(self, client: Client, job: KeptJob | None) -> None:
        """Give the client its job. If it has none, and has not had a grant, its request is a new one."""
        asked, process, messages = self.returning.pop(client)
        if job is None and not asked.granted:
            self._keeper.enter(client, asked, process)
        elif job is None:
            process.close()
            client.send(Refused.of(UsageError("the job is no longer in the ledger.")))
            client.close()
        else:
            process.close()
            self._keeper.reconnect(client, job, asked._replace(arrived=job.ticket.arrived))
            job.late_grant.send_soon()
        for message in messages:
            self._keeper.forward(client, message)


def _resume(job: KeptJob, left: Ticket) -> None:
    """Go on where the last keeper stopped."""
    try:
        job.start(None)
    except Exception as error:
        log.warning(f"cannot take over job {left.id}", error)
        job.hand_over()
        return
    if job.running:
        job.running.suspender.recover()
    if left.state == causes.LINGERING and job.running and job.process.alive:  # It has given up its lease.
        job.running.release_process()
    if left.ending and left.ending != causes.LINGER:
        job.handle(on.Evicted(left.ending, left.ending.replace("-", " "), left.ends))
