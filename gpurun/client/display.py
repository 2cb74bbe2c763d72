"""What a client tells its user about a wait, a grant or a refusal."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

from gpurun.errors import GpurunError, Unavailable
from gpurun.host import system
from gpurun.protocol.messages import Granted, LeaseRequest, Queued, Refused
from gpurun.text import ordinal, shorten
from gpurun.units import format_duration

Retype = Callable[..., str]  # Returns the user's own command line, with the given options added.
_REPEAT_INTERVAL = 300.0  # How often a wait is reported where no line can be redrawn.


def say(text: str) -> None:
    """Write a message to stderr."""
    _write(f"gpurun: {text}\n")


def write_all(fd: int, data: bytes) -> None:
    """Write `data` with no buffering, so that a failure is raised here."""
    while data:
        written = os.write(fd, data)
        data = data[written:]


def _write(text: str) -> None:
    with suppress(OSError):  # A closed or full stderr is no reason not to run.
        os.write(2, text.encode(errors="replace"))


def redraw(line: str) -> None:
    """Replace the terminal's last line. It must not wrap, or the next one would not replace it."""
    with suppress(OSError):  # The terminal may have been closed.
        _write("\r\x1b[K" + shorten(line, (os.get_terminal_size(2).columns or 80) - 1))


def is_watched() -> bool:
    """Whether stderr is a terminal on which we are in the foreground, so that a line may be redrawn."""
    try:
        return os.tcgetpgrp(2) == os.getpgrp() and os.environ.get("TERM") != "dumb"
    except OSError:
        return False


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
    if not asked.request.wait:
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


def started(granted: Granted, waited: float | None) -> str:
    """The sentence that tells of a grant."""
    text = f"job {granted.id} runs on GPU {','.join(granted.labels)}"
    if waited is not None:
        text += f" after waiting {format_duration(waited)}"
    if granted.time is not None:
        text += f", for at most {format_duration(granted.time)}"
    return f"{text}."


def announce_detached(message: Granted | Queued, quiet: bool) -> None:
    """Tell the user about a new detached job. Only its id goes to stdout."""
    if not quiet and os.isatty(2):
        if isinstance(message, Queued):
            say(f"job {message.id} is queued, {queue_status(message)}.")
        elif message.uuids:
            say(started(message, None))
        else:
            say(f"job {message.id} has started.")
        say(f"to follow it: gpuctl logs -f {message.id}")
    print_job_id(str(message.id))


def print_job_id(job_id: str) -> None:
    """Write a submitted job's id to stdout. If that fails, raise an error that gives the id, so that it is not lost."""
    if sys.stdout is None:  # The caller closed stdout, so descriptor 1 may now be some other file.
        return
    try:
        write_all(1, f"{job_id}\n".encode())
    except OSError as error:
        raise GpurunError(
            f"job {job_id} was submitted, but its id cannot be written to standard output: {error.strerror}.\n"
            "The job is not affected, so do not submit it again."
        ) from None


class WaitLine:
    """The display of a wait: one line that is redrawn on a terminal, and elsewhere a plain line now and then."""

    def __init__(self, asked: LeaseRequest) -> None:
        self._asked = asked
        self._drawn = False
        self._printed_at: float | None = None
        self._shown_reason = ""
        self.queued: Queued | None = None  # The keeper's latest message about the wait.

    def show(self) -> float | None:
        """Update the display. Returns the seconds until it is next due, or None if there is nothing to show."""
        if self.queued is None or self._asked.quiet:
            return None
        if is_watched():
            return self._draw(self.queued, system.now())
        return self._print(self.queued, system.now())

    def clear(self) -> None:
        if self._drawn:
            redraw("")
            self._drawn = False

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
        redraw(line)
        self._drawn = True
        return 1 - waited % 1  # Until the next whole second of the wait.

    def _print_reason(self, queued: Queued) -> None:
        self.clear()
        text = f"job {queued.id} waits: {queued.reason}."
        if limit := safe_limit(queued.fits_within):
            text += f" With -t {limit} it would start now."
        say(text)
        self._shown_reason = queued.reason

    def _print(self, queued: Queued, now: float) -> float:
        self._drawn = False
        if self._printed_at is None or now - self._printed_at >= _REPEAT_INTERVAL:
            so_far = "" if self._printed_at is None else f" ({format_duration(now - self._asked.arrived)} so far)"
            say(f"job {queued.id} is waiting{so_far}, {queue_status(queued)}.")
            self._printed_at = now
        if os.isatty(2):  # We are in the background, and `fg` may change that at any time.
            return 5.0
        return self._printed_at + _REPEAT_INTERVAL - now
