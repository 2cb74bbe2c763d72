"""Telling a bad GPU from bad lines, so that one card that fails at once cannot eat a whole sweep.

When lines keep failing at once in one place, one of them is tried elsewhere. That settles which is to blame.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from gpurun.background.lines import Line

Gpus = tuple[str, ...]
AT_ONCE = 60.0  # Long enough to import a framework and meet a dead card.
_IN_A_ROW = 3
_IN_A_ROW_IF_PROVEN = (
    10  # Before a GPU on which lines have worked stands idle during its trial, which may have to queue.
)
_MAX_RETRIES = 3


class Trial(NamedTuple):
    gpus: Gpus
    line: Line
    avoid: Gpus


class Suspects:
    def __init__(self) -> None:
        self._streaks: dict[Gpus, list[Line]] = {}
        self._proven: set[Gpus] = set()
        self._dropped: list[str] = []
        self._retries: Counter[Line] = Counter()
        self.trial: Trial | None = None

    def avoid(self, line: Line | None = None) -> Gpus:
        trial = self.trial
        if trial and line == trial.line:
            return trial.avoid
        if trial and (trial.gpus not in self._proven or len(self._streaks.get(trial.gpus, ())) >= _IN_A_ROW_IF_PROVEN):
            return (*self._dropped, *trial.gpus)
        return tuple(self._dropped)

    def worked(self, line: Line, gpus: Gpus) -> tuple[Gpus, list[Line]] | None:
        """`line` succeeded, or has run too long to fail at once. Returns GPUs that this convicts, and their lines."""
        self._proven.add(gpus)
        self._streaks.pop(gpus, None)
        if self.trial is None or self.trial.line != line:
            return None
        guilty, self.trial = self.trial.gpus, None
        if guilty not in self._streaks:  # It has worked in the meantime.
            return None
        self._dropped += guilty
        return guilty, [other for other in self._streaks.pop(guilty) if self._retry(other)]

    def failed_at_once(self, line: Line, gpus: Gpus) -> bool:
        """Whether to run it again: it may have been granted just before its GPU was dropped."""
        self.withdrawn(line)
        if set(gpus) & set(self._dropped):
            return self._retry(line)
        self._streaks.setdefault(gpus, []).append(line)
        return False

    def withdrawn(self, line: Line) -> None:
        if self.trial and self.trial.line == line:
            self.trial = None

    def open_trial(self, can_avoid: Callable[[Gpus], bool]) -> Trial | None:
        """None, too, if lines fail on every GPU that there is to try: then it is the lines."""
        for gpus, streak in self._streaks.items() if self.trial is None else ():
            if len(streak) >= _IN_A_ROW and self._retries[streak[-1]] < _MAX_RETRIES:
                avoid = (*self._dropped, *(uuid for failing in self._streaks for uuid in failing))
                if not can_avoid(avoid):
                    return None
                self.trial = Trial(gpus, streak.pop(), avoid)
                self._retry(self.trial.line)
                return self.trial
        return None

    def _retry(self, line: Line) -> bool:
        self._retries[line] += 1
        return self._retries[line] <= _MAX_RETRIES
