"""What a keeper adds to the record of a job that has failed."""

from typing import TYPE_CHECKING

from gpurun import log
from gpurun.errors import GpurunError
from gpurun.host import oom, system
from gpurun.keeper import events as on
from gpurun.keeper import neighbours
from gpurun.model.failure import GPU_MEMORY, HOST_MEMORY, WORDS, Failure
from gpurun.model.gpu import Reading
from gpurun.state.snapshot import Snapshot

if TYPE_CHECKING:
    from gpurun.keeper.job import KeptJob

_READING_WITHIN = 3.0


class FailureCheck:
    """Follows one run, so that it can tell at the end whether the job was short of memory, and who else had it."""

    def __init__(self, job: "KeptJob") -> None:
        self._job = job
        self._oom_kills = oom.OomKills()
        self._reported = Failure()
        self._seen = Failure()  # What the last reading has shown.
        self._reading_due: float | None = None

    def note_sample(self, snapshot: Snapshot) -> None:
        ticket = self._job.ticket
        self._seen = Failure(
            capacity=min((gpu.capacity for gpu in snapshot.gpus if gpu.uuid in ticket.gpus), default=0) or None,
            largest=max((gpu.capacity for gpu in snapshot.gpus), default=0) or None,
            neighbour=neighbours.worst(ticket, snapshot),
        )

    def note_time(self) -> None:
        self._oom_kills.update()

    def note_report(self, failure: Failure) -> None:
        """Take a supervisor's diagnosis. Any program may have written it, so only its numbers and kind are kept."""
        if failure.kind in WORDS:
            requested, in_use = (size if size and size > 0 else None for size in (failure.requested, failure.in_use))
            self._reported = Failure(failure.kind, requested, in_use)

    def pending_until(self) -> float | None:
        """The time until which the record should wait for a last reading, or None if it need not.

        A neighbour may have grown since the last sample, and a job that fails at once has had no sample.
        """
        request = self._job.ticket.request
        if self._reading_due is None and self._may_lack_gpu_memory and (self._reported.kind or not request.exclusive):
            self._reading_due = system.now() + _READING_WITHIN
            self._job.keeper.gpus.want(self._take_reading, system.now())
        return self._reading_due if system.now() < (self._reading_due or 0) else None

    def _take_reading(self, reading: Reading | GpurunError) -> None:
        self._reading_due, earlier = 0.0, self._seen.neighbour
        if isinstance(reading, Reading):
            with log.on_failure(f"cannot see the neighbours of job {self._job.ticket.id}", GpurunError, OSError):
                self.note_sample(self._job.keeper.machine.snapshot(reading))
        self._seen = self._seen._replace(neighbour=self._seen.neighbour or earlier)  # It may have failed as well.
        self._job.handle(on.Postponed(system.now()))

    def result(self, peak_memory: int | None) -> Failure | None:
        """None if the job has not failed, or nothing is known about why."""
        if not self._status:
            return None
        if self._reported.kind == HOST_MEMORY or (self._status in oom.KILLED and self._oom_kills.is_recent):
            return Failure(HOST_MEMORY)
        if self._reported.kind == GPU_MEMORY:
            kind, requested, in_use, *_ = self._reported
            return self._seen._replace(kind=kind, requested=requested, in_use=in_use or peak_memory)
        return Failure(neighbour=self._seen.neighbour) if self._may_lack_gpu_memory and self._seen.neighbour else None

    @property
    def _status(self) -> int | None:
        """The exit status, unless gpurun has ended the job."""
        life = self._job.life
        return life.run.status if life.run and not life.cause else None

    @property
    def _may_lack_gpu_memory(self) -> bool:
        """A job with no log may have failed for any reason."""
        ticket = self._job.ticket
        is_possible = self._reported.kind == GPU_MEMORY or ticket.request.log is None
        return bool(self._status and ticket.gpus) and is_possible
