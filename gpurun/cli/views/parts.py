"""What the views share."""

import os
import sys
import time
from typing import Literal

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gpurun.text import printable
from gpurun.units import format_duration, format_size

STATE_STYLES = {
    "idle": "green",
    "exclusive": "blue",
    "shared": "cyan",
    "reserved": "magenta",
    "unmanaged": "yellow",
    "lingering": "yellow",
    "orphaned": "yellow",
    "drained": "red",
    "unavailable": "red",
}


def console() -> Console:
    """Wide in a pipe, so that grep sees whole lines."""
    piped = not sys.stdout.isatty() and "COLUMNS" not in os.environ
    return Console(markup=False, emoji=False, highlight=False, width=160 if piped else None)


def cell(value: object, style: str = "") -> Text:
    """Neither markup nor control characters survive this."""
    return Text(printable("-" if value is None else str(value)), style)


def table(*columns: Column) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="bold")


def column(title: str, justify: Literal["left", "right"] = "left", most: int | None = None) -> Column:
    """One that keeps to one line. It is cut at `most`."""
    return Column(title, justify=justify, no_wrap=True, overflow="ellipsis", max_width=most)


def wrapping(title: str) -> Column:
    return Column(title, overflow="fold")


def size(value: float | None) -> str:
    return "-" if value is None else format_size(value)


def span(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"


def moment(when: float) -> str:
    try:
        local = time.localtime(when)
    except (OverflowError, OSError, ValueError):
        return "?"
    return time.strftime("%H:%M" if local[:3] == time.localtime()[:3] else "%b %d %H:%M", local)
