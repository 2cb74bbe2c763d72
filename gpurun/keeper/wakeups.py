"""What a keeper's waiters sleep on, and which other keepers it wakes.

A waiter at the front of the queue watches the running jobs, and every waiter watches the one just ahead. So the end of
a job wakes one keeper, which plans for all and wakes those that the plan concerns. A keeper need not watch its own.
"""

import os
import socket
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from gpurun.host.processes import ProcessHandle
from gpurun.host.system import ready
from gpurun.ledger import sockets
from gpurun.ledger.locks import HeldMutex
from gpurun.model.plan import Plan, Wait
from gpurun.model.ticket import TROUBLE, Ticket
from gpurun.state.machine import Machine
from gpurun.state.snapshot import Snapshot

FRESH = 1.0  # How old a finished reading may be for a grant.
TAKE_WITHIN = 3.0  # A waiter that leaves a planned grant untaken for this long is passed over.
_POLL = 2.0  # For what wakes nobody: unmanaged memory, a GPU's return, a time that passes.
_FRONT_POLL = 30.0
_SLOWEST_POLL = 120.0
_ANY_READING = 60.0


class Poll(NamedTuple):
    """How soon to plan again if nothing wakes us, and how old a reading will do for that."""

    interval: float
    max_age: float
    may_be_later: bool = True  # Nothing in particular is expected by then.


class Wakeups:
    """The descriptors that wake one keeper, and the jobs that it has woken."""

    def __init__(self, machine: Machine, wake: Callable[[int], None]) -> None:
        """`wake` wakes the job with this id, whoever keeps it."""
        self.is_front = False  # One of our waiters is first in line for some GPU.
        self._machine = machine
        self._wake = wake
        self._connections: dict[int, socket.socket] = {}
        self._processes: list[ProcessHandle] = []
        self._planned: dict[int, float] = {}
        self._woken: set[tuple[int, object]] = set()
        self._holders: dict[int, Ticket] = {}
        self._slipped: set[int] = set()

    def plan(self, snapshot: Snapshot, *new: Ticket) -> Plan:
        """The plan, passing over waiters whose keepers do not take what they are granted."""
        passed: list[Ticket] = []
        planned: dict[int, float] = {}
        while True:
            plan = snapshot.plan(*passed, *new)
            others = self._others_granted(snapshot, plan)
            planned |= {number: self._planned.get(number, snapshot.now) for number in others}
            overdue = [number for number in others if snapshot.now - planned[number] >= TAKE_WITHIN]
            if not overdue:
                self._planned = self._planned | planned if new else planned
                return plan
            passed += [snapshot.tickets[number]._replace(paused=TROUBLE) for number in overdue]

    def _others_granted(self, snapshot: Snapshot, plan: Plan) -> list[int]:
        own = self._machine.scanner.own
        return [number for number in plan.grants if number in snapshot.tickets and number not in own]

    def wake_others(self, snapshot: Snapshot, plan: Plan) -> None:
        """Wake each job that has something to do, once for each thing, or keepers could wake each other for ever."""
        own = self._machine.scanner.own
        due: set[tuple[int, object]] = {(number, "start") for number in plan.grants if number not in own}
        due |= {(number, "go") for number in plan.evictions}
        for number, wait in plan.waits.items():
            if wait.front and number in snapshot.tickets and number not in own:
                wanted, written = plan.claims.get(number), snapshot.tickets[number].claim
                due.add((number, (wanted.gpus, wanted.rests) if wanted and wanted != written else "watch"))
        for number in {number for number, _ in due - self._woken}:
            self._wake(number)
        self._woken = due

    def keep_watch(
        self,
        mutex: HeldMutex,
        snapshot: Snapshot,
        plan: Plan,
        waiting: Collection[int],
        after: Iterable[int],
        impatient: bool,
    ) -> Poll:
        """Choose what wakes us. Without the mutex, a change could be missed.

        `waiting` are our waiters, `after` the jobs that they depend on, and `impatient` says that a request will be
        refused unless it starts in a moment.
        """
        own = self._machine.scanner.own
        waits = {number: wait for number, wait in plan.waits.items() if number in waiting}
        pending = self._others_granted(snapshot, plan)
        front = [snapshot.tickets[number] for number, wait in waits.items() if wait.front]
        self.is_front = bool(front) or impatient
        ids = {*after, *(wait.ahead for wait in waits.values() if wait.ahead and wait.ahead not in own)}
        pids = []
        if self.is_front:
            ids.update(pending, (other.id for other in snapshot.tickets.values() if other.gpus))
            pids = _unmanaged_pids(snapshot)
            poll = Poll(_POLL, FRESH, may_be_later=False) if impatient or pending else _poll_at_front(front, snapshot)
        else:
            poll = Poll(TAKE_WITHIN, _ANY_READING, may_be_later=False) if pending else _poll_behind(waits.values())
        ids -= own.keys()
        slipped, self._slipped = self._slipped, self._watch(snapshot, ids, pids)
        if self._slipped - slipped:  # It may have ended since the snapshot, and nothing would tell us.
            return Poll(0.0, FRESH, may_be_later=False)
        return poll if len(self._connections) == len(ids) else poll._replace(interval=min(poll.interval, _POLL))

    def _watch(self, snapshot: Snapshot, wanted: set[int], pids: Iterable[int]) -> set[int]:
        """Returns the tickets that have neither a keeper nor a command left to watch."""
        for number in set(self._connections) - wanted:
            self._connections.pop(number).close()
        for process in self._processes:
            process.close()
        for number in wanted - set(self._connections):
            if connection := sockets.connect(self._machine.folder, number):
                self._connections[number] = connection
        self._holders = {number: each for number in wanted if (each := snapshot.tickets.get(number)) and each.gpus}
        unreachable = [
            snapshot.tickets[number] for number in wanted - set(self._connections) if number in snapshot.tickets
        ]
        commands = {
            ticket.id: ProcessHandle(ticket.job.pid, ticket.job.start) for ticket in unreachable if not ticket.hidden
        }
        self._processes = [*map(ProcessHandle, pids), *commands.values()]
        return {number for number, process in commands.items() if process.fd is None}

    def fds(self) -> list[int]:
        process_fds = [process.fd for process in self._processes if process.fd is not None]
        return [connection.fileno() for connection in self._connections.values()] + process_fds

    def noticed(self) -> list[str] | None:
        """Close our descriptors that are ready, and return the GPUs of the commands that have ended.

        None means that no descriptor is ready.
        """
        fds = ready(self.fds(), 0)
        released: list[str] = []
        for number in [number for number, connection in self._connections.items() if connection.fileno() in fds]:
            self._connections.pop(number).close()
            if (holder := self._holders.get(number)) and self._machine.scanner.expect_release(holder):
                released += holder.gpus
        for process in self._processes:
            if process.fd in fds:
                process.close()
        return released if fds else None

    def close(self) -> None:
        """Watch nothing, until the next `keep_watch`."""
        self.is_front = False
        while self._connections:
            self._connections.popitem()[1].close()
        while self._processes:
            self._processes.pop().close()


def _poll_at_front(waiters: Iterable[Ticket], snapshot: Snapshot) -> Poll:
    """While all their GPUs are leased exclusively, nothing that the driver says can start these waiters."""
    taken = {uuid for other in snapshot.tickets.values() if other.request.exclusive for uuid in other.gpus}
    if all(taken.issuperset(ticket.eligible) for ticket in waiters):
        return Poll(_FRONT_POLL, _ANY_READING)
    return Poll(_POLL, FRESH)


def _poll_behind(waits: Iterable[Wait]) -> Poll:
    """The further back our first waiter is, the less often we look. The jitter keeps keepers from looking together."""
    place = min((wait.place for wait in waits), default=1)
    return Poll(min(_POLL * place**2, _SLOWEST_POLL) * (1 + os.urandom(1)[0] / 1024), _ANY_READING)


def _unmanaged_pids(snapshot: Snapshot) -> list[int]:
    on_gpus = (process for gpu in snapshot.gpus for process in gpu.processes)
    return [process.pid for process in on_gpus if process.job is None and process.compute and process.uid is not None]
