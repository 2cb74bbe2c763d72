"""One ledger with its policy, opened for one caller, and snapshots of it."""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from gpurun import log
from gpurun.config import files
from gpurun.config.live import LiveConfig
from gpurun.driver import devices
from gpurun.driver.reader import Reader, start_reader
from gpurun.errors import LedgerError
from gpurun.host import local_time, system, users
from gpurun.host.users import Caller
from gpurun.ledger import drains, recurrence, reservations, totals
from gpurun.ledger.accounts import Account, Accounts
from gpurun.ledger.backlog import Backlog
from gpurun.ledger.folder import Folder
from gpurun.model.gpu import Gpu, GpuProcess, Reading
from gpurun.model.settings import Limits, Policy, User
from gpurun.model.ticket import Entry, Reservation, Ticket
from gpurun.scheduler import limits, order
from gpurun.state.confinement import Confinement
from gpurun.state.scanner import Scanner
from gpurun.state.snapshot import Snapshot, TicketScan, Week


class Machine:
    """The shared state of this machine: its ledger, its policy and its jobs' processes."""

    def __init__(
        self,
        ledger: str,
        caller: Caller,
        confinement: Confinement,
        *,
        lenient: bool = False,
        create: bool = True,
        other_ledger: str | None = None,
    ) -> None:
        """Open the ledger. With `create`, it is created if there is none.

        With `lenient`, a broken policy file gives the default policy, so that a job can still be cancelled.
        `other_ledger` is that of the mode that the machine is not in.
        """
        if system.is_private_tmp(os.path.realpath(ledger)):
            raise LedgerError(
                f"the ledger {ledger} is private to this service (systemd's PrivateTmp), so nobody else would see its "
                f"jobs.\nIn the unit, set PrivateTmp=no, or add BindPaths={ledger}"
            )
        self.caller = caller
        self.confinement = confinement
        self.folder = _open_ledger(ledger, create=create)
        self.accounts = Accounts(self.folder)
        self.backlog = Backlog(self.folder)
        self.scanner = Scanner(self.folder, self.accounts, confinement)
        self._other_ledger = other_ledger
        self._other_folder: Folder | None = None
        self._config = LiveConfig(ledger)
        if self._config.error and not lenient:
            self.folder.close()
            raise self._config.error

    @property
    def config(self) -> files.Config:
        return self._config.current

    @property
    def policy(self) -> Policy:
        return self.config.policy

    def require_valid_policy(self) -> None:
        self._config.reload()
        if self._config.error:
            raise self._config.error.with_traceback(None)

    def user(self, uid: int) -> User:
        """The caller's groups are those of the caller's process. Other users' come from the user database."""
        return users.describe(self.caller) if uid == self.caller.uid else users.lookup(uid)

    def limits_of(self, uid: int) -> Limits | None:
        return limits.of_user(users.with_all_groups(self.caller, uid), self.policy) if self.policy.limits else None

    def is_administrator(self, uid: int) -> bool:
        """Root and the operators are. So is the ledger's owner, unless root has written a policy."""
        if uid == 0 or (self.policy.operators and self.user(uid).is_among(self.policy.operators)):
            return True
        return self.folder.exists and uid == os.fstat(self.folder.fd).st_uid and not os.path.lexists(files.MACHINE_FILE)

    def other_ledgers(self) -> list[Folder]:
        """The other mode's ledger, if it exists."""
        if not (self._other_ledger and os.path.isdir(self._other_ledger)):
            return []
        with log.on_failure("the history of the other mode's ledger is left out", LedgerError):
            self._other_folder = self._other_folder or _open_ledger(self._other_ledger, create=False)
            self._other_folder.refresh()
            return [self._other_folder]
        return []

    def trusted_ledgers(self) -> list[Folder]:
        """The ledgers whose records are shown as one. Enforced mode leaves out the one that anybody can write."""
        return [self.folder] if self.folder.root_only else [self.folder, *self.other_ledgers()]

    def overrides(self, names: Iterable[str]) -> drains.Overrides:
        """The administrators' drains and releases, from among these files of the ledger."""
        return drains.overrides(self.folder, names, self.is_administrator)

    def stored_reservations(self, names: Iterable[str]) -> list[Reservation]:
        """The reservations among these files. Anybody can write one, but only an administrator's may end jobs."""
        stored = reservations.load(self.folder, names)
        if self.folder.root_only:
            return stored
        return [each._replace(ends_jobs=each.ends_jobs and self.is_administrator(each.uid)) for each in stored]

    def start_reader(self) -> Reader:
        return start_reader()

    def entry(self, job_id: int) -> Entry | None:
        return self.scanner.entry(job_id)

    def scan(self) -> TicketScan:
        return self.scan_files(self.scanner.names())

    def scan_files(self, names: Iterable[str], uuids: Collection[str] = ()) -> TicketScan:
        """Scan the tickets among these file names. `uuids` are the GPUs that an unreadable ticket might hold."""
        return self.scanner.scan(names, uuids)

    def snapshot(self, reading: Reading | None) -> Snapshot:
        """The machine as it is now. This takes no lock, so a grant must be planned on one taken under the mutex."""
        self._config.reload()
        names = self.scanner.names()
        gpus = reading.gpus if reading else ()
        scan = self.scan_files(names, [gpu.uuid for gpu in gpus])
        now, time_of_day = system.now(), time.time()
        accounts = self.accounts.all(names)
        overrides = self.overrides(names)
        stored = self.stored_reservations(names)
        single = [each._replace(end=overrides.end_of(each)) for each in stored if each.every is None]
        current = [_current(each, overrides, time_of_day) for each in stored]
        return Snapshot(
            now,
            self.policy,
            self._annotated(gpus, scan, overrides),
            scan,
            self._usage(accounts, scan.unrecorded, single, now, time_of_day),
            [_on_boot_clock(reservation, now, time_of_day) for reservation in current if reservation],
            self._release_times(accounts, now),
            self._week(names, now, time_of_day) if self.policy.has_budgets else None,
        )

    def _week(self, names: Iterable[str], now: float, time_of_day: float) -> Week:
        start, end = local_time.week_around(time_of_day)
        everyone = totals.load(self.folder, names).items()
        used = {uid: max(own.week_used, 0) for uid, own in everyone if own.week_start <= time_of_day < own.week_end}
        return Week(start - time_of_day + now, end - time_of_day + now, used)

    def _usage(
        self,
        accounts: Iterable[tuple[int, Account]],
        unrecorded: Iterable[Ticket],
        stored: Iterable[Reservation],
        now: float,
        time_of_day: float,
    ) -> dict[int, float]:
        """Each user's decayed GPU-seconds, from ended jobs and from their own reservations."""
        usage: defaultdict[int, float] = defaultdict(float)
        for uid, account in accounts:
            usage[uid] += order.decayed(max(account.usage, 0), time_of_day - account.usage_at, self.policy)
        for ticket in unrecorded:
            if ticket.started is not None and ticket.gpus and ticket.parent is None:
                usage[ticket.uid] += order.used_so_far(ticket, self.policy, now)
        for reservation in stored:
            if reservation.holder is None and reservation.start < time_of_day:
                usage[reservation.uid] += reserved_usage(
                    reservation, min(reservation.end, time_of_day), time_of_day, self.policy
                )
        return dict(usage)

    def _release_times(self, accounts: Iterable[tuple[int, Account]], now: float) -> dict[str, float]:
        released = dict(self.scanner.released)
        for _, account in accounts:
            if account.boot == system.boot_id():
                for uuid, moment in account.released:
                    if released.get(uuid, 0) < moment <= now:
                        released[uuid] = moment
        return released

    def _annotated(self, gpus: Sequence[Gpu], scan: TicketScan, overrides: drains.Overrides) -> list[Gpu]:
        """The GPUs with the faults that policy and drains give them, and with the job of each process."""
        holders = [ticket for ticket in scan.live.values() if ticket.gpus]
        health_ignored = devices.named(self.policy.ignore_health, gpus, strict=False)
        annotated = []
        for gpu in gpus:
            gpu = _with_health_fault(gpu, ignored=gpu in health_ignored)
            gpu = _with_drain(gpu, gpus, overrides)
            if gpu.processes:
                gpu = gpu._replace(processes=tuple(self._with_job(each, gpu, holders) for each in gpu.processes))
            annotated.append(self.confinement.check_gpu(gpu))
        return annotated

    def _with_job(self, process: GpuProcess, gpu: Gpu, holders: Sequence[Ticket]) -> GpuProcess:
        job = self.confinement.job_of(process, holders)
        if job is None:
            # Nothing ties a container's processes to its job, so it is given those that belong to no other job.
            job = next((ticket for ticket in holders if ticket.request.container and gpu.uuid in ticket.gpus), None)
        return process._replace(job=job.id if job else None)


def reserved_usage(reservation: Reservation, end: float, time_of_day: float, policy: Policy) -> float:
    """What a reservation that lasts until `end` adds to its owner's usage, decayed to `time_of_day`."""
    usage = order.accrued(len(reservation.gpus), max(end - reservation.start, 0), policy)
    return order.decayed(usage, time_of_day - end, policy)


def _current(reservation: Reservation, overrides: drains.Overrides, time_of_day: float) -> Reservation | None:
    if overrides.end_of(reservation) <= time_of_day:
        return None
    return next(recurrence.upcoming(reservation, time_of_day), None)


def _on_boot_clock(reservation: Reservation, now: float, time_of_day: float) -> Reservation:
    return reservation._replace(start=reservation.start - time_of_day + now, end=reservation.end - time_of_day + now)


def _open_ledger(path: str, *, create: bool) -> Folder:
    """Any user can plant a link in /var/tmp, so at the default path only root's link is followed."""
    is_roots_link = os.path.islink(path) and os.lstat(path).st_uid == 0
    return Folder(path, follow=path != files.DEFAULT_LEDGER or is_roots_link, create=create)


def _with_health_fault(gpu: Gpu, *, ignored: bool) -> Gpu:
    if gpu.unfit is None:
        return gpu
    if ignored:
        return gpu._replace(unfit=None)
    return gpu._replace(fault=gpu.fault or gpu.unfit)


def _with_drain(gpu: Gpu, gpus: Sequence[Gpu], overrides: drains.Overrides) -> Gpu:
    """Draining a partitioned card drains its instances too."""
    for other in gpus:
        drain = overrides.drains.get(other.uuid)
        if drain and drain.drained and (other.uuid == gpu.uuid or (other.partitioned and other.index == gpu.index)):
            reason = f": {drain.reason}" if drain.reason else ""
            testable = gpu.fault in (None, gpu.unfit)  # A card with bad health is what an administrator wants to test.
            return gpu._replace(drained=True, testable=testable, fault=gpu.fault or f"is drained{reason}")
    return gpu
