"""Tickets on disk: `ID.lock`, whose locks prove that a ticket is alive, and `ID.json`, which is replaced by rename."""

import fcntl
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress

from gpurun import codec, log
from gpurun.ledger import backup, history, locks
from gpurun.ledger.folder import Folder
from gpurun.model.ticket import RUNNING, WAITING, Entry, Ticket
from gpurun.units import whole

VERSION = 1
LAST_ID = 999_999_999
REVIVED = "revived"
_KINDS = ("sock", "lock", "json")
_MAX_PID = 2**31 - 1
_MAX_RESTS = 99
_NOBODY = 65534

_Stamp = tuple[int, int, int]


def id_in(name: str, *kinds: str) -> int | None:
    """The id in a file's name, such as 41 for `41.lock`, or None unless the suffix is among `kinds`."""
    digits, _, kind = name.partition(".")
    if kind not in kinds or digits.startswith("0"):
        return None
    return whole(digits)


def ids_among(names: Iterable[str]) -> set[int]:
    """The ids of the tickets that have a file among `names`."""
    return {job_id for name in names if (job_id := id_in(name, "lock", "json"))}


def names_of(ids: Iterable[int]) -> set[str]:
    """The names of the files that these tickets have."""
    return {f"{job_id}.{kind}" for job_id in ids for kind in _KINDS}


def mark_revived(folder: Folder, job_id: int) -> None:
    """Tell others to read a ticket again, now that a new keeper has taken it over.

    Between its two keepers it may have looked dead to users who cannot see its processes, and they no longer read it.
    """
    with folder.explained("write to"):
        folder.provide(f"{job_id}.{REVIVED}")


class Tickets:
    """Reads every user's tickets, parsing each only when it has changed."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._parsed: dict[int, tuple[_Stamp, Ticket | None]] = {}
        self._ended: set[int] = set()

    def scan(self, ids: Collection[int], uuids: Collection[str], backed_up: Mapping[int, set[int]]) -> list[Entry]:
        """The tickets with these ids, live or dead, and substitutes for the deleted ones that are `backed_up`.

        `uuids` are the GPUs that an unreadable ticket might hold.
        """
        self._parsed = {job_id: cached for job_id, cached in self._parsed.items() if job_id in ids}
        with self._folder.explained("read"):
            entries = (self._entry(job_id, uuids, backed_up.get(job_id)) for job_id in sorted({*ids, *backed_up}))
            return [entry for entry in entries if entry]

    def entry(self, job_id: int, backed_up: set[int] | None = None) -> Entry | None:
        with self._folder.explained("read"):
            return self._entry(job_id, (), backed_up)

    def _entry(self, job_id: int, uuids: Collection[str], backed_up: set[int] | None) -> Entry | None:
        try:
            fd = self._folder.open(f"{job_id}.lock")
        except (FileNotFoundError, PermissionError, BlockingIOError):  # It is gone, or its owner hides it.
            return self._without_lock(job_id, uuids, backed_up)
        try:
            kept, job_locked = locks.is_held(fd, locks.KEEPER), locks.is_held(fd, locks.JOB)
            ticket = self.load(job_id)
            if ticket is None or ticket.opaque:
                status = os.fstat(fd)
                if status.st_nlink == 0:  # It was released after we opened the lock file, or was deleted.
                    return self._without_lock(job_id, uuids, backed_up)
                listed = ticket.gpus if ticket else ()
                # If the lock file was deleted and made again, the running job's locks are only on the backup file.
                if backed_up and not self._has_ended(job_id):
                    job_locked = True
                    listed = listed or _backed_up_gpus(uuids, backed_up)
                locked = (uuid for uuid in uuids if uuid not in listed and locks.is_held(fd, locks.gpu_byte(uuid)))
                ticket = _opaque(job_id, status.st_uid, (*listed, *locked))
            return Entry(ticket, kept, job_locked)
        finally:
            os.close(fd)

    def _without_lock(self, job_id: int, uuids: Collection[str], backed_up: set[int] | None) -> Entry | None:
        """A ticket that has no lock file. If the backup file shows its lease, that counts as the job's lock."""
        ticket = self.load(job_id)
        if backed_up is None or self._has_ended(job_id):
            return Entry(ticket, False, False) if ticket else None
        if ticket is None or ticket.opaque:
            ticket = _opaque(job_id, _NOBODY, _backed_up_gpus(uuids, backed_up))
        return Entry(ticket, False, True)

    def _has_ended(self, job_id: int) -> bool:
        """A process that outlives its lease may still have the backup file locked."""
        if job_id not in self._ended and (record := history.find(self._folder, job_id)) and not record.requeued:
            self._ended.add(job_id)
        return job_id in self._ended

    def load(self, job_id: int) -> Ticket | None:
        """The ticket in `ID.json`, or None if that file is missing or is not JSON."""
        name = f"{job_id}.json"
        status = self._folder.status(name)
        if status is None:
            return None
        stamp, ticket = self._parsed.get(job_id, (None, None))
        if stamp == _stamp(status):
            return ticket
        file = self._folder.read(name)
        if file is None:
            return None
        data, status = file  # The file may have been replaced since the first status, so keep the one that we read.
        ticket = _parse(self._folder, job_id, data, status)
        self._parsed[job_id] = _stamp(status), ticket
        return ticket


def _backed_up_gpus(uuids: Collection[str], checksums: set[int]) -> tuple[str, ...]:
    return tuple(uuid for uuid in uuids if backup.checksum(uuid) in checksums)


def _stamp(status: os.stat_result) -> _Stamp:
    """A value that changes whenever the file does."""
    return status.st_ino, status.st_mtime_ns, status.st_size


def _parse(folder: Folder, job_id: int, data: bytes, status: os.stat_result) -> Ticket | None:
    """The ticket in `data`. It is opaque if it is invalid or of another version, and None if it is not JSON."""
    try:
        fields = codec.parse(data)
    except ValueError:
        return None
    uid = folder.owner(status, fields.get("uid"))
    if fields.get("version") == VERSION:
        with suppress(ValueError):
            ticket = codec.build(Ticket, fields | {"id": job_id, "uid": uid, "hidden": False, "opaque": False})
            if _is_valid(ticket):
                return ticket
    gpus = fields.get("gpus")  # The one field that every version keeps.
    if not isinstance(gpus, list):
        gpus = []
    return _opaque(job_id, uid, tuple(gpu for gpu in gpus if isinstance(gpu, str)))


def _is_valid(ticket: Ticket) -> bool:
    """Whether the numbers are in range, so that another user's ticket cannot crash the scheduler or a system call."""
    request, claim = ticket.request, ticket.claim
    return (
        ticket.share > 0
        and ticket.weight >= 0
        and 0 < ticket.job.pid <= _MAX_PID
        and all(0 < pid <= _MAX_PID for pid, _ in ticket.job.members)
        and (request.gpus is not None and request.gpus >= 0)
        and (request.fraction is None or 0 < request.fraction[0] <= request.fraction[1])
        and (request.memory is None or request.memory >= 0)
        and (ticket.suspension is None or 0 < ticket.suspension.pid <= _MAX_PID)
        and (claim is None or 0 <= claim.rests <= _MAX_RESTS)
        and (ticket.parent is None or ticket.parent < ticket.id)
    )


def _opaque(job_id: int, uid: int, gpus: tuple[str, ...]) -> Ticket:
    """A substitute for a ticket that cannot be read, so that its GPUs still count as held."""
    return Ticket(job_id, uid, state=RUNNING if gpus else WAITING, gpus=gpus, hidden=True, opaque=True)


class OwnTicket:
    """A keeper's own ticket, whose lock it holds and whose file it writes."""

    def __init__(self, mutex: locks.HeldMutex, folder: Folder, job_id: int) -> None:
        """Take the lock file, which is new unless an earlier keeper of the same request left it."""
        self._folder = folder
        self._lock = f"{job_id}.lock"
        self._data = f"{job_id}.json"
        self._written: _Stamp | None = None
        with folder.explained("write to"):
            if folder.status(self._lock):
                self._fd = folder.open(self._lock, os.O_RDWR)
            else:
                self._fd = folder.create(self._lock, mode=folder.lock_mode(0o644))
            try:
                locks.take(self._fd, locks.KEEPER)
            except OSError:
                self.close()
                raise

    @property
    def in_place(self) -> bool:
        """Whether the lock file in the ledger is still the one that we hold."""
        status = self._folder.status(self._lock)
        return status is not None and os.path.samestat(status, os.fstat(self._fd))

    @property
    def is_intact(self) -> bool:
        """Whether the ticket's file is as we wrote it."""
        status = self._folder.status(self._data)
        return status is not None and _stamp(status) == self._written

    def write(self, ticket: Ticket) -> None:
        with self._folder.explained("write to"):
            self._written = None
            self._folder.write(self._data, codec.stored(ticket, VERSION, with_uid=self._folder.root_only))
            if status := self._folder.status(self._data):
                self._written = _stamp(status)
            for uuid in ticket.gpus:
                locks.take(self._fd, locks.gpu_byte(uuid))

    def touch(self) -> None:
        """Record that the job still runs. This time is used only for the history, if nobody sees the job end."""
        with log.on_failure(f"cannot update the time of {self._lock}", OSError):
            os.utime(self._fd)

    @property
    def job_locked(self) -> bool:
        """Whether some process still has the descriptor that the job inherited."""
        return locks.is_held(self._fd, locks.JOB)

    def renew(self) -> None:
        """Take a new lock file, so that a new run of the same job is not kept alive by leftovers of the old one.

        It is locked before it gets its name. Otherwise the job would look dead for a moment.
        """
        folder = self._folder
        with folder.explained("write to"), ExitStack() as on_error:
            with folder.replacing(self._lock, folder.lock_mode(0o644)) as draft:
                fd = folder.open(draft, os.O_RDWR)
                on_error.callback(os.close, fd)
                locks.take(fd, locks.KEEPER)
            on_error.pop_all()
        old, self._fd = self._fd, fd
        os.close(old)

    def close(self) -> None:
        os.close(self._fd)


def job_lock(folder: Folder, job_id: int, gpus: Iterable[str]) -> int:
    """A descriptor for the job to inherit. It is read-only, and holds nothing but locks."""
    with folder.explained("lock"):
        fd = folder.open(f"{job_id}.lock")
        for byte in (locks.JOB, *map(locks.gpu_byte, gpus)):
            locks.take(fd, byte)
    return fd


def helper_lock(folder: Folder, job_id: int) -> int | None:
    """A descriptor for the helper that saves or restores the job, or None while an earlier helper has one."""
    with folder.explained("lock"):
        fd = folder.open(f"{job_id}.lock", os.O_RDWR)
    if locks.try_set(fd, locks.HELPER, fcntl.F_WRLCK):
        return fd
    os.close(fd)
    return None


def last_seen(folder: Folder, job_id: int) -> float | None:
    """The time of day when a ticket's files were last written or touched, or None if they are gone."""
    statuses = [folder.status(f"{job_id}.{kind}") for kind in ("lock", "json")]
    return max((status.st_mtime for status in statuses if status), default=None)


def remove(folder: Folder, job_id: int) -> None:
    """Remove a ticket's files. The lock goes before the data, so that what is left never looks live and unreadable."""
    for kind in (*_KINDS, REVIVED):
        folder.remove(f"{job_id}.{kind}")
