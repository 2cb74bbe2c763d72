"""Putting back a keeper's files when somebody has deleted or damaged them."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpurun import log
from gpurun.errors import GpurunError
from gpurun.host import system
from gpurun.keeper.job import KeptJob
from gpurun.keeper.mutex import Busy
from gpurun.ledger.locks import HeldMutex

if TYPE_CHECKING:
    from gpurun.keeper.keeper import Keeper

_INTERVAL = 2.0  # For deleted files, which change the folder's time.
_FULL_CHECK_INTERVAL = 30.0  # For files that were changed in place, and those that could not be written.


class OwnFiles:
    """Checks the files of a keeper's tickets. Until they are back, the backup file keeps their GPUs from others."""

    def __init__(self, keeper: "Keeper") -> None:
        self._keeper = keeper
        self._scanner = keeper.machine.scanner
        self._folder = keeper.machine.folder
        self._stamp: tuple[int, int] | None = None
        self._full_check_at = system.now() + _FULL_CHECK_INTERVAL
        self._is_scheduled = False

    def begin(self) -> None:
        """Check for as long as the keeper has jobs."""
        if not self._is_scheduled:
            self._is_scheduled = True
            self._keeper.loop.schedule(self._check, system.now() + _INTERVAL)

    def restore_if_replaced(self, mutex: HeldMutex) -> None:
        """A scan does not read files that have our names, so call this before one.

        An id can be issued again only if every later one was lost too, so it is enough to check our latest.
        """
        if self._is_latest_replaced():
            self._restore(mutex, self._keeper.jobs)

    def restore_missing(self, mutex: HeldMutex) -> None:
        """Restore the tickets of which the last scan has missed a file."""
        if self._scanner.missing:
            self._restore(mutex, [job for job in self._keeper.jobs if job.ticket.id in self._scanner.missing])

    def _is_latest_replaced(self) -> bool:
        latest = self._keeper.job(max(self._scanner.own, default=0))
        return bool(latest and latest.registration and not latest.registration.lock.in_place)

    def _check(self) -> None:
        self._is_scheduled = False
        if not self._keeper.jobs:
            return
        self.begin()
        stamp = self._current_stamp()
        try:
            if damaged := self._damaged(changed=stamp is None or stamp != self._stamp):
                with self._keeper.mutex.held() as mutex:
                    self._restore(mutex, damaged)
                self._keeper.passes.note_change()
        except Busy:
            return
        except (GpurunError, OSError) as error:
            if stamp != self._stamp:
                log.warning("cannot restore the ledger", error)
        self._stamp = stamp

    def _current_stamp(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._folder.path)
        except OSError:  # It has been deleted.
            return None
        return status.st_ino, status.st_mtime_ns

    def _damaged(self, *, changed: bool) -> list[KeptJob]:
        is_full_check = system.now() >= self._full_check_at
        if is_full_check:
            self._full_check_at = system.now() + _FULL_CHECK_INTERVAL
        elif not changed:
            return []
        self._folder.refresh()
        self._scanner.names()
        if is_full_check or self._scanner.missing or self._is_latest_replaced():
            return [job for job in self._keeper.jobs if job.registration and not job.registration.is_intact]
        return []

    def _restore(self, mutex: HeldMutex, jobs: Iterable[KeptJob]) -> None:
        for job in list(jobs):
            with log.on_failure(f"cannot restore the files of job {job.ticket.id}", GpurunError, OSError):
                if job.registration and not job.registration.restore(mutex):
                    self._keeper.loop.soon(job.hand_over)
