"""The table of `gpuctl report`."""

from collections.abc import Mapping
from typing import Any

from rich.text import Text

from gpurun.cli.views import parts
from gpurun.cli.views.parts import cell, column, duration, hours, local_time, size
from gpurun.report.usage import Report

_HOURS = {"Held": "gpu_hours", "Busy": "busy_hours", "Reserved": "reserved_hours", "Unmanaged": "unmanaged_hours"}
_ALWAYS_SHOWN = ("Held", "Busy")
_MIN_BAR, _MAX_BAR = 8, 40


def show(report: Report, by: str, since: float | None, until: float | None) -> None:
    console, rows = parts.console(), report.rows
    period = _period(since, until)
    if not rows:
        console.print(f"No job has run{period or ' yet'}.")
        return
    shown = {title: key for title, key in _HOURS.items() if title in _ALWAYS_SHOWN or any(row[key] for row in rows)}
    columns = [column("GPU" if by == "gpu" else by.title(), max_width=12)]
    columns += [column(title, "right") for title in ("Jobs", *shown, "Wait", "Worst", "Peak")]
    cells = [_cells(row[by], row, shown) for row in rows]
    total = _cells("Total", report.total, shown)

    marks = ("█", "░") if console.encoding.startswith("utf") else ("#", "-")
    width = min(parts.width_left(console.width, columns, [*cells, total]), _MAX_BAR)
    scale = width / (max(row["gpu_hours"] for row in rows) or 1) if width >= _MIN_BAR else 0
    table = parts.table(*columns, column(""))
    for row, figures in zip(rows, cells, strict=True):
        table.add_row(*figures, _bar(row, scale, marks))
    if len(rows) > 1:
        table.add_row(*total, style="bold")
    console.print(table)

    legend = f": {marks[0]} busy, {marks[1]} held but idle" if scale else ""
    if legend and report.total["unknown_hours"]:
        legend += ", ? unknown"
    console.print(cell(f"GPU-hours{period}{legend}. Wait is the mean.", "dim"))


def _period(since: float | None, until: float | None) -> str:
    return "".join(f" {word} {local_time(time)}" for word, time in (("since", since), ("until", until)) if time)


def _cells(name: object, row: Mapping[str, Any], shown: Mapping[str, str]) -> list[Text]:
    waits = duration(row["mean_wait"]), duration(row["longest_wait"])
    figures = (row["jobs"], *(hours(row[key]) for key in shown.values()), *waits, size(row["peak_memory"]))
    return [cell(name), *map(cell, figures)]


def _bar(row: Mapping[str, Any], scale: float, marks: tuple[str, str]) -> Text:
    """`scale` is the width of one GPU-hour."""
    held, busy = round(scale * row["gpu_hours"]), round(scale * row["busy_hours"])
    known = max(round(scale * (row["gpu_hours"] - row["unknown_hours"])), busy)
    return Text.assemble(
        (marks[0] * busy, "green"), (marks[1] * (known - busy), "yellow"), ("?" * (held - known), "dim")
    )
