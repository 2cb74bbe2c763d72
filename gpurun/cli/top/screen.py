"""The terminal and the keyboard."""

import os
import re
import signal
import termios
import tty
from contextlib import suppress

from rich.control import Control
from rich.segment import ControlType, Segments
from rich.text import Text

from gpurun.cli.views import parts

STDIN = 0
_KEY = r"\x1b\[[0-9;]*[~A-Za-z]|\x1bO.|."
# Terminals differ in what they send, so most keys have several forms.
_KEY_FORMS = {
    "up": ("\x1b[A", "\x1bOA", "k"),
    "down": ("\x1b[B", "\x1bOB", "j"),
    "page up": ("\x1b[5~", "b"),
    "page down": ("\x1b[6~", " "),
    "home": ("\x1b[H", "\x1bOH", "\x1b[1~", "\x1b[7~", "g"),
    "end": ("\x1b[F", "\x1bOF", "\x1b[4~", "\x1b[8~", "G"),
    "enter": ("\n", "\r"),
    "escape": ("\x1b",),
}
_KEY_NAMES = {form: name for name, forms in _KEY_FORMS.items() for form in forms}


def read_keys() -> list[str] | None:
    """The keys that were pressed, each as its name or its letter. None if the terminal has hung up."""
    try:
        data = os.read(STDIN, 4096)
    except OSError:
        return None
    keys = re.findall(_KEY, data.decode(errors="replace"), re.DOTALL)
    return [_KEY_NAMES.get(key, key.lower()) for key in keys] or None


class Screen:
    """The terminal, while top has all of it."""

    def __init__(self) -> None:
        self.console = parts.console()
        self._saved_modes = termios.tcgetattr(STDIN)
        self._painted: list[Text] = []

    def enter(self) -> None:
        tty.setcbreak(STDIN)
        self.console.set_alt_screen(True)
        self.console.show_cursor(False)

    def leave(self) -> None:
        with suppress(OSError, termios.error):  # The terminal may have hung up.
            self.console.show_cursor(True)
            self.console.set_alt_screen(False)
            termios.tcsetattr(STDIN, termios.TCSAFLUSH, self._saved_modes)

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
