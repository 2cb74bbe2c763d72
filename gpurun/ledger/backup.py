"""A file beside the ledger that keeps the last job id, and which GPUs are held, if the ledger's files are deleted.

The file contains only the id. Each lease locks one byte for each of its GPUs, at an offset made of the job's id and the
CRC-32 of the GPU's UUID. Where the file cannot be made, gpurun works without it.
"""

import binascii
import os
import stat
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from gpurun import log
from gpurun.ledger import locks
from gpurun.ledger.folder import SAFE_OPEN_FLAGS, Folder
from gpurun.units import whole

_ID_SHIFT = 32
_ID_WIDTH = 9
_END = 1 << 62
_MAX_LOCKS = 4096


def path_beside(ledger: str) -> str:
    parent, name = os.path.split(ledger)
    return os.path.join(parent, f".{name}.backup")


def checksum(uuid: str) -> int:
    return binascii.crc32(uuid.encode())


class Backup:
    """The backup file of one ledger. It is opened for each use, since it can be deleted too."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._path = path_beside(folder.path)

    def last_id(self) -> int:
        fd = self._open(os.O_RDONLY)
        if fd is None:
            return 0
        with open(fd, "rb", buffering=0) as file:
            return whole(file.read(_ID_WIDTH).decode(errors="replace")) or 0

    def save_last_id(self, mutex: locks.HeldMutex, job_id: int) -> None:
        fd = self._open(os.O_WRONLY, create=True)
        if fd is not None:
            with suppress(OSError), open(fd, "wb", buffering=0) as file:  # A full disk is reported for the ticket.
                file.write(b"%0*d\n" % (_ID_WIDTH, job_id))

    def hold(self, job_id: int, uuids: Iterable[str]) -> int | None:
        """A descriptor that shows these GPUs as held, until every copy is closed or one is passed to `release`."""
        fd = self._open(os.O_RDONLY, create=True)
        if fd is not None:
            with log.on_failure(f"cannot lock {self._path}", OSError):
                for uuid in uuids:
                    locks.take(fd, job_id << _ID_SHIFT | checksum(uuid))
        return fd

    def held(self) -> dict[int, set[int]]:
        """The checksums of the UUIDs that each job holds, by the job's id."""
        held: defaultdict[int, set[int]] = defaultdict(set)
        fd = self._open(os.O_RDONLY)
        if fd is None:
            return held
        try:
            ranges = [(1 << _ID_SHIFT, _END)]
            for _ in range(_MAX_LOCKS):  # The kernel names one lock in a range, so search again on each side of it.
                if not ranges:
                    break
                start, end = ranges.pop()
                if start < end and (found := locks.find(fd, start, end)):
                    first, last = found
                    if last - first <= 2:  # Two of our locks can be neighbours. A longer one is somebody else's.
                        for byte in range(first, last):
                            held[byte >> _ID_SHIFT].add(byte & (1 << _ID_SHIFT) - 1)
                    ranges += [(start, first), (last, end)]
        finally:
            os.close(fd)
        return held

    def _open(self, flags: int, *, create: bool = False) -> int | None:
        """Anybody can put something else under the name, so only a plain file with no other name is used."""
        if create and not os.path.lexists(self._path):
            mode = self._folder.lock_mode(0o666)
            with suppress(OSError):  # Somebody else has just made it, or we may not write the parent folder.
                fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | SAFE_OPEN_FLAGS, mode)
                os.fchmod(fd, mode)
                os.close(fd)
        try:
            if not stat.S_ISREG(os.lstat(self._path).st_mode):
                return None
            fd = os.open(self._path, flags | SAFE_OPEN_FLAGS)
        except OSError as error:
            if error.errno in locks.OUT_OF_DESCRIPTORS:  # This must not pass for a file that shows nothing as held.
                raise
            return None
        status = os.fstat(fd)
        if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
            return fd
        os.close(fd)
        return None


def release(fd: int) -> None:
    """Undo `Backup.hold`, also for the processes that have inherited the descriptor."""
    try:
        locks.drop_all(fd)
    finally:
        os.close(fd)
