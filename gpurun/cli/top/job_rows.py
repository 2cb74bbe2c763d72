"""The lists of running and of waiting jobs."""

from collections.abc import Sequence

from rich.cells import cell_len

from gpurun.cli.top.rows import Cell, Row, Section, fitted_widths, plain, room_after
from gpurun.cli.views import names
from gpurun.cli.views import status as texts
from gpurun.cli.views.parts import percent, size
from gpurun.report.documents import GpuStatus, JobStatus, Status, UnmanagedProcess, time_to_start
from gpurun.report.host_use import HostUse, HostUseMeter
from gpurun.report.overview import LeftOut
from gpurun.text import gpu_range

# Each column's title and greatest width.
_STARTED_COLUMNS = (
    *(("Job", -9), ("User", 10), ("GPU", 9), ("Pid", -7), ("Time", -13)),
    *(("Load", -4), ("Mem", -6), ("CPU", -6), ("RAM", -6)),
)
_QUEUE_COLUMNS: tuple[tuple[str, int], ...] = (("Job", -9), ("User", 10), ("Wants", 10), ("Waited", -6))
_MIN_NAME_WIDTH = 12


def started(status: Status, jobs: Sequence[JobStatus], meter: HostUseMeter, width: int) -> Section:
    """Reservations, jobs that have started, and unmanaged processes."""
    cells = [_started_cells(job, meter.by_job.get(job["id"], HostUse()), status["time"]) for job in jobs]
    unmanaged = [(process, gpu) for gpu in status["gpus"] for process in gpu["unmanaged"]]
    other_cells = [_unmanaged_cells(*each, meter.by_pid.get(each[0]["pid"], HostUse())) for each in unmanaged]
    widths = fitted_widths(_STARTED_COLUMNS, [*cells, *other_cells])
    room = max(room_after(widths, width), _MIN_NAME_WIDTH)
    titles = names.shortened(map(texts.title, jobs), room)
    short_titles = names.shortened(map(texts.title, jobs), max(room // 3, _MIN_NAME_WIDTH // 2))
    rows = []
    for job, first in zip(jobs, cells, strict=True):
        name, note = titles[texts.title(job)], _note(job, status["time"])
        if note and cell_len(f"{name}: {note}") > room:
            name = short_titles[texts.title(job)]
        style = "yellow" if note and texts.has_warning(job) else ""
        rows.append(Row(job["id"], [*first, plain(": ".join(filter(None, (name, note))), style)], job))
    for (process, gpu), first in zip(unmanaged, other_cells, strict=True):
        name_cell = plain(f"unmanaged: {process['name'] or 'unknown'}", "yellow")
        rows.append(Row((gpu["label"], process["pid"]), [*first, name_cell]))
    return Section([*(title for title, _ in _STARTED_COLUMNS), "Name"], widths, rows)


def _started_cells(job: JobStatus, use: HostUse, now: float) -> list[Cell]:
    loads = [load for load in job["utilization"] if load is not None]
    load = "?" if len(loads) < len(job["utilization"]) else percent(sum(loads) / len(loads) if loads else None)
    values = (job["id"], job["user"], gpu_range(job["labels"]), job["pid"], texts.elapsed(job, now), load)
    return list(map(plain, (*values, size(job["memory_used"]), percent(use.cpu), size(use.memory))))


def _unmanaged_cells(process: UnmanagedProcess, gpu: GpuStatus, use: HostUse) -> list[Cell]:
    values = (None, process["user"], gpu["label"], process["pid"], None, None)
    return list(map(plain, (*values, size(process["memory"]), percent(use.cpu), size(use.memory))))


def _note(job: JobStatus, now: float) -> str:
    state = job["state"] if job["state"] not in ("running", "reserved") else None
    return "; ".join(filter(None, (state, texts.wait_reason(job, now))))


def queue(jobs: Sequence[JobStatus], left_out: LeftOut, now: float, width: int) -> Section:
    cells = [list(map(plain, (job["id"], job["user"], job["wants"], texts.waited(job, now)))) for job in jobs]
    columns = _QUEUE_COLUMNS
    # The estimate has its own column, because a narrow screen cuts off the end of the reason.
    if any(job["estimated_start"] is not None for job in jobs):
        columns = (*columns, ("Starts in", -9))
        cells = [[*first, plain(_starts_in(job, now))] for job, first in zip(jobs, cells, strict=True)]
    reasons = [plain(job["reason"] or "", "dim") for job in jobs]
    widths = fitted_widths(columns, cells)
    room = room_after(widths, width) - 1
    longest_reason = max((len(text) for text, _ in reasons), default=0)
    titles = names.shortened(map(texts.title, jobs), max(room - longest_reason, room * 2 // 5, _MIN_NAME_WIDTH))
    rows = [
        Row(job["id"], [*first, (titles[texts.title(job)], ""), reason], job)
        for job, first, reason in zip(jobs, cells, reasons, strict=True)
    ]
    if left_out:
        rows.append(Row("left out", [plain(f"Not shown: {texts.summary_of(left_out)}", "dim")]))
    name_width = max([len("Name"), *map(cell_len, titles.values())])
    return Section([*(title for title, _ in columns), "Name", "Waits because"], [*widths, name_width], rows)


def _starts_in(job: JobStatus, now: float) -> str | None:
    within = time_to_start(job, now)
    return f"<{within}" if within else None
