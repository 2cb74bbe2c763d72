"""The dispatcher: it owns rows of the spool, and offers the scheduler the first few of each kind.

One process for each context does that for background jobs and sweeps. A sweep in the foreground is its own dispatcher.
"""

import os
import resource
from collections.abc import Callable, Iterator
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from gpurun import log, paths
from gpurun.background import conditions, publishing, recovery
from gpurun.background.conditions import Conditions
from gpurun.background.offers import Offer, Report
from gpurun.background.supervisor import Owner
from gpurun.background.sweep import Foreground, SweepRun
from gpurun.background.task_maker import TaskMaker
from gpurun.background.tasks import Started
from gpurun.background.wakeups import Wakeups
from gpurun.client.mode import open_queue
from gpurun.control.queue import Queue
from gpurun.errors import Cancelled, GpurunError, LedgerError, Unavailable, UsageError
from gpurun.host import limits, system
from gpurun.host.loop import Loop
from gpurun.model import ticket as causes
from gpurun.protocol.messages import Notice, Refused
from gpurun.spool import selection, transitions
from gpurun.spool.database import Damaged, Spool
from gpurun.spool.rows import ENDED, LINE, Row
from gpurun.spool.transitions import Result
from gpurun.text import counted

TICKETS_FOR_EACH = 3  # For each shape and sweep: enough to leave no GPU idle.
_MAX_TICKETS = 32
_MAX_RUNNING_WITHOUT_GPU = 32
_TICK = 1.0
_PAUSE = 2.0
_SPARE_PROCESSES = 12  # Under a limit on processes: for the user's shell and for gpurun's other processes.
_PROCESSES_FOR_EACH = 4  # A supervisor, a command, and two that the command may start.


class Trouble(NamedTuple):
    """Why no job is offered, and until when."""

    error: GpurunError
    until: float


class Dispatcher:
    """Keeps the tickets in line with the rows, whoever has changed those."""

    def __init__(self, loop: Loop, spool: Spool, revive: Callable[[], object] | None) -> None:
        self.loop = loop
        self.spool = spool
        self.lock = spool.take_lock()
        self.tasks = TaskMaker(spool)
        self.offers: dict[int, Offer] = {}  # These two are by the row's key.
        self.sweeps: dict[int, SweepRun] = {}
        self.listeners: dict[int, Callable[[Report | None], None]] = {}  # Each hears of one row's next offer first.
        self.damaged: Damaged | None = None
        self._revive = revive
        self._is_enforced = paths.is_enforced()
        self._queue = open_queue(lenient=True)
        self._conditions = Conditions(spool, self.lock)
        self._wakeups = Wakeups(loop, self.lock, self.wake)
        self._trouble: Trouble | None = None
        self._noted: dict[int, str] = {}  # The rows whose listings tell of the trouble.
        self._unpublished: set[int] = set()
        self._backlog_stamp: object = None
        self._next_check = 0.0
        self._max_offers = _max_offers()

    @property
    def queue(self) -> Queue:
        if self._is_enforced != paths.is_enforced():  # Our rows are then listed in the other ledger.
            self._queue, self._is_enforced = open_queue(lenient=True), paths.is_enforced()
        return self._queue

    @property
    def is_busy(self) -> bool:
        return bool(self.offers or self.sweeps or self._unpublished)

    def wake(self) -> None:
        self.loop.soon(self.update)

    def publish(self, *keys: int) -> None:
        """Have the next update publish these rows."""
        self._unpublished.update(keys)

    def update(self) -> None:
        """Do whatever is due."""
        self.loop.schedule(self.update, system.now() + _TICK)
        self._attempt(self._restore_spool)
        if self._trouble is None or system.now() >= self._trouble.until:
            self._attempt(self._dispatch)
        for sweep in list(self.sweeps.values()):
            self._attempt(sweep.update)
        self._attempt(self._publish)
        if self._is_settled:
            self._wakeups.answer()

    @property
    def _is_settled(self) -> bool:
        """Whether no ticket is on its way into or out of the ledger."""
        return all(offer.has_reported and not offer.is_leaving for offer in self.offers.values())

    def _attempt(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Damaged as error:
            self.damaged = error
        except GpurunError as error:
            self._pause(error)
        except (OSError, MemoryError, RuntimeError) as error:  # The last is for a thread that cannot start.
            self._pause(limits.explain(error) or LedgerError(f"{error}."))

    def _restore_spool(self) -> None:
        if not self.spool.in_place and (self.offers or selection.has_work(self.spool, self.lock)):
            self.spool.restore()

    def _dispatch(self) -> None:
        spool, machine = self.spool, self.queue.machine
        if not spool.in_place:
            return
        if self._trouble:
            spool.require_writable()
        if system.now() >= self._next_check:
            self._next_check = system.now() + _TICK / 2
            self._check_ledger()
        offered = {offer.row.sweep or key for key, offer in self.offers.items()}
        self.publish(*self._conditions.check_dependencies(machine), *self._conditions.check_times(offered))
        for row in selection.active_sweeps(spool, self.lock, _MAX_TICKETS):
            if row.key not in self.sweeps:
                self._begin_sweep(row)
        self._offer(list(islice(self._candidates(), _MAX_TICKETS)))

    def _check_ledger(self) -> None:
        """Look for ended jobs that have no supervisor, for operators' orders, and for listings that were deleted."""
        spool, machine = self.spool, self.queue.machine
        if os.path.isdir(machine.folder.path) or selection.has_work(spool, self.lock):
            machine.folder.refresh()
        self.publish(*recovery.finish_unsupervised(spool, machine))
        stamp = machine.backlog.stamp(os.geteuid())
        if stamp != self._backlog_stamp:
            self.publish(*conditions.obey_orders(spool, machine))
            for first, last in machine.backlog.gaps(os.geteuid()):
                self.publish(*selection.live_between(spool, first, last))
            self._backlog_stamp = stamp

    # Offers.

    def _candidates(self) -> Iterator[Row]:
        """The rows that should have waiting tickets: the first of each shape and sweep, then the second, and so on."""
        groups = []
        for shape in selection.first_shapes(self.spool, self.lock, _MAX_TICKETS):
            if rows := selection.first_jobs(self.spool, self.lock, shape, TICKETS_FOR_EACH):
                groups.append(rows[: self._room_for(rows[0])])
        for sweep in self.sweeps.values():
            groups.append(sweep.next_lines(TICKETS_FOR_EACH)[: self._room_for(sweep.row)])
        in_order = sorted(filter(None, groups), key=lambda rows: self._position(rows[0]))
        return filter(None, chain(*zip_longest(*in_order)))

    def _position(self, row: Row) -> tuple[int, int, int]:
        top = self.sweeps[row.sweep].row if row.sweep else row
        return -top.promoted, top.id, row.line

    def _room_for(self, row: Row) -> int:
        """No scheduler limits the jobs that need no GPU, so the dispatcher does."""
        if '"no_gpu":true' not in row.request_json:
            return TICKETS_FOR_EACH
        running = sum(offer.is_running and offer.task.asked.request.no_gpu for offer in self.offers.values())
        return max(_MAX_RUNNING_WITHOUT_GPU - running, 0)

    def would_offer(self, shape: str) -> bool:
        """Whether a job of this shape that is submitted now would get a ticket at once."""
        waiting = sum(offer.is_waiting for offer in self.offers.values())
        ahead = selection.first_jobs(self.spool, self.lock, shape, TICKETS_FOR_EACH)
        has_room = not ahead or len(ahead) < min(TICKETS_FOR_EACH, self._room_for(ahead[0]))
        return has_room and waiting < _MAX_TICKETS and len(self.offers) < self._max_offers and self._trouble is None

    def _offer(self, candidates: list[Row]) -> None:
        wanted = {row.key: row for row in candidates}
        for key, offer in self.offers.items():
            is_current = key in wanted and self._is_current(offer, wanted[key])
            if offer.is_waiting and key not in self.listeners and not is_current and not self._has_started(offer):
                offer.withdraw()
        # One at a time, or they would race each other to the keeper, and start out of order.
        for row in sorted(candidates, key=self._position):
            if row.key in self.offers or not self._is_settled:
                continue
            if len(self.offers) < self._max_offers:
                self.offer(row)
            elif row.sweep and all(offer.is_running for offer in self.offers.values()):
                limit, count = resource.getrlimit(resource.RLIMIT_NPROC)[0], counted(self._max_offers, "line")
                self.sweeps[row.sweep].say_once(f"only {count} can run at once within your ulimit -u {limit}.")
        if self._trouble and system.now() >= self._trouble.until + _PAUSE:
            self._resume()

    def _has_started(self, offer: Offer) -> bool:
        row = self.spool.row(offer.row.key)
        return row is not None and row.run is not None

    def _is_current(self, offer: Offer, row: Row) -> bool:
        sweep = self.sweeps.get(row.sweep or 0)
        top, request = sweep.row if sweep else row, offer.task.asked.request
        is_same = (offer.task.revision, request.promoted) == (top.revision, top.promoted)
        return is_same and (sweep is None or request.avoid == sweep.health.gpus_to_avoid(row.line))

    def offer(self, row: Row, *, wait: bool = True) -> None:
        owner = Owner(self.spool.path, self.lock, self.queue.machine.backlog, self._revive)
        try:
            task = self.sweeps[row.sweep or 0].task_for(row) if row.kind == LINE else self.tasks.for_job(row)
            task = task._replace(asked=task.asked._replace(request=task.asked.request._replace(wait=wait)))
            self.offers[row.key] = Offer(self.loop, row, task, owner, self._take_report)
        except UsageError as error:
            if row.kind == LINE or row.key in self.listeners:
                raise
            self._refuse(row, error)

    def _take_report(self, offer: Offer, report: Report | None) -> None:
        key = offer.row.key
        sweep = self.sweeps.get(offer.row.sweep or 0)
        if report is None:
            del self.offers[key]
        if listener := self.listeners.get(key):
            listener(report)
        elif isinstance(report, Refused):
            self._attempt(lambda: self._refuse(offer.row, report.error()))
        if sweep and report is not None:
            self._attempt(lambda: sweep.take_report(offer, report))
        if isinstance(report, Started):
            self._resume()
        if report is None:
            self._note_exit(offer)
        if not isinstance(report, Notice):
            self.wake()

    def _note_exit(self, offer: Offer) -> None:
        if offer.row.kind != LINE:
            self.publish(offer.row.key)
        if offer.has_finished:
            self._attempt(lambda: self._forget_if_ended(offer.row.key))
        elif offer.granted:
            self._next_check = 0.0
        elif not offer.is_leaving and self._trouble is None and not offer.has_reported:
            self._pause(LedgerError("a supervisor has died."))

    def _forget_if_ended(self, key: int) -> None:
        row = self.spool.row(key)
        if row is None or row.state == ENDED:
            self.tasks.forget(key)

    def _refuse(self, row: Row, error: GpurunError) -> None:
        """The keeper has refused the row, or it cannot be offered."""
        first_line = _first_sentence(error)
        if isinstance(error, Cancelled):
            transitions.end(self.spool, row.key, Result(causes.CANCELLED, detail=first_line.partition(" was ")[2]))
        elif error.transient or type(error) is GpurunError:
            self.publish(row.sweep or row.key)
            self._pause(error)
        elif sweep := self.sweeps.get(row.sweep or 0):
            sweep.refuse(error)
        elif isinstance(error, Unavailable):
            transitions.end(self.spool, row.key, Result(causes.WAIT_TIMEOUT))
        else:
            transitions.end(self.spool, row.key, Result(causes.LEFT, detail=first_line))
        self.publish(row.key)
        self.wake()

    # Sweeps.

    def run_sweep(self, row: Row, foreground: Foreground | None) -> SweepRun:
        self.sweeps[row.key] = SweepRun(self, row, foreground)
        return self.sweeps[row.key]

    def _begin_sweep(self, row: Row) -> None:
        try:
            self.run_sweep(row, None)
        except UsageError as error:  # Its log cannot be opened.
            transitions.close(self.spool, row, Result(causes.LEFT, detail=_first_sentence(error)))
            self.publish(row.key)

    # Faults that may pass, such as a full disk.

    def _pause(self, error: GpurunError) -> None:
        is_new = self._trouble is None or str(self._trouble.error) != str(error)
        if self._trouble is None or system.now() >= self._trouble.until:
            self._trouble = Trouble(error, system.now() + _PAUSE)
        if not is_new or self._trouble.error is not error:
            return
        log.warning("background jobs are paused", error)
        for sweep in self.sweeps.values():
            sweep.say(f"the sweep will go on when this is fixed: {error}")
        note = f"it is paused: {_first_sentence(error)}"[:500]
        self._noted = dict.fromkeys((*self._noted, *self.sweeps, *self.offers), note)
        self.publish(*self._noted)

    def _resume(self) -> None:
        self.publish(*self._noted)
        self._trouble, self._noted = None, {}

    def _publish(self) -> None:
        # A sweep's record comes after its report, which is in its log.
        keys = {key for key in self._unpublished if key not in self.sweeps or not self.sweeps[key].is_reporting}
        if keys:
            publishing.publish(self.spool, self.queue, sorted(keys), self._noted)
        self._unpublished -= keys


def _first_sentence(error: GpurunError) -> str:
    return str(error).partition("\n")[0].rstrip(".")


def _max_offers() -> int:
    """Under a low limit on processes, more supervisors would leave the jobs none to start."""
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if limit == resource.RLIM_INFINITY:
        return 1 << 30
    return max((limit - _SPARE_PROCESSES) // _PROCESSES_FOR_EACH, 1)
