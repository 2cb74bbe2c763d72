"""The job of one call. The executor is its supervisor: it asks for the lease, and reports the exit status."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

from gpurun import log
from gpurun.agent.requests import lease_request
from gpurun.client.connection import KeeperConnection, KeeperMessage
from gpurun.client.in_process import refusal_error
from gpurun.errors import GpurunError
from gpurun.executor.call import Call
from gpurun.executor.process import CallProcess
from gpurun.host import system
from gpurun.model.request import Request
from gpurun.model.ticket import PREEMPTED
from gpurun.protocol.messages import Ending, Exited, Granted, LeaseRequest, Notice, Queued, Refused

_RELEASE_TIMEOUT = 10.0  # Processes that the call has left can hold the lease for longer. The keeper ends those.


class CallJob:
    """Takes one call from the queue to the release of its lease, and queues it again if it is preempted."""

    def __init__(self, call: Call, request: Request, quiet: bool, say: Callable[[str], None]) -> None:
        """Start the call's process, and ask for a lease for it. Raises GpurunError or OSError."""
        self.call = call
        self.granted: Granted | None = None
        self.queued: Queued | None = None  # The latest message about the wait.
        self.refusal: GpurunError | None = None  # Why it got no lease. The dispatcher then decides about the call.
        self.interrupted = False  # Ctrl-C has ended it.
        self.done = False
        self._quiet = quiet
        self._say = say
        self._cause: str | None = None  # Why gpurun ends the job.
        self._refused: Refused | None = None
        self._stopping = False
        self._release_by: float | None = None  # Set once the process has ended.
        self._process = CallProcess(call.pickled, call.caller, request)
        try:
            self._connection = KeeperConnection(self._lease_request(request))
        except BaseException:
            self._process.kill()
            self._process.reap()
            raise

    @property
    def has_process(self) -> bool:
        return self._release_by is None

    @property
    def is_waiting(self) -> bool:
        return self.has_process and self.granted is None

    def fds(self) -> list[int]:
        """The descriptors that become readable when `advance` has work. It must also be called now and then."""
        if not self.has_process:
            return self._connection.fds()
        return self._process.fds() + ([] if self._refused else self._connection.fds())

    def advance(self) -> None:
        """Handle whatever has happened, without waiting for more."""
        if self.has_process:
            # The keeper sends the cause before it signals the job. So check the process first, and then the messages.
            status = self._process.status()
            while not self._refused and (message := self._connection.receive(0, restart=status is None)):
                self._handle(message, alive=status is None)
            if status is not None:
                self._finish(status)
            elif self.granted is None and (self._refused or self._stopping or self.call.future.cancelled()):
                self._process.kill()
        if self._release_by is not None and (self._is_released() or system.now() >= self._release_by):
            self.close()

    def interrupt(self) -> None:
        """Leave the queue, or raise KeyboardInterrupt in the call if it runs."""
        if not self._stopping and self.granted and self.has_process:
            self._process.interrupt()
        self._stopping = True

    def kill(self) -> None:
        self._stopping = True
        self._process.kill()

    def close(self) -> None:
        """Kill the process if it is alive, and hang up on the keeper."""
        self._process.kill()
        self._process.reap()
        self._connection.keeper.close()
        self.done = True

    def _lease_request(self, request: Request) -> LeaseRequest:
        asked = lease_request(request, self.call.caller.environment, system.now(), self._process.pid)
        return asked._replace(mark=self._process.mark, supervised=True, quiet=self._quiet)

    def _handle(self, message: KeeperMessage, *, alive: bool) -> None:
        if isinstance(message, Refused):
            self._refused = message
        elif isinstance(message, Ending):
            self._cause = message.cause
        elif isinstance(message, Notice):
            self._say(message.text)
        elif isinstance(message, Queued):
            self.queued = message
        else:
            locks = self._connection.keeper.take_fds()
            # A keeper of 0.1.0 that replaces a killed one announces the grant again.
            if self.granted is None and alive and not self._stopping and self.call.commit():
                self.granted = message
                with log.on_failure(f"cannot pass the grant on to job {message.id}", OSError):
                    self._process.pass_on(message, locks)
            for lock in locks:
                os.close(lock)

    def _finish(self, status: int) -> None:
        """Report the end of the process. Then either queue the call again, or settle its future."""
        outcome = self._process.outcome()
        self._process.reap()
        self._connection.keeper.send(Exited(status))  # For a job that still waits, this leaves the queue.
        if self._cause == PREEMPTED and not (self._refused or self._stopping):
            self._requeue()
            return
        self._release_by = system.now() + _RELEASE_TIMEOUT
        if self.granted:
            self.call.finish(self.granted.id, status, self._cause, outcome)
            self.interrupted = isinstance(self.call.future.exception(), KeyboardInterrupt)
        elif self._stopping or self.call.future.cancelled() or status == -signal.SIGINT:
            self.call.cancel()
            self.interrupted = status == -signal.SIGINT
        elif self._refused:
            self.refusal = refusal_error(self._refused, self._connection.asked)
        else:
            self.call.finish(self.queued.id if self.queued else None, status, None, None)

    def _requeue(self) -> None:
        request = self._connection.asked.request.requeued()
        self.granted = self.queued = self._cause = None
        try:
            self._process = CallProcess(self.call.pickled, self.call.caller, request)
            self._connection.ask_again(self._lease_request(request))
        except (GpurunError, OSError) as error:
            self.call.fail(error)
            self._release_by = system.now()

    def _is_released(self) -> bool:
        """Whether the keeper has hung up, which it does once it has removed the ticket."""
        keeper = self._connection.keeper
        with suppress(EOFError):
            while keeper.read_line(0) is not None:
                for lock in keeper.take_fds():  # These came with a grant that was too late, and would keep the lease.
                    os.close(lock)
            return False
        return True
