"""A keeper's files in the ledger: its ticket, the lock that proves it alive, and its control socket."""

import os
from typing import Any

from gpurun import log
from gpurun.errors import GpurunError, LedgerError
from gpurun.host import system
from gpurun.ledger import history, locks, tickets
from gpurun.ledger.locks import HeldMutex
from gpurun.ledger.sockets import Call, ControlSocket
from gpurun.ledger.tickets import OwnTicket
from gpurun.model.ticket import Record, Ticket
from gpurun.protocol import wire
from gpurun.protocol.messages import VERBS, Command, Refused, Reply
from gpurun.state import accounting
from gpurun.state.confinement import ConfinedJob
from gpurun.state.machine import Machine


class Registration:
    """A keeper's own ticket in the ledger, with its lock and its control socket."""

    lock: OwnTicket
    control_socket: ControlSocket
    confined: ConfinedJob  # Set at the grant.

    def __init__(self, mutex: HeldMutex, machine: Machine, ticket: Ticket, *, revived: bool = False) -> None:
        """Write the ticket. It is `revived` if an earlier keeper of the same request has left it."""
        if revived:
            tickets.mark_revived(machine.folder, ticket.id)
        self.machine = machine
        self.ticket = ticket
        self._released: float | None = None
        self._open(mutex)

    def commit(self, ticket: Ticket) -> None:
        """Change the ticket, or raise LedgerError and change nothing."""
        if ticket != self.ticket:
            self.lock.write(ticket)
            self.ticket = ticket

    def update(self, ticket: Ticket) -> None:
        """Change the ticket even if it cannot be written, since a full disk must not stop a time limit."""
        if ticket == self.ticket:
            return
        before, self.ticket = self.ticket, ticket
        with log.on_failure(f"cannot update the ticket of job {ticket.id}", LedgerError):
            if self.lock.in_place:  # Otherwise the file name may be another job's by now. `restore` handles that.
                self.lock.write(ticket)
        if before._replace(busy=ticket.busy, job=ticket.job) != ticket:  # No plan depends on those two fields.
            self.control_socket.wake_watchers()

    def note_failure(self) -> None:
        """Record in the ticket that this keeper hit an internal error, so that observers do not blame a kill."""
        with log.on_failure(f"cannot note the failure in the ticket of job {self.ticket.id}", Exception):
            self.update(self.ticket._replace(keeper_failed=True))

    def restore(self) -> None:
        """Put back what somebody has deleted or damaged: our files, or the whole ledger."""
        machine = self.machine
        machine.folder.refresh()
        entry = machine.entry(self.ticket.id)
        if not self.lock.in_place:
            log.warning(f"the files of job {self.ticket.id} were removed from the ledger, and are written again")
            with locks.mutex(machine.folder) as mutex:
                if machine.folder.status(f"{self.ticket.id}.lock"):  # The last id was lost too, and ours was reissued.
                    self.ticket = self.ticket._replace(id=machine.accounts.next_id(mutex))
                tickets.mark_revived(machine.folder, self.ticket.id)
                self._reopen(mutex)
            return
        if not self.control_socket.in_place:
            old_socket = self.control_socket
            self.control_socket = ControlSocket(machine.folder, self.ticket.id)
            old_socket.close()
        if entry is None or entry.ticket.opaque:
            self.lock.write(self.ticket)

    def restart(self, mutex: HeldMutex, ticket: Ticket) -> None:
        """Continue under the same id, with a new lock file and control socket."""
        self.commit(ticket)
        self.still_held()
        self.lock.unlink()
        self._reopen(mutex)

    def commands(self) -> tuple[bool, list[tuple[Command, Call]]]:
        """Whether anybody asked us to plan again, and the commands that must be carried out. The others are refused."""
        woken, accepted = False, []
        for call in self.control_socket.calls():
            try:
                command = _decode_command(call.fields)
            except wire.Unsupported as unsupported:
                answer(call, unsupported.refusal())
                continue
            if not command.verb:
                woken = True
                call.answer(b"")
            elif call.uid == 0 and command.by is not None:
                accepted.append((command, call._replace(uid=command.by)))
            elif call.uid in (0, os.geteuid()):
                accepted.append((command, call))
            else:
                answer(call, GpurunError(f"job {self.ticket.id} is not yours. Only its owner or root may do that."))
        return woken, accepted

    @property
    def is_occupied(self) -> bool:
        """Whether the kernel says that something of the job remains, whatever a scan of processes has found."""
        return self.lock.job_locked or self.confined.is_populated()

    def expect_release(self) -> None:
        """Note that the command has ended, and wake the next waiter to read the driver while we look for leftovers."""
        self._released = system.now()
        self.control_socket.wake_watchers()

    def still_held(self) -> None:
        """Undo `expect_release`."""
        self._released = None

    def leave(self, record: Record) -> None:
        """Remove the ticket. The record is written first, so a job is always in the ledger or in the history."""
        history.append(self.machine.folder, record)
        try:
            with locks.mutex(self.machine.folder) as mutex:
                accounting.charge_job(mutex, self.machine, record, self._released)
                self._remove()
        except LedgerError as error:  # A stuck mutex must not keep a GPU.
            log.warning(f"job {record.id} is released without being charged", error)
            self._remove()
        self.control_socket.close()

    def _open(self, mutex: HeldMutex) -> None:
        folder, job_id = self.machine.folder, self.ticket.id
        is_new = folder.status(f"{job_id}.json") is None
        try:
            self.lock = OwnTicket(mutex, folder, job_id)
            self.control_socket = ControlSocket(folder, job_id)
            self.lock.write(self.ticket)
        except LedgerError:
            if is_new:
                tickets.remove(folder, job_id)
            raise

    def _reopen(self, mutex: HeldMutex) -> None:
        old_lock, old_socket = self.lock, self.control_socket
        self._open(mutex)
        old_lock.close()
        old_socket.close()

    def _remove(self) -> None:
        if self.lock.in_place or self.machine.folder.status(f"{self.ticket.id}.lock") is None:
            tickets.remove(self.machine.folder, self.ticket.id)


def _decode_command(fields: dict[str, Any]) -> Command:
    """Raises Unsupported. A plain wake-up is `{}`, and a malformed message counts as one."""
    try:
        command: Command = wire.decode({"type": wire.TAGS[Command]} | fields, [Command], strict=True)
    except wire.Unsupported:
        raise
    except ValueError:
        return Command()
    if command.verb and command.verb not in VERBS:
        raise wire.Unsupported("verb", command.verb)
    return command


def answer(call: Call, outcome: str | GpurunError) -> None:
    call.answer(wire.encode(Reply(outcome) if isinstance(outcome, str) else Refused.of(outcome)))
