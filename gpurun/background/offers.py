"""An offer: a row that a dispatcher has given to a supervisor, and that has or is about to have a ticket."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from gpurun.background import job_logs, supervisor
from gpurun.background.supervisor import Owner
from gpurun.background.tasks import Fault, Finished, Kill, Started, Task, Withdraw
from gpurun.host import daemon, system
from gpurun.host.loop import Loop
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Granted, Notice, Queued, Refused
from gpurun.spool.rows import Row

Report = Queued | Notice | Refused | Fault | Started | Finished


class Offer:
    """The dispatcher's end of one supervisor. `on_report` is called with None once that has exited."""

    def __init__(
        self, loop: Loop, row: Row, task: Task, owner: Owner, on_report: Callable[["Offer", Report | None], None]
    ) -> None:
        self.row = row
        self.task = task
        self.queued: Queued | None = None
        self.granted: Granted | None = None
        self.started_at = 0.0
        self.is_leaving = False
        self.has_finished = False
        self.has_reported = False
        self._loop = loop
        self._on_report = on_report
        self._channel, self._pid = _fork_supervisor(task, owner)
        loop.watch(self._read, [self._channel.fileno()])

    @property
    def is_waiting(self) -> bool:
        return self.granted is None and not self.has_finished

    @property
    def is_running(self) -> bool:
        return self.granted is not None and not self.has_finished

    def withdraw(self) -> None:
        if not self.is_leaving:
            self.is_leaving = True
            self._channel.send(Withdraw())

    def kill(self) -> None:
        self._channel.send(Kill(), droppable=True)

    def _read(self) -> None:
        try:
            while (
                report := self._channel.receive(Queued, Notice, Refused, Fault, Started, Finished, timeout=0)
            ) is not None:
                self._note(report)
                self._loop.call(partial(self._on_report, self, report))
                if isinstance(report, Finished) and report.keeps_ticket:
                    self.granted = self.queued = None
        except EOFError:
            self._loop.forget(self._read)
            self._channel.close()
            self._reap()
            self._on_report(self, None)

    def _note(self, report: Report) -> None:
        self.has_reported = self.has_reported or not isinstance(report, Notice)
        if isinstance(report, Queued):
            self.queued = report
        elif isinstance(report, Started):
            self.granted, self.started_at, self.is_leaving = report.granted, system.now(), False
        elif isinstance(report, Finished):
            self.has_finished = not report.keeps_ticket

    def _reap(self) -> None:
        """The supervisor closes its end only by exiting, so this does not wait for long."""
        with suppress(ChildProcessError):
            os.waitpid(self._pid, 0)


def _fork_supervisor(task: Task, owner: Owner) -> tuple[Channel, int]:
    is_kept_open = task.log_fd is not None
    log_fd = task.log_fd or job_logs.open_log(task.asked.request.log or os.devnull, named=task.named_log)
    try:
        ours, theirs = Channel.pair()
        try:
            return ours, daemon.fork(lambda: supervisor.main(task, owner, log_fd, theirs))
        except OSError:
            ours.close()
            raise
        finally:
            theirs.close()
    finally:
        if not is_kept_open:
            os.close(log_fd)
