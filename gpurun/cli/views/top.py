"""One frame of `gpuctl top`. It is made of plain lines, as laying out tables every two seconds costs too much."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence

from rich.text import Text

from gpurun.cli.views import status
from gpurun.cli.views.parts import STATE_STYLES, cell, percent, size, span
from gpurun.report.overview import Json
from gpurun.text import gpu_range

_LEVELS = "▁▂▃▄▅▆▇"  # A full block would run into the row above.
_PLAIN_LEVELS = "_.-:=+*#"
_KEPT = 120
Field = tuple[object, int, str]  # The value, its width (negative to align right), and its style.


class Frames:
    def __init__(self, unicode: bool) -> None:
        self._levels = _LEVELS if unicode else _PLAIN_LEVELS
        self._past: defaultdict[tuple[str, str], deque[float | None]] = defaultdict(lambda: deque(maxlen=_KEPT))

    def note(self, overview: Json) -> None:
        for gpu in overview["gpus"]:
            load, total = gpu["utilization"], gpu["memory_total"]
            self._past[gpu["label"], "load"].append(None if load is None else load / 100)
            self._past[gpu["label"], "memory"].append(gpu["memory_used"] / total if total else None)

    def draw(self, overview: Json, heading: str, trouble: str | None, width: int, height: int) -> list[Text]:
        jobs, now = overview["jobs"], overview["time"]
        clock = time.strftime("%H:%M:%S  q quits")
        about = f"Driver {overview['driver']}, CUDA {overview['cuda']}  {heading}"
        lines = [
            _line((trouble or about, width - len(clock) - 1, "bold red" if trouble else "bold"), (clock, 0, "dim"))
        ]
        gpus = self._gpus(overview["gpus"], width)
        holding = _holding(overview, now)
        waiting = _waiting([job for job in jobs if job["state"] == "waiting"], now, width)
        lines += _cut(gpus, max(height - 1 - 4 * bool(holding) - 4 * bool(waiting), height // 2))
        room = height - len(lines) - bool(holding) - bool(waiting)
        for_holding = max(room - len(waiting), room - room // 2)
        for section in (_cut(holding, for_holding), _cut(waiting, room - min(len(holding), for_holding))):
            lines += [Text(), *section] if section else []
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        return lines[:height]

    def _gpus(self, gpus: Sequence[Json], width: int) -> list[Text]:
        label = max([3, *(len(gpu["label"]) for gpu in gpus)])
        model = min(max([5, *(len(status.model(gpu)) for gpu in gpus)]), width // 6)
        graph = min(max((width - label - model - 40) // 2, 4), _KEPT)
        titles = ("GPU", label), ("Model", model), ("State", 9), ("Load", graph + 5), ("Memory", graph + 12)
        lines = [_heading(*titles, ("Temp", -4), ("Watt", -4))]
        for gpu in gpus:
            start = (
                (gpu["label"], label, "bold"),
                (status.model(gpu), model, ""),
                (gpu["state"], max(len(gpu["state"]), 9), STATE_STYLES[gpu["state"]]),
            )
            if gpu["reason"] and gpu["state"] != "unmanaged":
                lines.append(_line(*start, (status.trouble(gpu), 0, "dim")))
                continue
            heat = gpu["temperature"]
            lines.append(
                _line(
                    *start,
                    (self._graph(gpu["label"], "load", graph), graph, "green"),
                    (percent(gpu["utilization"]), -4, ""),
                    (self._graph(gpu["label"], "memory", graph), graph, "cyan"),
                    (status.memory(gpu), -11, ""),
                    (None if heat is None else f"{heat}C", -4, "red" if (heat or 0) >= 85 else ""),
                    (gpu["power"], -4, ""),
                )
            )
        return lines + status.health_notes(gpus)

    def _graph(self, label: str, kind: str, width: int) -> str:
        top = len(self._levels) - 1
        shown = list(self._past[label, kind])[-width:]
        return "".join(
            " " if part is None else self._levels[max(min(round(part * top), top), 0)] for part in shown
        ).rjust(width)


def _holding(overview: Json, now: float) -> list[Text]:
    lines = []
    row: Sequence[object]
    for job in overview["jobs"]:
        if job["state"] != "waiting":
            state = "idle" if job["idle"] and job["state"] == "running" else job["state"]
            style = "yellow" if state == "idle" else STATE_STYLES.get(state, "")
            about = ": ".join(
                filter(None, (status.title(job)[:20] if job["reason"] else status.title(job), job["reason"]))
            )
            row = (
                job["id"],
                job["user"],
                gpu_range(job["labels"]),
                state,
                status.elapsed(job, now),
                size(job["memory_used"]),
            )
            lines.append(_holder(row, style, about, bool(job["reason"]) and not job["holder"]))
    for gpu in overview["gpus"]:
        for process in gpu["unmanaged"]:
            row = None, process["user"], gpu["label"], "unmanaged", None, size(process["memory"])
            lines.append(_holder(row, "yellow", f"pid {process['pid']} {process['name'] or ''}", False))
    titles = ("Job", -5), ("User", 9), ("GPU", 5), ("State", 9), ("Time", -10), ("Memory", -6), ("Name", 0)
    return [_heading(*titles), *lines] if lines else []


def _holder(row: Sequence[object], style: str, about: str, warning: bool) -> Text:
    fields = zip(row, (-5, 9, 5, 9, -10, -6), ("", "", "", style, "", ""), strict=True)
    return _line(*fields, (about, 0, "yellow" if warning else ""))


def _waiting(jobs: Sequence[Json], now: float, width: int) -> list[Text]:
    name = max(width // 7, 8)
    lines = [
        _line(
            (job["id"], -5, ""),
            (job["user"], 9, ""),
            (job["wants"], 7, ""),
            (span(int(now - job["submitted"])), -6, ""),
            (status.title(job), name, ""),
            (status.outlook(job, now), 0, "dim"),
        )
        for job in jobs[:200]
    ] + [Text()] * max(len(jobs) - 200, 0)  # No screen is that tall, but they are counted.
    titles = ("Job", -5), ("User", 9), ("Wants", 7), ("Waited", -6), ("Name", name), ("Waits because", 0)
    return [_heading(*titles), *lines] if lines else []


def _cut(lines: list[Text], room: int) -> list[Text]:
    if len(lines) <= room:
        return lines
    return [*lines[: room - 1], Text(f"      and {len(lines) - room + 1} more", "dim")] if room > 1 else []


def _heading(*titles: tuple[str, int]) -> Text:
    return _line(*((title, width, "bold") for title, width in titles))


def _line(*fields: Field) -> Text:
    line = Text(no_wrap=True)
    for value, width, style in fields:
        text = cell(value, style)
        if width:
            text.truncate(abs(width), overflow="ellipsis")
            text.align("left" if width > 0 else "right", abs(width))
        line.append(text.plain + " " * bool(width), style)
    line.rstrip()
    return line
