"""Opening the spool, its transactions, and the locks that show which of its users are alive.

It has a rollback journal, which works on NFS, and keeps no copy of an erased environment as a write-ahead log would.
"""

import fcntl
import os
import signal
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain
from typing import Any
from urllib.parse import quote

from gpurun import log
from gpurun.errors import LedgerError
from gpurun.host import system
from gpurun.host.daemon import above_stdio
from gpurun.ledger import locks
from gpurun.spool import location, schema
from gpurun.spool.rows import Row
from gpurun.text import printable

_COLUMNS = ", ".join(f"jobs.{name}" for name in Row._fields)
_PUBLISHING = 0  # The byte of the lock file that is held while the ledger is brought up to date.
_LOCK_POLL = 0.002
_PATIENCE = 20.0


class SpoolError(LedgerError):
    """The spool cannot be read or written just now."""


class Damaged(SpoolError):
    """The spool that this process has open was damaged or deleted, and is no longer used."""


class Spool:
    """One process's connection to a spool. A forked child must open its own."""

    def __init__(self, path: str, *, create: bool = False, patience: float = _PATIENCE) -> None:
        self.path = path
        self._patience = patience
        self._held: set[int] = set()
        with self._explained():
            if create and not os.path.lexists(path):
                with suppress(FileExistsError):
                    os.close(_create(path, os.O_EXCL))
            self._connect()
            self._check_version()
            self._lock_fd = above_stdio(_create(f"{path}.lock", 0))

    def _connect(self) -> None:
        self._identity = os.stat(self.path)
        if self._identity.st_uid != os.geteuid() or self._identity.st_mode & 0o022:
            raise SpoolError(
                f"others can write the spool {printable(self.path)}, so the commands in it are not run.\n"
                "If you trust them: chmod 600 on that file. Otherwise delete it."
            )
        address = f"file:{quote(os.fsencode(self.path))}?mode=rw"
        self._connection = sqlite3.connect(address, self._patience, isolation_level=None, uri=True)
        for setting in ("journal_mode = TRUNCATE", "synchronous = FULL", "secure_delete = ON", "foreign_keys = ON"):
            self._connection.execute(f"PRAGMA {setting}").fetchall()

    def _check_version(self) -> None:
        """Make the tables of a new spool, or bring an older one up to date."""
        if self.value("PRAGMA user_version") == schema.VERSION:
            return
        with self.transaction():
            version = self.value("PRAGMA user_version")  # Another process may have been quicker.
            if not 0 <= version <= schema.VERSION:
                raise SpoolError(f"the spool {printable(self.path)} is from a newer gpurun.\nUse that version.")
            for statement in chain(*schema.MIGRATIONS[version:]):
                self.execute(statement)
            self.execute(f"PRAGMA user_version = {schema.VERSION}")
            if version == 0:
                self.execute(f"PRAGMA application_id = {int.from_bytes(os.urandom(3), 'little') + 1}")

    def close(self) -> None:
        self._connection.close()
        os.close(self._lock_fd)

    # Statements. Each reads all its results, so that no lock stays on the file.

    def execute(self, statement: str, *values: Any) -> list[Any]:
        with self._explained():
            return self._connection.execute(statement, values).fetchall()

    def value(self, statement: str, *values: Any) -> Any:
        """The first column of the first result, or None."""
        results = self.execute(statement, *values)
        return results[0][0] if results else None

    def column(self, statement: str, *values: Any) -> list[Any]:
        return [result[0] for result in self.execute(statement, *values)]

    def rows(self, condition: str, *values: Any) -> list[Row]:
        return list(map(Row._make, self.execute(f"SELECT {_COLUMNS} FROM jobs WHERE {condition}", *values)))

    def row(self, key: int) -> Row | None:
        return next(iter(self.rows("key = ?", key)), None)

    def find(self, job_id: int) -> Row | None:
        """The job or sweep that has this id."""
        return next(iter(self.rows("id = ? AND kind != 'line' ORDER BY key DESC", job_id)), None)

    def find_latest(self, job_id: int) -> Row | None:
        """The job or sweep that has this id, or had it before a retry."""
        return self.find(job_id) or self.row(self.value("SELECT job FROM former_ids WHERE id = ?", job_id) or 0)

    def insert(self, **columns: Any) -> int:
        """Add a row, and return its key."""
        self.execute(
            f"INSERT INTO jobs ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})", *columns.values()
        )
        return int(self.value("SELECT last_insert_rowid()"))

    def update(self, key: int, /, **columns: Any) -> None:
        self.execute(
            f"UPDATE jobs SET {', '.join(f'{name} = ?' for name in columns)} WHERE key = ?", *columns.values(), key
        )

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make the block's changes all or none, and durable. A block inside another is a part of that one."""
        if self._connection.in_transaction:
            yield
            return
        with _without_suspension():
            self.execute("BEGIN IMMEDIATE")
            try:
                yield
                self.execute("COMMIT")
            finally:
                with suppress(sqlite3.Error):  # SQLite has rolled back by itself, or will when the file is next read.
                    self._connection.rollback()

    def require_writable(self) -> None:
        """Raise SpoolError if a change would fail, as on a full disk."""
        with self.transaction():
            self.execute(f"PRAGMA user_version = {self.value('PRAGMA user_version')}")

    # Locks.

    def take_lock(self) -> int:
        """Lock a new byte of the lock file until this process closes the spool or dies, and return its number."""
        byte = int.from_bytes(os.urandom(6), "little") + 1
        with self._explained():
            locks.take(self._lock_fd, byte)
        self._held.add(byte)
        return byte

    def is_own(self, lock: int | None) -> bool:
        return lock in self._held

    def is_alive(self, lock: int | None) -> bool:
        """Whether the process that took this lock still has it."""
        with self._explained():
            return lock is not None and (lock in self._held or locks.is_held(self._lock_fd, lock))

    @contextmanager
    def publishing(self) -> Iterator[None]:
        """Keep others from publishing during the block, so that an older state cannot replace a newer one."""
        give_up_at = system.now() + self._patience
        with _without_suspension():
            while not self._try_lock(fcntl.F_WRLCK):
                if system.now() > give_up_at:
                    raise SpoolError(f"another process keeps the spool {printable(self.path)} locked.")
                time.sleep(_LOCK_POLL)
            try:
                yield
            finally:
                self._try_lock(fcntl.F_UNLCK)

    def _try_lock(self, kind: int) -> bool:
        with self._explained():
            return locks.try_set(self._lock_fd, _PUBLISHING, kind)

    # Damage and deletion.

    def check(self) -> None:
        """Raise Damaged unless the whole file can be read."""
        with self._explained():
            if (verdict := self._connection.execute("PRAGMA quick_check(1)").fetchall()[0][0]) != "ok":
                raise sqlite3.DatabaseError(verdict.splitlines()[-1])

    @property
    def in_place(self) -> bool:
        try:
            return os.path.samestat(os.stat(self.path), self._identity)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def restore(self) -> None:
        """Write the spool again after somebody has deleted it, or use the copy that another dispatcher has written.

        Raises Damaged if a different spool has taken its name.
        """
        self.check()
        spool_id = self.value("PRAGMA application_id")
        with self._explained():
            location.make_folder(os.path.dirname(self.path))
            old_lock_fd, self._lock_fd = self._lock_fd, above_stdio(_create(f"{self.path}.lock", 0))
            for byte in self._held:  # Before the copy is there, or another dispatcher would take our rows.
                locks.take(self._lock_fd, byte)
            os.close(old_lock_fd)
            with self.publishing():
                if not os.path.lexists(self.path):
                    self._write_copy()
            old_connection = self._connection
            self._connect()
            old_connection.close()
        if self.value("PRAGMA application_id") != spool_id:
            raise Damaged(f"the spool {printable(self.path)} was deleted, and a new one has taken its place.")

    def _write_copy(self) -> None:
        draft = f"{self.path}.draft"
        os.close(_create(draft, os.O_TRUNC))
        try:
            with closing(sqlite3.connect(draft)) as copy:
                self._connection.backup(copy)
        except sqlite3.Error:
            os.unlink(draft)
            raise
        os.rename(draft, self.path)
        log.warning(f"the spool {self.path} was deleted, and has been written again")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise SpoolError(
                f"cannot use the spool {printable(self.path)}: {cause}.\n"
                "If its disk is full, free some space. XDG_STATE_HOME chooses another folder."
            ) from None
        except sqlite3.DatabaseError as error:
            if type(error) is not sqlite3.DatabaseError:  # Its other subclasses are for mistakes in a program.
                raise
            raise self._set_aside(error) from None

    def _set_aside(self, cause: Exception) -> Damaged:
        kept = f"{self.path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        if not self.in_place:  # Another process has set it aside.
            return Damaged(f"the spool {printable(self.path)} is damaged ({cause}), and has been set aside.")
        with log.on_failure("cannot set the damaged spool aside", OSError):
            with suppress(FileNotFoundError):
                os.rename(f"{self.path}-journal", f"{kept}-journal")
            os.rename(self.path, kept)
        text = f"the spool is damaged ({cause}), and has been set aside as {printable(kept)}"
        log.warning(text)
        return Damaged(f"{text}\nThe jobs that waited in it will not run. To see their commands: gpuctl history")


def open_checked(path: str, say: Callable[[str], None]) -> Spool:
    """The spool, which is created if need be. If it is damaged, say so, and begin a new one."""
    try:
        spool = Spool(path, create=True)
        spool.check()
    except Damaged as error:
        say(str(error))
        return Spool(path, create=True)
    return spool


def _create(path: str, flags: int) -> int:
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_CLOEXEC | flags, 0o600)
    if os.fstat(fd).st_mode & 0o777 != 0o600:  # The umask may have taken our own rights away.
        os.fchmod(fd, 0o600)
    return fd


@contextmanager
def _without_suspension() -> Iterator[None]:
    """Put Ctrl-Z off until after the block, because a stopped process would keep its locks."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
