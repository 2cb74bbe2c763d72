"""What a sweep concludes from lines that fail at once: that a GPU is bad, or that its command is wrong."""

import os
from typing import TYPE_CHECKING

from gpurun import log
from gpurun.background import sweep_report
from gpurun.background.bad_gpus import EARLY_FAILURE_TIME, BadGpuDetector, Gpus
from gpurun.background.offers import Offer
from gpurun.background.tasks import Finished
from gpurun.client import foreground
from gpurun.errors import GpurunError
from gpurun.host import processes, system
from gpurun.model.ticket import EXITED
from gpurun.protocol.messages import Granted, LeaseRequest
from gpurun.spool import transitions
from gpurun.spool.database import Spool
from gpurun.text import counted

if TYPE_CHECKING:
    from gpurun.background.sweep import SweepRun

# The warning that the command is wrong comes after this many failures.
_FAILURES_ON_SEVERAL_GPUS = 4
_FAILURES_ON_ONE_GPU = 6


class SweepHealth:
    """Follows the ends of one sweep's lines, and runs some of them again. `outer` names the job around the sweep."""

    def __init__(self, sweep: "SweepRun", spool: Spool, outer: LeaseRequest | None) -> None:
        self._sweep = sweep
        self._spool = spool
        self._outer = outer
        self._detector = BadGpuDetector()
        self._labels: dict[Gpus, str] = {}  # Of each set of GPUs on which a line has run.
        self._avoidable: dict[frozenset[str], bool] = {}
        self._past_early_failure: set[int] = set()  # The running lines whose GPUs count as working.
        self._first_failures: set[int] | None = set()  # None once a line has worked, or the warning has been given.

    def gpus_to_avoid(self, number: int) -> Gpus:
        return self._detector.gpus_to_avoid(number)

    def update(self) -> None:
        for offer in self._sweep.offers:
            is_new = offer.row.line not in self._past_early_failure
            if is_new and offer.granted and offer.is_running and system.now() - offer.started_at >= EARLY_FAILURE_TIME:
                self._past_early_failure.add(offer.row.line)
                self._note_working(offer.row.line, offer.granted)

    def note_end(self, offer: Offer, report: Finished) -> None:
        number, granted, result = offer.row.line, offer.granted, report.result
        self._past_early_failure.discard(number)
        if granted is None or self._sweep.stop or self._sweep.row.cause:
            return
        self._labels[granted.uuids] = ",".join(granted.labels)
        if result.succeeded:
            self._note_working(number, granted)
        elif result.cause == EXITED and system.now() - offer.started_at < EARLY_FAILURE_TIME:
            self._warn_if_all_fail(offer)
            if granted.uuids and self._detector.record_early_failure(number, granted.uuids):
                self._retry([number])
        if not report.keeps_ticket:
            self._detector.end_probe(number)
            self._probe_if_due()

    def _warn_if_all_fail(self, offer: Offer) -> None:
        if self._first_failures is None:
            return
        self._first_failures.add(offer.row.line)
        count, row = len(self._first_failures), self._sweep.row
        if count >= (_FAILURES_ON_SEVERAL_GPUS if len(self._labels) > 1 else _FAILURES_ON_ONE_GPU):
            self._first_failures = None
            how_to_stop = "Ctrl-C" if row.foreground else f"gpuctl hold {row.id}"
            log_path = offer.task.asked.request.log or ""
            self._sweep.say(sweep_report.all_failing(count, sorted(self._labels.values()), log_path, how_to_stop))

    def _note_working(self, number: int, granted: Granted) -> None:
        """If the line was a probe, drop the GPUs on which it had failed."""
        self._first_failures = None
        if bad := self._detector.record_success(number, granted.uuids):
            self._sweep.say(
                f"GPU {self._labels[bad.gpus]} is dropped from the sweep: line {number} failed there at once, but "
                f"works elsewhere. {counted(len(bad.retries), 'more line')} will run again."
            )
            self._retry(bad.retries)

    def _probe_if_due(self) -> None:
        if not self._is_held() and (probe := self._detector.start_probe(self._can_avoid)):
            self._sweep.say(f"trying line {probe.line} elsewhere, in case GPU {self._labels[probe.gpus]} is at fault.")
            self._retry([probe.line])

    def _is_held(self) -> bool:
        row = self._spool.row(self._sweep.row.key)
        return row is None or row.held is not None

    def _can_avoid(self, gpus: Gpus) -> bool:
        """Whether the request could ever be granted without these GPUs. A keeper is asked once for each set."""
        key, row = frozenset(gpus), self._sweep.row
        if key not in self._avoidable:
            request = row.request.requeued()._replace(avoid=gpus)
            asked = self._outer or LeaseRequest(request, os.getpid(), processes.new_mark(), 0)
            asked = asked._replace(request=request, arrived=system.now(), outer_uuids=row.handling.outer_uuids)
            try:
                foreground.preview(asked, lambda *_: "", self._sweep.say)
                self._avoidable[key] = request.gpus is not None  # A request for all GPUs would only get fewer.
            except GpurunError as error:
                log.debug(f"the sweep cannot avoid {', '.join(gpus)}: {error}")
                self._avoidable[key] = False
        return self._avoidable[key]

    def _retry(self, numbers: list[int]) -> None:
        with self._spool.transaction():
            for number in numbers:
                if not transitions.reopen_lines(self._spool, self._sweep.row.key, number):
                    self._detector.end_probe(number)  # Its --retries will run it again, after a pause.
