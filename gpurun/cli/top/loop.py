"""The loop of `gpuctl top`: it waits for keys, signals, readings of the GPUs and the commands that it has started."""

import os
import signal

from gpurun.cli.top.actions import Action
from gpurun.cli.top.screen import STDIN, Screen, read_keys
from gpurun.cli.top.view import View
from gpurun.cli.views import parts
from gpurun.errors import GpurunError, UsageError
from gpurun.host import system
from gpurun.report.observer import Observer
from gpurun.state.machine import Machine
from gpurun.state.poller import GpuPoller

_STDOUT = 1
_QUIT_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class _Top:
    """A running `gpuctl top`."""

    def __init__(self, machine: Machine, interval: float) -> None:
        self._machine = machine
        self._interval = interval
        self._poller = GpuPoller(machine, detailed=True)
        self._observer = Observer(machine)
        self._screen = Screen()
        self._actions: list[Action] = []
        self._view = View(machine, self._screen.console, self._run_gpuctl)
        self._view.update(self._observer.read(self._poller))
        self._next_reading = system.now() + interval

    def run(self) -> None:
        signal_fd = _catch_signals()
        self._screen.enter()
        try:
            self._loop(signal_fd)
        finally:
            self._screen.leave()
            self._poller.stop()

    def _loop(self, signal_fd: int) -> None:
        self._screen.paint(self._view.draw())
        while True:
            timeout = (self._poller.deadline or self._next_reading) - system.now()
            own_fds = {STDIN, signal_fd, *(action.fd for action in self._actions)}
            ready = system.ready([*own_fds, *self._poller.fds()], timeout)
            if signal_fd in ready and not self._take_signals(os.read(signal_fd, 64)):
                return
            if STDIN in ready and not self._take_keys():
                return
            self._collect_actions(ready)
            if self._refresh_if_due() or ready & own_fds:
                self._screen.paint(self._view.draw())

    def _take_signals(self, signals: bytes) -> bool:
        """Returns False if top is to quit."""
        if any(number in signals for number in _QUIT_SIGNALS):
            return False
        if signal.SIGTSTP in signals:
            self._screen.suspend()
        self._screen.invalidate()  # The terminal was resized, or the shell has used it.
        self._view.lay_out()
        return True

    def _take_keys(self) -> bool:
        """Returns False if top is to quit."""
        keys = read_keys()
        return keys is not None and all(map(self._view.press, keys))

    def _run_gpuctl(self, command: str, job_id: str) -> None:
        try:
            self._actions.append(Action(command, job_id))
            self._view.message = f"Running: gpuctl {command} {job_id}"
        except OSError as error:
            self._view.message = f"Cannot run gpuctl {command}: {error.strerror}."

    def _collect_actions(self, ready: set[int]) -> None:
        for action in list(self._actions):
            if action.fd in ready and (answer := action.read()) is not None:
                self._actions.remove(action)
                self._view.tell(answer)
                self._next_reading = min(self._next_reading, system.now())

    def _refresh_if_due(self) -> bool:
        """Ask for a new reading when it is time to. Return whether there is a new status or an error to show."""
        if system.now() < self._next_reading:
            return False
        try:
            reading = self._poller.fetch(self._next_reading, shared=False)
            if reading is None:
                return False
            self._machine.folder.refresh()
            observation = self._observer.add(reading)
            if observation is None:
                self._next_reading = system.now()
                return False
            self._view.update(observation)
        except GpurunError as error:  # The last status stays on the screen, below the error.
            self._observer.reset()
            self._view.error = str(error).partition("\n")[0]
        self._next_reading = system.now() + self._interval
        return True


def run(machine: Machine, interval: float) -> None:
    """Show the status, and update it every `interval` seconds until the user quits."""
    if not (os.isatty(STDIN) and os.isatty(_STDOUT)) or parts.console().is_dumb_terminal:
        raise UsageError("top needs a terminal.\nTo print the status once: gpuctl status")
    _Top(machine, interval).run()


def _catch_signals() -> int:
    """Return a descriptor from which the numbers of top's signals can be read, one byte for each."""
    read_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write_fd)
    for number in (*_QUIT_SIGNALS, signal.SIGWINCH, signal.SIGTSTP):
        signal.signal(number, lambda *_: None)
    return read_fd
