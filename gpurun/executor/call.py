"""One submitted call, and how the end of its process becomes the result of its future."""

import signal
from concurrent.futures import Future
from typing import Any

from gpurun.errors import Cancelled
from gpurun.executor import pickling
from gpurun.executor.errors import CallFailed
from gpurun.executor.pickling import Outcome, PickledCall
from gpurun.executor.process import CallerState
from gpurun.model import ticket as causes
from gpurun.state import outcomes


class Call:
    """A call and its future. Once it is submitted, only the dispatcher's thread uses these methods."""

    def __init__(self, future: "Future[Any]", name: str, pickled: PickledCall, caller: CallerState) -> None:
        self.future = future
        self.name = name
        self.pickled = pickled
        self.caller = caller
        self._may_run: bool | None = None

    def commit(self) -> bool:
        """End the time in which the future can be cancelled. Returns False if it has been cancelled.

        `wait` and `as_completed` learn of a cancellation only through this.
        """
        if self._may_run is None:
            self._may_run = self.future.set_running_or_notify_cancel()
        return self._may_run

    def fail(self, error: BaseException) -> None:
        if self.commit() and not self.future.done():
            self.future.set_exception(error)

    def cancel(self) -> None:
        """Give up a call that has no GPU. If it was preempted, its future is running, and so gets an exception."""
        self.future.cancel()
        self.fail(Cancelled(f"{self.name} was cancelled while it waited to run again."))

    def finish(self, job_id: int | None, status: int, cause: str | None, outcome: Outcome | None) -> None:
        """Give the future what the process has left. `cause` is why gpurun ended the job, if it did."""
        name = self.name if job_id is None else f"{self.name} (job {job_id})"
        if outcome and not outcome.raised:
            try:
                result = pickling.result_of(outcome, name)
            except CallFailed as error:
                self.fail(error)
            else:
                self.future.set_result(result)
        elif cause:
            self.fail(_ended_by_gpurun(name, cause))
        elif outcome:
            self.fail(pickling.exception_of(outcome, name))
        elif status == -signal.SIGINT:
            self.fail(KeyboardInterrupt())
        else:
            hint = "\nThe machine may have run out of memory." if status == -signal.SIGKILL else ""
            self.fail(CallFailed(f"{name} ended without a result: {outcomes.status_words(status)}.{hint}"))


def _ended_by_gpurun(name: str, cause: str) -> Exception:
    if cause == causes.CANCELLED:
        return Cancelled(f"{name} was cancelled while it ran.")
    if cause == causes.TIME_LIMIT:
        return CallFailed(f"{name} was ended at its time limit.\nAsk for a longer one with time=.", cause)
    return CallFailed(f"{name} was ended by gpurun ({cause}).\nFor the details: gpuctl history", cause)
