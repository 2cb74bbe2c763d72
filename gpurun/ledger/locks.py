"""Kernel locks: the proof that a ticket is alive, and the mutex under which grants are made."""

import binascii
import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpurun import log
from gpurun.errors import LedgerError
from gpurun.host import alarm, linux, processes, users
from gpurun.ledger.folder import MUTEX, Folder

# Bytes of a ticket's lock file. These are open file description locks: testing one, unlike flock, does not take it.
KEEPER = 0
JOB = 1
HELPER = 1 << 33  # Beyond those of `gpu_byte`. Held by the process that saves or restores a suspendable job.
# Bytes of the mutex file. These are process locks, whose holder the kernel can name.
_PLANNING = 0
_READING = 1

_SLOTS = "slots"
_FLOCK = struct.Struct("hhqqi4x")
MAX_MUTEX_HOLD = 5.0  # Seconds after which one holder of the mutex counts as stuck.
OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


class HeldMutex:
    """Proof that the ledger's mutex is held. A function that needs the mutex takes this as an argument."""

    def __init__(self, folder: Folder, fd: int) -> None:
        self._folder = folder
        self._fd = fd

    @property
    def in_place(self) -> bool:
        """Whether the file is still the ledger's mutex. If it was deleted, others lock its successor instead."""
        try:
            return os.path.samestat(os.lstat(os.path.join(self._folder.path, MUTEX)), os.fstat(self._fd))
        except (FileNotFoundError, NotADirectoryError):
            return False


class MutexTaken(Exception):
    """Another process holds the mutex. Its pid is `holder`, which is 0 in another PID namespace."""

    def __init__(self, holder: int | None) -> None:
        self.holder = holder


def gpu_byte(uuid: str) -> int:
    """The byte of its lock file that a lease locks for this GPU. It shows what is held if the ticket is damaged."""
    return 2 + binascii.crc32(uuid.encode())


def take(fd: int, byte: int) -> None:
    """Lock a byte of a ticket's lock file. Only the keeper's lock is exclusive, so a ticket has only one keeper."""
    kind = fcntl.F_WRLCK if byte == KEEPER else fcntl.F_RDLCK
    fcntl.fcntl(fd, linux.F_OFD_SETLK, _one_byte(kind, byte))


def try_set(fd: int, byte: int, kind: int) -> bool:
    """Lock or unlock a byte. Returns False if another open file description has it."""
    try:
        fcntl.fcntl(fd, linux.F_OFD_SETLK, _one_byte(kind, byte))
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_held(fd: int, byte: int) -> bool:
    """Whether this byte is locked through an open file description other than `fd`'s."""
    answer = fcntl.fcntl(fd, linux.F_OFD_GETLK, _one_byte(fcntl.F_WRLCK, byte))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def find(fd: int, start: int, end: int) -> tuple[int, int] | None:
    """The start and end of some lock within this range of bytes, or None if there is none."""
    answer = fcntl.fcntl(fd, linux.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0))
    kind, _, first, length, _ = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else (first, first + length if length else end)


def drop_all(fd: int) -> None:
    """Remove the locks of this open file description."""
    fcntl.fcntl(fd, linux.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0))


def _one_byte(kind: int, byte: int) -> bytes:
    """A `struct flock` for one byte."""
    return _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0)


def slot(folder: Folder, uid: int, kind: int, limit: int) -> int | None:
    """A descriptor that holds one of a user's `limit` slots of this kind, or None if all are taken."""
    with folder.explained("lock"):
        if folder.status(_SLOTS) is None:
            folder.provide(_SLOTS)
        fd = folder.open(_SLOTS, os.O_RDWR)
    first = uid << 24 | kind << 20
    for byte in range(first, first + limit):
        with suppress(BlockingIOError):
            fcntl.fcntl(fd, linux.F_OFD_SETLK, _one_byte(fcntl.F_WRLCK, byte))
            return fd
    os.close(fd)
    return None


@contextmanager
def mutex(folder: Folder, patience: float | None = None) -> Iterator[HeldMutex]:
    """Hold the ledger's mutex for the block. This works only in the main thread.

    With `patience`, raise MutexTaken after that many seconds. Otherwise wait for as long as the mutex changes hands.
    """
    while True:
        folder.refresh()
        with log.postponed(), _mutex_file(folder) as fd:
            with folder.explained("lock"):
                if patience is None:
                    _lock_mutex(folder, fd)
                elif not _wait_for(fd, _PLANNING, patience):
                    raise MutexTaken(_holder(fd, _PLANNING))
            held = HeldMutex(folder, fd)
            if held.in_place:
                yield held
                return


def _lock_mutex(folder: Folder, fd: int) -> None:
    """Wait for as long as the mutex keeps changing hands, but raise LedgerError if one holder keeps it."""
    previous_holder = _holder(fd, _PLANNING)
    while not _wait_for(fd, _PLANNING, MAX_MUTEX_HOLD):
        holder = _holder(fd, _PLANNING)
        if holder is not None and holder == previous_holder:
            raise stuck_error(folder, holder)
        previous_holder = holder


@contextmanager
def turn_to_read(folder: Folder, timeout: float) -> Iterator[None]:
    """Let one process at a time read the driver, so that the rest can use its answer. Wait at most `timeout`."""
    if not folder.exists:
        yield
        return
    with _mutex_file(folder) as fd:
        _wait_for(fd, _READING, timeout)
        yield


@contextmanager
def _mutex_file(folder: Folder) -> Iterator[int]:
    """Open the mutex file, creating it if need be. Closing it releases this process's locks on it."""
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
    """Lock a byte of the mutex file, and return whether that succeeded within `timeout` seconds."""
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        return True
    except (BlockingIOError, PermissionError):  # Only then is a timer needed.
        pass
    with suppress(TimeoutError), alarm.deadline(timeout):
        fcntl.lockf(fd, fcntl.LOCK_EX, 1, byte)
        return True
    return False


def _holder(fd: int, byte: int) -> int | None:
    """The pid that has locked this byte, or None. It is 0 for a process in another PID namespace."""
    answer = fcntl.fcntl(fd, fcntl.F_GETLK, _one_byte(fcntl.F_WRLCK, byte))
    kind, *_, pid = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else int(pid)


def stuck_error(folder: Folder, pid: int) -> LedgerError:
    """The error for a holder that keeps the mutex."""
    if pid > 0:
        owner = processes.owner(pid)
        who = f"pid {pid}"
        name = "its owner" if owner is None else users.name_of(owner)
        fix = f"If it is stopped, {name} can resume it: kill -CONT {pid}"
    else:
        who, fix = "a process in another container", "Is that container paused?"
    return LedgerError(f"{who} has kept the ledger {folder.path} locked for {MAX_MUTEX_HOLD:.0f}s.\n{fix}")
