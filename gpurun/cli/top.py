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
from gpurun.cli.views.top import Frames
from gpurun.errors import GpurunError, UsageError
from gpurun.host import system
from gpurun.host.system import ready
from gpurun.report.overview import overview
from gpurun.state.machine import Machine
from gpurun.state.poller import GpuPoller

_QUIT = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class _Screen:
    def __init__(self) -> None:
        self.console = parts.console()
        self._modes = termios.tcgetattr(0)
        self.shown: list[Text] = []

    def take(self) -> None:
        tty.setcbreak(0)
        self.console.set_alt_screen(True)
        self.console.show_cursor(False)

    def give_back(self) -> None:
        with suppress(OSError, termios.error):  # The terminal may be gone.
            self.console.show_cursor(True)
            self.console.set_alt_screen(False)
            termios.tcsetattr(0, termios.TCSAFLUSH, self._modes)

    def paint(self, lines: list[Text]) -> None:
        """Only the lines that have changed."""
        with self.console as console:
            if not self.shown:
                console.clear()
            for row in range(max(len(lines), len(self.shown))):
                if lines[row : row + 1] != self.shown[row : row + 1]:
                    console.control(Control.move_to(0, row), Control((ControlType.ERASE_IN_LINE, 2)))
                    if row < len(lines):
                        console.print(Segments(lines[row].render(console)), end="", crop=False)
        self.shown = lines


def run(machine: Machine, interval: float) -> None:
    if not (os.isatty(0) and os.isatty(1)) or parts.console().is_dumb_terminal:
        raise UsageError("top needs a terminal.\nFor one look: gpuctl status")
    poller, screen = GpuPoller(machine, detailed=True), _Screen()
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    frames = Frames(screen.console.encoding.startswith("utf"))
    state, host, trouble = overview(machine, poller.read(system.now())), _host(), None
    frames.note(state)
    due, changed = system.now() + interval, True
    signal.set_wakeup_fd(wakeup)
    for number in (*_QUIT, signal.SIGWINCH, signal.SIGTSTP):
        signal.signal(number, lambda *_: None)
    screen.take()
    try:
        while True:
            if changed:
                screen.paint(frames.draw(state, host, trouble, *screen.console.size))
            woken = ready([0, signals, *poller.fds()], (poller.deadline or due) - system.now())
            caught = os.read(signals, 64) if signals in woken else b""
            if any(number in caught for number in _QUIT) or (0 in woken and _wants_out()):
                return
            if signal.SIGTSTP in caught:
                screen.give_back()
                signal.raise_signal(signal.SIGSTOP)
                screen.take()
            if changed := bool(caught):
                screen.shown = []
            if system.now() >= due:
                try:
                    if (reading := poller.fetch(due, shared=False)) is None:
                        continue
                    machine.folder.refresh()
                    state, host, trouble = overview(machine, reading), _host(), None
                    frames.note(state)
                except GpurunError as error:
                    trouble = str(error).partition("\n")[0]
                due, changed = system.now() + interval, True
    finally:
        screen.give_back()
        poller.stop()


def _wants_out() -> bool:
    try:
        keys = os.read(0, 64)
    except OSError:
        return True
    return not keys or b"q" in keys.lower()


def _host() -> str:
    return f"CPU {psutil.cpu_percent():.0f}%  RAM {psutil.virtual_memory().percent:.0f}%"
