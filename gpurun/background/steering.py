"""Steering one's own background jobs. A command changes the spool and the ledger, and wakes the dispatchers."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

from gpurun import log
from gpurun.background import conditions, publishing, recovery, submit
from gpurun.client.mode import open_queue
from gpurun.config import files
from gpurun.control.queue import Queue
from gpurun.errors import GpurunError, UsageError
from gpurun.model import listing as holds
from gpurun.model.ticket import CANCELLED
from gpurun.protocol import words
from gpurun.protocol.context import own as own_context
from gpurun.spool import context, database, events, location, payloads, queries, transitions, wakeups, writers
from gpurun.spool.database import Damaged, Spool
from gpurun.spool.rows import ENDED, JOB, RUNNING, SWEEP, Row
from gpurun.spool.transitions import Result
from gpurun.spool.writers import Writer
from gpurun.state import outcomes


def revive(say: Callable[[str], None]) -> None:
    """If this user has a spool, see to the rows whose dispatcher has died."""
    if where := location.existing():
        wakeups.await_submissions(own_context())
        try:
            with closing(Spool(where.path)) as spool:
                if _needs_ledger(spool) or os.path.isdir(files.ledger_path()):
                    Steering(spool, open_queue(lenient=True)).recover()
                else:  # A command that only looks must not create the ledger.
                    payloads.forget_old_jobs(spool)
        except Damaged as error:
            say(str(error))
            with closing(database.open_checked(where.path, say)) as spool:
                publishing.publish_all(spool, open_queue(lenient=True))


def _needs_ledger(spool: Spool) -> bool:
    return bool(spool.rows(f"{queries.LIVE} LIMIT 1") or events.due(spool, context.own(), None, 1))


def open_own(queue: Queue) -> "Steering | None":
    where = location.existing()
    return Steering(Spool(where.path), queue) if where else None


class Steering:
    """This user's spool, opened by gpuctl."""

    def __init__(self, spool: Spool, queue: Queue) -> None:
        self.spool = spool
        self.queue = queue
        self.context = context.own()
        self._writer = Writer(spool, spool.take_lock())

    def recover(self) -> None:
        spool, machine = self.spool, self.queue.machine
        payloads.forget_old_jobs(spool)
        changed = recovery.recover(spool, self.queue, self.context)
        if recovery.has_ownerless(spool):
            changed += conditions.obey_orders(spool, machine) + publishing.unlisted(spool, machine)
        if changed or writers.dead(spool):
            publishing.publish_all(spool, self.queue)
        if recovery.has_adoptable(spool, self.context) or events.due(spool, self.context, None, 1):
            with closing(submit.connect()) as connection:
                connection.socket.sendall(words.encode(words.RECOVER))
                submit.follow(connection)

    def apply(self, rows: Sequence[Row]) -> None:
        """Make the ledger and the dispatchers follow a change of these rows."""
        with log.on_failure("cannot update the backlog yet", GpurunError):  # The next command or dispatcher will.
            if not publishing.publish(self.spool, self.queue, [row.key for row in rows]):
                self._writer.end()
        wakeups.wake(row.owner for row in rows)
        self.recover()

    def begin(self) -> None:
        """Call this before a change that `apply` is to publish."""
        self._writer.begin()

    @contextmanager
    def changing(self) -> Iterator[None]:
        self.begin()
        with self.spool.transaction():
            yield

    def current(self, rows: Iterable[Row]) -> list[Row]:
        """The same rows as they are now. Call this in a transaction."""
        return [now for row in rows if (now := self.spool.row(row.key))]

    def hold(self, rows: Sequence[Row]) -> list[Row]:
        """Returns the rows that are held now. The others have started."""
        with self.changing():
            held = [row for row in rows if transitions.hold(self.spool, row.key, holds.BY_OWNER)]
        self.apply(held)
        return held

    def release(self, rows: Sequence[Row], *, here: bool) -> None:
        with self.changing():
            for row in self.current(rows):
                if row.held and row.held != holds.BY_OPERATOR:
                    transitions.release(self.spool, row)
                    self.take_here(row, here=here)
        self.apply(rows)

    def is_elsewhere(self, row: Row) -> bool:
        """Whether the row is from another container or allocation, and has no dispatcher there."""
        return row.place != self.context.place and (row.state == ENDED or not self.spool.is_alive(row.owner))

    def take_here(self, row: Row, *, here: bool) -> None:
        """Let this context's dispatcher run a row that has no owner. With `here`, even one from another place."""
        if row.state != ENDED and self.spool.is_alive(row.owner):
            return
        if row.place != self.context.place:
            if not here:
                raise UsageError(elsewhere([row]))
            request = row.request._replace(allocation=None, mask=None)
            self.spool.update(row.key, **transitions.option_columns(request, row.handling))
        self.spool.update(row.key, owner=None, foreground=False, **self.context._asdict())

    def promote(self, rows: Sequence[Row]) -> None:
        """They go before all others, and keep their order among themselves."""
        with self.changing():
            rank = self.spool.value(f"SELECT max(promoted) + 1 FROM jobs WHERE {queries.LIVE}")
            for row in rows:
                self.spool.update(row.key, promoted=rank or 1)
        self.apply(rows)

    def cancel(self, rows: Sequence[Row], reason: str) -> dict[int, str]:
        """Returns what happened to each job, by its id, worded to follow "job 41"."""
        detail = outcomes.cancelled_by(os.geteuid(), reason)
        with self.changing():  # All at once, or a later one would get the ticket of an earlier one.
            rows = self.current(rows)
            for row in rows:
                has_begun = row.kind == SWEEP and not row.blockers and not row.begins
                self._let_hooks_run_here(row)
                transitions.end(self.spool, row.key, Result(CANCELLED, -signal.SIGTERM if has_begun else None, detail))
        answers = {row.id: "cancelled" if row.state == RUNNING else "cancelled before it started" for row in rows}
        answers |= {row.id: "had just ended" for row in rows if row.state == ENDED}
        wakeups.wake(row.owner for row in rows)  # The waiters leave the queue before a GPU becomes free.
        for row in rows:
            if row.kind == JOB and row.state == RUNNING:
                answers[row.id] = self.queue.cancel(row.id, reason)
            elif row.kind == SWEEP and not self.spool.is_alive(row.owner):
                for line in self.spool.rows("sweep = ? AND state = ?", row.key, RUNNING):
                    self.queue.cancel(line.id, reason)
        self.apply([row for row in rows if row.kind == JOB])
        return answers

    def _let_hooks_run_here(self, row: Row) -> None:
        """Let this context's dispatcher run the hooks of a row that has no owner, as it would after a release."""
        if row.handling.has_hooks and row.place == self.context.place and not self.spool.is_alive(row.owner):
            self.spool.update(row.key, terms=self.context.terms)


def elsewhere(rows: Sequence[Row]) -> str:
    """The message about rows that must not run in this place."""
    job_ids = " ".join(str(row.id) for row in rows[:10])
    return (
        f"job {job_ids} was queued in another container or batch allocation, and does not run outside it.\n"
        "Give this command there. To run the job here all the same, add --here."
    )
