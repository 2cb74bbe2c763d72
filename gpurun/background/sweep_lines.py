"""A stored sweep's lines. They get rows only shortly before they run, so a long sweep is quick to submit."""

import os
import zlib
from collections.abc import Callable, Iterator
from itertools import islice

from gpurun import codec
from gpurun.background import lines
from gpurun.background.lines import Line, Template
from gpurun.spool import queries
from gpurun.spool.database import Spool
from gpurun.spool.rows import LINE, Payload, Row

_ROWS_AT_ONCE = 64


class SweepLines:
    """The lines of one sweep."""

    def __init__(self, spool: Spool, key: int, payload: Payload) -> None:
        self.template = codec.build(Template, codec.parse(payload.program.template.encode()))
        self._spool = spool
        self._key = key
        self._data = zlib.decompress(payload.lines)
        self._all_have_rows = False

    def line_of(self, row: Row) -> Line:
        line, _ = next(lines.each(self._data, row.cursor_offset, row.cursor_line))
        return line

    def first_waiting(self, limit: int) -> list[Row]:
        rows = queries.first_lines(self._spool, self._key, limit)
        if len(rows) < limit and not self._all_have_rows:
            self._add_rows()
            rows = queries.first_lines(self._spool, self._key, limit)
        return rows

    def _add_rows(self) -> None:
        spool = self._spool
        with spool.transaction():
            (sweep,) = spool.rows("key = ?", self._key)
            offset, number = sweep.cursor_offset, sweep.cursor_line
            new = list(islice(lines.each(self._data, offset, number), _ROWS_AT_ONCE))
            for line, next_offset in new:
                spool.insert(kind=LINE, sweep=self._key, line=line.number, cursor_offset=offset, cursor_line=number)
                offset, number = next_offset, line.number
            if new:
                spool.update(self._key, cursor_offset=offset, cursor_line=number)
        self._all_have_rows = len(new) < _ROWS_AT_ONCE

    def failed(self, limit: int) -> list[tuple[Line, Row]]:
        rows = self._spool.rows("sweep = ? AND state = 'ended' ORDER BY line LIMIT ?", self._key, limit)
        return [(self.line_of(row), row) for row in rows]

    def unfinished(self) -> Callable[[], Iterator[Line]]:
        """A function that yields the lines which have not succeeded. It needs no spool, so any thread can call it."""
        (sweep,) = self._spool.rows("key = ?", self._key)
        with_rows = set(self._spool.column("SELECT line FROM jobs WHERE sweep = ?", self._key))
        return lambda: (
            line for line, _ in lines.each(self._data) if line.number in with_rows or line.number > sweep.cursor_line
        )


def log_path(folder: str, number: int) -> str:
    return os.path.join(folder, f"{number}.log")
