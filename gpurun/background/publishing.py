"""Bringing the ledger's backlog into line with the spool. The spool decides, so this can be repeated at any time."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from gpurun import codec
from gpurun.control.queue import Queue
from gpurun.host import processes, system
from gpurun.model import listing as holds
from gpurun.model.listing import Listing, Outcome, public
from gpurun.model.ticket import LOST, Job, Progress
from gpurun.spool import dependencies, queries, transitions, writers
from gpurun.spool.database import Spool
from gpurun.spool.rows import ENDED, JOB, LINE, RUNNING, SWEEP, Row
from gpurun.state import explain
from gpurun.state.machine import Machine

T = TypeVar("T", Listing, Outcome)
_ROWS_AT_ONCE = 512  # This bounds the memory, and the time for which a submission must wait.
_BATCH_SIZE = 32 << 10  # With one more listing, this still fits into a call to root.


def token(spool: Spool) -> str:
    """What a listing says of its spool."""
    return hashlib.sha256(os.fsencode(spool.path)).hexdigest()[:8]


def publish(spool: Spool, queue: Queue, keys: Iterable[int], notes: Mapping[int, str] | None = None) -> set[int]:
    """Publish these rows. `notes` gives some of them, by key, a reason to wait that the spool does not know.

    Returns the keys of the ended rows that are still listed, because their tickets have yet to go.
    """
    keys, left = list(keys), set()
    for first in range(0, len(keys), _ROWS_AT_ONCE):
        with spool.publishing():
            queue.machine.folder.refresh()
            rows = [row for key in keys[first : first + _ROWS_AT_ONCE] if (row := spool.row(key)) and row.kind != LINE]
            listed = queue.machine.backlog.find_all({row.id for row in rows}, os.geteuid())
            left |= _publish(spool, queue, rows, listed, notes or {})
    return left


def publish_all(spool: Spool, queue: Queue) -> set[int]:
    """Publish every live row, and end the listings whose rows have ended or are gone. It returns as `publish` does."""
    dead_writers, backlog = writers.dead(spool), queue.machine.backlog
    with spool.publishing():  # No submission is between its listing and its row.
        queue.machine.folder.refresh()
        keys = dict(spool.execute(f"SELECT id, key FROM jobs WHERE {queries.LIVE} ORDER BY id"))
        others = backlog.ids(os.geteuid()) - keys.keys()
        ended = {job_id: row.key for job_id in sorted(others) if (row := spool.find(job_id))}
        gone = backlog.find_all(others - ended.keys(), os.geteuid()).values()
        detail = "it is no longer in its owner's spool"
        for outcomes in _batches(
            [Outcome(each.id, LOST, detail=detail) for each in gone if each.spool == token(spool)]
        ):
            queue.update_listings((), outcomes)
    left = publish(spool, queue, [*keys.values(), *ended.values()])
    if not left:
        writers.forget(spool, dead_writers)
    return left


def unlisted(spool: Spool, machine: Machine) -> list[int]:
    """The keys of the live rows whose backlog file is missing, as after the ledger has been deleted."""
    return [
        key for first, last in machine.backlog.gaps(os.geteuid()) for key in queries.live_between(spool, first, last)
    ]


def _publish(
    spool: Spool, queue: Queue, rows: Collection[Row], listed: Mapping[int, Listing], notes: Mapping[int, str]
) -> set[int]:
    changed, ended = _differences(spool, rows, listed, notes)
    taken = [job_id for listings in _batches(changed) for job_id in queue.update_listings(listings, ())]
    for outcomes in _batches(ended):
        queue.update_listings((), outcomes)
    for job_id in taken:
        if displaced := spool.find(job_id):
            _renumber(spool, queue, displaced)
    left = queue.machine.backlog.find_all({outcome.id for outcome in ended}, os.geteuid())
    return {row.key for row in rows if row.id in left}


def _differences(
    spool: Spool, rows: Collection[Row], listed: Mapping[int, Listing], notes: Mapping[int, str]
) -> tuple[list[Listing], list[Outcome]]:
    """The listings to write, and the listed jobs to end."""
    own, changed, ended = token(spool), [], []
    for row in rows:
        old = listed.get(row.id)
        if row.state == ENDED:
            if old and old.spool == own and spool.find(row.id) == row:  # Its id may be a later row's by now.
                if row.kind == SWEEP and row.started and not old.started:
                    changed.append(old._replace(started=row.started))
                ended.append(Outcome(row.id, row.cause or LOST, row.status, row.detail, _progress(spool, row)))
        elif row.kind != JOB or row.state != RUNNING:  # Its keeper may have unlisted a running job a moment ago.
            new = listing_of(spool, row, old, notes.get(row.key))
            if old is None or _shown(new) != _shown(old):
                changed.append(new)
    return changed, ended


def _renumber(spool: Spool, queue: Queue, row: Row) -> None:
    """Scripts may wait for the old id, so the job is held until its owner has seen the new one."""
    held = row.held if row.foreground else holds.RENUMBERED
    job_id = queue.add_listing(listing_of(spool, row._replace(held=held)))
    with spool.transaction():
        transitions.renumber(spool, row, job_id)
        spool.update(row.key, held=held)


def listing_of(spool: Spool, row: Row, old: Listing | None = None, note: str | None = None) -> Listing:
    request, process = public(row.request._replace(promoted=row.promoted, command=row.shown_command)), None
    if row.foreground:
        process = own_process() if spool.is_own(row.owner) else old.process if old else None
    reason = note or _reason(spool, row)
    return Listing(
        row.id,
        os.geteuid(),
        request,
        round(row.submitted, 3),
        token(spool),
        system.boot_id(),
        held=None if row.held == holds.BY_OPERATOR else row.held,
        reason=reason,
        begins=row.begins,
        is_sweep=row.kind == SWEEP,
        started=row.started if row.kind == SWEEP else None,
        process=process,
        progress=_progress(spool, row),
    )


def own_process() -> Job:
    process = processes.process(os.getpid())
    return Job(namespace=system.pid_namespace(), pid=os.getpid(), start=process.start if process else 0)


def _reason(spool: Spool, row: Row) -> str:
    if row.blockers:
        waits = dependencies.of(spool, row.key)
        after = [each.on_id for each in waits if each.must_succeed]
        return explain.dependencies(after, [each.on_id for each in waits if not each.must_succeed])
    if row.kind == SWEEP and row.started:
        counts = queries.counts(spool, row.key)
        return explain.sweep_progress(counts.done, counts.failed, counts.left + counts.running)
    if row.kind == JOB and row.failures and row.begins:
        return f"attempt {row.attempts} has failed"
    return ""


def _progress(spool: Spool, row: Row) -> Progress | None:
    return queries.counts(spool, row.key) if row.kind == SWEEP else None


def _shown(listing: Listing) -> Listing:
    """The listing without the fields that the ledger sets, and that of the deadline, whose clock drifts."""
    deadline = listing.request.deadline
    request = listing.request._replace(deadline=None if deadline is None else round(deadline))
    return listing._replace(request=request, submitted=0, order=None, ordered_by=0)


def _batches(items: Sequence[T]) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(codec.dumps(item))
        if size > _BATCH_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
