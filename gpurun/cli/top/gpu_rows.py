"""The list of GPUs, with graphs of their recent load and memory use."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import partial

from gpurun.cli.top.rows import Cell, Row, Section, fitted_widths, plain, room_after
from gpurun.cli.views import status as texts
from gpurun.cli.views.parts import STATE_STYLES, percent
from gpurun.report.documents import GpuStatus, JobStatus, Status

_UNICODE_LEVELS = "▁▂▃▄▅▆▇"  # A full block would run into the row above.
_ASCII_LEVELS = "_.-:=+*#"
_MAX_SAMPLES = 120
_HOT_CELSIUS = 85
_LAST_COLUMNS = (("", -4), ("", -11), ("Temp", -4), ("Watt", -4))  # Load and memory as numbers come first.


def common_model(gpus: Sequence[GpuStatus]) -> str | None:
    """The model of all the GPUs, if they have the same. It then needs no column."""
    models = set(map(texts.model, gpus))
    return models.pop() if len(models) == 1 else None


class GpuRows:
    """Remembers each GPU's samples from one update to the next."""

    def __init__(self, unicode: bool) -> None:
        self._levels = _UNICODE_LEVELS if unicode else _ASCII_LEVELS
        # By GPU label and graph, the character for each sample.
        self._graphs: defaultdict[tuple[str, str], deque[str]] = defaultdict(partial(deque, maxlen=_MAX_SAMPLES))

    def add_samples(self, status: Status) -> None:
        for gpu in status["gpus"]:
            self._graphs[gpu["label"], "load"].append(self._bar(gpu["utilization"], 100))
            self._graphs[gpu["label"], "memory"].append(self._bar(gpu["memory_used"], gpu["memory_total"]))

    def _bar(self, part: int | None, whole: int | None) -> str:
        if part is None or not whole:
            return " "
        highest = len(self._levels) - 1
        return self._levels[max(min(round(part / whole * highest), highest), 0)]

    def section(self, status: Status, width: int) -> Section:
        gpus, jobs = status["gpus"], {job["id"]: job for job in status["jobs"]}
        has_models = common_model(gpus) is None
        columns = [("GPU", 6), *([("Model", width // 6)] if has_models else []), ("State", 11), ("User", width // 6)]
        first = [_first_cells(gpu, jobs, has_models) for gpu in gpus]
        last = [_last_cells(gpu) for gpu in gpus]
        first_widths, (_, memory, *others) = fitted_widths(columns, first), fitted_widths(_LAST_COLUMNS, last)
        graph = min(max((room_after([*first_widths, -4, memory, *others], width) - 1) // 2, 6), _MAX_SAMPLES)
        rows = [self._row(*row, graph) for row in zip(gpus, first, last, strict=True)]
        rows += [Row(note.plain, [(note.plain, "yellow")]) for note in texts.health_notes(gpus)]
        titles = [*(title for title, _ in columns), "Load", "", "Memory", "", "Temp", "Watt"]
        return Section(titles, [*first_widths, graph, -4, graph, memory, *others], rows)

    def _row(self, gpu: GpuStatus, first: list[Cell], last: list[Cell], graph_width: int) -> Row:
        label = gpu["label"]
        if gpu["reason"] and gpu["state"] != "unmanaged":
            return Row(("gpu", label), [*first, plain(texts.short_reason(gpu), "dim")])
        load, memory = (
            "".join(self._graphs[label, kind])[-graph_width:].rjust(graph_width) for kind in ("load", "memory")
        )
        return Row(("gpu", label), [*first, (load, "green"), last[0], (memory, "cyan"), *last[1:]])


def _first_cells(gpu: GpuStatus, jobs: Mapping[int, JobStatus], has_model: bool) -> list[Cell]:
    model = [plain(texts.model(gpu))] if has_model else []
    return [
        plain(gpu["label"], "bold"),
        *model,
        plain(gpu["state"], STATE_STYLES[gpu["state"]]),
        plain(_users(gpu, jobs)),
    ]


def _users(gpu: GpuStatus, jobs: Mapping[int, JobStatus]) -> str:
    names = [jobs[job_id]["user"] for job_id in gpu["jobs"] if job_id in jobs]
    names += [process["user"] or "unknown" for process in gpu["unmanaged"]]
    if gpu["state"] == "reserved":
        names += [job["holder"] for job in jobs.values() if job["holder"] and gpu["uuid"] in job["uuids"]][:1]
    return ",".join(dict.fromkeys(names))


def _last_cells(gpu: GpuStatus) -> list[Cell]:
    celsius = gpu["temperature"]
    temperature = plain(None) if celsius is None else plain(f"{celsius}C", "red" if celsius >= _HOT_CELSIUS else "")
    watts = "-" if gpu["power"] is None else gpu["power"]
    return [plain(percent(gpu["utilization"])), plain(texts.memory(gpu)), temperature, plain(f"{watts:>4}")]
