"""Getting a fresh reading of the GPUs from a reader process, without ever blocking on the driver."""

import os
import signal
from collections.abc import Callable, Collection

from gpurun import log
from gpurun.driver import nodes
from gpurun.driver.reader import CRASHED, Reader
from gpurun.driver.timeouts import MAX_ANSWER_FACTOR, SLOW, SLOW_NOTICE
from gpurun.errors import DriverError
from gpurun.host import limits, stderr, system
from gpurun.host.system import ready
from gpurun.ledger import readings
from gpurun.model.gpu import Reading
from gpurun.protocol.messages import PartialReading, Read, Refused, Rest
from gpurun.state.machine import Machine


class GpuPoller:
    """Keeps the latest reading, and starts and stops a reader process as it is needed."""

    def __init__(self, machine: Machine, reader: Reader | None = None, *, detailed: bool = False) -> None:
        self._detailed = detailed
        self._machine = machine
        self._reader = reader
        self._unreaped: list[int] = []
        self._crashed_once = False
        self._was_asked = False  # These two are about the current reader.
        self._has_answered = False
        self.first_answer_took = 0.0
        self._view = nodes.view()
        self.latest: Reading | None = None
        self._partial: PartialReading | None = None
        self.deadline: float | None = None  # Set while an answer is awaited.

    def fds(self) -> list[int]:
        return [self._reader.channel.fileno()] if self._reader and self.deadline is not None else []

    def fetch(self, not_before: float, *, shared: bool = True) -> Reading | None:
        """A reading begun at `not_before` or later. If None, call again when `fds` are ready or at `deadline`.

        `shared=False` skips the search for another keeper's reading, for when there can hardly be one yet.
        """
        self.collect()
        if shared and self.deadline is None and not self._has_reading(not_before):
            self._keep_if_newer(readings.newest(self._machine.folder, self._view, system.now()))
        if self._has_reading(not_before):
            return self.latest
        self._request_reading(not_before)
        return None

    def fetch_only(self, uuids: Collection[str]) -> None:
        """Ask for a reading of just these GPUs, if the reader is idle and has answered since it last rested.

        The answer comes from `take_partial`, unless the reader makes a whole reading instead.
        """
        if self._has_answered and self.latest:
            self._request_reading(system.now(), tuple({gpu.index for gpu in self.latest.gpus if gpu.uuid in uuids}))

    def take_partial(self) -> tuple[Reading, Collection[str]] | None:
        """The last whole reading, updated with the answer to `fetch_only`, and the UUIDs of the updated GPUs."""
        part, self._partial = self._partial, None
        if part is None or self.latest is None:
            return None
        new = {gpu.uuid: gpu for gpu in part.gpus}
        gpus = tuple(
            new[gpu.uuid]._replace(distances=gpu.distances) if gpu.uuid in new else gpu for gpu in self.latest.gpus
        )
        return self.latest._replace(begun=part.begun, finished=part.begun, gpus=gpus), new.keys()

    def read(self, not_before: float, notify: Callable[[str], None] | None = None) -> Reading:
        """Wait for a reading. `notify` is called once if the driver is slow."""
        while (reading := self.fetch(not_before)) is None:
            timeout = (self.deadline or 0) - system.now()
            if notify is None:
                ready(self.fds(), timeout)
            elif not ready(self.fds(), min(timeout, SLOW)):
                notify(SLOW_NOTICE)
                notify = None
        return reading

    def rest(self) -> None:
        """Have the reader close the driver, but stay for the next reading."""
        if self._reader and self._was_asked and self.deadline is None:
            self._reader.channel.send(Rest())
            self._was_asked = self._has_answered = False

    def stop(self) -> None:
        """Stop the reader. It is never waited for, because in a hung driver it cannot even be killed."""
        if self._reader is not None:
            if process := self._reader.process:
                if self.deadline is not None:
                    process.send(signal.SIGKILL)
                process.close()
                self._unreaped.append(process.pid)
            self._reader.channel.close()
        self._reader = self.deadline = None
        self._was_asked = self._has_answered = False
        self._unreaped = [pid for pid in self._unreaped if not _try_reap(pid)]

    def collect(self) -> None:
        """Take the reader's answer if it has come. Raises DriverError, or the reader's own error."""
        if self._reader is None or self.deadline is None:
            return
        try:
            answer = self._reader.channel.receive(Reading, PartialReading, Refused, timeout=0)
        except EOFError:
            self._handle_crash()
            return
        if answer is None:
            if system.now() >= self.deadline:
                self.stop()
                raise DriverError.hung(self._machine.policy.driver_timeout * MAX_ANSWER_FACTOR)
            return
        self.deadline, self._crashed_once = None, False
        if isinstance(answer, Refused):
            self.stop()
            raise answer.error()
        if isinstance(answer, PartialReading):
            self._partial = answer
            return
        if not self._has_answered and not answer.has_lost_gpu:
            self._has_answered, self.first_answer_took = True, answer.finished - answer.begun
        self._keep_if_newer(answer)
        if answer.has_lost_gpu:  # Only a new reader can find a lost GPU again.
            self.stop()

    def _handle_crash(self) -> None:
        """One crash may be a stray kill, so the next `fetch` starts another reader. A second in a row is an error."""
        self.stop()
        log.warning("the process that reads the driver ended without an answer")
        if self._crashed_once:
            self._crashed_once = False
            raise limits.low_memory() or DriverError(CRASHED)
        self._crashed_once = True

    def _has_reading(self, not_before: float) -> bool:
        return self.latest is not None and self.latest.begun >= not_before

    def _keep_if_newer(self, reading: Reading | None) -> None:
        if reading and (reading.detailed or not self._detailed) and not self._has_reading(reading.begun):
            self.latest = reading

    def _live_reader(self) -> Reader:
        """The reader, which is started now if there is none."""
        if self._reader and self.deadline is None and ready([self._reader.channel.fileno()], 0):
            self.stop()  # It has exited, or was killed, while it was idle.
        try:
            self._reader = self._reader or self._machine.start_reader()
        except OSError as error:
            cause = limits.explain(error) or f"{error.strerror}."
            raise DriverError(f"cannot start a process to read the driver: {cause}") from None
        return self._reader

    def _request_reading(self, not_before: float, only: tuple[int, ...] = ()) -> None:
        if self.deadline is not None:
            return
        timeout = self._machine.policy.driver_timeout
        self._live_reader().channel.send(Read(self._machine.folder.path, not_before, timeout, self._detailed, only))
        self._was_asked = True
        self.deadline = system.now() + timeout * MAX_ANSWER_FACTOR


def _try_reap(pid: int) -> bool:
    """Reap a child if it has ended. Returns whether it is gone."""
    try:
        return os.waitpid(pid, os.WNOHANG)[0] != 0
    except ChildProcessError:
        return True


def read_once(machine: Machine) -> Reading:
    """One detailed reading, for gpuctl or for root on its behalf. Nobody reads root's stderr in that case."""
    poller = GpuPoller(machine, detailed=True)
    try:
        return poller.read(system.now(), lambda notice: stderr.write_or_drop(f"gpuctl: {notice}"))
    finally:
        poller.stop()
