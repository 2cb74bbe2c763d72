"""Kernel locks: the proof that a ticket is alive, and the mutex under which grants are made."""

import binascii
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpurun.errors import LedgerError
from gpurun.host import alarm, linux
from gpurun.ledger.folder import MUTEX, Folder

# Bytes of a ticket's lock file. These are open file description locks: testing one, unlike flock, does not take it.
KEEPER = 0
JOB = 1
# Bytes of the mutex file. These are process locks, whose holder the kernel can name.
_PLANNING = 0
_READING = 1

_SLOTS = "slots"
_FLOCK = struct.Struct("hhqqi4x")
_PATIENCE = 5.0


class HeldMutex:
    """Proof that the ledger's mutex is held. A function that needs the mutex takes this as an argument."""


def gpu_byte(uuid: str) -> int:
    """A lease also locks one byte per GPU, which says what it holds even if its files are ruined."""
    return 2 + binascii.crc32(uuid.encode())


def take(fd: int, byte: int) -> None:
    kind = fcntl.F_WRLCK if byte == KEEPER else fcntl.F_RDLCK
    fcntl.fcntl(fd, linux.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))


def is_held(fd: int, byte: int) -> bool:
    """By a description other than `fd`'s."""
    answer = fcntl.fcntl(fd, linux.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def slot(folder: Folder, uid: int, kind: int, most: int) -> int | None:
    """A descriptor that holds one of a user's `most` places of a kind, or None if all are taken."""
    with folder.explained("lock"):
        if folder.status(_SLOTS) is None:
            folder.provide(_SLOTS)
        fd = folder.open(_SLOTS, os.O_RDWR)
    first = uid << 24 | kind << 20
    for byte in range(first, first + most):
        with suppress(BlockingIOError):
            fcntl.fcntl(fd, linux.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
            return fd
    os.close(fd)
    return None


@contextmanager
def mutex(folder: Folder) -> Iterator[HeldMutex]:
    """Waits while the mutex changes hands, and gives up on one holder that keeps it. Main thread only."""
    while True:
        with _mutex_file(folder) as fd:
            with folder.explained("lock"):
                holder = _holder(fd, _PLANNING)
                while not _wait_for(fd, _PLANNING, _PATIENCE):
                    holder, before = _holder(fd, _PLANNING), holder
                    if holder is not None and holder == before:
                        raise LedgerError(_stuck(folder, holder))
            current = folder.status(MUTEX)
            if current and os.path.samestat(current, os.fstat(fd)):  # Otherwise it was deleted while we waited.
                yield HeldMutex()
                return


@contextmanager
def turn_to_read(folder: Folder, timeout: float) -> Iterator[None]:
    """One reader of the driver at a time, so that the rest can use its answer. Goes ahead anyway after `timeout`."""
    with _mutex_file(folder) as fd:
        _wait_for(fd, _READING, timeout)
        yield


@contextmanager
def _mutex_file(folder: Folder) -> Iterator[int]:
    with folder.explained("lock"):
        if folder.status(MUTEX) is None:
            folder.provide(MUTEX)
        try:
            fd = folder.open(MUTEX, os.O_RDWR)
        except (FileNotFoundError, PermissionError):
            path = os.path.join(folder.path, MUTEX)
            kind = "a plain file" if folder.root_only else "a plain file that everyone can write"
            raise LedgerError(f"{path} must be {kind}.\nIts owner or root can remove it: rm -r {path}") from None
    try:
        yield fd
    finally:
        os.close(fd)


def _wait_for(fd: int, byte: int, timeout: float) -> bool:
    with suppress(TimeoutError), alarm.deadline(timeout):
        fcntl.lockf(fd, fcntl.LOCK_EX, 1, byte)
        return True
    return False


def _holder(fd: int, byte: int) -> int | None:
    answer = fcntl.fcntl(fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    kind, *_, pid = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else int(pid)


def _stuck(folder: Folder, pid: int) -> str:
    who = f"pid {pid}" if pid > 0 else "a process in another container"
    fix = f"If it is stopped, its owner can resume it: kill -CONT {pid}" if pid > 0 else "Is that container paused?"
    return f"{who} has kept the ledger {folder.path} locked for {_PATIENCE:.0f}s.\n{fix}"
