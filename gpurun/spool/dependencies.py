"""The jobs that a row waits for, through --after and --after-any."""

from collections.abc import Iterable
from typing import NamedTuple

from gpurun.spool.database import Spool
from gpurun.spool.rows import ENDED, Row

# The dependencies of held rows are left for later.
_DUE = """FROM dependencies INDEXED BY due CROSS JOIN jobs ON key = job
    WHERE due AND owner = ? AND held IS NULL AND cause IS NULL"""


class Dependency(NamedTuple):
    """The row `job` waits for the job with the id `on_id`."""

    job: int
    on_id: int
    must_succeed: bool


def replace(spool: Spool, key: int, job_ids: Iterable[int], *, must_succeed: bool) -> None:
    """Set the jobs that a row waits for in one of the two ways."""
    spool.execute("DELETE FROM dependencies WHERE job = ? AND must_succeed = ?", key, must_succeed)
    for job_id in job_ids:
        target = spool.find(job_id)
        is_due = target is None or target.state == ENDED
        spool.execute("INSERT OR REPLACE INTO dependencies VALUES (?, ?, ?, ?)", key, job_id, must_succeed, is_due)
    _count(spool, key)


def remove(spool: Spool, met: Dependency) -> None:
    spool.execute("DELETE FROM dependencies WHERE job = ? AND on_id = ?", met.job, met.on_id)
    _count(spool, met.job)


def _count(spool: Spool, key: int) -> None:
    spool.update(key, blockers=spool.value("SELECT count(*) FROM dependencies WHERE job = ?", key))


def note_end(spool: Spool, row: Row) -> None:
    """Have the rows that wait for this one checked. Its own dependencies stay, in case it is retried."""
    spool.execute("UPDATE dependencies SET due = 0 WHERE job = ?", row.key)
    live = "SELECT 1 FROM jobs WHERE key = job AND state != 'ended'"
    spool.execute(f"UPDATE dependencies SET due = 1 WHERE on_id = ? AND EXISTS ({live})", row.id)


def due_targets(spool: Spool, owner: int) -> list[int]:
    """The ids of the jobs that this owner's rows wait for, and that may have ended."""
    targets = "SELECT DISTINCT on_id AS target FROM dependencies INDEXED BY due WHERE due"
    return spool.column(f"SELECT target FROM ({targets}) WHERE EXISTS (SELECT 1 {_DUE} AND on_id = target)", owner)


def due(spool: Spool, owner: int, on_id: int) -> list[Dependency]:
    return list(
        map(Dependency._make, spool.execute(f"SELECT job, on_id, must_succeed {_DUE} AND on_id = ?", owner, on_id))
    )


def of(spool: Spool, key: int) -> list[Dependency]:
    return list(
        map(Dependency._make, spool.execute("SELECT job, on_id, must_succeed FROM dependencies WHERE job = ?", key))
    )


def dependents(spool: Spool, rows: Iterable[Row], condition: str) -> list[Row]:
    """The rows that meet `condition` and wait for any of `rows`, directly or through each other, by their ids."""
    found: dict[int, Row] = {}
    pending = [row.id for row in rows]
    while pending:
        for row in spool.rows(f"key IN (SELECT job FROM dependencies WHERE on_id = ?) AND {condition}", pending.pop()):
            if row.key not in found:
                found[row.key] = row
                pending.append(row.id)
    return sorted(found.values(), key=lambda row: row.id)
