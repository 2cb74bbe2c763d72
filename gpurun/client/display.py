"""What a client tells its user about a wait, a grant or a refusal."""

import os
from collections.abc import Callable
from contextlib import suppress

from gpurun.errors import GpurunError, Unavailable
from gpurun.host import system
from gpurun.protocol.messages import Granted, LeaseRequest, Queued, Refused
from gpurun.text import ordinal, shorten
from gpurun.units import format_duration

Retype = Callable[..., str]  # The user's own command line, with these options put in.
_REPEAT = 300.0


def say(text: str) -> None:
    _write(f"gpurun: {text}\n")


def _write(text: str) -> None:
    with suppress(OSError):  # A closed or full stderr is no reason not to run.
        os.write(2, text.encode(errors="replace"))


def redraw(line: str) -> None:
    """Replace the terminal's last line. It must not wrap, or the next one would not replace it."""
    with suppress(OSError):
        _write("\r\x1b[K" + shorten(line, (os.get_terminal_size(2).columns or 80) - 1))


def is_watched() -> bool:
    """Whether stderr is a terminal on which we are in the foreground, so that a line may be redrawn."""
    try:
        return os.tcgetpgrp(2) == os.getpgrp() and os.environ.get("TERM") != "dumb"
    except OSError:
        return False


def safe_limit(fits_within: float | None) -> str | None:
    """A time limit that will still fit when it has been typed."""
    if fits_within is None:
        return None
    return format_duration((fits_within - 10) // 60 * 60 if fits_within > 130 else fits_within * 0.8)


def refusal(refused: Refused, ask: LeaseRequest, retype: Retype) -> GpurunError:
    error = refused.error()
    if not isinstance(error, Unavailable):
        return error
    lines = [refused.message]
    if not ask.request.wait:
        lines.append(f"To queue for the next one: {retype('-w')}")
    if limit := safe_limit(refused.fits_within):
        lines.append(f"To start now, for a limited time: {retype('-t', limit)}")
    return Unavailable("\n".join(lines))


def standing(news: Queued) -> str:
    """`2nd in line: no GPU is free; should start within 25m`."""
    parts = [f"{ordinal(news.place)} in line: {news.reason}" + (f" ({news.summary})" if news.summary else "")]
    if news.start is not None:
        parts.append(f"should start within {format_duration(news.start - system.now())}")
    if limit := safe_limit(news.fits_within):
        parts.append(f"-t {limit} would start it now")
    return "; ".join(parts)


def started(granted: Granted, waited: float | None) -> str:
    parts = [f"job {granted.id} runs on GPU {','.join(granted.labels)}"]
    if waited is not None:
        parts.append(f" after waiting {format_duration(waited)}")
    if granted.time is not None:
        parts.append(f", for at most {format_duration(granted.time)}")
    return "".join(parts) + "."


def announce(ask: LeaseRequest, news: Granted | Queued) -> int:
    """A detached job's id is all that goes to stdout."""
    if not ask.quiet and os.isatty(2):
        if isinstance(news, Queued):
            say(f"job {news.id} is queued, {standing(news)}.")
        else:
            say(started(news, None) if news.uuids else f"job {news.id} has started.")
        say(f"to follow it: gpuctl logs -f {news.id}")
    print(news.id)
    return 0


class WaitLine:
    """One line that is redrawn on a terminal. Elsewhere, a plain line now and then."""

    def __init__(self, ask: LeaseRequest) -> None:
        self._ask = ask
        self._drawn = False
        self._printed: float | None = None
        self._reason = ""
        self.news: Queued | None = None

    def show(self) -> float | None:
        """Returns how soon to call again."""
        news, now = self.news, system.now()
        if news is None or self._ask.quiet:
            return None
        waited = now - self._ask.arrived
        if is_watched():
            if news.reason != self._reason and not news.plain:  # It would crowd out of one line what changes.
                self.clear()
                limit = safe_limit(news.fits_within)
                say(f"job {news.id} waits: {news.reason}." + (f" With -t {limit} it would start now." if limit else ""))
                self._reason = news.reason
            start = "" if news.start is None else f", starts within {format_duration(news.start - now)}"
            line = f"gpurun: {ordinal(news.place)} in line, waited {format_duration(int(waited))}{start}"
            redraw(f"{line}; {news.summary}" if news.summary else line)
            self._drawn = True
            return 1 - waited % 1
        self._drawn = False
        if self._printed is None or now - self._printed >= _REPEAT:
            so_far = "" if self._printed is None else f" ({format_duration(waited)} so far)"
            say(f"job {news.id} is waiting{so_far}, {standing(news)}.")
            self._printed = now
        return 5.0 if os.isatty(2) else self._printed + _REPEAT - now  # `fg` may bring us back.

    def clear(self) -> None:
        if self._drawn:
            redraw("")
            self._drawn = False
