"""A sweep: one job for each line, submitted to the queue a few at a time."""

import os
import signal
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import gpurun.agent.start  # A sweep may need these two after an upgrade has moved them.
import gpurun.client.root_queue  # noqa: F401
from gpurun import log
from gpurun.agent import command, redaction
from gpurun.agent.command import Command
from gpurun.background import job_logs, lines
from gpurun.background.attempt import Attempt
from gpurun.background.bad_gpus import EARLY_FAILURE_TIME, BadGpuDetector, Gpus
from gpurun.background.lines import Line
from gpurun.client import foreground
from gpurun.client.mode import open_queue
from gpurun.errors import Cancelled, GpurunError
from gpurun.host import system
from gpurun.host.system import ready
from gpurun.protocol.messages import Granted, LeaseRequest
from gpurun.state import explain
from gpurun.text import counted

_MAX_WAITING = 3  # Enough to leave no GPU idle, and few enough to take turns with other users.
_POLL_INTERVAL = 0.25
_RETRY_DELAY = 5.0
_MAX_FINAL_CHUNKS = 64  # How much of an ended job's log is read. A process that it left behind may write for ever.


class Observer(Protocol):
    """Receives a sweep's output, its notable events and its progress."""

    def output(self, line: Line, text: bytes) -> None: ...
    def event(self, text: str) -> None: ...
    def progress(self, sweep: "Sweep") -> None: ...


class Sweep:
    """Runs a job for each line, and keeps the results."""

    def __init__(
        self, all_lines: Sequence[Line], template: Command, asked: LeaseRequest, max_parallel: int | None, folder: str
    ) -> None:
        self.total = len(all_lines)
        self.folder = folder
        self.pending = deque(all_lines)  # Not submitted yet.
        self.attempts: list[Attempt] = []  # Waiting or running.
        self.succeeded = 0
        self.failed: dict[Line, str] = {}  # How each line failed.
        self.error: GpurunError | None = None  # The error that stopped the sweep.
        self.signal: int | None = None  # The signal that stopped it.
        self._template = template
        self._asked = asked
        self._max_parallel = max_parallel or len(all_lines)
        self._time_spent = 0.0  # By the jobs that succeeded.
        self._detector = BadGpuDetector()
        self._labels: dict[Gpus, str] = {}  # Of each set of GPUs that has been granted.
        self._unhandled_signals: list[int] = []
        self._avoidable: dict[frozenset[str], bool] = {}
        self._reported_error: str | None = None  # The transient error that the user was last told of.
        self._resume_at = 0.0

    @property
    def running(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.job.granted]

    def run(self, observer: Observer) -> None:
        """Run until every line has ended, or until an error or a signal has stopped the sweep."""
        self._catch_signals()
        while self.attempts or (self.pending and not self._stopping):
            self._submit_pending()
            ready([fd for attempt in self.attempts for fd in attempt.job.fds()], _POLL_INTERVAL)
            while self._unhandled_signals:
                self._interrupt(self._unhandled_signals.pop(0), observer)
            for attempt in list(self.attempts):
                self._advance(attempt, observer)
            observer.progress(self)

    def time_left(self) -> float | None:
        """An estimate of the seconds until the end, or None while no job has succeeded or none is running."""
        running = self.running
        if not self.succeeded or not running:
            return None
        average = self._time_spent / self.succeeded
        now = system.now()
        elapsed = [now - (attempt.started or now) for attempt in running]
        remaining = [max(average - seconds, 0) for seconds in elapsed]
        not_started = len(self.pending) + len(self.attempts) - len(running)
        evenly_spread = (sum(remaining) + not_started * average) / len(running)
        longest_job = average if not_started else max(remaining)
        return max(evenly_spread, longest_job)

    def unfinished(self) -> list[Line]:
        """The lines that failed or never ran."""
        return sorted((*self.failed, *self.pending))

    def save_unfinished(self) -> str:
        """Write the lines that failed or never ran as a sweep file. Returns its path."""
        path = os.path.join(self.folder, "failed.txt")
        with open(job_logs.open_log(path), "wb") as file:
            file.writelines(os.fsencode(line.text) + b"\n" for line in self.unfinished())
        return path

    @property
    def _stopping(self) -> bool:
        return self.error is not None or self.signal is not None

    @property
    def _has_started(self) -> bool:
        """Whether any line has had a grant."""
        return bool(self._labels)

    def _catch_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda received, _: self._unhandled_signals.append(received))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the caller ignores it, exit statuses would be lost.

    def _submit_pending(self) -> None:
        """Submit lines until the sweep has filled its part of the queue."""
        if system.now() < self._resume_at:
            return
        # The first line goes alone, to find out whether the request can be granted at all.
        max_waiting = _MAX_WAITING if self._has_started else 1
        max_attempts = min(self._max_parallel, len(self.running) + max_waiting)
        while self.pending and not self._stopping and len(self.attempts) < max_attempts:
            try:
                self.attempts.append(self._submit(self.pending[0]))
            except GpurunError as error:
                self.error = error
                return
            self.pending.popleft()

    def _submit(self, line: Line) -> Attempt:
        words = lines.words(line, self._template.words)
        log_path = os.path.join(self.folder, f"{line.number}.log")
        request = self._asked.request.requeued() if self._has_started else self._asked.request
        request = request._replace(
            name=f"{request.name} [{line.number}]" if request.name else "",
            command=self._shown_command(line, words),
            avoid=self._detector.gpus_to_avoid(line),
            log=log_path,
        )
        asked = self._asked._replace(request=request, arrived=system.now())
        return Attempt(line, command.split(words, self._template.environment), asked, log_path)

    def _shown_command(self, line: Line, words: Sequence[str]) -> str:
        """The command as other users see it. A line that a shell runs is shown without the `sh -c`."""
        if self._template.words:
            return redaction.shown(words)
        return redaction.redacted(line.text)[: redaction.MAX_LENGTH]

    def _advance(self, attempt: Attempt, observer: Observer) -> None:
        """Handle whatever has happened to `attempt` since the last call."""
        job = attempt.job
        job.advance()
        if notice := job.take_notice():
            observer.event(notice)
        if job.granted is None:  # It is waiting, perhaps for the second time after being preempted.
            attempt.started = None
        elif attempt.started is None:
            attempt.started = system.now()
            self._labels[job.granted.uuids] = ",".join(job.granted.labels)
            self._reported_error = None
        elif not attempt.past_early_failure and system.now() - attempt.started >= EARLY_FAILURE_TIME:
            attempt.past_early_failure = True
            self._record_working_gpus(attempt.line, job.granted.uuids, observer)
        _forward_output(attempt, observer)
        if job.done:
            self.attempts.remove(attempt)
            attempt.close()
            self._record_result(attempt, observer)
            self._probe_if_due(observer)

    def _record_result(self, attempt: Attempt, observer: Observer) -> None:
        job, line = attempt.job, attempt.line
        duration = system.now() - (attempt.started or 0)
        if job.withdrawn:
            self.pending.appendleft(line)
        elif job.granted is None:
            error = job.refused.error() if job.refused else Cancelled("killed")
            self._record_refusal(line, error, observer)
        elif job.status == 0 and job.cause is None:
            self.succeeded += 1
            self._time_spent += duration
            self._record_working_gpus(line, job.granted.uuids, observer)
        else:
            self._record_failure(attempt, job.granted, duration, observer)

    def _record_failure(self, attempt: Attempt, granted: Granted, duration: float, observer: Observer) -> None:
        job, line = attempt.job, attempt.line
        self.failed[line] = job.cause.replace("-", " ") if job.cause else explain.status_words(job.status)
        if self.signal is None:
            observer.event(f"line {line.number} failed on GPU {','.join(granted.labels)}: {self.failed[line]}.")
        if job.cause is None and duration < EARLY_FAILURE_TIME:
            should_retry = self._detector.record_early_failure(line, granted.uuids)
            if should_retry:
                self._retry([line])
        self._detector.end_probe(line)

    def _record_refusal(self, line: Line, error: GpurunError, observer: Observer) -> None:
        if isinstance(error, Cancelled):
            self.failed[line] = "cancelled"
            self._detector.end_probe(line)
            return
        self.pending.appendleft(line)
        if self._has_started and error.transient:
            # A long sweep must outlast a mistake in the policy file, or a disk that is full for a minute.
            if self._reported_error != str(error):
                observer.event(f"the sweep will go on when this is fixed: {error}")
            self._reported_error = str(error)
            self._resume_at = system.now() + _RETRY_DELAY
        else:
            self.error = self.error or error
            self._withdraw_waiting()

    def _record_working_gpus(self, line: Line, gpus: Gpus, observer: Observer) -> None:
        """Note that `line` works on `gpus`. If it was a probe, drop the GPUs on which it had failed."""
        if bad := self._detector.record_success(line, gpus):
            observer.event(
                f"GPU {self._labels[bad.gpus]} is dropped from the sweep: line {line.number} failed there at once, but "
                f"works elsewhere. {counted(len(bad.retries), 'more line')} will run again."
            )
            self._withdraw_waiting()
            self._retry(bad.retries)

    def _probe_if_due(self, observer: Observer) -> None:
        if self._stopping:
            return
        if probe := self._detector.start_probe(self._can_avoid):
            labels = self._labels[probe.gpus]
            observer.event(f"trying line {probe.line.number} elsewhere, in case GPU {labels} is at fault.")
            self._withdraw_waiting()
            self._retry([probe.line])

    def _can_avoid(self, gpus: Gpus) -> bool:
        """Whether the request could ever be granted without these GPUs. A keeper is asked once for each set."""
        key = frozenset(gpus)
        if key not in self._avoidable:
            request = self._asked.request.requeued()._replace(avoid=gpus)
            try:
                foreground.preview(self._asked._replace(request=request), lambda *_: "")
                self._avoidable[key] = request.gpus is not None  # A request for all GPUs would only get fewer.
            except GpurunError as error:
                log.debug(f"the sweep cannot avoid {', '.join(gpus)}: {error}")
                self._avoidable[key] = False
        return self._avoidable[key]

    def _retry(self, failed_lines: list[Line]) -> None:
        """Put failed lines at the front of the pending ones."""
        for line in reversed(failed_lines):
            log.debug(f"line {line.number} of the sweep will run again")
            del self.failed[line]
            self.pending.appendleft(line)

    def _withdraw_waiting(self) -> None:
        """Take the waiting jobs out of the queue. Their lines become pending again."""
        for attempt in self.attempts:
            if attempt.job.granted is None:
                attempt.job.withdraw()

    def _interrupt(self, number: int, observer: Observer) -> None:
        """Stop the sweep. The first signal cancels the running jobs, and a later one kills them."""
        is_first = self.signal is None
        self.signal = number
        self._withdraw_waiting()
        if self.running and is_first:
            observer.event(f"ending {counted(len(self.running), 'running job')}. Interrupt again to kill them.")
        for attempt in self.running:
            if is_first:
                _cancel(attempt)
            else:
                attempt.job.kill()


def _forward_output(attempt: Attempt, observer: Observer) -> None:
    """Pass on a chunk of a running job's output, or the rest of an ended job's."""
    chunks = _MAX_FINAL_CHUNKS if attempt.job.done else 1
    for _ in range(chunks):
        for text in attempt.new_output():
            observer.output(attempt.line, text)
        if attempt.all_read:
            break


def _cancel(attempt: Attempt) -> None:
    try:
        open_queue(lenient=True).cancel(attempt.job.id or 0)
    except GpurunError as error:
        log.warning(f"cannot cancel job {attempt.job.id}, so it is killed", error)
        attempt.job.kill()
