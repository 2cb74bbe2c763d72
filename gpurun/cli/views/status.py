"""The tables of `gpuctl status`, and the texts that `gpuctl top` shares with them."""

import os
from collections import Counter
from collections.abc import Sequence

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from gpurun.cli.views import names
from gpurun.cli.views.parts import (
    STATE_STYLES,
    cell,
    column,
    copyable,
    duration,
    hours,
    local_time,
    percent,
    size,
    table,
    width_left,
    wrapping_column,
)
from gpurun.driver import wording
from gpurun.model.listing import BY_OPERATOR
from gpurun.model.settings import HARD_LIMIT, WARN
from gpurun.report.documents import GpuStatus, JobStatus, LimitsStatus, Status, UnmanagedProcess, time_to_start
from gpurun.report.overview import LeftOut
from gpurun.state import bookings
from gpurun.text import counted, gpu_range

QUEUED = ("waiting", "held")
MAX_QUEUE_ROWS = 20  # A queue with more jobs than this is cut to fit the screen.
_MAX_USERS_NAMED = 3
_MIN_NAME_WIDTH = 20


def show(console: Console, status: Status, jobs: Sequence[JobStatus], left_out: LeftOut, *, whole: bool) -> None:
    """Print the GPUs of `status`, and these of its jobs. With `whole`, the queue is never cut."""
    now = status["time"]
    started = [job for job in jobs if job["state"] not in QUEUED]
    waiting = [job for job in jobs if job["state"] in QUEUED]
    sections = [Group(cell(versions(status), "dim"), _gpu_table(status, console.width), *_notes(status))]
    if started:
        sections.append(Group(_started_table(started, now, console.width)))
    if waiting and (whole or len(waiting) + left_out.total() <= MAX_QUEUE_ROWS):
        sections.append(_queue(waiting, waiting, left_out, now, console.width))
    elif waiting:
        room = console.height - 1 - sum(_height(console, section) for section in sections)  # One is for the prompt.
        is_tight = room < 8
        sections.append(_cut_queue(console, waiting, left_out, now, room if is_tight else room - len(sections)))
        if is_tight:
            sections = [Group(*sections)]
    for position, section in enumerate(sections):
        if position:
            console.print()
        console.print(section, crop=False)


def _notes(status: Status) -> list[Text]:
    lines = health_notes(status["gpus"])
    for found in status["double_bookings"]:
        lines += [cell(f"{found['message']}.", "red"), copyable(found["cure"])]
    lines += _booking_rules(status)
    return lines + _limits(status["limits"]) if status["limits"] else lines


def _booking_rules(status: Status) -> list[Text]:
    """The default rule is worth a line only while a job has a booking."""
    rules = {gpu["label"]: gpu["booking_rule"] for gpu in status["gpus"]}
    booked = [job for job in status["jobs"] if job["booking_rule"]]
    if not booked and set(rules.values()) <= {WARN}:
        return []
    lines = [cell(f"Memory {text}.", "dim") for text in bookings.sentences(rules)]
    for job in booked:
        if job["booking_rule"] != HARD_LIMIT and not job["parent"] and HARD_LIMIT in map(rules.get, job["labels"]):
            lines.append(cell(f"Job {job['id']} has no hard limit. To see why: gpuctl doctor --self-test", "yellow"))
    return lines


def _limits(limits: LimitsStatus) -> list[Text]:
    parts = []
    if limits["max_gpus"]:
        parts.append(counted(limits["max_gpus"], "GPU"))
    if limits["max_jobs"]:
        parts.append(f"{counted(limits['max_jobs'], 'job')} at once")
    if limits["max_time"]:
        parts.append(f"{duration(limits['max_time'])} for a job")
    if limits["group_max_gpus"]:
        parts.append(f"{counted(limits['group_max_gpus'], 'GPU')} for all of {limits['group']}")
    lines = [cell(f"Limits of {limits['user']}: {', '.join(parts)}.", "dim")] if parts else []
    left = limits["gpu_hours_left"]
    if left is not None:
        text = f"Budget of {limits['user']}: {hours(left)} of {limits['gpu_hours_per_week']:g} GPU-hours left"
        text += f" until {local_time(limits['renews'] or 0)}."
        lines.append(cell(text) if left else cell(f"{text} Only jobs with --preemptible run.", "yellow"))
    return lines


def _height(console: Console, section: Group) -> int:
    return len(console.render_lines(section, pad=False))


def _cut_queue(console: Console, waiting: Sequence[JobStatus], left_out: LeftOut, now: float, room: int) -> Group:
    """As many jobs as fit into `room` lines: each user's first, then each user's second, and so on.

    A pipe also gets every foreground job, because scripts search the output for those.
    """
    seen = Counter[str]()
    turns = {}
    for job in waiting:
        turns[job["id"]] = seen[job["user"]]
        seen[job["user"]] += 1
    by_turn = sorted(turns, key=turns.__getitem__)
    always = set() if console.is_terminal else {job["id"] for job in waiting if not job["background"]}
    count = max(min(room, len(waiting)), 1)
    while True:
        shown = always.union(by_turn[:count])
        queue = _queue([job for job in waiting if job["id"] in shown], waiting, left_out, now, console.width)
        height = _height(console, queue)
        if height <= room:
            return queue
        if count == 1:  # If the screen overflows anyway, the next job may as well be shown.
            counts_only = _queue([], waiting, left_out, now, console.width)
            return counts_only if not always and _height(console, counts_only) <= room else queue
        count = max(count * room // height, 1)


def _queue(
    shown: Sequence[JobStatus], waiting: Sequence[JobStatus], left_out: LeftOut, now: float, width: int
) -> Group:
    """The table of the `shown` jobs, and a line about the other waiting ones."""
    left_out = left_out + _by_user_and_state(waiting) - _by_user_and_state(shown)
    parts: list[Table | Text] = [_queue_table(shown, now, width)] if shown else []
    if left_out:
        parts.append(
            cell(f"{'Not shown' if shown else 'Queue'}: {summary_of(left_out)}. To list all: gpuctl status -a", "dim")
        )
    if any(job["hold"] not in (None, BY_OPERATOR) and job["uid"] == os.geteuid() for job in waiting):
        parts.append(cell("To let your held jobs start: gpuctl release --all"))
    return Group(*parts)


def _by_user_and_state(jobs: Sequence[JobStatus]) -> LeftOut:
    return Counter((job["user"], job["state"]) for job in jobs)


def summary_of(left_out: LeftOut) -> str:
    """For example: `980 waiting (ann), 5 held (bob)`."""
    largest = left_out.most_common(_MAX_USERS_NAMED)
    parts = [f"{count} {state} ({user})" for (user, state), count in largest]
    if rest := left_out.total() - sum(count for _, count in largest):
        parts.append(f"{rest} others")
    return ", ".join(parts)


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
    earlier = job["ran_before"] or 0
    if job["state"] == "suspended":
        return duration(int(earlier)) + (f"/{duration(round(job['time_limit']))}" if job["time_limit"] else "")
    if job["started"] is None or job["started"] > now:
        return "-"
    text = duration(int(earlier + now - job["started"]))
    if job["ends"] is not None:
        text += f"/{duration(round(earlier + job['ends'] - job['started']))}"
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
    """Why the job waits, and when it should start if that is known."""
    text = job["reason"] or ""
    if within := time_to_start(job, now):
        text += f"; should {'resume' if job['state'] == 'suspended' else 'start'} within {within}"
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
            job_id = f"{job['sweep']}, line {job['line']}" if job["line"] else job["id"]
            entries.append(cell(f"{job['user']} ({job_id})"))
        elif job["state"] == "reserved" and gpu["state"] == "reserved" and gpu["uuid"] in job["uuids"]:
            entries.append(cell(f"{job['holder']} ({job['id']})"))
        elif job["strayed"] and gpu["index"] in job["strayed"]:
            entries.append(cell(f"{job['user']} ({job['id']}, strayed)", "yellow"))
    entries += [_unmanaged_entry(process) for process in gpu["unmanaged"]]
    return Text(", ").join(entries)


def _unmanaged_entry(process: UnmanagedProcess) -> Text:
    name = f"{process['name']}, " if process["name"] else ""
    return cell(f"{process['user'] or 'unknown'} ({name}pid {process['pid']})", "yellow")


def _started_table(jobs: Sequence[JobStatus], now: float, width: int) -> Table:
    """The table of reservations, and of jobs that have started."""
    columns = (
        column("Job", "right"),
        column("User", max_width=12),
        column("GPU", max_width=12),
        column("State"),
        column("Time", "right"),
        column("Memory", "right"),
    )
    cells = [
        (
            cell(job["id"]),
            cell(job["user"]),
            cell(gpu_range(job["labels"])),
            cell(job["state"], STATE_STYLES.get(job["state"], "")),
            cell(elapsed(job, now)),
            cell(size(job["memory_used"]) + ("" if job["memory_booked"] is None else f"/{size(job['memory_booked'])}")),
        )
        for job in jobs
    ]
    name_width = max(width_left(width, columns, cells), _MIN_NAME_WIDTH)
    titles = names.shortened(map(title, jobs), name_width)
    rows = table(*columns, wrapping_column("Name"))
    for job, first_cells in zip(jobs, cells, strict=True):
        name = Text(titles[title(job)])
        notes = cell(wait_reason(job, now), "yellow" if has_warning(job) else "dim")
        separator = "  " if name.cell_len + 2 + notes.cell_len <= name_width else "\n"
        rows.add_row(*first_cells, Text(separator).join(text for text in (name, notes) if text))
    return rows


def _queue_table(jobs: Sequence[JobStatus], now: float, width: int) -> Table:
    """Names get the width that the reasons leave, and at least half of what the two share."""
    columns = (column("Job", "right"), column("User", max_width=12), column("Wants"), column("Waited", "right"))
    cells = [(cell(job["id"]), cell(job["user"]), cell(job["wants"]), cell(waited(job, now))) for job in jobs]
    reasons = [cell(wait_reason(job, now)) for job in jobs]
    room = width_left(width, columns, cells) - 2
    reason_width = max(len("Waits because"), *(reason.cell_len for reason in reasons))
    titles = names.shortened(map(title, jobs), max(room - reason_width, room // 2))
    rows = table(*columns, column("Name"), wrapping_column("Waits because"))
    for job, first_cells, reason in zip(jobs, cells, reasons, strict=True):
        rows.add_row(*first_cells, Text(titles[title(job)]), reason)
    return rows
