"""Telling a bad GPU from bad lines, so that one card that fails at once cannot eat a whole sweep."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from gpurun.launch.lines import Line

Gpus = tuple[str, ...]
AT_ONCE = 60.0  # Long enough to import a framework and meet a dead card.
_IN_A_ROW = 3
_MOST_RETRIES = 2


class Suspects:
    def __init__(self) -> None:
        self._streaks: defaultdict[Gpus, dict[Line, float]] = defaultdict(dict)
        self._proven: set[Gpus] = set()
        self._retries: Counter[Line] = Counter()
        self._doubts: dict[Gpus, set[Line]] = {}  # For each dropped GPU, its lines that have not also failed elsewhere.

    @property
    def dropped(self) -> Gpus:
        return tuple(uuid for gpus in self._doubts for uuid in gpus)

    def succeeded(self, gpus: Gpus) -> None:
        self._proven.add(gpus)
        self._streaks.pop(gpus, None)

    def failed(self, line: Line, gpus: Gpus, ran: float) -> tuple[bool, list[Gpus]]:
        """Whether to run the line again, and the dropped GPUs that this failure clears of blame."""
        if ran > AT_ONCE:
            self._streaks.pop(gpus, None)
            return False, []
        if set(gpus) & set(self.dropped):  # It was granted just before the drop.
            return self._retry(line), []
        if not (self._retries[line] and gpus in self._proven):
            self._streaks[gpus][line] = ran
            return False, []
        for lines in self._doubts.values():
            lines.discard(line)
        cleared = [suspect for suspect, lines in self._doubts.items() if not lines]
        for suspect in cleared:
            del self._doubts[suspect]
        return False, cleared

    def verdict(self, running: Iterable[tuple[Gpus, float]]) -> tuple[Gpus, list[Line]] | None:
        """GPUs to drop now, and the lines to run again. `running` is where each job is, and how long it has run."""
        ages = list(running)
        for gpus, streak in self._streaks.items():
            if len(streak) >= _IN_A_ROW:
                # Waiting for a success elsewhere could take hours, so outlasting these failures well counts too.
                well = self._proven | {other for other, age in ages if age > 3 * max(streak.values()) + 1}
                if any(set(other).isdisjoint((*gpus, *self.dropped)) for other in well):
                    self._doubts[gpus] = set(self._streaks.pop(gpus))
                    self._proven.discard(gpus)
                    return gpus, [line for line in streak if self._retry(line)]
        return None

    def _retry(self, line: Line) -> bool:
        self._retries[line] += 1
        return self._retries[line] <= _MOST_RETRIES
