"""Which of a dispatcher's rows should have waiting tickets.

Those are the first few of each shape and of each sweep, so that a small job can pass many wide ones. Jobs have the
same shape if they ask the scheduler for the same things.
"""

import resource
from collections.abc import Mapping
from itertools import chain, islice, zip_longest

from gpurun.background.offers import Offer
from gpurun.background.sweep import SweepRun
from gpurun.host import system
from gpurun.spool import queries
from gpurun.spool.database import Spool
from gpurun.spool.rows import Row
from gpurun.text import counted

MAX_TICKETS = 32
_DEFERRAL = 3.0
_TICKETS_FOR_EACH = 3  # Enough to leave no GPU idle.
_MAX_TICKETS_WITH_SPARES = 8  # A ticket costs two processes. Beyond this many, each shape and sweep gets only one.
_MAX_RUNNING_WITHOUT_GPU = 32  # No scheduler limits those jobs.
_SPARE_PROCESSES = 12  # Under a limit on processes: for the user's shell and for gpurun's other processes.
_PROCESSES_FOR_EACH = 4  # A supervisor, a command, and two that the command may start.


class Window:
    """Chooses among one owner's rows. `offers` and `sweeps` are the dispatcher's own, by the row's key."""

    def __init__(self, spool: Spool, owner: int, offers: Mapping[int, Offer], sweeps: Mapping[int, SweepRun]) -> None:
        self._spool = spool
        self._owner = owner
        self._offers = offers
        self._sweeps = sweeps
        self._deferred: dict[int | str, float] = {}
        self._process_limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]

    def rows(self) -> list[Row]:
        """The rows that should have tickets, in the order in which they are to start."""
        spool, owner, groups = self._spool, self._owner, []
        self._deferred = {what: until for what, until in self._deferred.items() if until > system.now()}
        for shape in queries.first_shapes(spool, owner, MAX_TICKETS):
            first = queries.first_jobs(spool, owner, shape, _TICKETS_FOR_EACH + min(len(self._deferred), MAX_TICKETS))
            if jobs := [row for row in first if row.key not in self._deferred]:
                groups.append(jobs[: self._room_for(jobs[0])])
        groups += [sweep.next_lines(_TICKETS_FOR_EACH)[: self._room_for(sweep.row)] for sweep in self._sweeps.values()]
        in_order = sorted(filter(None, groups), key=lambda rows: self._position(rows[0]))
        firsts_then_seconds = filter(None, chain(*zip_longest(*in_order)))
        limit = min(max(len(in_order), _MAX_TICKETS_WITH_SPARES), MAX_TICKETS)
        return sorted(islice(firsts_then_seconds, limit), key=self._position)

    def defer(self, what: int | str) -> None:
        """Offer no job with this key or shape, and no line of the sweep with this key, for a few seconds."""
        self._deferred[what] = system.now() + _DEFERRAL

    def is_deferred(self, row: Row) -> bool:
        return (row.sweep or row.shape) in self._deferred

    def has_room_for(self, shape: str) -> bool:
        """Whether a job of this shape that is submitted now would be among them."""
        waiting = sum(offer.is_waiting for offer in self._offers.values())
        ahead = queries.first_jobs(self._spool, self._owner, shape, _TICKETS_FOR_EACH)
        if shape in self._deferred:
            return False
        if not ahead:
            return waiting < MAX_TICKETS and self.may_fork
        return len(ahead) < self._room_for(ahead[0]) and waiting < _MAX_TICKETS_WITH_SPARES and self.may_fork

    def is_current(self, offer: Offer, row: Row) -> bool:
        """Whether the offer's ticket asks for what the row now does."""
        sweep = self._sweeps.get(row.sweep or 0)
        top, request = sweep.row if sweep else row, offer.task.asked.request
        is_same = (offer.task.revision, request.promoted) == (top.revision, top.promoted)
        return is_same and (sweep is None or request.avoid == sweep.health.gpus_to_avoid(row.line))

    @property
    def may_fork(self) -> bool:
        """Under a low limit on processes, more supervisors would leave the jobs none to start."""
        return self._process_limit == resource.RLIM_INFINITY or len(self._offers) < self._max_offers

    @property
    def limit_notice(self) -> str:
        return f"only {counted(self._max_offers, 'line')} can run at once within your ulimit -u {self._process_limit}."

    @property
    def _max_offers(self) -> int:
        return max((self._process_limit - _SPARE_PROCESSES) // _PROCESSES_FOR_EACH, 1)

    def _position(self, row: Row) -> tuple[int, int, int]:
        top = self._sweeps[row.sweep].row if row.sweep else row
        return -top.promoted, top.id, row.line

    def _room_for(self, row: Row) -> int:
        if not row.request.no_gpu:
            return _TICKETS_FOR_EACH
        running = sum(offer.is_running and offer.task.asked.request.no_gpu for offer in self._offers.values())
        return max(min(_MAX_RUNNING_WITHOUT_GPU - running, _TICKETS_FOR_EACH), 0)
