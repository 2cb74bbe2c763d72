"""Copying the cooperative ledger's history into root's ledger.

Anybody can add records to the cooperative ledger, so enforced mode does not read it. An install copies it once.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterable

from gpurun import codec, log, paths
from gpurun.client.mode import open_ledger
from gpurun.config import files
from gpurun.errors import LedgerError
from gpurun.install.plan import Step
from gpurun.install.transaction import Transaction
from gpurun.ledger import history, journal, reservations, tickets
from gpurun.model.ticket import Record
from gpurun.report import records
from gpurun.state.machine import Machine

# An empty file. A later import takes only the records that end after its time.
_DONE = f"{paths.ENFORCED_LEDGER}/history-imported"


def steps() -> list[Step]:
    """The step for a switch to enforced mode, or for an upgrade from version 0.1.0, which read both ledgers."""
    if os.path.exists(paths.LAUNCHER) and os.path.exists(_DONE):
        return []
    return [Step(f"copy any job history in {files.DEFAULT_LEDGER} to {paths.ENFORCED_LEDGER}", _import)]


def note_fence_removed(changes: Transaction) -> None:
    """Keep a later import from taking what users have written while the machine was in enforced mode."""
    if os.path.exists(_DONE):
        changes.write(_DONE, b"")


def cooperative_ledger() -> Machine | None:
    """None if there is none. Any user can put something else at its path, which must not stop an install."""
    with log.on_failure("nothing is taken over from the cooperative ledger", LedgerError):
        machine = open_ledger(files.DEFAULT_LEDGER, lenient=True, create=False)
        return machine if machine.folder.exists else None
    return None


def has_own_history() -> bool:
    """Whether any job has ended in enforced mode."""
    if not os.path.isdir(paths.ENFORCED_LEDGER):
        return False
    return bool(journal.files(open_ledger(paths.ENFORCED_LEDGER, lenient=True).folder, history.KIND))


def _import(changes: Transaction) -> None:
    if cooperative := cooperative_ledger():
        copier = _Copier(changes)
        for file in history.files(cooperative.folder):
            copier.copy(reversed(list(history.read(file))))
        copier.copy(records.unrecorded(cooperative))
    changes.write(_DONE, b"")


class _Copier:
    """Copies each record once, unless its id is root's already, or its end is out of range."""

    def __init__(self, changes: Transaction) -> None:
        enforced = open_ledger(paths.ENFORCED_LEDGER, lenient=True).folder
        self._changes = changes
        self._roots_ids = {record.id for file in history.files(enforced) for record in history.read(file)}
        self._roots_ids |= {tickets.id_in(name, reservations.SUFFIX) or 0 for name in enforced.names()}
        self._since = os.stat(_DONE).st_mtime if os.path.exists(_DONE) else 0.0
        self._copied: set[tuple[int, int, float]] = set()

    def copy(self, found: Iterable[Record]) -> None:
        """Write one file for each user."""
        now = time.time()
        by_user: defaultdict[int, list[Record]] = defaultdict(list)
        for record in found:
            key = record.uid, record.id, record.ended
            if record.id not in self._roots_ids and self._since <= record.ended <= now and key not in self._copied:
                self._copied.add(key)
                by_user[record.uid].append(record)
        for uid, own in by_user.items():
            path = f"{paths.ENFORCED_LEDGER}/{history.IMPORTED}.{uid}.{os.urandom(6).hex()}"
            self._changes.write(path, b"".join(codec.stored(record, history.VERSION) for record in own))
            last_end = max(record.ended for record in own)
            os.utime(path, (last_end, last_end))  # Readers take a file's time for that of its last record.
