"""Tickets on disk: `ID.lock`, which proves life, and `ID.json`, which is replaced by rename."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress

from gpurun import codec
from gpurun.ledger import locks
from gpurun.ledger.folder import Folder
from gpurun.model.ticket import RUNNING, WAITING, Entry, Ticket
from gpurun.units import whole

VERSION = 1
LAST_ID = 999_999_999
REVIVED = "revived"
_KINDS = ("sock", "lock", "json")


def id_in(name: str, *kinds: str) -> int | None:
    """41 for `41.lock`, if `lock` is among `kinds`."""
    number, _, kind = name.partition(".")
    return whole(number) if kind in kinds and not number.startswith("0") else None


def ids_among(names: Iterable[str]) -> set[int]:
    return {number for name in names if (number := id_in(name, "lock", "json"))}


def names_of(ids: Iterable[int]) -> set[str]:
    return {f"{number}.{kind}" for number in ids for kind in _KINDS}


def mark_revived(folder: Folder, number: int) -> None:
    """Between two keepers it may have looked dead, to those who cannot see its processes and no longer read it."""
    with folder.explained("write to"):
        folder.provide(f"{number}.{REVIVED}")


class Tickets:
    """Reads every user's tickets, parsing each only when it has changed."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._parsed: dict[int, tuple[tuple[int, int, int], Ticket | None]] = {}

    def scan(self, ids: Collection[int], uuids: Collection[str] = ()) -> list[Entry]:
        """Live and dead alike. `uuids` are the GPUs that a ticket we cannot read might hold."""
        self._parsed = {number: known for number, known in self._parsed.items() if number in ids}
        with self._folder.explained("read"):
            return [entry for number in sorted(ids) if (entry := self._entry(number, uuids))]

    def entry(self, number: int) -> Entry | None:
        with self._folder.explained("read"):
            return self._entry(number, ())

    def _entry(self, number: int, uuids: Collection[str]) -> Entry | None:
        try:
            fd = self._folder.open(f"{number}.lock")
        except (FileNotFoundError, PermissionError):
            ticket = self._load(number)
            return Entry(ticket, False, False) if ticket else None
        try:
            kept, job_locked = locks.is_held(fd, locks.KEEPER), locks.is_held(fd, locks.JOB)
            ticket = self._load(number)
            if ticket is None or ticket.opaque:
                status = os.fstat(fd)
                if status.st_nlink == 0:  # Released since we opened it.
                    return None
                told = ticket.gpus if ticket else ()
                locked = (uuid for uuid in uuids if uuid not in told and locks.is_held(fd, locks.gpu_byte(uuid)))
                ticket = _opaque(number, status.st_uid, (*told, *locked))
            return Entry(ticket, kept, job_locked)
        finally:
            os.close(fd)

    def _load(self, number: int) -> Ticket | None:
        name = f"{number}.json"
        status = self._folder.status(name)
        if status is None:
            return None
        known = self._parsed.get(number)
        if known is None or known[0] != _identity(status):
            found = self._folder.read(name)
            if found is None:
                return None
            known = self._parsed[number] = _identity(found[1]), _parse(self._folder, number, *found)
        return known[1]


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_mtime_ns, status.st_size


def _parse(folder: Folder, number: int, data: bytes, status: os.stat_result) -> Ticket | None:
    try:
        fields = codec.parse(data)
    except ValueError:
        return None
    uid = folder.owner(status, fields.get("uid"))
    with suppress(ValueError):
        if fields.get("version") == VERSION:
            ticket = codec.build(Ticket, fields | {"id": number, "uid": uid, "hidden": False, "opaque": False})
            if _is_sane(ticket):
                return ticket
    gpus = fields.get("gpus")  # The one field that every version keeps.
    return _opaque(number, uid, tuple(gpu for gpu in gpus if isinstance(gpu, str)) if isinstance(gpus, list) else ())


def _is_sane(ticket: Ticket) -> bool:
    request, claim = ticket.request, ticket.claim
    return (
        ticket.share > 0
        and ticket.weight >= 0
        and 0 < ticket.job.pid < 2**31
        and all(0 < pid < 2**31 for pid, _ in ticket.job.members)
        and (request.gpus is not None and request.gpus >= 0)
        and (request.fraction is None or 0 < request.fraction[0] <= request.fraction[1])
        and (request.memory is None or request.memory >= 0)
        and (claim is None or 0 <= claim.rests < 100)
        and (ticket.parent is None or ticket.parent < ticket.id)
    )


def _opaque(number: int, uid: int, gpus: tuple[str, ...]) -> Ticket:
    return Ticket(number, uid, state=RUNNING if gpus else WAITING, gpus=gpus, hidden=True, opaque=True)


class OwnTicket:
    """A keeper's hold on its own ticket."""

    def __init__(self, mutex: locks.HeldMutex, folder: Folder, number: int) -> None:
        """Take the lock file, which is new unless an earlier keeper of the same request left it."""
        self._folder = folder
        self._lock = f"{number}.lock"
        with folder.explained("write to"):
            left = folder.status(self._lock)
            self._fd = (
                folder.open(self._lock, os.O_RDWR) if left else folder.create(self._lock, mode=folder.lock_mode(0o644))
            )
            locks.take(self._fd, locks.KEEPER)

    @property
    def in_place(self) -> bool:
        found = self._folder.status(self._lock)
        return found is not None and os.path.samestat(found, os.fstat(self._fd))

    def write(self, ticket: Ticket) -> None:
        with self._folder.explained("write to"):
            self._folder.write(f"{ticket.id}.json", codec.stored(ticket, VERSION, with_uid=self._folder.root_only))
            for uuid in ticket.gpus:
                locks.take(self._fd, locks.gpu_byte(uuid))

    def touch(self) -> None:
        """If nobody sees the job end, history takes this as when it was last known to run. Liveness never does."""
        with suppress(OSError):
            os.utime(self._fd)

    @property
    def job_locked(self) -> bool:
        return locks.is_held(self._fd, locks.JOB)

    def unlink(self) -> None:
        """Give up the lock file, so that a new run of the same job is not kept alive by leftovers of the old one."""
        self._folder.remove(self._lock)

    def close(self) -> None:
        os.close(self._fd)


def job_lock(folder: Folder, number: int, gpus: Iterable[str]) -> int:
    """A descriptor for the job to inherit. It is read-only, and holds nothing but locks."""
    with folder.explained("lock"):
        fd = folder.open(f"{number}.lock")
        for byte in (locks.JOB, *map(locks.gpu_byte, gpus)):
            locks.take(fd, byte)
    return fd


def last_seen(folder: Folder, number: int) -> float | None:
    return max(
        (found.st_mtime for kind in ("lock", "json") if (found := folder.status(f"{number}.{kind}"))), default=None
    )


def remove(folder: Folder, number: int) -> None:
    for kind in (*_KINDS, REVIVED):  # The data outlasts the lock, so what is left never looks live and unreadable.
        folder.remove(f"{number}.{kind}")
