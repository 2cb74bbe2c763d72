"""Deciding which of the ledger's tickets belong to live jobs."""

import os
from collections.abc import Collection, Iterable
from typing import Protocol

from gpurun.host import processes, system
from gpurun.ledger import tickets
from gpurun.ledger.accounts import Accounts
from gpurun.ledger.backup import Backup
from gpurun.ledger.folder import Folder
from gpurun.ledger.locks import HeldMutex
from gpurun.model.ticket import ORPHANED, Entry, Ticket
from gpurun.state.confinement import Confinement
from gpurun.state.snapshot import TicketScan

_MAX_SKIPPED = 20_000


class Kept(Protocol):
    """A ticket that this process keeps, and so need not read."""

    ticket: Ticket
    is_closing: bool  # The job's command has ended.
    has_ended: bool


class Scanner:
    """Scans the tickets of one ledger, and notes when it first saw each job ended."""

    def __init__(self, folder: Folder, accounts: Accounts, confinement: Confinement) -> None:
        self._folder = folder
        self._accounts = accounts
        self._confinement = confinement
        self._tickets = tickets.Tickets(folder)
        self.backup = Backup(folder)
        self.own: dict[int, Kept] = {}
        self._own_names: set[str] = set()
        self._other_users: set[str] = set()  # The tickets that `others_of` need not read again.
        self.missing: set[int] = set()  # Our own tickets of which the last listing lacked a file.
        self._skipped_ids: tuple[int, ...] = ()
        self._skipped_names: set[str] = set()
        self._ended: dict[int, int] = {}  # The mark of each ended job, since a requeued job keeps its id.
        self._command_ended: dict[int, float] = {}
        self.released: dict[str, float] = {}  # For each GPU, when we learned that a job on it had ended.

    def entry(self, job_id: int) -> Entry | None:
        entry = self._tickets.entry(job_id)
        if entry and entry.ticket.opaque:  # The backup file may show that the job holds GPUs.
            return self._tickets.entry(job_id, self.backup.held().get(job_id))
        return entry

    def add_own(self, job_id: int, kept: Kept) -> None:
        self.own[job_id] = kept
        self._own_names |= tickets.names_of([job_id])

    def remove_own(self, job_id: int) -> None:
        del self.own[job_id]
        self._own_names -= tickets.names_of([job_id])

    def others_of(self, uid: int) -> list[Entry]:
        """This user's tickets that we do not keep. They may be dead."""
        names = {name for name in self.names() if name.endswith(".json")}
        self._other_users &= names
        entries = []
        for name in names - self._other_users:
            job_id = tickets.id_in(name, "json")
            ticket = self._tickets.load(job_id) if job_id and job_id not in self.own else None
            if ticket and ticket.uid != uid:
                self._other_users.add(name)
            elif ticket and (entry := self.entry(ticket.id)):
                entries.append(entry)
        return entries

    def names(self) -> set[str]:
        """The ledger's file names, without those of our own tickets and of the dead ones that this user skips."""
        dead = self._accounts.own().dead
        if dead != self._skipped_ids:
            self._skipped_ids, self._skipped_names = dead, tickets.names_of(dead)
        names = set(self._folder.names())
        self.missing = {int(name.partition(".")[0]) for name in self._own_names - names}
        names = names - self._own_names - self._skipped_names
        revived = [tickets.id_in(name, tickets.REVIVED) for name in names if name.endswith(tickets.REVIVED)]
        return names | tickets.names_of(job_id for job_id in revived if job_id)

    def skip(self, mutex: HeldMutex, dead: Iterable[int]) -> None:
        """Stop reading other users' dead tickets, which we cannot remove. Their ids are not issued again."""
        account = self._accounts.own()
        present = tickets.ids_among(self._folder.names()) & {*account.dead, *dead}
        skipped = tuple(sorted(present)[-_MAX_SKIPPED:])
        if skipped != account.dead:
            self._accounts.save(mutex, account._replace(dead=skipped))

    def expect_release(self, ticket: Ticket) -> bool:
        """Return whether a job's command has ended, and note the time if it has.

        If the next scan finds nothing left of the job, a reading begun from now on is fresh enough for its GPUs.
        """
        if ticket.hidden or processes.process(ticket.job.pid, ticket.job.start):
            return False
        self._command_ended[ticket.id] = system.now()
        return True

    def scan(self, names: Iterable[str], uuids: Collection[str]) -> TicketScan:
        """Scan the tickets among these file names. `uuids` are the GPUs that an unreadable ticket might hold."""
        ids = tickets.ids_among(names) - self.own.keys()
        backed_up = {job_id: held for job_id, held in self.backup.held().items() if job_id not in self.own}
        self._ended = {job_id: mark for job_id, mark in self._ended.items() if job_id in ids}
        command_ended, self._command_ended = self._command_ended, {}
        self._confinement.begin_scan()
        scan = TicketScan({}, set(), set(), [], [])
        for entry in self._tickets.scan(ids, uuids, backed_up):
            if is_hidden(entry.ticket):
                entry = entry._replace(ticket=entry.ticket._replace(hidden=True))
            if not entry.ticket.ended and self._is_active(entry):
                self._add_live(scan, entry)
            elif self._is_closing(entry):
                self._add_live(scan, entry)
                scan.closing.add(entry.ticket.id)
            else:
                self._add_ended(scan, entry, command_ended.get(entry.ticket.id))
        return self._with_own(scan)

    def _with_own(self, scan: TicketScan) -> TicketScan:
        for job_id, kept in self.own.items():
            if kept.has_ended:
                scan.unrecorded.append(kept.ticket)
                continue
            scan.live[job_id] = kept.ticket
            if kept.is_closing:
                scan.closing.add(job_id)
        return scan._replace(live={job_id: scan.live[job_id] for job_id in sorted(scan.live)})

    def _is_active(self, entry: Entry) -> bool:
        """Whether the job waits or its command runs. For a hidden job, whether any sign of it remains."""
        ticket = entry.ticket
        if ticket.hidden:
            return entry.kept or entry.job_locked or self._confinement.is_populated(entry)
        if entry.kept and not ticket.gpus:  # A waiter's keeper leaves the queue within moments of its client.
            return True
        return processes.process(ticket.job.pid, ticket.job.start) is not None

    def _is_closing(self, entry: Entry) -> bool:
        """Whether a job whose command has ended still holds its GPUs: for its other processes, or for a hook."""
        ticket = entry.ticket
        if entry.kept and ticket.hook:
            return True
        return not ticket.ended and not ticket.hidden and self._confinement.is_populated(entry)

    def _add_live(self, scan: TicketScan, entry: Entry) -> None:
        ticket = entry.ticket
        self._ended.pop(ticket.id, None)
        if not entry.kept:
            scan.keeperless.add(ticket.id)
            if ticket.gpus:
                ticket = ticket._replace(state=ORPHANED)
        if ticket.gpus or not ticket.opaque:
            scan.live[ticket.id] = ticket

    def _add_ended(self, scan: TicketScan, entry: Entry, command_ended: float | None) -> None:
        ticket = entry.ticket
        if self._ended.get(ticket.id) != ticket.job.mark:
            self._ended[ticket.id] = ticket.job.mark
            self.released.update(dict.fromkeys(ticket.gpus, command_ended or system.now()))
        if entry.kept:
            scan.unrecorded.append(ticket)
        else:
            scan.dead.append(ticket)


def is_hidden(ticket: Ticket) -> bool:
    """Whether we cannot see the job's processes. Some containers have a boot id of their own."""
    elsewhere = (ticket.job.boot, ticket.job.namespace) != (system.boot_id(), system.pid_namespace())
    return elsewhere or (ticket.uid != os.geteuid() and system.hides_other_users())
