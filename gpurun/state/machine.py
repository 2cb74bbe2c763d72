"""The ledger, the policy and the processes, brought together into what the scheduler plans on."""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from gpurun import paths
from gpurun.config import files
from gpurun.driver import devices
from gpurun.driver.reader import Reader, start_reader
from gpurun.errors import ConfigError, LedgerError
from gpurun.host import cgroups, processes, system, users
from gpurun.ledger import drains, reservations, tickets
from gpurun.ledger.accounts import Accounts
from gpurun.ledger.folder import Folder
from gpurun.ledger.tickets import Tickets
from gpurun.model.gpu import Gpu, GpuProcess, Reading
from gpurun.model.settings import Policy
from gpurun.model.ticket import ORPHANED, Entry, Reservation, Ticket
from gpurun.scheduler import order
from gpurun.state.mark_scan import Traces
from gpurun.state.snapshot import Snapshot, TicketScan

_MAX_SKIPPED = 20_000


class Machine:
    def __init__(self, *, lenient: bool = False, ledger: str | None = None) -> None:
        """With `lenient`, a broken policy file gives the default policy: cancelling a job must not depend on it."""
        path = ledger or files.ledger_path()
        if users.is_serving() and path != paths.ENFORCED_LEDGER:  # Root would act on what users have written.
            raise LedgerError("enforced mode has just been turned off.\nTry again.")
        if system.is_private_tmp(os.path.realpath(path)):
            raise LedgerError(
                f"the ledger {path} is private to this service (systemd's PrivateTmp), so nobody else would see its "
                f"jobs.\nIn the unit, set PrivateTmp=no, or add BindPaths={path}"
            )
        self.folder = _opened(path)
        self.tickets = Tickets(self.folder)
        self.accounts = Accounts(self.folder)
        self._chosen_config = files.chosen_path()
        self._config_seen = self._config_state()
        try:
            self.config = files.load(*self._config_seen)
        except ConfigError:
            if not lenient:
                raise
            self.config = files.Config()
        self._forgotten: tuple[tuple[int, ...], set[str]] = (), set()
        self._over: dict[int, int] = {}  # With their marks, as a job that is queued again keeps its id.
        self._released: dict[str, float] = {}
        self._foreseen: dict[int, float] = {}

    @property
    def policy(self) -> Policy:
        return self.config.policy

    def start_reader(self) -> Reader:
        return start_reader()

    def entry(self, number: int) -> Entry | None:
        return self.tickets.entry(number)

    def former_ledgers(self) -> list[Folder]:
        """The other mode's, for its history. Root's keeper never looks into a folder that users can write."""
        other = files.DEFAULT_LEDGER if self.folder.root_only else paths.ENFORCED_LEDGER
        usual = self.folder.path in (files.DEFAULT_LEDGER, paths.ENFORCED_LEDGER)
        with suppress(LedgerError):
            return [_opened(other)] if usual and not users.is_serving() and os.path.isdir(other) else []
        return []

    def reload_policy(self) -> None:
        """Follow edits to the policy file. While it is broken, the last good policy stays in force."""
        if (state := self._config_state()) != self._config_seen:
            self._config_seen = state
            try:
                self.config = files.load(*state)
            except ConfigError:
                return

    def is_administrator(self, uid: int) -> bool:
        if uid == 0 or (self.policy.operators and users.user(uid).is_among(self.policy.operators)):
            return True
        return uid == os.fstat(self.folder.fd).st_uid and not os.path.lexists(files.MACHINE_FILE)

    def snapshot(self, reading: Reading | None) -> Snapshot:
        """Takes no lock. Hold the mutex if anything is to be granted on it."""
        self.reload_policy()
        names = self._unforgotten(self.folder.names())
        gpus = reading.gpus if reading else ()
        scan = self.scan(names, [gpu.uuid for gpu in gpus], everything=True)
        now, today = system.now(), time.time()
        usage: defaultdict[int, float] = defaultdict(float)
        released = dict(self._released)
        for uid, account in self.accounts.all(names):
            usage[uid] += order.decayed(max(account.usage, 0), today - account.usage_at, self.policy)
            for uuid, when in account.released if account.boot == system.boot_id() else ():
                if released.get(uuid, 0) < when <= now:
                    released[uuid] = when
        for ticket in scan.unrecorded:
            if ticket.started is not None and ticket.gpus and ticket.parent is None:
                usage[ticket.uid] += order.accrued(ticket.weight, max(now - ticket.started, 0), self.policy)

        overrides = drains.overrides(self.folder, names, self.is_administrator)
        active = []
        for held in reservations.load(self.folder, names):
            end = overrides.end_of(held)
            if held.holder is None and held.start < today:
                usage[held.uid] += reserved_usage(held, min(end, today), today, self.policy)
            if end > today:
                active.append(held._replace(start=held.start - today + now, end=end - today + now))
        holders = [ticket for ticket in scan.live.values() if ticket.gpus]
        ignored = devices.named(self.policy.ignore_health, gpus, strict=False)
        seen = [_attributed(_with_drain(_with_unfitness(gpu, ignored), gpus, overrides), holders) for gpu in gpus]
        if self.folder.root_only:
            seen = [
                g if g.fault or g.minor is not None else g._replace(fault="has no device node to fence") for g in seen
            ]
        return Snapshot(now, self.policy, seen, scan, dict(usage), active, released)

    def scan(self, names: Iterable[str], uuids: Collection[str] = (), *, everything: bool = False) -> TicketScan:
        """`everything` includes the dead tickets that we have forgotten."""
        ids = tickets.ids_among(names if everything else self._unforgotten(names))
        self._over = {number: mark for number, mark in self._over.items() if number in ids}
        scan = TicketScan({}, set(), set(), [], [])
        traces, foreseen, self._foreseen = Traces(), self._foreseen, {}
        for entry in self.tickets.scan(ids, uuids):
            ticket = entry.ticket
            ticket = ticket._replace(hidden=True) if _is_hidden(ticket) else ticket
            if self._lives(entry, ticket, scan, traces):
                self._over.pop(ticket.id, None)
                if not entry.kept:
                    scan.keeperless.add(ticket.id)
                    ticket = ticket._replace(state=ORPHANED) if ticket.gpus else ticket
                if ticket.gpus or not ticket.opaque:
                    scan.live[ticket.id] = ticket
                continue
            if self._over.get(ticket.id) != ticket.job.mark:
                # No reading from before we knew of its end will do for its GPUs.
                self._over[ticket.id] = ticket.job.mark
                self._released.update(dict.fromkeys(ticket.gpus, foreseen.get(ticket.id) or system.now()))
            if not entry.kept:
                scan.dead.append(ticket)
            else:
                scan.unrecorded.append(ticket)
        return scan

    def foresee_release(self, ticket: Ticket) -> None:
        """If its command has ended, and the next scan finds nothing left of it, a reading begun from now will do."""
        if not ticket.hidden and not processes.process(ticket.job.pid, ticket.job.start):
            self._foreseen[ticket.id] = system.now()

    def forget(self, dead: Iterable[int]) -> None:
        """Stop reading dead tickets that we cannot remove. Their ids are not issued again. Hold the mutex."""
        account, there = self.accounts.own(), tickets.ids_among(self.folder.names())
        forgotten = tuple(sorted(there.intersection((*account.dead, *dead)))[-_MAX_SKIPPED:])
        if forgotten != account.dead:
            self.accounts.save(account._replace(dead=forgotten))

    def _unforgotten(self, names: Iterable[str]) -> set[str]:
        if (dead := self.accounts.own().dead) != self._forgotten[0]:
            self._forgotten = dead, tickets.names_of(dead)
        left = set(names) - self._forgotten[1]
        revived = (tickets.id_in(name, tickets.REVIVED) for name in left if name.endswith(tickets.REVIVED))
        return left | tickets.names_of(filter(None, revived))

    def _lives(self, entry: Entry, ticket: Ticket, scan: TicketScan, traces: Traces) -> bool:
        job = ticket.job
        enclosed = bool(job.cgroup and job.boot == system.boot_id())
        if ticket.hidden:
            return entry.kept or entry.job_locked or (enclosed and cgroups.is_populated(job.cgroup or ""))
        if entry.kept and not ticket.gpus:  # Its keeper leaves the queue within moments of its client.
            return True
        if processes.process(job.pid, job.start):
            return True
        if enclosed:
            remains = cgroups.is_populated(job.cgroup or "")
        else:
            # Once nothing is left, only the lock can bring a job back.
            remains = bool(ticket.gpus) and (
                entry.job_locked or (self._over.get(ticket.id) != job.mark and traces.remain(job, ticket.uid))
            )
        if remains:
            scan.closing.add(ticket.id)
        return remains

    def _config_state(self) -> dict[str, tuple[int, ...]]:
        """The policy's files, each with what changes when it is edited."""
        state: dict[str, tuple[int, ...]] = {}
        for path in files.policy_files(self.folder.path, self._chosen_config):
            state[path] = ()
            with suppress(OSError):
                status = os.stat(path)
                state[path] = (status.st_ino, status.st_ctime_ns, status.st_size)
        return state


def reserved_usage(held: Reservation, end: float, today: float, policy: Policy) -> float:
    return order.decayed(order.accrued(len(held.gpus), max(end - held.start, 0), policy), today - end, policy)


def _opened(path: str) -> Folder:
    """Any user can plant a link in /var/tmp, but a folder that the caller named is the caller's business."""
    return Folder(path, follow=path != files.DEFAULT_LEDGER or (os.path.islink(path) and os.lstat(path).st_uid == 0))


def _is_hidden(ticket: Ticket) -> bool:
    """Whether its processes are out of our sight. Some containers have a boot id of their own."""
    elsewhere = (ticket.job.boot, ticket.job.namespace) != (system.boot_id(), system.pid_namespace())
    return elsewhere or (ticket.uid != os.geteuid() and system.hides_other_users())


def _with_unfitness(gpu: Gpu, ignored: Sequence[Gpu]) -> Gpu:
    if gpu.unfit is None:
        return gpu
    return gpu._replace(unfit=None) if gpu in ignored else gpu._replace(fault=gpu.fault or gpu.unfit)


def _with_drain(gpu: Gpu, gpus: Sequence[Gpu], overrides: drains.Overrides) -> Gpu:
    for other in gpus if overrides.drains else ():
        drain = overrides.drains.get(other.uuid)
        if drain and drain.drained and (other.uuid == gpu.uuid or (other.partitioned and other.index == gpu.index)):
            reason = f": {drain.reason}" if drain.reason else ""
            return gpu._replace(drained=True, fault=gpu.fault or f"is drained{reason}")
    return gpu


def _attributed(gpu: Gpu, holders: Sequence[Ticket]) -> Gpu:
    if not gpu.processes:
        return gpu
    # Nothing ties a container's processes to its job, so those that are nobody else's are taken for them.
    inside = next((ticket.id for ticket in holders if ticket.request.container and gpu.uuid in ticket.gpus), None)
    return gpu._replace(processes=tuple(each._replace(job=_job_of(each, holders) or inside) for each in gpu.processes))


def _job_of(process: GpuProcess, holders: Sequence[Ticket]) -> int | None:
    """The innermost lease that the process belongs to. A mark is good across PID namespaces; a pid is not."""
    if any(ticket.job.cgroup for ticket in holders):
        return next((each.id for each in reversed(holders) if cgroups.is_within(process.cgroup, each.job.cgroup)), None)
    for ticket in holders:
        if process.mark == ticket.job.mark and not ticket.opaque:
            return ticket.id
    for ticket in reversed(holders):
        job = ticket.job
        if job.namespace == system.pid_namespace() and (
            job.pid in (process.pid, process.group) or any(pid == process.pid for pid, _ in job.members)
        ):
            return ticket.id
    return None
