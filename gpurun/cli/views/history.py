"""`gpuctl history` and `gpuctl report`."""

from rich.console import Console
from rich.text import Text

from gpurun.cli.views.parts import cell, column, moment, percent, size, span, table, wrapping
from gpurun.report.overview import Json
from gpurun.text import gpu_range


def history(console: Console, records: list[Json]) -> None:
    if not records:
        console.print("No job has ended yet.")
        return
    rows = table(
        column("Job", "right"),
        column("User", most=10),
        column("GPU", most=7),
        column("Ended", "right"),
        column("Ran", "right"),
        column("Busy", "right"),
        column("Peak", "right"),
        wrapping("Name, and how it ended"),
    )
    for record in records:
        name = cell(record["name"])
        name.truncate(max(console.width - 60, 20), overflow="ellipsis")
        fine = record["exit_status"] == 0 and not record["ended_by_gpurun"]
        outcome = cell(record["outcome"] + ", late" * record["late"], "green" if fine else "yellow")
        rows.add_row(
            str(record["id"]),
            cell(record["user"]),
            cell(gpu_range(record["labels"])),
            moment(record["ended"]),
            span(record["ran"]),
            percent(None if record["busy"] is None else 100 * record["busy"]),
            size(record["peak_memory"]),
            Text(": ").join(filter(None, (name, outcome))),
        )
    console.print(rows)
    if measured := next((record for record in reversed(records) if record["suggested_booking"]), None):
        booking = size(measured["suggested_booking"])
        console.print(
            cell(f"To share a GPU, book a little over the peak: for job {measured['id']}, -m {booking}.", "dim")
        )


def report(console: Console, users: list[Json], since: float) -> None:
    if not users:
        console.print("No job has run" + (f" since {moment(since)}." if since else " yet."))
        return
    reserved = any(user["reserved_hours"] for user in users)
    rows = table(
        column("User", most=12),
        *(
            column(title, "right")
            for title in ("Jobs", "Held", "Busy", *["Reserved"] * reserved, "Wait", "Worst", "Peak")
        ),
        column(""),
    )
    width, most = min(max(console.width - 62 - 10 * reserved, 8), 40), max(user["gpu_hours"] for user in users) or 1
    full, empty = "█░" if console.encoding.startswith("utf") else "#-"
    for user in users:
        held, busy = (round(width * user[key] / most) for key in ("gpu_hours", "busy_hours"))
        hours = [_hours(user[key]) for key in ("gpu_hours", "busy_hours", *["reserved_hours"] * reserved)]
        bar = Text.assemble((full * busy, "green"), (empty * (held - busy), "yellow"))
        waits = span(user["mean_wait"]), span(user["longest_wait"])
        rows.add_row(cell(user["user"]), str(user["jobs"]), *hours, *waits, size(user["peak_memory"]), bar)
    console.print(rows)
    period = f" since {moment(since)}" if since else ""
    console.print(cell(f"GPU-hours{period}: {full} busy, {empty} held but idle. Wait is the mean.", "dim"))


def _hours(hours: float) -> str:
    return f"{hours:.3f}" if hours < 0.1 else f"{hours:.1f}"
