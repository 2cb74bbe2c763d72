"""What top shows, and what each key does."""

import time
from collections.abc import Callable, Sequence

import psutil
from rich.cells import chop_cells
from rich.console import Console
from rich.text import Text

from gpurun.cli import lookup
from gpurun.cli.top import gpu_rows, job_rows
from gpurun.cli.top.scrolling import MOVES, Pager, RowList
from gpurun.cli.views import details, names, parts, sweeps
from gpurun.cli.views import status as texts
from gpurun.cli.views.parts import cell
from gpurun.control import jobs, logs
from gpurun.errors import GpurunError
from gpurun.report import overview
from gpurun.report.documents import JobStatus
from gpurun.report.host_use import HostUseMeter
from gpurun.report.observer import Observation
from gpurun.state.machine import Machine

_LOG_LINES = 1000
_MIN_LIST_HEIGHT = 6  # With less room than this below them, the GPUs scroll with the jobs.
_LIST_KEYS = "Arrows select  Enter details  l log  h hold  c cancel  q quits"
_PAGER_KEYS = "Arrows scroll  Enter details  l log  h hold  c cancel  q goes back"


class View:
    """The list of GPUs and jobs, or in its place one job's details or log."""

    def __init__(self, machine: Machine, console: Console, run_gpuctl: Callable[[str, str], None]) -> None:
        self.error: str | None = None  # Why the status is out of date.
        self.message = ""  # It stands in place of the keys until the next is pressed.
        self._machine = machine
        self._console = console
        self._run_gpuctl = run_gpuctl
        self._gpu_rows = gpu_rows.GpuRows(unicode=console.encoding.startswith("utf"))
        self._meter = HostUseMeter(machine)
        self._list = RowList()
        self._pinned: list[Text] = []
        self._pager: Pager | None = None
        self._paged_job: JobStatus | None = None
        self._shows_log = False
        self._to_cancel: int | None = None  # The job about which the user has been asked.

    def update(self, observation: Observation) -> None:
        self._observation, self.error = observation, None
        self._read_status()
        self._meter.update(observation.snapshot)
        self._gpu_rows.add_samples(self._status)
        self._host_load = f"CPU {psutil.cpu_percent():.0f}%  RAM {psutil.virtual_memory().percent:.0f}%"
        self.lay_out()

    def _read_status(self) -> None:
        """Of a long queue, only as much is read as the user can have scrolled to."""
        self._limit = self._list.position + 2 * self._console.height
        self._status, self._left_out = overview.brief(self._machine, self._observation, self._limit)

    def lay_out(self) -> None:
        """Fit the status to the screen's present size."""
        width, height = self._console.size
        if self._pager and self._paged_job:
            self._pager.fill(self._page(self._paged_job["id"], width), height - 2)
            return
        status, shown = self._status, sweeps.folded(self._status["jobs"], keep_running=True)
        gpus = self._gpu_rows.section(status, width)
        sections = [
            job_rows.started(status, [job for job in shown if job["state"] not in texts.QUEUED], self._meter, width),
            job_rows.queue(
                [job for job in shown if job["state"] in texts.QUEUED], self._left_out, status["time"], width
            ),
        ]
        self._pinned = []
        if labels := dict.fromkeys(found["label"] for found in status["double_bookings"]):
            self._pinned.append(Text(f"GPU {','.join(labels)} is double-booked. For details: gpuctl status", "red"))
        if len(gpus.rows) + 4 + _MIN_LIST_HEIGHT <= height:
            self._pinned += [gpus.heading(), *(gpus.draw(row.cells) for row in gpus.rows), Text()]
        else:
            sections.insert(0, gpus)
        self._list.fill(sections, height - 2 - len(self._pinned))

    def _page(self, job_id: int, width: int) -> Sequence[Text | str]:
        try:
            if self._shows_log:
                lines = logs.tail(self._machine, jobs.find(self._machine, job_id), _LOG_LINES)
                safe = map(parts.log_line, lines or ["The log is empty."])
                return [part for line in safe for part in chop_cells(line, width) or [""]]
            found = lookup.details(self._machine, job_id, lambda: self._observation.snapshot)
            shown = details.lines(found, width)
        except GpurunError as error:
            shown = list(map(cell, str(error).splitlines()))
        return [part for line in shown for part in line.wrap(self._console, width, overflow="fold")]

    def draw(self) -> list[Text]:
        width, height = self._console.size
        scrolled = self._pager or self._list
        lines = [self._title(width), *(() if self._pager else self._pinned), *scrolled.draw(width)][: height - 1]
        lines += [Text() for _ in range(height - 1 - len(lines))]
        if self.message:
            lines.append(cell(self.message, "bold"))
        else:
            more = f"{scrolled.hidden_below} more below" if scrolled.hidden_below else ""
            lines.append(_left_and_right(cell(_PAGER_KEYS if self._pager else _LIST_KEYS, "dim"), more, width))
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        return lines

    def _title(self, width: int) -> Text:
        if self.error:
            title = cell(self.error, "bold red")
        elif self._pager and self._paged_job:
            title = cell(f"{'Log' if self._shows_log else 'Details'} of job {self._paged_job['id']}", "bold")
        else:
            facts = (self._host_load, gpu_rows.common_model(self._status["gpus"]), texts.versions(self._status))
            title = cell("  ".join(filter(None, facts)), "bold")
        return _left_and_right(title, time.strftime("%H:%M:%S"), width)

    def tell(self, answer: str) -> None:
        """Show what a command has answered, unless that would hide a question."""
        if self._to_cancel is None:
            self.message = answer[:1].upper() + answer[1:]

    def press(self, key: str) -> bool:
        """Act on a key. Returns False if top is to quit."""
        to_cancel, self._to_cancel, self.message = self._to_cancel, None, ""
        if to_cancel is not None:
            if key == "y":
                self._run_gpuctl("cancel", str(to_cancel))
            else:
                self.message = f"Job {to_cancel} was not cancelled."
        elif key in MOVES:
            self._move(key)
        elif key in ("q", "escape") and self._pager:
            self._pager = None
            self.lay_out()
        elif key == "escape":
            self._list.deselect()
        elif key in ("enter", "d", "l", "h", "c"):
            self._act_on_job(key)
        else:
            return key != "q"
        return True

    def _move(self, key: str) -> None:
        (self._pager or self._list).move(key)
        if not self._pager and self._left_out and self._list.position + self._console.height > self._limit:
            self._read_status()
            self.lay_out()

    def _act_on_job(self, key: str) -> None:
        row = self._list.selected
        job = self._paged_job if self._pager else row.job if row else None
        if job is None:
            self.message = "That row is not a job." if row else "Select a job first, with the arrow keys."
        elif key == "h":
            is_held = any(each["id"] == job["id"] and each["state"] == "held" for each in self._status["jobs"])
            self._run_gpuctl("release" if is_held else "hold", str(job["id"]))
        elif key == "c":
            self._to_cancel, self.message = job["id"], self._cancel_question(job)
        else:
            self._paged_job, self._shows_log = job, key == "l"
            self._pager = Pager(follows=self._shows_log)
            self.lay_out()

    def _cancel_question(self, job: JobStatus) -> str:
        what = "the whole sweep" if job["wants"] == "sweep" else "reservation" if job["holder"] else "job"
        before, after = f"Cancel {what} {job['id']} ({job['user']}, ", ")? Press y to confirm."
        all_names = [job["name"], *(each["name"] for each in self._status["jobs"])]
        return before + names.shortened(all_names, self._console.width - len(before + after))[job["name"]] + after


def _left_and_right(left: Text, right: str, width: int) -> Text:
    left.truncate(max(width - len(right) - 1, 1), overflow="ellipsis", pad=True)
    return Text.assemble(left, " ", (right, "dim"))
