"""Which of a dispatcher's rows are next. These queries use indices, so they stay quick however long the queue is."""

import time

from gpurun.model.ticket import Progress
from gpurun.spool.database import Spool
from gpurun.spool.rows import Row

LIVE = "state != 'ended' AND kind != 'line'"
_READY = "kind = 'job' AND state = 'waiting' AND held IS NULL AND blockers = 0 AND begins IS NULL AND owner = ?1"
_IN_ORDER = "ORDER BY promoted DESC, id"
# This steps from each shape to the next, and takes the first job of each.
_FIRST_SHAPES = f"""
    WITH RECURSIVE shapes (name) AS (
        SELECT min(shape) FROM jobs INDEXED BY ready WHERE {_READY}
        UNION ALL
        SELECT (SELECT min(shape) FROM jobs INDEXED BY ready WHERE {_READY} AND shape > name) FROM shapes
        WHERE name IS NOT NULL
    )
    SELECT name FROM shapes CROSS JOIN jobs AS first
    ON first.key = (SELECT key FROM jobs INDEXED BY ready WHERE {_READY} AND shape = name {_IN_ORDER} LIMIT 1)
    {_IN_ORDER} LIMIT ?2
"""


def first_shapes(spool: Spool, owner: int, limit: int) -> list[str]:
    """The shapes of the jobs that could start, in the order of their first jobs."""
    return spool.column(_FIRST_SHAPES, owner, limit)


def first_jobs(spool: Spool, owner: int, shape: str, limit: int) -> list[Row]:
    keys = f"SELECT key FROM jobs INDEXED BY ready WHERE {_READY} AND shape = ?2 {_IN_ORDER} LIMIT ?3"
    return spool.rows(f"key IN ({keys}) {_IN_ORDER}", owner, shape, limit)


def active_sweeps(spool: Spool, owner: int, limit: int) -> list[Row]:
    """The sweeps that are being ended, and then those whose lines could start."""
    may_run = "held IS NULL AND blockers = 0 AND begins IS NULL"
    condition = f"{LIVE} AND owner = ? AND kind = 'sweep' AND (cause IS NOT NULL OR {may_run})"
    return spool.rows(f"{condition} ORDER BY cause IS NULL, promoted DESC, id LIMIT ?", owner, limit)


def first_lines(spool: Spool, sweep: int, limit: int) -> list[Row]:
    return spool.rows("sweep = ? AND state = 'waiting' AND begins IS NULL ORDER BY line LIMIT ?", sweep, limit)


def running_lines(spool: Spool, sweep: int) -> int:
    return int(spool.value("SELECT count(*) FROM jobs WHERE sweep = ? AND state = 'running'", sweep))


def live_between(spool: Spool, first_id: int, last_id: int) -> list[int]:
    """The keys of the jobs and sweeps with these ids that have not ended."""
    return spool.column(f"SELECT key FROM jobs INDEXED BY by_id WHERE id BETWEEN ? AND ? AND {LIVE}", first_id, last_id)


def counts(spool: Spool, sweep: int) -> Progress:
    count = "(SELECT count(*) FROM jobs WHERE sweep = ?1 AND state = '{}')"
    query = f"SELECT total, done, {count.format('ended')}, {count.format('running')} FROM jobs WHERE key = ?1"
    return Progress._make(spool.execute(query, sweep)[0])


def begin_due(spool: Spool) -> list[int]:
    """Clear the times to begin that have come, and return the keys of their rows."""
    return clear_begins(spool, "begins <= ?", time.time())


def clear_begins(spool: Spool, condition: str, *values: object) -> list[int]:
    """Let the rows that meet this SQL condition begin now, and return their keys."""
    keys = spool.column(f"SELECT key FROM jobs WHERE {condition}", *values)
    if keys:
        with spool.transaction():
            spool.execute(f"UPDATE jobs SET begins = NULL WHERE {condition}", *values)
    return keys


def expired(spool: Spool, owner: int) -> list[Row]:
    keys = "SELECT key FROM jobs INDEXED BY by_expiry WHERE expires <= ? AND owner = ? AND held IS NULL"
    return spool.rows(f"key IN ({keys})", time.time(), owner)


def has_work(spool: Spool, owner: int) -> bool:
    """Whether the owner must stay: it has a row that is not held by its user, or one that is only in its memory."""
    needs_owner = "held IS NULL OR held = 'operator' OR cause IS NOT NULL OR NOT stored"
    return bool(spool.value(f"SELECT 1 FROM jobs WHERE {LIVE} AND owner = ? AND ({needs_owner}) LIMIT 1", owner))
