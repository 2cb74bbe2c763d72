"""The loop of `gpuctl top`: the terminal, the keyboard and the clock."""

import os
import signal
import termios
import tty
from contextlib import suppress

import psutil
from rich.control import Control
from rich.segment import ControlType, Segments
from rich.text import Text

from gpurun.cli.views import parts
from gpurun.cli.views.top import TopView
from gpurun.errors import GpurunError, UsageError
from gpurun.host import system
from gpurun.report.observer import Observation, Observer
from gpurun.report.overview import overview
from gpurun.state.machine import Machine
from gpurun.state.poller import GpuPoller

_STDIN, _STDOUT = 0, 1
_QUIT_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class _Screen:
    """The terminal, while top has all of it."""

    def __init__(self) -> None:
        self.console = parts.console()
        self._saved_modes = termios.tcgetattr(_STDIN)
        self._painted: list[Text] = []

    def enter(self) -> None:
        tty.setcbreak(_STDIN)
        self.console.set_alt_screen(True)
        self.console.show_cursor(False)

    def leave(self) -> None:
        with suppress(OSError, termios.error):  # The terminal may have hung up.
            self.console.show_cursor(True)
            self.console.set_alt_screen(False)
            termios.tcsetattr(_STDIN, termios.TCSAFLUSH, self._saved_modes)

    def suspend(self) -> None:
        """Stop the process as Ctrl-Z does, with the terminal restored until the process is continued."""
        self.leave()
        signal.raise_signal(signal.SIGSTOP)
        self.enter()

    def invalidate(self) -> None:
        """Make the next `paint` redraw the whole screen."""
        self._painted = []

    def paint(self, lines: list[Text]) -> None:
        """Show `lines`, writing only those that have changed."""
        with self.console as console:
            if not self._painted:
                console.clear()
            for row in range(max(len(lines), len(self._painted))):
                if row < min(len(lines), len(self._painted)) and lines[row] == self._painted[row]:
                    continue
                console.control(Control.move_to(0, row), Control((ControlType.ERASE_IN_LINE, 2)))
                if row < len(lines):
                    console.print(Segments(lines[row].render(console)), end="", crop=False)
        self._painted = lines


class _Top:
    """A running `gpuctl top`, with the status that it read last."""

    def __init__(self, machine: Machine, interval: float) -> None:
        self._machine = machine
        self._interval = interval
        self._poller = GpuPoller(machine, detailed=True)
        self._observer = Observer(machine)
        self._screen = _Screen()
        self._view = TopView(unicode=self._screen.console.encoding.startswith("utf"))
        self._error: str | None = None
        self._update(self._observer.read(self._poller))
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
        self._paint()
        while True:
            timeout = (self._poller.deadline or self._next_reading) - system.now()
            ready = system.ready([_STDIN, signal_fd, *self._poller.fds()], timeout)
            signals = os.read(signal_fd, 64) if signal_fd in ready else b""
            if any(number in signals for number in _QUIT_SIGNALS):
                return
            if _STDIN in ready and _read_quit_key():
                return
            if signal.SIGTSTP in signals:
                self._screen.suspend()
            if signals:  # The terminal was resized, or the shell has used it.
                self._screen.invalidate()
            refreshed = self._refresh_if_due()
            if signals or refreshed:
                self._paint()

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
            self._update(observation)
        except GpurunError as error:  # The last status stays on the screen, below the error.
            self._observer.reset()
            self._error = str(error).partition("\n")[0]
        self._next_reading = system.now() + self._interval
        return True

    def _update(self, observation: Observation) -> None:
        self._status = overview(self._machine, observation)
        self._host_load = f"CPU {psutil.cpu_percent():.0f}%  RAM {psutil.virtual_memory().percent:.0f}%"
        self._error = None
        self._view.add_samples(self._status)

    def _paint(self) -> None:
        width, height = self._screen.console.size
        self._screen.paint(self._view.draw(self._status, self._host_load, self._error, width, height))


def run(machine: Machine, interval: float) -> None:
    """Show the status, and update it every `interval` seconds until the user quits."""
    if not (os.isatty(_STDIN) and os.isatty(_STDOUT)) or parts.console().is_dumb_terminal:
        raise UsageError("top needs a terminal.\nTo print the status once: gpuctl status")
    _Top(machine, interval).run()


def _catch_signals() -> int:
    """Return a descriptor from which the numbers of top's signals can be read, one byte for each."""
    read_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write_fd)
    for number in (*_QUIT_SIGNALS, signal.SIGWINCH, signal.SIGTSTP):
        signal.signal(number, lambda *_: None)
    return read_fd


def _read_quit_key() -> bool:
    """Read the keys that were pressed. Return True if one was q, or if the terminal has hung up."""
    try:
        keys = os.read(_STDIN, 64)
    except OSError:
        return True
    return not keys or b"q" in keys.lower()
