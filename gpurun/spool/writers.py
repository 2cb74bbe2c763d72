"""Noticing a process that died after it changed the spool, and before it could tell the ledger."""

from gpurun.spool.database import Spool


class Writer:
    """One process's entry in the spool, from before its first change until it has published its last."""

    def __init__(self, spool: Spool, lock: int) -> None:
        self._spool = spool
        self._lock = lock
        self._has_begun = False

    def begin(self) -> None:
        if not self._has_begun:
            with self._spool.transaction():
                self._spool.execute("INSERT OR IGNORE INTO writers VALUES (?)", self._lock)
            self._has_begun = True

    def end(self) -> None:
        if self._has_begun:
            forget(self._spool, [self._lock])
            self._has_begun = False


def dead(spool: Spool) -> list[int]:
    return [lock for lock in spool.column("SELECT lock FROM writers") if not spool.is_alive(lock)]


def forget(spool: Spool, locks: list[int]) -> None:
    if locks:
        with spool.transaction():
            for lock in locks:
                spool.execute("DELETE FROM writers WHERE lock = ?", lock)
