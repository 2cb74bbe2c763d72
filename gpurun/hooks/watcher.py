"""The process that carries out the hooks of a foreground job.

The client becomes the job, and the agent may die, so neither can. This process has the hooks in its memory, and learns
how the job goes from the ledger, as `gpuctl wait` does.
"""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from gpurun import log
from gpurun.client.mode import open_machine
from gpurun.errors import GpurunError
from gpurun.hooks import messages, runner
from gpurun.hooks.messages import Message
from gpurun.hooks.runner import Runner
from gpurun.host import daemon, system
from gpurun.host.processes import ProcessHandle
from gpurun.ledger.tickets import Tickets
from gpurun.model.hooks import IDLE, START
from gpurun.model.request import Request
from gpurun.model.settings import JOB_START
from gpurun.model.ticket import LOST, Record, Ticket
from gpurun.state import accounting
from gpurun.state.machine import Machine

_INTERVAL = 5.0
_FIRST_PAUSE = 0.02


def start(hooks: Runner, request: Request) -> Callable[[int], None]:
    """Fork the watcher. This process must call the result with the job's id, and then execute the command or exit."""
    ours, theirs = (daemon.above_stdio(end.detach()) for end in socket.socketpair())
    client = ProcessHandle(os.getpid())
    client.close()
    daemon.fork_detached(lambda: _run(theirs, client, hooks, request))
    os.close(theirs)
    return partial(_tell, socket.socket(fileno=ours), [])


def _tell(watcher: socket.socket, told: list[int], job_id: int) -> None:
    if job_id not in told:  # A job gets a new id if the ledger is deleted while it waits.
        told.append(job_id)
        with suppress(OSError):  # The job does not depend on its watcher.
            watcher.send(b"%d\n" % job_id, socket.MSG_NOSIGNAL)


def _run(fd: int, client: ProcessHandle, hooks: Runner, request: Request) -> None:
    runner.detach({fd})
    with open(fd, "rb") as stream:
        job_ids = stream.read().split()
    if job_ids:  # A request that is refused at once has no id, and is no job.
        _Watcher(int(job_ids[-1]), ProcessHandle(client.pid, client.start), hooks, request).run()


class _Watcher:
    """Follows a job from the moment that it has started, or has left the queue."""

    def __init__(self, job_id: int, process: ProcessHandle, hooks: Runner, request: Request) -> None:
        self._id = job_id
        self._process = process
        self._runner = hooks
        self._request = request
        self._name = request.name or request.command
        self._began = time.time()
        self._has_told_start = not hooks.hooks.notifies(START)
        self._warning = ""
        self._missing_since: float | None = None

    def run(self) -> None:
        machine, pause = None, _FIRST_PAUSE
        while True:
            try:
                machine = machine or open_machine(lenient=True)
                if record := self._check(machine):
                    break
            except (GpurunError, OSError) as error:
                if self._is_overdue():
                    log.warning(f"cannot tell how job {self._id} has ended, so its hooks are not run", error)
                    return
            if self._process.alive and self._process.fd is not None:
                system.ready([self._process.fd], _INTERVAL)
            else:
                time.sleep(pause)
                pause = min(pause * 2, _INTERVAL)
        self._runner.finish(machine, record, may_retry=False)

    def _check(self, machine: Machine) -> Record | None:
        """Send what is due, and return the job's record if it has ended."""
        if os.path.isdir(machine.folder.path):
            machine.folder.refresh()
        # While the command runs, the ticket's file is enough. In enforced mode anything more is a call to root.
        ticket = Tickets(machine.folder).load(self._id)
        job = ticket if ticket and self._process.alive else accounting.find_job(machine, self._id)
        if not isinstance(job, Ticket | Record) or job.uid != machine.caller.uid:
            return self._lost_record(machine) if self._is_overdue() else None
        self._missing_since = None
        is_prepared = isinstance(job, Record) or job.hook != JOB_START
        if not self._has_told_start and job.started is not None and is_prepared:
            self._has_told_start = True
            self._send(messages.started(f"job {self._id}", self._name, job.labels))
        if isinstance(job, Record):
            return job
        if job.warning not in ("", self._warning) and self._runner.hooks.notifies(IDLE):
            self._send(messages.idle(self._id, self._name, job.warning))
        self._warning = job.warning
        return None

    def _send(self, message: Message) -> None:
        """Another process sends it, so that a server that hangs does not delay --on-end."""
        fd = self._runner.fork(lambda hooks: hooks.send(self._id, message))
        if self._runner.previous_fd is not None:
            os.close(self._runner.previous_fd)
        self._runner = self._runner._replace(previous_fd=fd)

    def _is_overdue(self) -> bool:
        """Whether the command has ended, and the ledger has since had nothing on the job for too long."""
        if self._process.alive:
            return False
        self._missing_since = self._missing_since or system.now()
        return system.now() - self._missing_since > accounting.RESTORE_WITHIN

    def _lost_record(self, machine: Machine) -> Record:
        record = Record(self._id, machine.caller.uid, LOST, self._began, time.time())
        detail = "it is no longer in the ledger"
        return record._replace(detail=detail, name=self._request.name, command=self._request.command)
