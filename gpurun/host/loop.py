"""An event loop. It is not asyncio's, whose import alone takes longer than a launch."""

import heapq
import os
import select
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count

from gpurun import log
from gpurun.host.system import now

Callback = Callable[[], object]
_RETRY_DELAY = 0.5
_MAX_EVENTS = 4096
_MAX_SLEEP = 3600.0


class Loop:
    """Calls functions when descriptors are ready or a time has come.

    Each callback has one set of descriptors and one time, which later calls replace. It may be called when nothing is
    ready, so it must never block. One that raises is logged, and is called again after a pause.
    """

    def __init__(self) -> None:
        self._poll = select.epoll()
        self._readers: dict[int, Callback] = {}
        self._fds: dict[Callback, set[int]] = {}
        self._times: dict[Callback, float] = {}
        self._heap: list[tuple[float, int, Callback]] = []
        self._order = count()
        self._logged: set[str] = set()
        self._from_threads: deque[Callback] = deque()
        self._wake_read, self._wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(self._run_from_threads, [self._wake_read])

    def watch(self, callback: Callback, fds: Iterable[int], *, writable: bool = False) -> None:
        """Call `callback` whenever one of `fds` can be read or has hung up, or with `writable` can be written."""
        wanted = set(fds)
        for fd in self._fds.pop(callback, set()) - wanted:
            if self._readers.get(fd) == callback:  # Otherwise it was closed, and its number has been reused.
                del self._readers[fd]
                with suppress(OSError):  # Closing it has done this already.
                    self._poll.unregister(fd)
        if wanted:
            self._fds[callback] = wanted
        for fd in wanted:
            self._readers[fd] = callback
            events = select.EPOLLIN | select.EPOLLOUT if writable else select.EPOLLIN
            try:
                self._poll.register(fd, events)
            except FileExistsError:
                self._poll.modify(fd, events)

    def schedule(self, callback: Callback, when: float | None) -> None:
        """Call `callback` once, at this time on the boot clock. None cancels the call."""
        if when is None:
            self._times.pop(callback, None)
        elif self._times.get(callback) != when:
            self._times[callback] = when
            heapq.heappush(self._heap, (when, next(self._order), callback))
        if len(self._heap) > 2 * len(self._times) + 64:  # Most entries have been cancelled or replaced.
            self._heap = [entry for entry in self._heap if self._times.get(entry[2]) == entry[0]]
            heapq.heapify(self._heap)

    def soon(self, callback: Callback) -> None:
        self.schedule(callback, 0)

    def forget(self, *callbacks: Callback) -> None:
        for callback in callbacks:
            self.watch(callback, ())
            self.schedule(callback, None)

    def call_from_thread(self, callback: Callback) -> None:
        """Have the loop's thread call `callback`. No other method may be used from another thread."""
        self._from_threads.append(callback)
        with suppress(BlockingIOError):  # The pipe is full, so the loop will wake anyway.
            os.write(self._wake_write, b"\0")

    def run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            while self._heap and self._times.get(self._heap[0][2]) != self._heap[0][0]:
                heapq.heappop(self._heap)
            timeout = min(max(self._heap[0][0] - now(), 0), _MAX_SLEEP) if self._heap else _MAX_SLEEP
            # A descriptor that we have closed is still reported while a child that we have just forked has its copy.
            ready = [self._readers[fd] for fd, _ in self._poll.poll(timeout, _MAX_EVENTS) if fd in self._readers]
            for callback in dict.fromkeys(ready):
                if callback in self._fds:
                    self._call_or_retry(callback)
            self._run_timers()

    def _run_timers(self) -> None:
        """Make the calls that are due. Any that they schedule wait until the descriptors have had their turn."""
        due, moment = [], now()
        while self._heap and self._heap[0][0] <= moment:
            due.append(heapq.heappop(self._heap))
        for when, _, callback in due:
            if self._times.get(callback) == when:
                del self._times[callback]
                self._call_or_retry(callback)

    def _run_from_threads(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._wake_read, 4096)
        while self._from_threads:
            self.call(self._from_threads.popleft())

    def call(self, callback: Callback) -> None:
        """Call `callback` now. If it raises, log that, and return."""
        try:
            callback()
        except Exception as error:
            self.log_once(error)

    def _call_or_retry(self, callback: Callback) -> None:
        try:
            callback()
        except Exception as error:
            self.log_once(error)
            fds = self._fds.get(callback, set())
            self.watch(callback, ())  # Its descriptors may still be ready, and it would fail without a pause.
            self.schedule(callback, now() + _RETRY_DELAY)
            if fds:
                self.schedule(lambda: self._watch_again(callback, fds), now() + _RETRY_DELAY / 2)

    def _watch_again(self, callback: Callback, fds: set[int]) -> None:
        if callback in self._times and callback not in self._fds:  # It has been neither forgotten nor set up anew.
            with suppress(OSError):  # The call that failed has closed them.
                self.watch(callback, fds - self._readers.keys())

    def log_once(self, error: Exception) -> None:
        """Log an unexpected exception, unless one from the same line has been logged."""
        origin = log.origin_of(error)
        if origin not in self._logged:
            self._logged.add(origin)
            log.error("hit an internal error, and goes on", error)
