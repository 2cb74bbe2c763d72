"""Adding up, for each GPU of a job, the time in which the job did work on it."""

from collections.abc import Sequence

from gpurun.model.ticket import Ticket
from gpurun.scheduler.job_use import Load

MAX_INTERVAL = 30.0  # Between two samples.
_MAX_UNKNOWN = 0.1  # If the driver could not tell for more than this part of the time, no figure is given.


class BusyTime:
    """Each sample stands for the time since the one before."""

    def __init__(self, ticket: Ticket, now: float) -> None:
        """A job that is taken over from another keeper goes on from the figures in its ticket."""
        count = len(ticket.gpus)
        self._started = self._last_sample = ticket.started or now
        self._busy = [0.0] * count  # These two are in seconds.
        self._unknown = [0.0] * count
        self._loads: Sequence[Load] = ()
        self.last_work = [ticket.idle_since or now] * count  # Unknown time counts as work, so no busy job is ended.
        earlier = ticket.gpu_busy or (ticket.busy,)
        if ticket.busy is not None or now - self._started > MAX_INTERVAL:
            earlier = earlier if len(earlier) == count else (None,) * count
            self._busy = [(part or 0) * (now - self._started) for part in earlier]
            self._unknown = [now - self._started if part is None else 0.0 for part in earlier]
            self._last_sample = now

    def add(self, loads: Sequence[Load], now: float) -> None:
        seconds = now - self._last_sample
        for position, load in enumerate(loads):
            if load.utilization is None:
                self._unknown[position] += seconds
            elif load.utilization:
                self._busy[position] += seconds
            has_other_memory = bool(self._loads) and (load.memory or 0) != (self._loads[position].memory or 0)
            if load.utilization != 0 or has_other_memory:
                self.last_work[position] = now
        self._last_sample, self._loads = now, loads

    def overall(self, digits: int) -> float | None:
        """The part of the job's GPU time in which it did work, or None if that is unknown."""
        return self._part(sum(self._busy), sum(self._unknown), len(self._busy), digits)

    def by_gpu(self, digits: int) -> tuple[float | None, ...]:
        """The same for each GPU. It is empty for a job with only one."""
        parts = (self._part(busy, unknown, 1, digits) for busy, unknown in zip(self._busy, self._unknown, strict=True))
        return tuple(parts) if len(self._busy) > 1 else ()

    def _part(self, busy: float, unknown: float, gpus: int, digits: int) -> float | None:
        sampled = (self._last_sample - self._started) * gpus
        if sampled <= 0 or unknown > sampled * _MAX_UNKNOWN:
            return None
        return round(busy / (sampled - unknown), digits)
