"""Making calls that may hang in threads, which can be abandoned."""

import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TypeVar

from gpurun.host import system

T = TypeVar("T")
_SINGLE_THREAD_SECONDS = 0.02


class _Worker:
    """A thread that runs one function at a time."""

    def __init__(self) -> None:
        self._functions: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._busy = threading.Lock()
        threading.Thread(target=self._serve, daemon=True).start()

    def begin(self, function: Callable[[], None]) -> None:
        self._busy.acquire()
        self._functions.put(function)

    def finishes_within(self, timeout: float) -> bool:
        if not self._busy.acquire(timeout=max(timeout, 0)):
            return False
        self._busy.release()
        return True

    def _serve(self) -> None:
        while True:
            self._functions.get()()
            self._busy.release()


_idle: list[_Worker] = []  # Starting a thread would be a sixth of the time of a reading.
os.register_at_fork(after_in_child=_idle.clear)


def run_within(timeout: float, tasks: Sequence[Callable[[], T]]) -> list[T | None]:
    """Each task's result, or None for a task that does not finish in time. The thread of such a task is abandoned.

    One thread is fastest while the driver answers quickly. If it does not, each remaining task gets its own thread.
    """
    results: list[T | None] = [None] * len(tasks)
    errors: list[Exception] = []
    unstarted = iter(range(len(tasks)))  # All the threads take from this one iterator.

    def work() -> None:
        try:
            for index in unstarted:
                results[index] = tasks[index]()
        except Exception as error:
            errors.append(error)

    def begin() -> _Worker:
        worker = _idle.pop() if _idle else _Worker()
        worker.begin(work)
        return worker

    deadline = system.now() + timeout
    workers = [begin()]
    if not workers[0].finishes_within(min(_SINGLE_THREAD_SECONDS, timeout)):
        workers += [begin() for _ in tasks[1:]]
    _idle.extend(worker for worker in workers if worker.finishes_within(deadline - system.now()))
    if errors:
        raise errors[0]
    return list(results)  # A copy, because an abandoned thread may still write its result.
