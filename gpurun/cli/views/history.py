"""The tables of `gpuctl history` and `gpuctl report`."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from gpurun.cli.views import names
from gpurun.cli.views.parts import busy, cell, column, duration, local_time, size, table, width_left, wrapping_column
from gpurun.report.documents import HistoryRow, UsageRow, ran_to_its_end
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


def report(console: Console, users: list[UsageRow], since: float) -> None:
    period = f" since {local_time(since)}" if since else ""
    if not users:
        console.print(f"No job has run{period or ' yet'}.")
        return
    show_reserved = any(user["reserved_hours"] for user in users)
    titles = ["Jobs", "Held", "Busy"]
    room_for_bar = console.width - 62
    if show_reserved:
        titles.append("Reserved")
        room_for_bar -= 10
    titles += ["Wait", "Worst", "Peak"]
    rows = table(column("User", max_width=12), *(column(title, "right") for title in titles), column(""))

    bar_width = min(max(room_for_bar, 8), 40)
    max_hours = max(user["gpu_hours"] for user in users) or 1
    busy_mark, idle_mark = ("█", "░") if console.encoding.startswith("utf") else ("#", "-")
    legend = f"{busy_mark} busy, {idle_mark} held but idle"
    for user in users:
        held_width = round(bar_width * user["gpu_hours"] / max_hours)
        busy_width = round(bar_width * user["busy_hours"] / max_hours)
        known_width = max(round(bar_width * (user["gpu_hours"] - user["unknown_hours"]) / max_hours), busy_width)
        bar = Text.assemble((busy_mark * busy_width, "green"), (idle_mark * (known_width - busy_width), "yellow"))
        bar.append("?" * (held_width - known_width), "dim")
        rows.add_row(cell(user["user"]), *_usage_figures(user, show_reserved), bar)
    console.print(rows)
    if any(user["unknown_hours"] for user in users):
        legend += ", ? unknown"
    console.print(cell(f"GPU-hours{period}: {legend}. Wait is the mean.", "dim"))


def _usage_figures(user: UsageRow, show_reserved: bool) -> list[str]:
    figures = [str(user["jobs"]), _hours(user["gpu_hours"]), _hours(user["busy_hours"])]
    if show_reserved:
        figures.append(_hours(user["reserved_hours"]))
    return [*figures, duration(user["mean_wait"]), duration(user["longest_wait"]), size(user["peak_memory"])]


def _hours(hours: float) -> str:
    return f"{hours:.3f}" if hours < 0.1 else f"{hours:.1f}"
