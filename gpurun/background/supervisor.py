"""Running a job as our child, so that its exit status is always known. Detached jobs and sweeps both run this way."""

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress

from gpurun import log
from gpurun.agent import display
from gpurun.client.connection import KeeperConnection, KeeperMessage
from gpurun.errors import GpurunError
from gpurun.host import daemon, processes
from gpurun.host.processes import ProcessHandle
from gpurun.host.system import ready
from gpurun.model.ticket import PREEMPTED
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Ending, Exited, Granted, LeaseRequest, Notice, Queued, Refused

# What the child runs. It is given the grant, the job's locks and its mark, and either execs or returns an exit status.
JobMain = Callable[[Granted, Sequence[int], int], int]
_POLL_INTERVAL = 0.5


class Supervisor:
    """Runs one job in a child process, and queues it again if it is preempted.

    The child is forked at once, so that the ticket can name it. It then waits until the grant is passed on to it.
    """

    def __init__(self, asked: LeaseRequest, main: JobMain, output: int) -> None:
        self._main = main
        self._output = output
        self.id: int | None = None
        self.queued: Queued | None = None  # The latest message about the wait.
        self.granted: Granted | None = None
        self.refused: Refused | None = None
        self.cause: str | None = None  # Why gpurun ended the job.
        self.status: int | None = None
        self.withdrawn = False
        self._notice: str | None = None
        asked = self._fork_child(asked._replace(supervised=True))
        self._connection = KeeperConnection(asked, output)

    @property
    def done(self) -> bool:
        return self.status is not None

    def fds(self) -> list[int]:
        """The descriptors that become readable when `advance` has work: the keeper's and the child's, if they exist."""
        fds = []
        if not self.refused:
            fds += self._connection.fds()
        if self._child.fd is not None:
            fds.append(self._child.fd)
        return fds

    def wait(self) -> None:
        """Wait until `advance` may have work. This polls while the keeper or the child has no descriptor."""
        fds = self.fds()
        ready(fds, None if len(fds) > 1 else _POLL_INTERVAL)

    def advance(self) -> None:
        """Handle whatever has happened, without waiting for more."""
        # The keeper sends the cause before it signals the job. So check the child first, and then read the messages.
        alive = self._child.alive
        while self.refused is None:
            message = self._connection.receive(0, restart=alive)
            if message is None:
                break
            self._handle(message)
        if not alive or (self.refused and not self.granted):
            self._reap()

    def take_notice(self) -> str | None:
        """What the keeper has said about a slow driver or a stuck ledger since the last call."""
        notice, self._notice = self._notice, None
        return notice

    def withdraw(self) -> None:
        """Leave the queue. Call this only before the grant."""
        self.withdrawn = True
        self._to_child.close()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # The group is empty, or has changed its user.
            os.killpg(self._child.pid, signal.SIGKILL)  # The child is not reaped yet, so its pid has not been reused.

    def _fork_child(self, asked: LeaseRequest) -> LeaseRequest:
        """Fork the child, and return the request with the child's pid and mark."""
        mark = processes.new_mark()
        self._to_child, to_parent = Channel.pair()
        pid = daemon.fork(lambda: os._exit(self._run_child(to_parent, mark)))
        to_parent.close()
        self._child = ProcessHandle(pid)
        return asked._replace(pid=pid, mark=mark)

    def _run_child(self, parent: Channel, mark: int) -> int:
        """In the child: wait for the grant, and run the job. Returns the exit status."""
        os.setsid()
        os.dup2(self._output, 1)
        os.dup2(self._output, 2)
        daemon.close_all_except({1, 2, parent.fileno()})
        daemon.default_signals()
        try:
            granted = parent.receive(Granted)
        except EOFError:  # The request was refused or withdrawn, or the supervisor has died.
            return GpurunError.status
        locks = parent.take_fds()
        parent.close()
        try:
            return self._main(granted, locks, mark)
        except GpurunError as error:
            display.say(str(error))
            return error.status

    def _handle(self, message: KeeperMessage) -> None:
        if isinstance(message, Refused):
            self.refused = message
        elif isinstance(message, Ending):
            self.cause = message.cause
        elif isinstance(message, Notice):
            self._notice = message.text
        elif isinstance(message, Queued):
            self.id = message.id
            self.queued = message
        else:
            self._start_child(message)

    def _start_child(self, granted: Granted) -> None:
        locks = self._connection.keeper.take_fds()
        if self.granted is None:  # A keeper of 0.1.0 that replaces a killed one announces the grant again.
            self.id = granted.id
            self.granted = granted
            if self._to_child.fileno() >= 0:  # `withdraw` closes it.
                with log.on_failure(f"cannot pass the grant on to job {granted.id}", OSError):
                    self._to_child.send(granted, locks)
        for lock in locks:
            os.close(lock)

    def _reap(self) -> None:
        """Collect the child's exit status and report it. Then either queue the job again, or finish."""
        self._to_child.close()
        _, wait_status = os.waitpid(self._child.pid, 0)
        status = os.waitstatus_to_exitcode(wait_status)
        self._child.close()
        if self.granted:
            self._connection.keeper.send(Exited(status))
        if self.cause == PREEMPTED and self.refused is None:
            self._requeue()
            return
        self._connection.keeper.close()
        if self.refused and not self.granted:
            status = self.refused.error().status
        self.status = status

    def _requeue(self) -> None:
        log.debug(f"job {self.id} was preempted, and queues again")
        self.granted = self.cause = self.queued = None
        connection = self._connection
        asked = connection.asked._replace(request=connection.asked.request.requeued())
        connection.ask_again(self._fork_child(asked))
