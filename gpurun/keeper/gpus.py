"""Readings of the GPUs for all of a keeper's jobs, from one reader."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from gpurun.errors import GpurunError
from gpurun.host import system
from gpurun.host.loop import Loop
from gpurun.model.gpu import Reading
from gpurun.state.poller import GpuPoller

Consumer = Callable[[Reading | GpurunError], None]
# It takes a reading in which only the GPUs with the given UUIDs are new. The others are as in the last whole reading.
PartialConsumer = Callable[[Reading, Collection[str]], None]
# NVML holds the device nodes open, which keeps an administrator from resetting a card. So it stays open only for this
# long after a launch or a job's end, when the next may well follow.
_KEEP_OPEN = 2.0
_RECENT = 0.1  # No other keeper is likely to have published a reading that began this recently.


class Gpus:
    """Calls each consumer once, with a reading that is new enough for it, or with the error in its place."""

    def __init__(self, loop: Loop, poller: GpuPoller, *, keep_reader: bool) -> None:
        """With `keep_reader`, the reader's process stays between readings, with the driver closed."""
        self._loop = loop
        self._poller = poller
        self._keep_reader = keep_reader
        self._wanted: dict[Consumer, float] = {}
        self._on_partial: PartialConsumer | None = None
        self._error: GpurunError | None = None
        self._open_until = 0.0

    @property
    def start_took(self) -> float:
        """How long the last reader needed for its first answer."""
        return self._poller.first_answer_took

    def want(self, consumer: Consumer, not_before: float) -> None:
        """Ask for a reading begun at `not_before` or later. This does nothing if `consumer` already waits for one."""
        if consumer not in self._wanted:
            self._wanted[consumer] = not_before
            self.prefetch(not_before)

    def want_only(self, consumer: PartialConsumer, uuids: Collection[str]) -> None:
        """Read just these GPUs if that can begin at once, and call `consumer` if it succeeds."""
        self._on_partial = consumer
        with suppress(GpurunError):  # The next whole reading meets the same error.
            self._poller.fetch_only(uuids)
        self._loop.soon(self._deliver)

    def cancel(self, consumer: Consumer) -> None:
        self._wanted.pop(consumer, None)

    def prefetch(self, not_before: float) -> None:
        """Begin a reading at once, so that the driver works while we do."""
        self._fetch(not_before)
        self._loop.soon(self._deliver)

    def keep_open(self) -> None:
        """Keep the driver open for a moment."""
        self._open_until = system.now() + _KEEP_OPEN

    def close_now(self) -> None:
        self._open_until = 0.0
        self._loop.soon(self._deliver)

    def _fetch(self, not_before: float | None) -> None:
        try:
            if not_before is None:
                self._poller.collect()
            else:
                self._poller.fetch(not_before, shared=not_before < system.now() - _RECENT)
        except GpurunError as error:
            self._error = error

    def _deliver(self) -> None:
        self._fetch(None)
        if self._on_partial and (part := self._poller.take_partial()):
            self._loop.call(partial(self._on_partial, *part))
        if self._wanted and not self._error:
            self._fetch(min(self._wanted.values()))
        error, self._error = self._error, None
        latest = self._poller.latest
        for consumer, not_before in list(self._wanted.items()):
            answer = latest if latest and latest.begun >= not_before else error
            if answer and self._wanted.pop(consumer, None) is not None:
                self._loop.call(partial(consumer, answer))
        if self._wanted and self._poller.deadline is None:
            self._loop.soon(self._deliver)
        else:
            self._loop.schedule(self._deliver, self._poller.deadline or self._close_if_unused())
        self._loop.watch(self._deliver, self._poller.fds())

    def _close_if_unused(self) -> float | None:
        """Close the driver if it is no longer needed. Returns when to check again."""
        if system.now() < self._open_until:
            return self._open_until
        if self._keep_reader:
            self._poller.rest()
        else:
            self._poller.stop()
        return None
