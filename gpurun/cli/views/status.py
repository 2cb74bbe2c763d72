"""The tables of `gpuctl status`, and the texts that `gpuctl top` shares with them."""

import os
from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpurun.cli.views.parts import STATE_STYLES, cell, column, duration, percent, size, table, wrapping_column
from gpurun.driver import wording
from gpurun.report.documents import GpuStatus, JobStatus, Status, UnmanagedProcess
from gpurun.text import gpu_range

QUEUED = ("waiting", "held")
_MAX_ROWS_FOR_EACH = 20


def show(console: Console, status: Status) -> None:
    started = [job for job in status["jobs"] if job["state"] not in QUEUED]
    waiting = [job for job in status["jobs"] if job["state"] in QUEUED]
    console.print(cell(versions(status), "dim"))
    console.print(_gpu_table(status, console.width))
    for note in health_notes(status["gpus"]):
        console.print(note)
    for found in status["double_bookings"]:
        console.print(cell(f"{found['message']}.", "red"))
        console.print(cell(found["cure"]), soft_wrap=True)  # The command stays on one line, so it can be copied.
    if started:
        console.print("", _started_table(started, status["time"], console.width))
    if waiting:
        shown, left_out = _first_of_each_user(waiting)
        console.print("", _queue_table(shown, status["time"], console.width))
        for (user, state), count in left_out.items():
            console.print(cell(f"and {count} more {state} for {user}", "dim"))
    if any(job["state"] == "held" and job["uid"] == os.geteuid() for job in waiting):
        console.print(cell("To let your held jobs start: gpuctl release --all"))


def _first_of_each_user(jobs: list[JobStatus]) -> tuple[list[JobStatus], Counter[tuple[str, str]]]:
    """The jobs to list, and how many are left out for each user and state. A job that has a process never is."""
    shown, seen, left_out = [], Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for job in jobs:
        seen[job["user"], job["state"]] += 1
        if job["pid"] or seen[job["user"], job["state"]] <= _MAX_ROWS_FOR_EACH:
            shown.append(job)
        else:
            left_out[job["user"], job["state"]] += 1
    return shown, left_out


def versions(status: Status) -> str:
    return f"Driver {status['driver']}, CUDA {status['cuda']}"


def model(gpu: GpuStatus) -> str:
    return wording.short_model(gpu["name"] or "-")


def memory(gpu: GpuStatus) -> str:
    if gpu["memory_total"] is None:
        return "-"
    return f"{size(gpu['memory_used'])}/{size(gpu['memory_total'])}"


def short_reason(gpu: GpuStatus) -> str:
    """Why the GPU cannot be granted, without the words that its state already says."""
    return (gpu["reason"] or "").removeprefix("is ").removeprefix("drained").removeprefix(": ")


def health_notes(gpus: Sequence[GpuStatus]) -> list[Text]:
    """A line for each problem that a GPU's own row does not show."""
    notes = []
    for gpu in gpus:
        if gpu["instance"] is not None:  # An instance only repeats the problems of its card.
            continue
        for problem in gpu["health"]:
            if problem != gpu["reason"]:
                notes.append(cell(f"GPU {gpu['label']} {problem}.", "yellow"))
    return notes


def elapsed(job: JobStatus, now: float) -> str:
    """How long the job has run, followed by its time limit if it has one."""
    if job["started"] is None or job["started"] > now:
        return "-"
    text = duration(int(now - job["started"]))
    if job["ends"] is not None:
        text += f"/{duration(round(job['ends'] - job['started']))}"
    return text


def waited(job: JobStatus, now: float) -> str:
    if job["submitted"] is None:
        return "-"
    return duration(int(now - job["submitted"]))


def title(job: JobStatus) -> str:
    """The job's name, after the id of the job that it is nested in."""
    return f"(in {job['parent']}) {job['name']}" if job["parent"] else job["name"]


def has_warning(job: JobStatus) -> bool:
    """A reservation's note, and a sweep's progress, are no warnings."""
    return not job["holder"] and job["wants"] != "sweep"


def wait_reason(job: JobStatus, now: float) -> str:
    """Why the job waits, and about how much longer if that is known."""
    text = job["reason"] or ""
    if job["estimated_start"] is not None:
        text += f" (about {duration(max(job['estimated_start'] - now, 1))})"
    return text


def _gpu_table(status: Status, width: int) -> Table:
    rows = table(
        column("GPU"),
        column("Model", max_width=max(width // 4, 12)),
        column("Memory", "right"),
        column("Use", "right"),
        column("State"),
        wrapping_column("Held by"),
    )
    for gpu in status["gpus"]:
        rows.add_row(
            gpu["label"],
            cell(model(gpu)),
            memory(gpu),
            percent(gpu["utilization"]),
            cell(gpu["state"], STATE_STYLES[gpu["state"]]),
            _held_by(gpu, status["jobs"]),
        )
    return rows


def _held_by(gpu: GpuStatus, jobs: list[JobStatus]) -> Text:
    """The jobs and processes that are on a GPU, after any reason why it cannot be granted."""
    entries = []
    if reason := short_reason(gpu):
        entries.append(cell(reason, "dim"))
    if gpu["state"] == "idle" and gpu["kept_for"]:
        entries.append(cell(f"kept for job {gpu['kept_for']}", "dim"))
    for job in jobs:
        if job["id"] in gpu["jobs"]:
            entries.append(cell(f"{job['user']} ({job['id']})"))
        elif job["state"] == "reserved" and gpu["state"] == "reserved" and gpu["uuid"] in job["uuids"]:
            entries.append(cell(f"{job['holder']} ({job['id']})"))
        elif job["strayed"] and gpu["index"] in job["strayed"]:
            entries.append(cell(f"{job['user']} ({job['id']}, strayed)", "yellow"))
    entries += [_unmanaged_entry(process) for process in gpu["unmanaged"]]
    return Text(", ").join(entries)


def _unmanaged_entry(process: UnmanagedProcess) -> Text:
    name = f"{process['name']}, " if process["name"] else ""
    return cell(f"{process['user'] or 'unknown'} ({name}pid {process['pid']})", "yellow")


def _started_table(jobs: list[JobStatus], now: float, width: int) -> Table:
    """The table of reservations, and of jobs that have started."""
    rows = table(
        column("Job", "right"),
        column("User", max_width=12),
        column("GPU", max_width=12),
        column("State"),
        column("Time", "right"),
        column("Memory", "right"),
        wrapping_column("Name"),
    )
    for job in jobs:
        booked = "" if job["memory_booked"] is None else f"/{size(job['memory_booked'])}"
        rows.add_row(
            str(job["id"]),
            cell(job["user"]),
            cell(gpu_range(job["labels"])),
            cell(job["state"], STATE_STYLES.get(job["state"], "")),
            elapsed(job, now),
            size(job["memory_used"]) + booked,
            _name_and_notes(job, name_width=max(width - 50, 20)),
        )
    return rows


def _name_and_notes(job: JobStatus, name_width: int) -> Text:
    name = cell(title(job))
    name.truncate(name_width, overflow="ellipsis")
    if not job["reason"]:
        return name
    notes = cell(job["reason"], "yellow" if has_warning(job) else "dim")
    return Text("\n").join(text for text in (name, notes) if text)


def _queue_table(jobs: list[JobStatus], now: float, width: int) -> Table:
    rows = table(
        column("Job", "right"),
        column("User", max_width=12),
        column("Wants"),
        column("Waited", "right"),
        column("Name", max_width=max(width // 5, 12)),
        wrapping_column("Waits because"),
    )
    for job in jobs:
        rows.add_row(
            str(job["id"]),
            cell(job["user"]),
            job["wants"],
            waited(job, now),
            cell(title(job)),
            cell(wait_reason(job, now)),
        )
    return rows
