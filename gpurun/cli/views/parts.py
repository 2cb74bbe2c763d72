"""The styles, table parts and formats that the views share."""

import os
import re
import sys
import time
from collections.abc import Sequence
from typing import Literal

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gpurun.text import printable, shorten
from gpurun.units import format_duration, format_size

_PIPE_WIDTH = 160
_MAX_LOG_LINE = 1000
STATE_STYLES = {
    "idle": "green",
    "exclusive": "blue",
    "shared": "cyan",
    "reserved": "magenta",
    "unmanaged": "yellow",
    "suspended": "magenta",
    "lingering": "yellow",
    "orphaned": "yellow",
    "drained": "red",
    "unavailable": "red",
}


def console() -> Console:
    """A console on stdout. It is wide in a pipe, so that grep sees whole lines."""
    piped = not sys.stdout.isatty() and "COLUMNS" not in os.environ
    return Console(markup=False, emoji=False, highlight=False, width=_PIPE_WIDTH if piped else None)


def cell(value: object, style: str = "") -> Text:
    """A value as text that is safe to print: markup is not interpreted, and control characters are escaped."""
    return Text(printable("-" if value is None else str(value)), style)


def log_line(line: str) -> str:
    """A line of a job's output, without its colours, and with any other control characters escaped."""
    return printable(shorten(re.sub(r"\x1b\[[0-9;]*[mK]", "", line).expandtabs(), _MAX_LOG_LINE))


def copyable(text: str, style: str = "") -> Text:
    """Text that has a command in it. It stays on one line, so that the command can be copied."""
    return Text(printable(text), style, no_wrap=True, overflow="ignore")


def table(*columns: Column) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="bold")


def column(title: str, justify: Literal["left", "right"] = "left", max_width: int | None = None) -> Column:
    """A column whose cells stay on one line, and are cut off at `max_width`."""
    return Column(title, justify=justify, no_wrap=True, overflow="ellipsis", max_width=max_width)


def wrapping_column(title: str) -> Column:
    return Column(title, overflow="fold")


def width_left(width: int, columns: Sequence[Column], rows: Sequence[Sequence[Text]]) -> int:
    """The part of `width` that is left for another column after these."""
    for position, each in enumerate(columns):
        widest = max([len(str(each.header)), *(row[position].cell_len for row in rows)])
        width -= min(widest, each.max_width or widest) + 2
    return width


def size(value: float | None) -> str:
    return "-" if value is None else format_size(value)


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)


def hours(value: float) -> str:
    if value == 0:
        return "0"
    return f"{value:.3f}" if value < 0.1 else f"{value:.1f}"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"


def busy(part: float | None) -> str:
    """The part of its time in which a job did work."""
    return "?" if part is None else percent(100 * part)


def local_time(unix_time: float) -> str:
    """The time of day, with the date unless that is today."""
    try:
        local = time.localtime(unix_time)
    except (OverflowError, OSError, ValueError):
        return "?"
    is_today = local[:3] == time.localtime()[:3]
    return time.strftime("%H:%M" if is_today else "%b %d %H:%M", local)
