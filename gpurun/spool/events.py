"""The starts and ends whose hooks are still to be run. Each is stored with the change itself, so no crash loses it."""

from typing import NamedTuple

from gpurun.spool import payloads
from gpurun.spool.context import Context
from gpurun.spool.database import Spool
from gpurun.spool.rows import Row

# A hook runs only where its job could.
_DUE = """SELECT events.key, job, events.id, events.kind FROM events CROSS JOIN jobs ON jobs.key = job
    WHERE CASE WHEN stored THEN place = ? AND terms = ? ELSE owner = ? END ORDER BY events.key LIMIT ?"""


class Event(NamedTuple):
    """`kind` is a word from `model.hooks`."""

    key: int
    job: int  # The row's key.
    id: int
    kind: str


def add(spool: Spool, row: Row, kind: str) -> None:
    if row.handling.has_hooks:
        spool.execute("INSERT INTO events (job, id, kind) VALUES (?, ?, ?)", row.key, row.id, kind)


def due(spool: Spool, context: Context, owner: int | None, limit: int) -> list[Event]:
    """The oldest events that the dispatcher `owner`, or any other of this context, may take."""
    return list(map(Event._make, spool.execute(_DUE, *context, owner, limit)))


def take(spool: Spool, event: Event) -> bool:
    """Remove an event, before its hooks are run, so that they never run twice. False if another has taken it."""
    with spool.transaction():
        if not spool.value("SELECT 1 FROM events WHERE key = ?", event.key):
            return False
        spool.execute("DELETE FROM events WHERE key = ?", event.key)
        if (row := spool.row(event.job)) and row.succeeded:
            erase_payload_unless_needed(spool, row.key)
        return True


def erase_payload_unless_needed(spool: Spool, key: int) -> None:
    """Call this for a row that has succeeded. Its hooks need its environment until they have been taken."""
    if not spool.value("SELECT 1 FROM events WHERE job = ?", key):
        payloads.erase(spool, key)
