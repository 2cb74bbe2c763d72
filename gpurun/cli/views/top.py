"""The screen of `gpuctl top`. It is made of plain lines, because laying out tables for every update is too slow."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from gpurun.cli.views import status as texts
from gpurun.cli.views.parts import STATE_STYLES, cell, percent, size
from gpurun.report.documents import GpuStatus, JobStatus, Status, UnmanagedProcess
from gpurun.text import gpu_range

_UNICODE_LEVELS = "▁▂▃▄▅▆▇"  # A full block would run into the row above.
_ASCII_LEVELS = "_.-:=+*#"
_MAX_SAMPLES = 120
_MAX_QUEUE_LINES = 200  # No screen is taller.
_MIN_SECTION_HEIGHT = 4  # The lines that the GPUs leave for each list of jobs.
_HOT_CELSIUS = 85


class _Field(NamedTuple):
    """One value in a line."""

    value: object
    width: int = 0  # A negative width aligns the value to the right, and 0 leaves it as long as it is.
    style: str = ""


class _GpuWidths(NamedTuple):
    """The widths of those columns of the GPU list that depend on the GPUs and the screen."""

    label: int
    model: int
    graph: int


class TopView:
    """Draws the screen, and remembers each GPU's recent load and memory use for the graphs."""

    def __init__(self, unicode: bool) -> None:
        self._levels = _UNICODE_LEVELS if unicode else _ASCII_LEVELS
        # By GPU label and graph. Each sample is between 0 and 1, or None if it is unknown.
        self._samples: defaultdict[tuple[str, str], deque[float | None]] = defaultdict(
            lambda: deque(maxlen=_MAX_SAMPLES)
        )

    def add_samples(self, status: Status) -> None:
        for gpu in status["gpus"]:
            self._samples[gpu["label"], "load"].append(_fraction(gpu["utilization"], 100))
            self._samples[gpu["label"], "memory"].append(_fraction(gpu["memory_used"], gpu["memory_total"]))

    def draw(self, status: Status, host_load: str, error: str | None, width: int, height: int) -> list[Text]:
        """The lines of a screen of this size."""
        started = _started_section(status)
        queue = _queue_section(status, width)
        section_count = sum(1 for section in (started, queue) if section)

        lines = [_title_line(status, host_load, error, width)]
        if labels := dict.fromkeys(found["label"] for found in status["double_bookings"]):
            lines.append(Text(f"GPU {','.join(labels)} is double-booked. For details: gpuctl status", "red"))
        room_for_gpus = max(height - len(lines) - _MIN_SECTION_HEIGHT * section_count, height // 2)
        lines += _cut(self._gpu_section(status["gpus"], width), room_for_gpus)

        # The two lists of jobs share the rest. Each gets half, and whatever the other does not need.
        room = height - len(lines) - section_count
        room_for_started = max(room - len(queue), room - room // 2)
        room_for_queue = room - min(len(started), room_for_started)
        for section in (_cut(started, room_for_started), _cut(queue, room_for_queue)):
            if section:
                lines += [Text(), *section]
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        return lines[:height]

    def _gpu_section(self, gpus: Sequence[GpuStatus], width: int) -> list[Text]:
        widths = _gpu_widths(gpus, width)
        heading = _heading(
            ("GPU", widths.label),
            ("Model", widths.model),
            ("State", 9),
            ("Load", widths.graph + 5),
            ("Memory", widths.graph + 12),
            ("Temp", -4),
            ("Watt", -4),
        )
        return [heading, *(self._gpu_line(gpu, widths) for gpu in gpus), *texts.health_notes(gpus)]

    def _gpu_line(self, gpu: GpuStatus, widths: _GpuWidths) -> Text:
        first_fields = (
            _Field(gpu["label"], widths.label, "bold"),
            _Field(texts.model(gpu), widths.model),
            _Field(gpu["state"], max(len(gpu["state"]), 9), STATE_STYLES[gpu["state"]]),
        )
        if gpu["reason"] and gpu["state"] != "unmanaged":
            return _line(*first_fields, _Field(texts.short_reason(gpu), style="dim"))
        return _line(
            *first_fields,
            _Field(self._graph(gpu["label"], "load", widths.graph), widths.graph, "green"),
            _Field(percent(gpu["utilization"]), -4),
            _Field(self._graph(gpu["label"], "memory", widths.graph), widths.graph, "cyan"),
            _Field(texts.memory(gpu), -11),
            _temperature_field(gpu["temperature"]),
            _Field(gpu["power"], -4),
        )

    def _graph(self, label: str, kind: str, width: int) -> str:
        samples = list(self._samples[label, kind])[-width:]
        return "".join(self._bar(sample) for sample in samples).rjust(width)

    def _bar(self, sample: float | None) -> str:
        if sample is None:
            return " "
        highest = len(self._levels) - 1
        level = round(sample * highest)
        return self._levels[max(min(level, highest), 0)]


def _fraction(part: int | None, whole: int | None) -> float | None:
    if part is None or not whole:
        return None
    return part / whole


def _title_line(status: Status, host_load: str, error: str | None, width: int) -> Text:
    clock = time.strftime("%H:%M:%S  q quits")
    room = width - len(clock) - 1
    if error:
        return _line(_Field(error, room, "bold red"), _Field(clock, style="dim"))
    return _line(_Field(f"{texts.versions(status)}  {host_load}", room, "bold"), _Field(clock, style="dim"))


def _gpu_widths(gpus: Sequence[GpuStatus], width: int) -> _GpuWidths:
    longest_label = max((len(gpu["label"]) for gpu in gpus), default=0)
    longest_model = max((len(texts.model(gpu)) for gpu in gpus), default=0)
    label = max(longest_label, len("GPU"))
    model = min(max(longest_model, len("Model")), width // 6)
    room_for_graphs = width - label - model - 40
    return _GpuWidths(label, model, graph=min(max(room_for_graphs // 2, 4), _MAX_SAMPLES))


def _temperature_field(celsius: int | None) -> _Field:
    if celsius is None:
        return _Field(None, -4)
    return _Field(f"{celsius}C", -4, "red" if celsius >= _HOT_CELSIUS else "")


def _started_section(status: Status) -> list[Text]:
    """The list of reservations, jobs that have started, and unmanaged processes. It is empty if there are none."""
    lines = [_started_line(job, status["time"]) for job in status["jobs"] if job["state"] not in texts.QUEUED]
    for gpu in status["gpus"]:
        lines += [_unmanaged_line(process, gpu) for process in gpu["unmanaged"]]
    if not lines:
        return []
    heading = _heading(("Job", -5), ("User", 9), ("GPU", 5), ("State", 9), ("Time", -10), ("Memory", -6), ("Name", 0))
    return [heading, *lines]


def _started_line(job: JobStatus, now: float) -> Text:
    state = "idle" if job["idle"] and job["state"] == "running" else job["state"]
    return _line(
        _Field(job["id"], -5),
        _Field(job["user"], 9),
        _Field(gpu_range(job["labels"]), 5),
        _Field(state, 9, "yellow" if state == "idle" else STATE_STYLES.get(state, "")),
        _Field(texts.elapsed(job, now), -10),
        _Field(size(job["memory_used"]), -6),
        _name_and_notes(job),
    )


def _name_and_notes(job: JobStatus) -> _Field:
    name = texts.title(job)
    if not job["reason"]:
        return _Field(name)
    text = f"{name[:20]}: {job['reason']}" if name else job["reason"]
    return _Field(text, style="yellow" if texts.has_warning(job) else "")


def _unmanaged_line(process: UnmanagedProcess, gpu: GpuStatus) -> Text:
    return _line(
        _Field(None, -5),
        _Field(process["user"], 9),
        _Field(gpu["label"], 5),
        _Field("unmanaged", 9, "yellow"),
        _Field(None, -10),
        _Field(size(process["memory"]), -6),
        _Field(f"pid {process['pid']} {process['name'] or ''}"),
    )


def _queue_section(status: Status, width: int) -> list[Text]:
    """The list of waiting jobs. It is empty if there are none."""
    jobs = [job for job in status["jobs"] if job["state"] in texts.QUEUED]
    if not jobs:
        return []
    name_width = max(width // 7, 8)
    heading = _heading(
        ("Job", -5), ("User", 9), ("Wants", 7), ("Waited", -6), ("Name", name_width), ("Waits because", 0)
    )
    lines = [_queue_line(job, status["time"], name_width) for job in jobs[:_MAX_QUEUE_LINES]]
    # The other jobs are never shown. They get blank lines, so that `_cut` counts them in its "and N more".
    lines += [Text()] * (len(jobs) - len(lines))
    return [heading, *lines]


def _queue_line(job: JobStatus, now: float, name_width: int) -> Text:
    return _line(
        _Field(job["id"], -5),
        _Field(job["user"], 9),
        _Field(job["wants"], 7),
        _Field(texts.waited(job, now), -6),
        _Field(texts.title(job), name_width),
        _Field(texts.wait_reason(job, now), style="dim"),
    )


def _cut(lines: list[Text], room: int) -> list[Text]:
    """At most `room` lines. If some are left out, the last line says how many."""
    if len(lines) <= room:
        return lines
    if room <= 1:
        return []
    shown = lines[: room - 1]
    return [*shown, Text(f"      and {len(lines) - len(shown)} more", "dim")]


def _heading(*columns: tuple[str, int]) -> Text:
    """A line of column titles, from each column's title and width."""
    return _line(*(_Field(title, width, "bold") for title, width in columns))


def _line(*fields: _Field) -> Text:
    line = Text(no_wrap=True)
    for value, width, style in fields:
        text = cell(value, style)
        if width:
            text.truncate(abs(width), overflow="ellipsis")
            text.align("left" if width > 0 else "right", abs(width))
            text.append(" ")
        line.append(text.plain, style)
    line.rstrip()
    return line
