"""A keeper's presence in the ledger: its ticket, the lock that proves it alive, and its control_socket."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from gpurun import codec
from gpurun.errors import GpurunError, LedgerError
from gpurun.host import system
from gpurun.ledger import history, locks, tickets
from gpurun.ledger.sockets import Call, ControlSocket
from gpurun.ledger.tickets import OwnTicket
from gpurun.model.ticket import Record, Ticket
from gpurun.protocol import wire
from gpurun.protocol.messages import Command, Refused, Reply
from gpurun.state import accounting
from gpurun.state.machine import Machine

if TYPE_CHECKING:
    from gpurun.enforced.job_cgroups import Enclosure


class Registration:
    def __init__(self, machine: Machine, ticket: Ticket, *, revived: bool = False) -> None:
        """Enter the ledger. Hold the mutex."""
        if revived:
            tickets.mark_revived(machine.folder, ticket.id)
        self.machine = machine
        self.ticket = ticket
        self.enclosure: Enclosure | None = None
        self._released: float | None = None
        self._open()

    def _open(self) -> None:
        folder, number = self.machine.folder, self.ticket.id
        new = folder.status(f"{number}.json") is None
        try:
            self.lock = OwnTicket(folder, number)
            self.control_socket = ControlSocket(folder, number)
            self.lock.write(self.ticket)
        except LedgerError:
            if new:
                tickets.remove(folder, number)
            raise

    def commit(self, ticket: Ticket) -> None:
        if ticket != self.ticket:
            self.lock.write(ticket)
            self.ticket = ticket

    def update(self, ticket: Ticket) -> None:
        """For a running job's news, which a full disk may keep from others but must not keep from being acted on."""
        if ticket != self.ticket:
            before, self.ticket = self.ticket, ticket
            with suppress(LedgerError):
                if self.lock.in_place:  # Otherwise the name may be another job's by now, and `restore` will see to it.
                    self.lock.write(ticket)
            if before._replace(busy=ticket.busy, job=ticket.job) != ticket:  # No plan depends on those two.
                self.control_socket.wake_watchers()

    def restore(self) -> None:
        """Put back what somebody has deleted or damaged: our files, or the whole folder."""
        machine = self.machine
        machine.folder.refresh()
        entry = machine.tickets.entry(self.ticket.id)
        if not self.lock.in_place:
            with locks.mutex(machine.folder):
                if machine.folder.status(f"{self.ticket.id}.lock"):  # The counter went too, and our id has been reused.
                    self.ticket = self.ticket._replace(id=machine.accounts.next_id())
                tickets.mark_revived(machine.folder, self.ticket.id)
                self._reopen()
            return
        if not self.control_socket.in_place:
            old, self.control_socket = self.control_socket, ControlSocket(machine.folder, self.ticket.id)
            old.close()
        if entry is None or entry.ticket.opaque:
            self.lock.write(self.ticket)

    def restart(self, ticket: Ticket) -> None:
        """Carry on under the same id with a new lock and control_socket. Hold the mutex."""
        self.commit(ticket)
        self.still_held()
        self.lock.unlink()
        self._reopen()

    def _reopen(self) -> None:
        lock, control_socket = self.lock, self.control_socket
        self._open()
        lock.close()
        control_socket.close()

    def commands(self) -> tuple[bool, list[tuple[Command, Call]]]:
        """Whether anybody poked us, and the commands of those who may give them."""
        poked, allowed = False, []
        for call in self.control_socket.calls():
            try:
                command = codec.build(Command, call.fields)
            except ValueError:
                command = Command()
            if not command.verb:
                poked = True
                call.answer(b"")
            elif call.uid == 0 and command.by is not None:
                allowed.append((command, call._replace(uid=command.by)))
            elif call.uid in (0, os.geteuid()):
                allowed.append((command, call))
            else:
                answer(call, GpurunError(f"job {self.ticket.id} is not yours. Only its owner or root may do that."))
        return poked, allowed

    @property
    def is_occupied(self) -> bool:
        """Whether the kernel says that something of the job remains, whatever a scan of processes has found."""
        return self.enclosure.is_populated if self.enclosure else self.lock.job_locked

    def vacate(self) -> bool:
        """Take the GPUs away from what remains of the job. False if that cannot be done, as it has one open."""
        if self.enclosure and not self.enclosure.close():
            return False
        self.enclosure = None
        return True

    def foresee_release(self) -> None:
        """The command has ended. If it left nothing behind, the next in line reads the driver while we find out."""
        self._released = system.now()
        self.control_socket.wake_watchers()

    def still_held(self) -> None:
        self._released = None

    def leave(self, record: Record) -> None:
        """Release. The record goes first, so that a job is always either in the ledger or in the history."""
        history.append(self.machine.folder, record)
        try:
            with locks.mutex(self.machine.folder):
                accounting.charge_job(self.machine, record, self._released)
                self._remove()
        except LedgerError:  # A stuck mutex must not keep a GPU.
            self._remove()
        self.control_socket.close()

    def _remove(self) -> None:
        if self.lock.in_place or self.machine.folder.status(f"{self.ticket.id}.lock") is None:
            tickets.remove(self.machine.folder, self.ticket.id)


def answer(call: Call, outcome: str | GpurunError) -> None:
    message = Reply(outcome) if isinstance(outcome, str) else Refused.of(outcome)
    call.answer(wire.encode(message))
