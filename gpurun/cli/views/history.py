"""The table of `gpuctl history`."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from gpurun.cli.views import names
from gpurun.cli.views.parts import busy, cell, column, duration, local_time, size, table, width_left, wrapping_column
from gpurun.report.documents import HistoryRow, ran_to_its_end
from gpurun.text import gpu_range


def history(console: Console, jobs: list[HistoryRow], notes: Sequence[str]) -> None:
    """Print the table, followed by `notes`."""
    columns = (
        column("Job", "right"),
        column("User", max_width=10),
        column("GPU", max_width=7),
        column("Ended", "right"),
        column("Ran", "right"),
        column("Busy", "right"),
        column("Peak", "right"),
    )
    cells = [tuple(map(cell, _figures(job))) for job in jobs]
    room = max(width_left(console.width, columns, cells), 20)
    outcomes = [_outcome(job) for job in jobs]
    # A name leaves room for the shortest outcome beside it. A longer outcome wraps.
    titles = names.shortened((job["name"] for job in jobs), max(room - min(map(len, outcomes)) - 2, room // 2))
    rows = table(*columns, wrapping_column("Name, and how it ended"))
    for job, first_cells, outcome in zip(jobs, cells, outcomes, strict=True):
        rows.add_row(*first_cells, Text(": ").join(text for text in (Text(titles[job["name"]]), outcome) if text))
    console.print(rows)
    for note in (*notes, *_booking_note(jobs)):
        console.print(cell(note, "dim"))


def _figures(job: HistoryRow) -> tuple[object, ...]:
    return (
        job["id"],
        job["user"],
        gpu_range(job["labels"]),
        local_time(job["ended"]),
        duration(job["ran"]),
        busy(job["busy"]) if job["uuids"] and job["ran"] else "-",
        size(job["peak_memory"]),
    )


def _outcome(job: HistoryRow) -> Text:
    succeeded = job["exit_status"] == 0 and not job["ended_by_gpurun"]
    return cell(job["outcome"] + (", late" if job["late"] else ""), "green" if succeeded else "yellow")


def _booking_note(jobs: list[HistoryRow]) -> list[str]:
    """Advice from the last job that ran to its end."""
    for job in reversed(jobs):
        if job["suggested_booking"] and ran_to_its_end(job):
            booking = size(job["suggested_booking"])
            return [f"To share a GPU, book a little over the peak: for job {job['id']}, -m {booking}."]
    return []
