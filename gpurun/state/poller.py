"""Getting a fresh enough reading of the GPUs without ever blocking on the driver."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from gpurun.driver import nodes
from gpurun.driver.reader import Reader
from gpurun.driver.timeouts import MAX_ANSWER_FACTOR, SLOW, SLOW_NOTICE
from gpurun.errors import DriverError
from gpurun.host import system
from gpurun.host.system import ready
from gpurun.ledger import readings
from gpurun.model.gpu import Reading
from gpurun.protocol.messages import Read, Refused
from gpurun.state.machine import Machine


class GpuPoller:
    def __init__(self, machine: Machine, reader: Reader | None = None, *, detailed: bool = False) -> None:
        self._detailed = detailed
        self._machine = machine
        self._reader = reader
        self._dismissed: list[int] = []
        self._crashed = False
        self._view = nodes.view()
        self.latest: Reading | None = None
        self.deadline: float | None = None  # Set while an answer is awaited.

    @property
    def is_warm(self) -> bool:
        return self._reader is not None

    def fds(self) -> list[int]:
        return [self._reader.channel.fileno()] if self._reader and self.deadline is not None else []

    def fetch(self, not_before: float, *, shared: bool = True) -> Reading | None:
        """A reading begun at `not_before` or later. If None, call again when `fds` are ready or at `deadline`.

        `shared=False` saves looking for another keeper's reading when there can hardly be one yet.
        """
        self.collect()
        if shared and self.deadline is None and not self._has(not_before):
            self._adopt(readings.newest(self._machine.folder, self._view, system.now()))
        if self._has(not_before):
            return self.latest
        self._ask(not_before)
        return None

    def read(self, not_before: float, say: Callable[[str], None] | None = None) -> Reading:
        """`fetch`, for callers with nothing else to watch. `say` is told once if the driver is slow."""
        while (reading := self.fetch(not_before)) is None:
            patience = (self.deadline or 0) - system.now()
            if not ready(self.fds(), min(patience, SLOW) if say else patience) and say:
                say(SLOW_NOTICE)
                say = None
        return reading

    def warm(self) -> None:
        """Have a reader with NVML started, so that the next reading takes only milliseconds."""
        if self._reader is None and not (self.latest and self.latest.has_lost_gpu):
            self._ask(system.now())

    def stop(self) -> None:
        """Let go of the driver. A reader is never waited for: in a hung driver it cannot even be killed."""
        if self._reader is not None:
            if process := self._reader.process:
                if self.deadline is not None:
                    process.send(signal.SIGKILL)
                process.close()
                self._dismissed.append(process.pid)
            self._reader.channel.close()
        self._reader = self.deadline = None
        for pid in list(self._dismissed):
            with suppress(ChildProcessError):
                if os.waitpid(pid, os.WNOHANG)[0] == 0:
                    continue
            self._dismissed.remove(pid)

    def collect(self) -> None:
        """Take the reader's answer if it has come. Raises DriverError, or the reader's own error."""
        if self._reader is None or self.deadline is None:
            return
        try:
            answer = self._reader.channel.receive(Reading, Refused, timeout=0)
        except EOFError:
            self.stop()
            self._crashed = not self._crashed
            if self._crashed:  # Once may be a stray kill, so the next `fetch` starts another.
                return
            raise DriverError("reading the NVIDIA driver crashed.\nSee whether nvidia-smi works.") from None
        if answer is None:
            if system.now() >= self.deadline:
                self.stop()
                raise DriverError.hung(self._machine.policy.driver_timeout * MAX_ANSWER_FACTOR)
            return
        self.deadline, self._crashed = None, False
        if isinstance(answer, Refused):
            self.stop()
            raise answer.error()
        self._adopt(answer)
        if answer.has_lost_gpu:  # Only a new start of NVML can find a lost GPU again.
            self.stop()

    def _has(self, not_before: float) -> bool:
        return self.latest is not None and self.latest.begun >= not_before

    def _adopt(self, reading: Reading | None) -> None:
        if reading and reading.detailed >= self._detailed and not self._has(reading.begun):
            self.latest = reading

    def _ask(self, not_before: float) -> None:
        if self.deadline is None:
            timeout = self._machine.policy.driver_timeout
            if self._reader and ready([self._reader.channel.fileno()], 0):  # Somebody killed it while it was idle.
                self.stop()
            try:
                self._reader = self._reader or self._machine.start_reader()
            except OSError as error:
                raise DriverError(
                    f"cannot start a process to read the driver: {error.strerror}.\nCheck ulimit -u, and free memory."
                ) from None
            self._reader.channel.send(Read(self._machine.folder.path, not_before, timeout, self._detailed))
            self.deadline = system.now() + timeout * MAX_ANSWER_FACTOR


def read_once(machine: Machine) -> Reading:
    poller = GpuPoller(machine, detailed=True)
    try:
        return poller.read(system.now(), lambda notice: print(f"gpuctl: {notice}", file=sys.stderr))
    finally:
        poller.stop()
