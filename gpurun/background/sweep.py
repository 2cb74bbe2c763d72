"""One job per line, fed into the queue a few at a time."""

import os
import signal
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import gpurun.driver.query  # Loaded once here, this and the next are inherited by every keeper that we fork.
import gpurun.keeper.cooperative  # noqa: F401
from gpurun import log
from gpurun.agent import redaction
from gpurun.background import job_logs, lines
from gpurun.background.bad_gpus import AT_ONCE, Gpus, Suspects
from gpurun.background.lines import Line
from gpurun.background.supervisor import Supervised
from gpurun.client import command, foreground
from gpurun.client.command import Command
from gpurun.client.mode import open_queue
from gpurun.errors import Cancelled, GpurunError
from gpurun.host import daemon, system
from gpurun.host.system import ready
from gpurun.protocol.messages import Granted, LeaseRequest
from gpurun.state import explain
from gpurun.text import counted

_IN_QUEUE = 3  # Enough to leave no GPU idle, and few enough to take turns with other users.
_TICK = 0.25
_RETRY = 5.0
_CHUNK = 1 << 20


class Audience(Protocol):
    def output(self, line: Line, text: bytes) -> None: ...
    def event(self, text: str) -> None: ...
    def progress(self, sweep: "Sweep") -> None: ...


class Run:
    """One attempt at one line. The job writes straight to its own log, and so does not depend on our reading it."""

    def __init__(self, line: Line, job: Command, ask: LeaseRequest, path: str) -> None:
        self.line = line
        self.started: float | None = None
        self.outlasted = False
        self._log = job_logs.open_log(path)
        self._tail = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
        os.lseek(self._tail, 0, os.SEEK_END)
        self._partial = b""
        self.job = Supervised(ask, partial(command.exec_job, job, request=ask.request), self._log)

    def new_output(self) -> list[bytes]:
        """Whole lines. Of a progress bar, only what it last drew."""
        data = self._partial + os.read(self._tail, _CHUNK)
        *whole, rest = data.split(b"\n")
        self._partial = rest[rest.rfind(b"\r", 0, -1) + 1 :]
        if len(self._partial) > _CHUNK or (self.job.done and self._partial and self.read_all):
            whole, self._partial = [*whole, self._partial], b""
        return [text.rstrip(b"\r").rpartition(b"\r")[2] for text in whole]

    @property
    def read_all(self) -> bool:
        return os.lseek(self._tail, 0, os.SEEK_CUR) >= os.fstat(self._tail).st_size

    def close(self) -> None:
        os.close(self._log)
        os.close(self._tail)


class Sweep:
    def __init__(
        self, todo: Sequence[Line], template: Command, ask: LeaseRequest, most: int | None, folder: str
    ) -> None:
        self.total = len(todo)
        self.folder = folder
        self.pending = deque(todo)
        self.runs: list[Run] = []
        self.succeeded = 0
        self.failed: dict[Line, str] = {}
        self.time_spent = 0.0  # By the jobs that succeeded.
        self.error: GpurunError | None = None
        self.signal: int | None = None
        self._template = template
        self._ask = ask
        self._most = most or len(todo)
        self._suspects = Suspects()
        self._labels: dict[Gpus, str] = {}
        self._signals: list[int] = []
        self._avoidable: dict[frozenset[str], bool] = {}
        self._trouble: str | None = None
        self._resume_at = 0.0

    @property
    def running(self) -> list[Run]:
        return [run for run in self.runs if run.job.granted]

    def run(self, audience: Audience) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda received, _: self._signals.append(received))
        daemon.enable_gc()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        while self.runs or (self.pending and not self._stopping):
            self._feed()
            ready([fd for run in self.runs for fd in run.job.fds()], _TICK)
            while self._signals:
                self._interrupt(self._signals.pop(0), audience)
            for run in list(self.runs):
                self._advance(run, audience)
            audience.progress(self)

    @property
    def _stopping(self) -> bool:
        return self.error is not None or self.signal is not None

    def _feed(self) -> None:
        if system.now() < self._resume_at:
            return
        queued = _IN_QUEUE if self._labels else 1  # The first line finds out whether the request makes sense at all.
        while self.pending and not self._stopping and len(self.runs) < min(self._most, len(self.running) + queued):
            line = self.pending[0]
            words = lines.words(line, self._template.words)
            request = self._ask.request.requeued() if self._labels else self._ask.request
            request = request._replace(
                name=f"{request.name} [{line.number}]" if request.name else "",
                command=redaction.shown(words)
                if self._template.words
                else redaction.redacted(line.text)[: redaction.MAX_LENGTH],
                avoid=self._suspects.avoid(line),
                log=os.path.join(self.folder, f"{line.number}.log"),
            )
            ask = self._ask._replace(request=request, arrived=system.now())
            try:
                self.runs.append(Run(line, command.split(words, self._template.environment), ask, request.log or ""))
            except GpurunError as error:
                self.error = error
                return
            self.pending.popleft()

    def _advance(self, run: Run, audience: Audience) -> None:
        job = run.job
        job.advance()
        if job.granted is None:
            run.started = None
        elif run.started is None:
            run.started = system.now()
            self._labels[job.granted.uuids] = ",".join(job.granted.labels)
            self._trouble = None
        elif not run.outlasted and system.now() - run.started >= AT_ONCE:
            run.outlasted = True
            self._worked(run.line, job.granted.uuids, audience)
        for _ in range(64 if job.done else 1):  # Bounded, as a leftover process may write for ever.
            for text in run.new_output():
                audience.output(run.line, text)
            if run.read_all:
                break
        if job.done:
            self.runs.remove(run)
            run.close()
            self._settle(run, job.granted, audience)

    def _settle(self, run: Run, granted: Granted | None, audience: Audience) -> None:
        job, line = run.job, run.line
        ran = system.now() - (run.started or 0)
        if job.withdrawn:
            self.pending.appendleft(line)
        elif granted is None:
            self._refused(line, job.refused.error() if job.refused else Cancelled("killed"), audience)
        elif job.status == 0 and job.cause is None:
            self.succeeded += 1
            self.time_spent += ran
            self._worked(line, granted.uuids, audience)
        else:
            self.failed[line] = job.cause.replace("-", " ") if job.cause else explain.status_words(job.status)
            if self.signal is None:
                audience.event(f"line {line.number} failed on GPU {','.join(granted.labels)}: {self.failed[line]}.")
            if job.cause is None and ran < AT_ONCE:
                self._again([line] * self._suspects.failed_at_once(line, granted.uuids))
            self._suspects.withdrawn(line)
        if not self._stopping and (trial := self._suspects.open_trial(self._can_avoid)):
            audience.event(
                f"trying line {trial.line.number} elsewhere, in case GPU {self._labels[trial.gpus]} is at fault."
            )
            self._withdraw_waiting()
            self._again([trial.line])

    def _refused(self, line: Line, error: GpurunError, audience: Audience) -> None:
        if isinstance(error, Cancelled):
            self.failed[line] = "cancelled"
            self._suspects.withdrawn(line)
            return
        self.pending.appendleft(line)
        if self._labels and error.transient:
            # A night's work is not given up for a slip in the policy file, or a disk that is full for a minute.
            if self._trouble != str(error):
                audience.event(f"the sweep will go on when this is mended: {error}")
            self._trouble, self._resume_at = str(error), system.now() + _RETRY
        else:
            self.error = self.error or error
            self._withdraw_waiting()

    def _worked(self, line: Line, gpus: Gpus, audience: Audience) -> None:
        if verdict := self._suspects.worked(line, gpus):
            guilty, again = verdict
            audience.event(
                f"GPU {self._labels[guilty]} is dropped from the sweep: line {line.number} failed there at once, but "
                f"works elsewhere. {counted(len(again), 'more line')} will run again."
            )
            self._withdraw_waiting()
            self._again(again)

    def _can_avoid(self, gpus: Gpus) -> bool:
        """Whether the request could ever be granted without these GPUs. Asked once for each set."""
        key = frozenset(gpus)
        if key not in self._avoidable:
            request = self._ask.request.requeued()._replace(avoid=gpus)
            try:
                foreground.preview(self._ask._replace(request=request), None, lambda *_: "")
                self._avoidable[key] = request.gpus is not None
            except GpurunError:
                self._avoidable[key] = False
        return self._avoidable[key]

    def _again(self, again: list[Line]) -> None:
        for line in reversed(again):
            del self.failed[line]
            self.pending.appendleft(line)

    def _withdraw_waiting(self) -> None:
        for run in self.runs:
            if run.job.granted is None:
                run.job.withdraw()

    def _interrupt(self, number: int, audience: Audience) -> None:
        again, self.signal = self.signal is not None, number
        self._withdraw_waiting()
        if self.running and not again:
            audience.event(f"ending {counted(len(self.running), 'running job')}. Interrupt again to kill them.")
        for run in self.running:
            if not again:
                with log.on_failure(f"cannot cancel job {run.job.id}, so it is killed", GpurunError):
                    open_queue(lenient=True).cancel(run.job.id or 0)
                    continue
            run.job.kill()

    def time_left(self) -> float | None:
        running = self.running
        if not self.succeeded or not running:
            return None
        usual, now = self.time_spent / self.succeeded, system.now()
        rests = [max(usual - (now - (run.started or now)), 0) for run in running]
        waiting = len(self.pending) + len(self.runs) - len(running)
        return max((sum(rests) + waiting * usual) / len(running), max(rests), usual * bool(waiting))

    def unfinished(self) -> list[Line]:
        return sorted((*self.failed, *self.pending))

    def save_unfinished(self) -> str:
        """Write the lines that failed or never ran as a sweep file. Returns its path."""
        path = os.path.join(self.folder, "failed.txt")
        with open(job_logs.open_log(path), "wb") as file:
            file.writelines(os.fsencode(line.text) + b"\n" for line in self.unfinished())
        return path
