"""Submitting an executor's calls to the queue, a few at a time, from a thread that lives while there are calls."""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from gpurun import log
from gpurun.agent import command, display, redaction
from gpurun.agent.requests import lease_request
from gpurun.client import foreground
from gpurun.client.in_process import say
from gpurun.errors import Cancelled, GpurunError
from gpurun.executor import pickling
from gpurun.executor.call import Call
from gpurun.executor.job import CallJob
from gpurun.executor.process import CallerState
from gpurun.host import system
from gpurun.model.request import Request
from gpurun.text import shorten

_MAX_WAITING = 3  # Enough to leave no GPU idle, and few enough to take turns with other users.
_MAX_NAME_LENGTH = 200
_POLL_INTERVAL = 0.25
_RETRY_DELAY = 5.0
_INTERRUPT_GRACE = 10.0  # For a call to clean up after Ctrl-C, before it is killed.


class Dispatcher:
    """The calls of one executor. Any thread may use the public methods. Only its own thread touches the jobs."""

    def __init__(self, request: Request, quiet: bool, max_workers: int | None) -> None:
        """Raises UsageError if the request can never be granted."""
        request = redaction.for_listings(request, command.without_folder(sys.orig_argv))
        self._request = request._replace(kill_leftovers=True)
        self._quiet = quiet
        self._max_workers = max_workers or sys.maxsize
        asked = lease_request(self._request, os.environ, system.now(), os.getpid())
        foreground.preview(asked._replace(quiet=quiet), lambda *_: "")

        self._pid = os.getpid()
        self._lock = threading.RLock()  # The garbage collector may cancel a `map`'s futures while this is held.
        self._pending: deque[Call] = deque()  # These have no process and no ticket yet.
        self._submitted = 0
        self._closed = False
        self._has_cancelled = False  # A future has been cancelled since the thread last looked.
        self._kill_at: float | None = None  # Set by Ctrl-C.
        self._thread: threading.Thread | None = None
        self._wake_fd: int | None = None
        self._idle = threading.Event()
        self._idle.set()

        self._jobs: list[CallJob] = []
        self._has_started = False  # A call has had a grant since the executor was last idle.
        self._has_told_wait = False
        self._told_error: str | None = None
        self._resume_at = 0.0

    def submit(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Future[Any]":
        """Pickle the call now, so that later changes to its arguments do not reach it."""
        self._require_open()
        future: Future[Any] = Future()
        try:
            pickled, caller = pickling.dump_call(function, args, kwargs), CallerState.current()
        except Exception as error:
            future.set_exception(error)
            return future
        future.add_done_callback(self._note_done)
        with self._lock:
            self._require_open()
            if self._pending:  # Thousands of calls then keep only one copy of what they have in common.
                last = self._pending[-1]
                if last.pickled.function == pickled.function:
                    pickled = pickled._replace(function=last.pickled.function)
                if last.caller == caller:
                    caller = last.caller
            self._submitted += 1
            name = f"{self._request.name or _name_of(function)} [{self._submitted}]"
            self._start_thread()
            self._pending.append(Call(future, name, pickled, caller))
            self._wake()
        return future

    def close(self, *, cancel: bool) -> None:
        """Take no more calls. With `cancel`, also cancel those that have no GPU yet."""
        with self._lock:
            self._closed = True
            calls = [*self._pending, *(job.call for job in self._jobs)]
        if cancel:
            for call in calls:
                call.future.cancel()

    def interrupt(self) -> None:
        """End all calls, as after Ctrl-C. The first time, those that run may clean up. After that they are killed."""
        with self._lock:
            self._closed = True
            self._kill_at = system.now() + (_INTERRUPT_GRACE if self._kill_at is None else 0)
            self._wake()

    def wait(self) -> None:
        """Wait until every call has ended and released its lease. Ctrl-C ends the calls, and is raised after that."""
        if os.getpid() != self._pid or threading.current_thread() is self._thread:
            return  # A forked child has no calls, and a future's callback would wait for itself.
        try:
            self._idle.wait()
        except KeyboardInterrupt:
            if self._kill_at is None or system.now() < self._kill_at:  # After the kill, Ctrl-C ends the wait itself.
                self.interrupt()
                self.wait()
            raise

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if os.getpid() != self._pid:
            raise RuntimeError("this executor belongs to the parent of this process. Make a new one here.")

    def _note_done(self, future: "Future[Any]") -> None:
        if future.cancelled():
            with self._lock:
                self._has_cancelled = True
                self._wake()

    def _wake(self) -> None:
        if self._wake_fd is not None:
            with suppress(BlockingIOError):  # The pipe is full, so the thread will wake anyway.
                os.write(self._wake_fd, b"\0")

    def _start_thread(self) -> None:
        if self._thread:
            return
        read_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # It is a daemon thread so that `_at_exit` decides whether the program waits for it.
        thread = threading.Thread(target=self._run, args=[read_fd, write_fd], name="gpurun-executor", daemon=True)
        thread.start()
        self._thread, self._wake_fd = thread, write_fd
        self._idle.clear()
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        """Finish the calls of an executor that was not shut down, unless Ctrl-C has ended the program."""
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self.interrupt()
        self.wait()

    # The thread.

    def _run(self, read_fd: int, write_fd: int) -> None:
        while not self._stop_if_idle():
            try:
                system.ready([read_fd, *(fd for job in self._jobs for fd in job.fds())], _POLL_INTERVAL)
                with suppress(BlockingIOError):
                    os.read(read_fd, 1 << 16)
                self._step()
            except BaseException as error:  # Nobody may be left waiting for a future.
                log.error("an executor failed", error)
                self._fail_all(error)
        os.close(read_fd)
        os.close(write_fd)

    def _stop_if_idle(self) -> bool:
        with self._lock:
            if self._pending or self._jobs:
                return False
            self._thread = self._wake_fd = None
            self._has_started = False
            self._idle.set()
            # Python 3.10 can crash if a function is unregistered while it runs, as `_at_exit` may be doing.
            if threading.main_thread().is_alive():
                atexit.unregister(self._at_exit)
            return True

    def _step(self) -> None:
        if self._kill_at is not None:
            self._interrupt_all()
            if system.now() >= self._kill_at:
                for job in self._jobs:
                    job.kill()
        for job in list(self._jobs):
            self._advance(job)
        self._drop_cancelled()
        self._submit_pending()

    def _advance(self, job: CallJob) -> None:
        job.advance()
        if job.granted:
            self._has_started = True
        elif job.is_waiting and job.queued and not (self._has_started or self._has_told_wait):
            self._has_told_wait = True
            self._say(f"job {job.queued.id} is waiting, {display.queue_status(job.queued)}.")
        if job.interrupted:  # The program may get to `interrupt` only later, or never, as in a notebook.
            job.interrupted = False
            self._cancel_unstarted()
        if job.refusal:
            refusal, job.refusal = job.refusal, None
            self._handle_refusal(job.call, refusal)
        if job.done:
            with self._lock:
                self._jobs.remove(job)

    def _handle_refusal(self, call: Call, error: GpurunError) -> None:
        if isinstance(error, Cancelled):
            call.fail(error)
        elif self._has_started and error.transient:
            # A long search must outlast a mistake in the policy file, or a disk that is full for a minute.
            if self._told_error != str(error):
                self._told_error = str(error)
                say(f"the executor will go on when this is fixed: {error}")
            self._resume_at = system.now() + _RETRY_DELAY
            with self._lock:
                self._pending.appendleft(call)
        else:  # The calls behind it make the same request.
            for each in (call, *self._take_pending()):
                each.fail(error)

    def _submit_pending(self) -> None:
        """Give calls a process and a ticket until the executor has filled its part of the queue."""
        while system.now() >= self._resume_at and self._has_room():
            with self._lock:
                if not self._pending or self._kill_at is not None:
                    return
                call = self._pending[0]  # It stays there until it has a job, so that `close` always finds it.
            job, error = self._new_job(call)
            with self._lock:
                self._pending.popleft()
                if job:
                    self._jobs.append(job)
            if isinstance(error, GpurunError):
                self._handle_refusal(call, error)
            elif error:
                call.fail(error)

    def _has_room(self) -> bool:
        # The first call goes alone, because a refusal or a timeout of that one ends them all.
        max_waiting = _MAX_WAITING if self._has_started else 1
        waiting = sum(job.is_waiting for job in self._jobs)
        return waiting < max_waiting and sum(job.has_process for job in self._jobs) < self._max_workers

    def _new_job(self, call: Call) -> tuple[CallJob | None, Exception | None]:
        if call.future.cancelled():
            call.commit()
            return None, None
        request = self._request.requeued() if self._has_started else self._request
        try:
            return CallJob(call, request._replace(name=call.name), self._quiet, self._say), None
        except (GpurunError, OSError) as error:
            return None, error

    def _take_pending(self) -> list[Call]:
        with self._lock:
            calls = list(self._pending)
            self._pending.clear()
        return calls

    def _drop_cancelled(self) -> None:
        with self._lock:
            if not self._has_cancelled:
                return
            self._has_cancelled = False
            for call in self._take_pending():
                if call.future.cancelled():
                    call.commit()
                else:
                    self._pending.append(call)

    def _cancel_unstarted(self) -> None:
        for call in self._take_pending():
            call.cancel()
        for job in self._jobs:
            if job.is_waiting:
                job.interrupt()

    def _interrupt_all(self) -> None:
        self._cancel_unstarted()
        for job in self._jobs:
            job.interrupt()

    def _fail_all(self, error: BaseException) -> None:
        with self._lock:
            jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.close()
            job.call.fail(error)
        for call in self._take_pending():
            call.fail(error)

    def _say(self, text: str) -> None:
        if not self._quiet:
            say(text)


def _name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return shorten(str(getattr(function, "__name__", type(function).__name__)), _MAX_NAME_LENGTH)
