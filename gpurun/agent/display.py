"""What a client tells its user about a wait, a grant or a refusal."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from gpurun.agent import environment
from gpurun.driver.variables import MASK
from gpurun.errors import GpurunError, Unavailable
from gpurun.host import system
from gpurun.protocol.messages import Granted, LeaseRequest, Queued, Refused
from gpurun.text import ordinal, shorten
from gpurun.units import format_duration

Retype = Callable[..., str]  # Returns the user's own command line, with the given options added.
_REPEAT_INTERVAL = 300.0  # How often a wait is reported where no line can be redrawn.


def say(text: str) -> None:
    """Write a message to stderr."""
    OwnStderr().write(f"gpurun: {text}\n")


def write_all(fd: int, data: bytes) -> None:
    """Write `data` with no buffering, so that a failure is raised here."""
    while data:
        written = os.write(fd, data)
        data = data[written:]


class Screen(Protocol):
    """A client's stderr."""

    def write(self, text: str) -> None: ...
    def is_terminal(self) -> bool: ...
    def columns(self) -> int: ...

    def is_watched(self) -> bool:
        """Whether it is a terminal on which the client is in the foreground, so that a line may be redrawn."""


class OwnStderr(Screen):
    """This process's stderr."""

    def write(self, text: str) -> None:
        with suppress(OSError):  # A closed or full stderr is no reason not to run.
            os.write(2, text.encode(errors="replace"))

    def is_terminal(self) -> bool:
        return os.isatty(2)

    def columns(self) -> int:
        return os.get_terminal_size(2).columns

    def is_watched(self) -> bool:
        try:
            return os.tcgetpgrp(2) == os.getpgrp() and os.environ.get("TERM") != "dumb"
        except OSError:
            return False


def redraw(screen: Screen, line: str) -> None:
    """Replace the terminal's last line. It must not wrap, or the next one would not replace it."""
    with suppress(OSError):  # The terminal may have been closed.
        screen.write("\r\x1b[K" + shorten(line, (screen.columns() or 80) - 1))


def safe_limit(fits_within: float | None) -> str | None:
    """A time limit a little under `fits_within`, so that it still fits by the time that the user has typed it."""
    if fits_within is None:
        return None
    if fits_within <= 130:
        return format_duration(fits_within * 0.8)
    whole_minutes = (fits_within - 10) // 60
    return format_duration(whole_minutes * 60)


def refusal(refused: Refused, asked: LeaseRequest, retype: Retype) -> GpurunError:
    """The error to raise for a refusal. If no GPU is free, it says how to queue or how to start now."""
    error = refused.error()
    if not isinstance(error, Unavailable):
        return error
    lines = [refused.message]
    if refused.over_budget:
        lines.append(f"To run until another job needs the GPU: {retype('--preemptible')}")
    elif not asked.request.wait:
        lines.append(f"To queue for the next one: {retype('-w')}")
    if limit := safe_limit(refused.fits_within):
        lines.append(f"To start now, for a limited time: {retype('-t', limit)}")
    return Unavailable("\n".join(lines))


def queue_status(queued: Queued) -> str:
    """A request's place in the queue, such as `2nd in line: no GPU is free; should start within 25m`."""
    place = f"{ordinal(queued.place)} in line: {queued.reason}"
    if queued.summary:
        place += f" ({queued.summary})"
    parts = [place]
    if queued.start is not None:
        parts.append(f"should start within {format_duration(queued.start - system.now())}")
    if limit := safe_limit(queued.fits_within):
        parts.append(f"-t {limit} would start it now")
    return "; ".join(parts)


def where(granted: Granted) -> str:
    return f"on GPU {','.join(granted.labels)}" if granted.labels else "without a GPU"


def started(granted: Granted, waited: float | None) -> str:
    """The sentence that tells of a grant."""
    text = f"job {granted.id} runs {where(granted)}"
    if waited is not None:
        text += f" after waiting {format_duration(waited)}"
    if granted.time is not None:
        text += f", for at most {format_duration(granted.time)}"
    return f"{text}."


class WaitLine:
    """The display of a wait: one line that is redrawn on a terminal, and elsewhere a plain line now and then."""

    def __init__(self, asked: LeaseRequest, screen: Screen) -> None:
        self._asked = asked
        self._screen = screen
        self._drawn = False
        self._printed_at: float | None = None
        self._shown_reason = ""
        self.queued: Queued | None = None  # The keeper's latest message about the wait.

    def show(self) -> float | None:
        """Update the display. Returns the seconds until it is next due, or None if there is nothing to show."""
        if self.queued is None or self._asked.quiet:
            return None
        if self._screen.is_watched():
            return self._draw(self.queued, system.now())
        return self._print(self.queued, system.now())

    def clear(self) -> None:
        if self._drawn:
            redraw(self._screen, "")
            self._drawn = False

    def say(self, text: str) -> None:
        self.clear()
        self._screen.write(f"gpurun: {text}\n")

    def announce(self, granted: Granted, *, verbose: bool) -> None:
        """End the display, and say that the job starts unless nobody has been waiting for that."""
        self.clear()
        if not self._asked.quiet and (verbose or self.queued or self._screen.is_terminal()):
            self.say(started(granted, system.now() - self._asked.arrived if self.queued else None))

    def describe(self, granted: Granted, *, verbose: bool) -> None:
        """Say what the user should know about the GPUs of a grant."""
        ids, risk = self._asked.request.ids, granted.index_risk
        if not self._asked.quiet:
            if verbose or self._screen.is_terminal():
                for note in granted.notes:
                    self.say(note)
            if ids == "index" and risk:
                self.say(f"warning: {risk}, so CUDA may take this index for another GPU. --ids uuid is safe.")
        if verbose:
            for label, model, uuid in zip(granted.labels, granted.models, granted.uuids, strict=False):
                self.say(f"GPU {label} is {model}, {uuid}")
            because = f", by UUID because {risk}" if risk and ids is None else ""
            self.say(f"{MASK}={environment.mask(granted, ids)}{because}")

    def _draw(self, queued: Queued, now: float) -> float:
        # The reason gets a line of its own, because it would leave no room for the parts that change.
        if queued.reason != self._shown_reason and not queued.plain:
            self._print_reason(queued)
        waited = now - self._asked.arrived
        line = f"gpurun: {ordinal(queued.place)} in line, waited {format_duration(int(waited))}"
        if queued.start is not None:
            line += f", starts within {format_duration(queued.start - now)}"
        if queued.summary:
            line += f"; {queued.summary}"
        redraw(self._screen, line)
        self._drawn = True
        return 1 - waited % 1  # Until the next whole second of the wait.

    def _print_reason(self, queued: Queued) -> None:
        text = f"job {queued.id} waits: {queued.reason}."
        if limit := safe_limit(queued.fits_within):
            text += f" With -t {limit} it would start now."
        self.say(text)
        self._shown_reason = queued.reason

    def _print(self, queued: Queued, now: float) -> float:
        self._drawn = False
        if self._printed_at is None or now - self._printed_at >= _REPEAT_INTERVAL:
            so_far = "" if self._printed_at is None else f" ({format_duration(now - self._asked.arrived)} so far)"
            self.say(f"job {queued.id} is waiting{so_far}, {queue_status(queued)}.")
            self._printed_at = now
        if self._screen.is_terminal():  # We are in the background, and `fg` may change that at any time.
            return 5.0
        return self._printed_at + _REPEAT_INTERVAL - now
