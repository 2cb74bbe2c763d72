"""Writing a job that has ended into the history."""

import os
import time
from typing import TYPE_CHECKING

from gpurun import log
from gpurun.errors import LedgerError
from gpurun.host import system
from gpurun.ledger import history
from gpurun.model import ticket as causes
from gpurun.model.failure import WORDS
from gpurun.model.ticket import Record
from gpurun.state import accounting

if TYPE_CHECKING:
    from gpurun.keeper.job import KeptJob


class Recorder:
    """Writes the record of one run of a job once, however often the steps after it have to be tried again."""

    def __init__(self, job: "KeptJob") -> None:
        self.written: Record | None = None
        self._job = job
        self._has_warned = False

    def write(self, requeue: bool) -> Record | None:
        """The job's record, or None if it cannot be written now, as when the disk is full."""
        run = self._job.life.run
        requeue = requeue or (run is not None and run.respooled)
        if self.written and self.written.requeued == requeue:
            return self.written
        record, folder = self._record(requeue), self._job.keeper.machine.folder
        try:
            folder.refresh()
            history.write(folder, record)
        except (OSError, LedgerError) as error:
            if not os.path.isdir(folder.path):  # The ledger is gone for good, as when a sandbox has ended.
                return record
            if not self._has_warned:
                log.warning(f"cannot add job {record.id} to the history yet, so its ticket stays", error)
            self._has_warned = True
            return None
        self.written = record
        return record

    def _record(self, requeue: bool) -> Record:
        job, life = self._job, self._job.life
        released = job.registration.released if job.registration else None
        if job.ticket.ended:  # The time of the administrator's hook is not the job's.
            released = job.ticket.ended.at
        ended = time.time() - (system.now() - released if released else 0)
        record = accounting.record_of(job.ticket, life.cause or causes.EXITED, ended, system.epoch())
        record = record._replace(detail=life.detail, requeued=requeue, status=life.run.status if life.run else None)
        if life.run and life.run.reported and life.run.status is None and not life.cause:
            record = record._replace(cause=causes.LEFT, detail="it gave its GPUs back before it started")
        if job.running:
            record = job.running.sampler.added_to(record)
            if failure := job.running.failure.result(record.peak_memory):
                record = record._replace(failure=failure, detail=WORDS.get(failure.kind, ""))
        return record
