"""What a waiter sleeps on, and whom it wakes.

The front of the queue watches the holders; everyone watches the waiter just ahead. So the end of a job wakes one
keeper, which plans for all and pokes those that the plan concerns.
"""

import os
import socket
from collections.abc import Iterable

from gpurun.host.processes import ProcessHandle
from gpurun.ledger import sockets
from gpurun.ledger.locks import HeldMutex
from gpurun.model.plan import Plan
from gpurun.model.ticket import TROUBLE, Ticket
from gpurun.state.machine import Machine
from gpurun.state.snapshot import Snapshot

TAKE_WITHIN = 3.0  # A waiter that leaves a planned grant untaken for this long is passed over.
_POLL = 2.0  # For what wakes nobody: unmanaged memory, a GPU's return, a time that passes.
_FRONT_POLL = 15.0
_SLOWEST_POLL = 300.0


class Wakeups:
    """The descriptors that wake one waiter, and the keepers that it has woken."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._lines: dict[int, socket.socket] = {}
        self._pinned: list[ProcessHandle] = []
        self._planned: dict[int, float] = {}
        self._poked: set[tuple[int, object]] = set()
        self._holders: dict[int, Ticket] = {}
        self._slipped: set[int] = set()

    def plan(self, snapshot: Snapshot, ticket: Ticket) -> Plan:
        """The plan, passing over waiters whose keepers do not take what they are granted."""
        passed: list[Ticket] = []
        planned: dict[int, float] = {}
        while True:
            plan = snapshot.plan(*passed, ticket)
            others = [number for number in plan.grants if number != ticket.id]
            planned |= {number: self._planned.get(number, snapshot.now) for number in others}
            overdue = [number for number in others if snapshot.now - planned[number] >= TAKE_WITHIN]
            if not overdue:
                self._planned = planned
                return plan
            passed += [snapshot.tickets[number]._replace(paused=TROUBLE) for number in overdue]

    def wake_others(self, snapshot: Snapshot, plan: Plan, own: int) -> None:
        """Poke each keeper that has something to do, once for each thing, so that two never poke back and forth."""
        due: set[tuple[int, object]] = {(number, "start") for number in plan.grants}
        due |= {(number, "go") for number in plan.evictions}
        for number, wait in plan.waits.items():
            if wait.front and number in snapshot.tickets:
                wanted, written = plan.claims.get(number), snapshot.tickets[number].claim
                due.add((number, (wanted.gpus, wanted.rests) if wanted and wanted != written else "watch"))
        for number in {number for number, _ in due - self._poked} - {own}:
            sockets.wake(self._machine.folder, number)
        self._poked = due

    def keep_watch(
        self, mutex: HeldMutex, ticket: Ticket, snapshot: Snapshot, plan: Plan, after: Iterable[int]
    ) -> float:
        """Choose what wakes us, and return how soon to look anyway. Without the mutex, a change could be missed."""
        wait, ids, pids = plan.waits[ticket.id], set(after), []
        ids.update([wait.ahead] if wait.ahead and not ticket.paused else ())
        if wait.front or not ticket.request.wait:
            holders = [other for other in snapshot.tickets.values() if other.gpus]
            ids.update(plan.grants, (other.id for other in holders))
            pids = _unmanaged_pids(snapshot)
            taken = {uuid for other in holders if other.request.exclusive for uuid in other.gpus}
            interval = _FRONT_POLL if taken.issuperset(ticket.eligible) and not plan.grants else _POLL
        else:
            jitter = 1 + os.urandom(1)[0] / 1024
            slowest = _SLOWEST_POLL * max(wait.place / 100, 1) ** 2  # A look reads every ticket, under the mutex.
            interval = TAKE_WITHIN if plan.grants else min(_POLL * wait.place**2, slowest) * jitter
        slipped, self._slipped = self._slipped, self._watch(snapshot, ids, pids)
        if self._slipped - slipped:  # It may have ended since the snapshot, and nothing would tell us.
            return 0.0
        return interval if len(self._lines) == len(ids) else min(interval, _POLL)

    def _watch(self, snapshot: Snapshot, wanted: set[int], pids: Iterable[int]) -> set[int]:
        """Returns the tickets that have neither a keeper nor a command left to watch."""
        for number in set(self._lines) - wanted:
            self._lines.pop(number).close()
        for pinned in self._pinned:
            pinned.close()
        for number in wanted - set(self._lines):
            if line := sockets.connect(self._machine.folder, number):
                self._lines[number] = line
        self._holders = {number: each for number in wanted if (each := snapshot.tickets.get(number)) and each.gpus}
        unreachable = [snapshot.tickets[number] for number in wanted - set(self._lines) if number in snapshot.tickets]
        commands = {
            ticket.id: ProcessHandle(ticket.job.pid, ticket.job.start) for ticket in unreachable if not ticket.hidden
        }
        self._pinned = [*map(ProcessHandle, pids), *commands.values()]
        return {number for number, pinned in commands.items() if pinned.fd is None}

    def fds(self) -> list[int]:
        return [line.fileno() for line in self._lines.values()] + [p.fd for p in self._pinned if p.fd is not None]

    def noticed(self, fds: set[int]) -> bool:
        """Whether any of `fds` is ours. Those are then spent."""
        rung = [number for number, line in self._lines.items() if line.fileno() in fds]
        ended = [pinned for pinned in self._pinned if pinned.fd in fds]
        for number in rung:
            self._lines.pop(number).close()
            if holder := self._holders.get(number):
                self._machine.scanner.expect_release(holder)
        for pinned in ended:
            pinned.close()
        return bool(rung or ended)

    def close(self) -> None:
        self._holders = {}
        self.noticed(set(self.fds()))


def _unmanaged_pids(snapshot: Snapshot) -> list[int]:
    on_gpus = (process for gpu in snapshot.gpus for process in gpu.processes)
    return [process.pid for process in on_gpus if process.job is None and process.compute and process.uid is not None]
