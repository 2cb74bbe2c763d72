"""The dispatcher: it owns rows of the spool, and offers the first few to the scheduler.

One process for each context does that for background jobs and sweeps. A sweep in the foreground is its own dispatcher.
"""

import os
from collections.abc import Callable, Iterable
from functools import partial

from gpurun import log, paths
from gpurun.background import conditions, job_logs, publishing, recovery
from gpurun.background.announcer import Announcer
from gpurun.background.conditions import Conditions
from gpurun.background.offers import Offer, Report
from gpurun.background.supervisor import Owner
from gpurun.background.sweep import Foreground, SweepRun
from gpurun.background.task_maker import TaskMaker
from gpurun.background.tasks import Fault, Started
from gpurun.background.window import MAX_TICKETS, Window
from gpurun.client.mode import open_queue
from gpurun.control.queue import Queue
from gpurun.errors import Cancelled, GpurunError, LedgerError, Unavailable, UsageError
from gpurun.host import limits, system
from gpurun.host.loop import Loop
from gpurun.ledger.folder import MUTEX
from gpurun.model import ticket as causes
from gpurun.protocol.messages import Notice, Queued, Refused
from gpurun.spool import queries, transitions, writers
from gpurun.spool.database import Damaged, Spool, SpoolError
from gpurun.spool.rows import ENDED, LINE, Row
from gpurun.spool.transitions import Result
from gpurun.spool.wakeups import Wakeups
from gpurun.spool.writers import Writer
from gpurun.text import first_sentence

_TICK = 1.0
_PAUSE = 2.0
_MAX_NOTE_LENGTH = 500
_UNCHECKED = object()


class Dispatcher:
    """Keeps the tickets in line with the rows, whoever has changed those."""

    def __init__(self, loop: Loop, spool: Spool, revive: Callable[[], object] | None) -> None:
        """A supervisor calls `revive` if this process dies."""
        self.loop = loop
        self.spool = spool
        self.lock = spool.take_lock()
        self.writer = Writer(spool, self.lock)
        self.tasks = TaskMaker(spool)
        self.announcer = Announcer(spool, self.lock)
        self.offers: dict[int, Offer] = {}  # These three are by the row's key.
        self.sweeps: dict[int, SweepRun] = {}
        self.listeners: dict[int, Callable[[Report | None], None]] = {}  # Each takes a new job's first reports.
        self.after_update: Callable[[], object] = lambda: None
        self.damaged: Damaged | None = None
        self._revive = revive
        self._is_enforced = paths.is_enforced()
        self._queue = open_queue(lenient=True)
        self._window = Window(spool, self.lock, self.offers, self.sweeps)
        self._conditions = Conditions(spool, self.lock)
        self._wakeups = Wakeups(loop, self.lock, self.wake)
        self._pause: float | None = None  # After a fault such as a full disk, no job is offered until then.
        self._logged = ""
        self._notes: dict[int, str] = {}  # By key, for the listings of the rows that a fault holds up.
        self._unpublished: set[int] = set()
        self._with_tickets: set[int] = set()  # Ended rows that are still listed, and are published again later.
        self._ledger: object = _UNCHECKED  # These two tell when the ledger or our listings have changed.
        self._backlog_stamp: object = None
        self._next_ledger_check = 0.0

    @property
    def queue(self) -> Queue:
        if self._is_enforced != paths.is_enforced():  # Our rows are then listed in the other ledger.
            self._queue, self._is_enforced = open_queue(lenient=True), paths.is_enforced()
        return self._queue

    @property
    def is_busy(self) -> bool:
        is_unchecked = self._ledger is _UNCHECKED and self.spool.in_place
        has_news = self._unpublished or self._with_tickets or self.announcer.has_work
        return bool(self.offers or self.sweeps or has_news or is_unchecked)

    @property
    def is_settled(self) -> bool:
        """Whether no ticket is on its way into or out of the ledger."""
        return all(offer.has_reported and not offer.is_leaving for offer in self.offers.values())

    def would_offer(self, shape: str) -> bool:
        """Whether a job of this shape that is submitted now would get a ticket at once."""
        return self._pause is None and self._window.has_room_for(shape)

    def wake(self) -> None:
        self.loop.soon(self.update)

    def publish(self, *keys: int) -> None:
        """Have the next update publish these rows."""
        self._unpublished.update(keys)

    def publish_all(self) -> None:
        """Have the ledger checked in full soon, because a change to it may or may not have been made."""
        self._ledger = _UNCHECKED

    def update(self) -> None:
        """Do whatever is due."""
        self.loop.schedule(self.update, system.now() + _TICK)
        self._attempt(self._restore_spool)
        if self.spool.in_place and (self._pause is None or system.now() >= self._pause):
            self._attempt(self._dispatch)
        for sweep in list(self.sweeps.values()):
            self._attempt(sweep.update)
        self._attempt(self._publish)
        self._attempt(self._announce)
        if self.is_settled:
            self._wakeups.answer()
        self.after_update()

    def _restore_spool(self) -> None:
        if not self.spool.in_place and (self.offers or queries.has_work(self.spool, self.lock)):
            self.spool.restore()

    def _dispatch(self) -> None:
        self.writer.begin()
        if self._pause:
            self.spool.require_writable()
        if system.now() >= self._next_ledger_check:
            self._next_ledger_check = system.now() + _TICK / 2
            self._check_ledger()
        offered = {offer.row.sweep or key for key, offer in self.offers.items()}
        self.publish(*self._conditions.check_dependencies(self.queue.machine), *self._conditions.check_times(offered))
        for row in queries.active_sweeps(self.spool, self.lock, MAX_TICKETS):
            if row.key not in self.sweeps:
                self._begin_sweep(row)
        self._adjust_offers(self._window.rows())
        if self._pause and system.now() >= self._pause + _PAUSE:  # The fault has not come back.
            self._pause = None
            self._clear_note(*self._notes)

    def _check_ledger(self) -> None:
        """Look for ended jobs that have no supervisor, for operators' orders, and for listings that were deleted."""
        spool, machine = self.spool, self.queue.machine
        if os.path.isdir(machine.folder.path) or queries.has_work(spool, self.lock):
            machine.folder.refresh()
        self.publish(*recovery.finish_unsupervised(spool, machine))
        self._unpublished |= self._with_tickets
        mutex = machine.folder.status(MUTEX)  # It is a new file after the ledger has been deleted or emptied.
        ledger = (mutex.st_ino, mutex.st_ctime_ns) if mutex else None
        if ledger != self._ledger or writers.dead(spool):
            self._with_tickets = publishing.publish_all(spool, self.queue)
            self._ledger = ledger
        stamp = machine.backlog.stamp(os.geteuid())
        if stamp != self._backlog_stamp:
            self.publish(*conditions.obey_orders(spool, machine), *publishing.unlisted(spool, machine))
            self._backlog_stamp = stamp

    def _publish(self) -> None:
        # A sweep's record comes after its report, which is in its log.
        keys = {key for key in self._unpublished if key not in self.sweeps or not self.sweeps[key].is_reporting}
        if keys:
            left = publishing.publish(self.spool, self.queue, sorted(keys), self._notes)
            self._with_tickets = (self._with_tickets - keys) | left
        self._unpublished -= keys

    def _announce(self) -> None:
        self.announcer.has_work = self.announcer.has_work and self.spool.in_place
        if self.spool.in_place:
            self.announcer.update(self.queue.machine, self.offers.values())

    # Sweeps.

    def run_sweep(self, row: Row, foreground: Foreground | None) -> SweepRun:
        self.sweeps[row.key] = SweepRun(self, row, foreground)
        return self.sweeps[row.key]

    def _begin_sweep(self, row: Row) -> None:
        try:
            self.run_sweep(row, None)
        except SpoolError:
            raise
        except GpurunError as error:  # Its log cannot be opened.
            if error.transient:
                self._explain_pause(error, [row.key])
            elif not self._replace_log(row, error):
                transitions.close(self.spool, row, Result(causes.LEFT, detail=first_sentence(error)))
                self.publish(row.key)

    # Offers.

    def _adjust_offers(self, rows: list[Row]) -> None:
        wanted = {row.key: row for row in rows}
        for key, offer in self.offers.items():
            is_current = key in wanted and self._window.is_current(offer, wanted[key])
            if offer.is_waiting and not is_current and key not in self.listeners and not self._has_started(key):
                offer.withdraw()
        for row in rows:  # One at a time, or they would race each other to the keeper, and start out of order.
            if row.key in self.offers or not self.is_settled or self._window.is_deferred(row):
                continue
            if self._window.may_fork:
                self._try_offer(row)
            elif row.sweep and all(offer.is_running for offer in self.offers.values()):
                self.sweeps[row.sweep].say_once(self._window.limit_notice)

    def _has_started(self, key: int) -> bool:
        """The spool knows that before the supervisor has reported it."""
        row = self.spool.row(key)
        return row is not None and row.run is not None

    def _try_offer(self, row: Row) -> None:
        """A fault of one job or sweep must not keep the others from their turn."""
        machine, top = self.queue.machine, row.sweep or row.key
        try:
            if row.kind != LINE and machine.folder.has(f"{row.id}.json") and row.id in machine.scan().live:
                raise LedgerError("processes of its last run are still alive.")
            self.offer(row)
        except SpoolError:
            raise
        except GpurunError as error:
            if row.kind == LINE or error.transient:
                self._window.defer(top)
                self._explain_pause(error, [top])
            elif not self._replace_log(row, error):
                self._refuse(row, error)
            self.wake()

    def offer(self, row: Row, *, wait: bool = True) -> None:
        owner = Owner(self.spool.path, self.lock, self.queue.machine.backlog, self._revive)
        task = self.sweeps[row.sweep or 0].task_for(row) if row.kind == LINE else self.tasks.for_job(row, wait)
        self.offers[row.key] = Offer(self.loop, row, task, owner, self._take_report)

    def _replace_log(self, row: Row, error: GpurunError) -> bool:
        """Give the row a log in the usual folder if its own can no longer be opened. Returns whether that was done."""
        if not row.handling.named_log:
            return False
        path = f"{job_logs.new_name()}.log"
        with open(job_logs.open_log(path), "wb") as file:
            file.write(os.fsencode(f"gpurun: {first_sentence(error)}, so the output is here instead.\n"))
        options = row.request._replace(log=path), row.handling._replace(named_log=False)
        with self.spool.transaction():
            self.spool.update(row.key, **transitions.option_columns(*options))
        self.publish(row.key)
        return True

    def _take_report(self, offer: Offer, report: Report | None) -> None:
        key, sweep = offer.row.key, self.sweeps.get(offer.row.sweep or 0)
        if report is None:
            del self.offers[key]
            self._attempt(partial(self._note_exit, offer))
        elif sweep:
            self._attempt(partial(sweep.take_report, offer, report))
        if key in self.listeners:
            self.listeners[key](report)
        elif isinstance(report, Refused):
            self._attempt(partial(self._refuse, offer.row, report.error()))
        elif isinstance(report, Fault):
            self._begin_pause(LedgerError(report.text))
        if isinstance(report, Started | Queued) and self._pause is None:
            self._clear_note(offer.row.sweep or key)
        if not isinstance(report, Notice):
            self.wake()

    def _note_exit(self, offer: Offer) -> None:
        if not offer.has_finished and not offer.is_leaving:  # It was killed, or has seen an operator's order.
            self._next_ledger_check, self._backlog_stamp = 0.0, None
        if offer.row.kind != LINE:
            self.publish(offer.row.key)
            row = self.spool.row(offer.row.key)
            if row is None or row.state == ENDED:
                self.tasks.forget(offer.row.key)
                self._clear_note(offer.row.key)
        if not offer.has_reported and not offer.is_leaving:
            raise LedgerError("a supervisor has died.")

    def _refuse(self, row: Row, error: GpurunError) -> None:
        """The keeper has refused the row, or it cannot be offered."""
        reason = first_sentence(error)
        self.publish(row.sweep or row.key)
        if isinstance(error, Cancelled):
            transitions.end(self.spool, row.key, Result(causes.CANCELLED, detail=reason.partition(" was ")[2]))
        elif not isinstance(error, UsageError | Unavailable):  # The fault is the machine's, and may pass.
            self._window.defer(row.sweep or row.shape)
            self._explain_pause(error, [row.sweep or row.key])
        elif row.sweep:
            self.sweeps[row.sweep].refuse(error)
        elif isinstance(error, Unavailable):
            transitions.end(self.spool, row.key, Result(causes.WAIT_TIMEOUT))
        else:
            transitions.end(self.spool, row.key, Result(causes.LEFT, detail=reason))

    # Faults that may pass.

    def _attempt(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Damaged as error:
            self.damaged = error
        except GpurunError as error:
            self._begin_pause(error)
        except (OSError, MemoryError, RuntimeError) as error:  # The last is for a thread that cannot start.
            self._begin_pause(limits.explain(error) or LedgerError(f"{error}."))

    def _begin_pause(self, error: GpurunError) -> None:
        """A pause is never prolonged, so that there is always another try."""
        if self._pause is None or system.now() >= self._pause:
            self._pause = system.now() + _PAUSE
            self._explain_pause(error, {*self.sweeps, *(offer.row.sweep or key for key, offer in self.offers.items())})

    def _explain_pause(self, error: GpurunError, keys: Iterable[int]) -> None:
        """Say why these jobs and sweeps do not go on, unless that has been said."""
        note = f"it is paused: {first_sentence(error)}"[:_MAX_NOTE_LENGTH]
        if note != self._logged:
            self._logged = note
            log.warning("background jobs are paused", error)
        for key in keys:
            if self._notes.get(key) != note:
                self._notes[key] = note
                self.publish(key)
                if key in self.sweeps:
                    self.sweeps[key].say(f"the sweep will go on when this is fixed: {error}")

    def _clear_note(self, *keys: int) -> None:
        self.publish(*(key for key in keys if self._notes.pop(key, None)))
