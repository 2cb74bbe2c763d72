"""Taking the ledger's mutex without blocking the event loop for long."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpurun.errors import LedgerError
from gpurun.host import system
from gpurun.ledger import locks
from gpurun.ledger.folder import Folder
from gpurun.ledger.locks import HeldMutex, MutexTaken

_PATIENCE = 0.05
_SLOW_HOLDER = 1.0  # After this long, the holder is probably stopped, and we try less often and less long.
_SLOW_PATIENCE = 0.005
_SLOW_INTERVAL = 0.2


class Busy(Exception):
    """The mutex is taken. `stuck` is set once a single process has kept it for too long."""

    def __init__(self, retry_at: float, stuck: LedgerError | None) -> None:
        self.retry_at = retry_at
        self.stuck = stuck


class Mutex:
    """The ledger's mutex, for all the jobs of one keeper."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._holder: int | None = None
        self._since = 0.0  # When `_holder` was first seen.
        self._retry_at = 0.0

    @contextmanager
    def held(self) -> Iterator[HeldMutex]:
        """Hold the mutex for the block, or raise Busy."""
        if system.now() < self._retry_at:
            raise self._busy()
        if system.now() > self._retry_at + _SLOW_HOLDER:  # What we saw so long ago says nothing about now.
            self._holder = None
        try:
            with locks.mutex(self._folder, _SLOW_PATIENCE if self._held_for() > _SLOW_HOLDER else _PATIENCE) as mutex:
                self._holder = None
                yield mutex
        except MutexTaken as taken:
            if taken.holder != self._holder:
                self._holder, self._since = taken.holder, system.now()
            self._retry_at = system.now() + (_SLOW_INTERVAL if self._held_for() > _SLOW_HOLDER else _SLOW_PATIENCE)
            raise self._busy() from None

    def _held_for(self) -> float:
        return 0.0 if self._holder is None else system.now() - self._since

    def _busy(self) -> Busy:
        is_stuck = self._held_for() >= locks.MAX_MUTEX_HOLD
        return Busy(self._retry_at, locks.stuck_error(self._folder, self._holder or 0) if is_stuck else None)
