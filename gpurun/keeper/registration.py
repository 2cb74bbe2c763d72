"""One job's files in the ledger: its ticket, the lock that proves it alive, and its control socket."""

import os
from collections.abc import Callable
from typing import Any, Protocol

from gpurun import log
from gpurun.errors import GpurunError, LedgerError
from gpurun.host import system
from gpurun.host.loop import Loop
from gpurun.ledger import backup, tickets
from gpurun.ledger.locks import HeldMutex
from gpurun.ledger.sockets import Call, ControlSocket
from gpurun.ledger.tickets import OwnTicket
from gpurun.model.ticket import Ticket
from gpurun.protocol import wire
from gpurun.protocol.messages import VERBS, Command, Refused, Reply
from gpurun.state.machine import Machine

# No plan depends on these fields of a ticket.
_NOT_PLANNED_ON = ("busy", "gpu_busy", "unused", "warning", "counted", "job")


class Listener(Protocol):
    """Takes what arrives on a control socket."""

    def wake(self) -> None: ...
    def obey(self, command: Command, call: Call) -> None: ...


class Registration:
    """A ticket that this process keeps."""

    lock: OwnTicket
    _socket: ControlSocket

    def __init__(
        self,
        mutex: HeldMutex,
        machine: Machine,
        loop: Loop,
        ticket: Ticket,
        listener: Listener,
        on_change: Callable[[], None],
    ) -> None:
        """Write the ticket. `on_change` is called when it changes in a way that can change a plan."""
        self.ticket = ticket
        self.is_closing = False
        self.has_ended = False
        self.released: float | None = None  # When the job's GPUs became free.
        self.backup_fd: int | None = None
        self._machine = machine
        self._loop = loop
        self._listener = listener
        self._on_change = on_change
        self._open(mutex)
        machine.scanner.add_own(ticket.id, self)

    def commit(self, ticket: Ticket) -> None:
        """Change the ticket, or raise LedgerError and change nothing."""
        if ticket != self.ticket:
            self.lock.write(ticket)
            self.ticket = ticket
            self._back_up()

    def update(self, ticket: Ticket) -> None:
        """Change the ticket even if it cannot be written, since a full disk must not stop a time limit."""
        if ticket == self.ticket:
            return
        before, self.ticket = self.ticket, ticket
        with log.on_failure(f"cannot update the ticket of job {ticket.id}", LedgerError):
            if self.lock.in_place:  # Otherwise the file name may be another job's by now. `restore` handles that.
                self.lock.write(ticket)
        if before._replace(**{name: getattr(ticket, name) for name in _NOT_PLANNED_ON}) != ticket:
            self.announce_change()

    def announce_change(self) -> None:
        self.wake_watchers()
        self._on_change()

    def wake_watchers(self) -> None:
        self._socket.wake_watchers()
        self._listen()

    def note_command_end(self, when: float) -> None:
        """Wake the next waiter, so that it reads the driver while we look for leftovers."""
        self.is_closing, self.released = True, when
        self.wake_watchers()

    def note_end(self) -> None:
        """The job holds nothing any more, though its ticket stays until it is recorded."""
        if not self.has_ended:
            self.has_ended, self.released = True, self.released or system.now()
            self._machine.scanner.released.update(dict.fromkeys(self.ticket.gpus, self.released))
            self.announce_change()

    @property
    def is_intact(self) -> bool:
        has_backup = self.backup_fd is None or os.fstat(self.backup_fd).st_nlink > 0
        return has_backup and self.lock.in_place and self.lock.is_intact and self._socket.in_place

    def restore(self, mutex: HeldMutex) -> bool:
        """Put back what somebody has deleted or damaged. Returns False if another keeper has taken the job over."""
        machine, job_id = self._machine, self.ticket.id
        if self.backup_fd is not None and os.fstat(self.backup_fd).st_nlink == 0:
            self.drop_backup()
            self._back_up()
        if self.lock.in_place:
            if not self.lock.is_intact:
                self.lock.write(self.ticket)
            if not self._socket.in_place:
                self._replace_socket()
            return True
        log.warning(f"the files of job {job_id} were removed from the ledger, and are written again")
        if machine.folder.status(f"{job_id}.lock"):
            other = machine.entry(job_id)
            if other and other.kept and other.ticket.job.mark == self.ticket.job.mark:
                return False
            if other is None or other.ticket.job.mark != self.ticket.job.mark:
                self._renumber(mutex)
        tickets.mark_revived(machine.folder, self.ticket.id)
        self._reopen(mutex)
        return True

    def restart(self, mutex: HeldMutex, ticket: Ticket) -> None:
        """Queue again under the same id, with a new lock file, which leftovers of the last run do not hold."""
        self.commit(ticket)
        self.drop_backup()
        self.is_closing, self.has_ended, self.released = False, False, None
        self.lock.renew()
        self._replace_socket()

    def remove(self) -> None:
        """Remove the ticket's files, unless their names have become another job's."""
        self.drop_backup()
        if self.lock.in_place or self._machine.folder.status(f"{self.ticket.id}.lock") is None:
            tickets.remove(self._machine.folder, self.ticket.id)

    def drop_backup(self) -> None:
        if self.backup_fd is not None:
            fd, self.backup_fd = self.backup_fd, None
            backup.release(fd)

    def close(self) -> None:
        """Stop keeping the ticket. If it has not been removed, it is left for another keeper."""
        self._machine.scanner.remove_own(self.ticket.id)
        self._loop.forget(self._serve_calls)
        self.lock.close()
        self._socket.close()
        if self.backup_fd is not None:
            os.close(self.backup_fd)
        self._on_change()

    def _renumber(self, mutex: HeldMutex) -> None:
        """The last id was lost with the files, and ours has been issued again."""
        job_id = self._machine.accounts.next_id(mutex)
        self._machine.scanner.remove_own(self.ticket.id)
        self.drop_backup()
        self.ticket = self.ticket._replace(id=job_id)
        self._machine.scanner.add_own(job_id, self)

    def _open(self, mutex: HeldMutex) -> None:
        folder, job_id = self._machine.folder, self.ticket.id
        is_new = folder.status(f"{job_id}.json") is None
        lock = None
        try:
            lock = OwnTicket(mutex, folder, job_id)
            lock.write(self.ticket)
            self._socket = ControlSocket(folder, job_id)
        except (LedgerError, OSError):
            if is_new:
                tickets.remove(folder, job_id)
            if lock:
                lock.close()
            raise
        self.lock = lock
        self._listen()
        self._back_up()

    def _reopen(self, mutex: HeldMutex) -> None:
        old_lock, old_socket = self.lock, self._socket
        self._open(mutex)
        old_lock.close()
        old_socket.close()

    def _replace_socket(self) -> None:
        old, self._socket = self._socket, ControlSocket(self._machine.folder, self.ticket.id)
        old.close()
        self._listen()

    def _back_up(self) -> None:
        if self.ticket.gpus and self.backup_fd is None and not self.has_ended:
            with log.on_failure(f"cannot back up the lease of job {self.ticket.id}", OSError):
                self.backup_fd = self._machine.scanner.backup.hold(self.ticket.id, self.ticket.gpus)

    def _listen(self) -> None:
        self._loop.watch(self._serve_calls, self._socket.fds())

    def _serve_calls(self) -> None:
        calls = self._socket.calls()
        self._listen()
        for call in calls:
            try:
                command = _decode_command(call.fields)
            except wire.Unsupported as unsupported:
                answer(call, unsupported.refusal())
                continue
            if not command.verb:
                call.answer(b"")
                self._listener.wake()
            elif call.uid == 0 and command.by is not None:
                self._listener.obey(command, call._replace(uid=command.by))
            elif call.uid in (0, os.geteuid()):
                self._listener.obey(command, call)
            else:
                answer(call, GpurunError(f"job {self.ticket.id} is not yours. Only its owner or root may do that."))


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
