"""Showing a part of what does not fit on the screen."""

from collections.abc import Hashable, Sequence

from rich.text import Text

from gpurun.cli.top.rows import Row, Section

MOVES = ("up", "down", "page up", "page down", "home", "end")


def _moved(position: int, key: str, page: int, last: int) -> int:
    steps = {"up": -1, "down": 1, "page up": -page, "page down": page, "home": -last, "end": last}
    return max(min(position + steps[key], last), 0)


class RowList:
    """Sections that scroll together, with at most one row selected."""

    def __init__(self) -> None:
        self.position = 0  # Of the selected row, or of the last that was.
        self._key: Hashable = None
        self._lines: list[tuple[Section, Row | None]] = []  # None is for a heading.
        self._rows: list[Row] = []
        self._first = 0
        self._height = 1

    @property
    def selected(self) -> Row | None:
        return None if self._key is None else self._rows[self.position]

    @property
    def hidden_below(self) -> int:
        return sum(row is not None for _, row in self._lines[self._first + self._height :])

    def fill(self, sections: Sequence[Section], height: int) -> None:
        """The selection follows its row. If that is gone, nothing is selected, so no key can act on another job."""
        self._lines = [(section, row) for section in sections if section.rows for row in (None, *section.rows)]
        self._rows = [row for _, row in self._lines if row]
        self._height = max(height, 2)
        keys = [row.key for row in self._rows]
        if self._key in keys:
            self.position = keys.index(self._key)
        else:
            self._key, self.position = None, max(min(self.position, len(keys) - 1), 0)

    def move(self, key: str) -> None:
        if not self._rows:
            return
        if self._key is not None or key not in ("up", "down"):
            self.position = _moved(self.position, key, self._height - 1, len(self._rows) - 1)
        self._key = self._rows[self.position].key

    def deselect(self) -> None:
        self._key = None

    def draw(self, width: int) -> list[Text]:
        """The first line is always the heading of the rows below it."""
        selected = self.selected
        if selected:
            index = next(index for index, (_, row) in enumerate(self._lines) if row is selected)
            self._first = min(max(self._first, index - self._height + 1), index - 1)
        self._first = max(min(self._first, len(self._lines) - self._height), 0)
        lines: list[Text] = []
        for section, row in self._lines[self._first : self._first + self._height]:
            line = section.draw(row.cells) if row and lines else section.heading()
            if row and row is selected:
                line = Text(line.plain, no_wrap=True)
                line.truncate(width, overflow="ellipsis", pad=True)
                line.stylize("reverse")
            lines.append(line)
        return lines


class Pager:
    """Lines of text that scroll. With `follows`, it stays at their end until the user scrolls back."""

    def __init__(self, *, follows: bool) -> None:
        self._lines: Sequence[Text | str] = ()
        self._first = 0
        self._height = 1
        self._follows = self._is_at_end = follows

    @property
    def hidden_below(self) -> int:
        return self._last - self._first

    @property
    def _last(self) -> int:
        return max(len(self._lines) - self._height, 0)

    def fill(self, lines: Sequence[Text | str], height: int) -> None:
        self._lines, self._height = lines, max(height, 1)
        self._first = self._last if self._is_at_end else min(self._first, self._last)

    def move(self, key: str) -> None:
        self._first = _moved(self._first, key, self._height, self._last)
        self._is_at_end = self._follows and self._first == self._last

    def draw(self, width: int) -> list[Text]:
        return [Text.assemble(line) for line in self._lines[self._first : self._first + self._height]]
