"""Copying the cooperative ledger's history into root's ledger.

Anybody can add records to the cooperative ledger, so enforced mode does not read it. An install copies it once.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterable

from gpurun import codec, paths
from gpurun.client.mode import open_ledger
from gpurun.config import files
from gpurun.install.plan import Step
from gpurun.install.transaction import Transaction
from gpurun.ledger import history, journal
from gpurun.model.ticket import Record
from gpurun.report import records

_DONE = f"{paths.ENFORCED_LEDGER}/history-imported"  # An empty file.


def steps() -> list[Step]:
    """The step for a switch to enforced mode, or for an upgrade from version 0.1.0, which read both ledgers."""
    if os.path.exists(paths.LAUNCHER) and os.path.exists(_DONE):
        return []
    return [Step(f"copy any job history in {files.DEFAULT_LEDGER} to {paths.ENFORCED_LEDGER}", _import)]


def _import(changes: Transaction) -> None:
    enforced = open_ledger(paths.ENFORCED_LEDGER, lenient=True).folder
    cooperative = open_ledger(files.DEFAULT_LEDGER, lenient=True, create=False)
    known = {record.id for file in history.files(enforced) for record in history.read(file)}
    for file in history.files(cooperative.folder):
        _write(changes, reversed(list(history.read(file))), known)
    _write(changes, records.unrecorded(cooperative), known)
    changes.write(_DONE, b"")


def _write(changes: Transaction, found: Iterable[Record], known: set[int]) -> None:
    """Write a file for each user. A record is left out if root has its id already, or if it is from the future."""
    now = time.time()
    by_user: defaultdict[int, list[Record]] = defaultdict(list)
    for record in found:
        if record.id not in known and 0 <= record.ended <= now:
            by_user[record.uid].append(record)
    for uid, own in by_user.items():
        path = f"{paths.ENFORCED_LEDGER}/{history.IMPORTED}.{uid}.{os.urandom(6).hex()}"
        changes.write(path, b"".join(codec.stored(record, history.VERSION) for record in own))
        last_end = max(record.ended for record in own)
        os.utime(path, (last_end, last_end))  # Readers take a file's time for that of its last record.


def has_own_history() -> bool:
    """Whether any job has ended in enforced mode."""
    if not os.path.isdir(paths.ENFORCED_LEDGER):
        return False
    return bool(journal.files(open_ledger(paths.ENFORCED_LEDGER, lenient=True).folder, history.KIND))
