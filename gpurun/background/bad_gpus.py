"""Telling a bad GPU from bad lines, so that one GPU on which every job fails at once cannot use up a whole sweep.

When lines keep failing at once on the same GPUs, one of those lines runs again elsewhere, as a probe. If it works
there, the GPUs are bad.
"""

from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

Line = int  # A line's number.
Gpus = tuple[str, ...]  # UUIDs.
EARLY_FAILURE_TIME = 60.0  # A failure within this time is early. It is long enough to import a framework and use a GPU.
_FAILURES_BEFORE_PROBE = 3
# A probe may have to queue. GPUs on which lines have worked stay in use meanwhile, until this many failures in a row.
_FAILURES_BEFORE_PAUSE = 10
_MAX_RETRIES = 3


class Probe(NamedTuple):
    """A line that failed early on `gpus`, and runs again on GPUs other than those in `avoid`."""

    gpus: Gpus
    line: Line
    avoid: Gpus


class BadGpus(NamedTuple):
    """GPUs that a probe has shown to be bad, and the lines that failed on them and should run again."""

    gpus: Gpus
    retries: list[Line]


class BadGpuDetector:
    """Counts the early failures on each set of GPUs, and decides when to probe GPUs and when to drop them."""

    def __init__(self) -> None:
        self._streaks: dict[Gpus, list[Line]] = {}  # The lines that have failed early since one last worked there.
        self._have_worked: set[Gpus] = set()
        self._dropped: list[str] = []
        self._retries: Counter[Line] = Counter()
        self._probe: Probe | None = None

    def gpus_to_avoid(self, line: Line) -> Gpus:
        """The GPUs that `line` must not run on."""
        probe = self._probe
        if probe and line == probe.line:
            return probe.avoid
        if probe and self._pauses_during_probe(probe.gpus):
            return (*self._dropped, *probe.gpus)
        return tuple(self._dropped)

    def record_success(self, line: Line, gpus: Gpus) -> BadGpus | None:
        """Note that `line` succeeded, or has run too long to fail early. Returns the GPUs that this shows to be bad."""
        self._have_worked.add(gpus)
        self._streaks.pop(gpus, None)
        if self._probe is None or self._probe.line != line:
            return None
        suspected = self._probe.gpus
        self._probe = None
        if suspected not in self._streaks:  # A line has worked there in the meantime.
            return None
        self._dropped += suspected
        return BadGpus(suspected, [failed for failed in self._streaks.pop(suspected) if self._count_retry(failed)])

    def record_early_failure(self, line: Line, gpus: Gpus) -> bool:
        """Note an early failure. Returns whether to retry the line because its GPU has been dropped since its grant."""
        if set(gpus) & set(self._dropped):
            return self._count_retry(line)
        self._streaks.setdefault(gpus, []).append(line)
        return False

    def end_probe(self, line: Line) -> None:
        """If `line` is the probe, end the probe with no conclusion."""
        if self._probe and self._probe.line == line:
            self._probe = None

    def start_probe(self, can_avoid: Callable[[Gpus], bool]) -> Probe | None:
        """Start a probe if one is due. There is none if lines fail on every usable GPU: then the lines are at fault."""
        if self._probe is not None:
            return None
        for gpus, streak in self._streaks.items():
            if len(streak) >= _FAILURES_BEFORE_PROBE and self._retries[streak[-1]] < _MAX_RETRIES:
                avoid = tuple(chain(self._dropped, *self._streaks))
                if not can_avoid(avoid):
                    return None
                self._probe = Probe(gpus, streak.pop(), avoid)
                self._count_retry(self._probe.line)
                return self._probe
        return None

    def _pauses_during_probe(self, gpus: Gpus) -> bool:
        return gpus not in self._have_worked or len(self._streaks.get(gpus, ())) >= _FAILURES_BEFORE_PAUSE

    def _count_retry(self, line: Line) -> bool:
        """Count a retry of `line`, and return whether it is within the limit."""
        self._retries[line] += 1
        return self._retries[line] <= _MAX_RETRIES
