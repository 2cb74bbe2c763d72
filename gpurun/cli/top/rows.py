"""The rows and sections that top's screen is made of."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from gpurun.report.documents import JobStatus
from gpurun.text import printable

Cell = tuple[str, str]  # A text that is safe to print, and its style.


class Row(NamedTuple):
    """One line, which is drawn only if it is on the screen. Its last cell takes the rest of the width."""

    key: Hashable  # It stays the same from one update to the next, so that the selection can follow the row.
    cells: Sequence[Cell]
    job: JobStatus | None = None


class Section(NamedTuple):
    """Rows under one heading. A negative width aligns a column to the right. The last column has no width."""

    titles: Sequence[str]
    widths: Sequence[int]
    rows: Sequence[Row]

    def heading(self) -> Text:
        return self.draw([(title, "bold") for title in self.titles])

    def draw(self, cells: Sequence[Cell]) -> Text:
        line = Text(no_wrap=True)
        for (text, style), width in zip(cells[:-1], self.widths, strict=False):
            if cell_len(text) > abs(width):
                text = set_cell_size(text, abs(width) - 1) + "…"
            padding = " " * (abs(width) - cell_len(text))
            line.append(f"{text}{padding} " if width > 0 else f"{padding}{text} ", style)
        line.append(*cells[-1])
        return line


def plain(value: object, style: str = "") -> Cell:
    return printable("-" if value is None else str(value)), style


def fitted_widths(columns: Sequence[tuple[str, int]], rows: Sequence[Sequence[Cell]]) -> list[int]:
    """The widths that these rows need. Each column is given by its title and its greatest width, with its sign."""
    widths = []
    for position, (title, limit) in enumerate(columns):
        needed = min(max([len(title), *(cell_len(row[position][0]) for row in rows)]), abs(limit))
        widths.append(needed if limit > 0 else -needed)
    return widths


def room_after(widths: Sequence[int], width: int) -> int:
    """What columns of these widths leave of a line."""
    return width - sum(abs(each) + 1 for each in widths)
