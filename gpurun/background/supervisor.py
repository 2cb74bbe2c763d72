"""A job that runs as our child, so that its exit status is always known. Detached jobs and sweeps are made of these."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

from gpurun.client import display
from gpurun.client.connection import KeeperConnection, News
from gpurun.client.start import start_keeper
from gpurun.errors import GpurunError
from gpurun.host import daemon, processes
from gpurun.host.processes import ProcessHandle
from gpurun.model.ticket import PREEMPTED
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Ending, Exited, Granted, LeaseRequest, Queued, Refused

Body = Callable[
    [Granted, int | None, int], int
]  # Given the grant, the job's lock and its mark: exec, or give a status.
POLL = 0.5  # Call `advance` this often, while `fds` lacks the child or its keeper.


class Supervised:
    """The child is forked at once, so that the ticket can name it, and waits at a start_signal for the grant."""

    def __init__(self, ask: LeaseRequest, body: Body, output: int) -> None:
        self._body = body
        self._output = output
        self.id: int | None = None
        self.news: Queued | None = None
        self.granted: Granted | None = None
        self.refused: Refused | None = None
        self.cause: str | None = None  # Why gpurun ended it.
        self.status: int | None = None
        self.withdrawn = False
        self._connection = KeeperConnection(
            self._fork(ask._replace(supervised=True)), start=lambda: start_keeper(output)
        )

    @property
    def done(self) -> bool:
        return self.status is not None

    def fds(self) -> list[int]:
        return [
            *([] if self.refused else self._connection.fds()),
            *([] if self._child.fd is None else [self._child.fd]),
        ]

    def advance(self) -> None:
        """Deal with whatever has happened. Never waits for more."""
        alive = self._child.alive  # Before the news, as the keeper says why before it signals.
        while self.refused is None and (news := self._connection.receive(0, revive=alive)) is not None:
            self._hear(news)
        if not alive or (self.refused and not self.granted):
            self._reap()

    def withdraw(self) -> None:
        """Leave the queue. Only before the grant."""
        self.withdrawn = True
        self._start_signal.close()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)  # Unreaped, so the number is still its own.

    def _fork(self, ask: LeaseRequest) -> LeaseRequest:
        mark = processes.new_mark()
        self._start_signal, theirs = Channel.pair()
        pid = daemon.fork(lambda: os._exit(self._live(theirs, mark)))
        theirs.close()
        self._child = ProcessHandle(pid)
        return ask._replace(pid=pid, mark=mark)

    def _live(self, start_signal: Channel, mark: int) -> int:
        os.setsid()
        os.dup2(self._output, 1)
        os.dup2(self._output, 2)
        daemon.close_all_except({1, 2, start_signal.fileno()})
        daemon.default_signals()
        try:
            granted = start_signal.receive(Granted)
            lock = start_signal.take_fd()
            start_signal.close()
            return self._body(granted, lock, mark)
        except EOFError:
            return GpurunError.status
        except GpurunError as error:
            display.say(str(error))
            return error.status

    def _hear(self, news: News) -> None:
        if isinstance(news, Refused):
            self.refused = news
        elif isinstance(news, Ending):
            self.cause = news.cause
        elif isinstance(news, Queued):
            self.id, self.news = news.id, news
        else:
            lock = self._connection.keeper.take_fd()
            if self.granted is None:  # A keeper that replaces a killed one announces the grant again.
                self.id, self.granted = news.id, news
                with suppress(OSError):  # Withdrawn.
                    self._start_signal.send(news, lock)
            if lock is not None:
                os.close(lock)

    def _reap(self) -> None:
        self._start_signal.close()
        status = os.waitstatus_to_exitcode(os.waitpid(self._child.pid, 0)[1])
        self._child.close()
        connection = self._connection
        if self.granted:
            connection.keeper.send(Exited(status))
        if self.cause == PREEMPTED and self.refused is None:
            self.granted = self.cause = self.news = None
            connection.ask = self._fork(connection.ask._replace(request=connection.ask.request.requeued()))
            connection.keeper.send(connection.ask)
            return
        connection.keeper.close()
        self.status = self.refused.error().status if self.refused and not self.granted else status
