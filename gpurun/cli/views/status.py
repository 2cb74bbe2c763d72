"""`gpuctl status`."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpurun.cli.views.parts import STATE_STYLES, cell, column, percent, size, span, table, wrapping
from gpurun.report.overview import Json
from gpurun.text import gpu_range


def show(console: Console, overview: Json) -> None:
    now, jobs = overview["time"], overview["jobs"]
    holding = [job for job in jobs if job["state"] != "waiting"]
    waiting = [job for job in jobs if job["state"] == "waiting"]
    console.print(cell(f"Driver {overview['driver']}, CUDA {overview['cuda']}", "dim"))
    console.print(_gpus(overview, console.width))
    for note in health_notes(overview["gpus"]):
        console.print(note)
    if holding:
        console.print("", _holding(holding, now, console.width))
    if waiting:
        console.print("", _waiting(waiting, now, console.width))


def model(gpu: Json) -> str:
    name: str = gpu["name"] or "-"
    return (
        "MIG " + name.partition(" MIG ")[2]
        if " MIG " in name
        else name.removeprefix("NVIDIA ").removeprefix("GeForce ")
    )


def memory(gpu: Json) -> str:
    return "-" if gpu["memory_total"] is None else f"{size(gpu['memory_used'])}/{size(gpu['memory_total'])}"


def trouble(gpu: Json) -> str:
    """What the state does not already say."""
    return str(gpu["reason"] or "").removeprefix("is ").removeprefix("drained").removeprefix(": ")


def holders(gpu: Json, jobs: list[Json]) -> list[Text]:
    parts = [cell(trouble(gpu), "dim")] if trouble(gpu) else []
    if gpu["state"] == "idle" and gpu["kept_for"]:
        parts.append(cell(f"kept for job {gpu['kept_for']}", "dim"))
    for job in jobs:
        if job["id"] in gpu["jobs"]:
            parts.append(cell(f"{job['user']} ({job['id']})"))
        elif job["state"] == "reserved" and gpu["uuid"] in job["uuids"] and gpu["state"] == "reserved":
            parts.append(cell(f"{job['holder']} ({job['id']})"))
        elif gpu["index"] in (job["strayed"] or ()):
            parts.append(cell(f"{job['user']} ({job['id']}, strayed)", "yellow"))
    for process in gpu["unmanaged"]:
        name = f"{process['name']}, " if process["name"] else ""
        parts.append(cell(f"{process['user'] or 'unknown'} ({name}pid {process['pid']})", "yellow"))
    return parts


def health_notes(gpus: Sequence[Json]) -> list[Text]:
    """A line for each problem that a GPU's own row does not show. MIG instances only repeat their card's."""
    problems = ((gpu, text) for gpu in gpus if gpu["instance"] is None for text in gpu["health"])
    return [cell(f"GPU {gpu['label']} {text}.", "yellow") for gpu, text in problems if text != gpu["reason"]]


def elapsed(job: Json, now: float) -> str:
    if job["started"] is None or job["started"] > now:
        return "-"
    return span(int(now - job["started"])) + (
        "" if job["ends"] is None else f"/{span(round(job['ends'] - job['started']))}"
    )


def title(job: Json) -> str:
    return f"(in {job['parent']}) {job['name']}" if job["parent"] else job["name"]


def outlook(job: Json, now: float) -> str:
    start = job["estimated_start"]
    return str(job["reason"]) + ("" if start is None else f" (about {span(max(start - now, 1))})")


def _gpus(overview: Json, width: int) -> Table:
    rows = table(
        column("GPU"),
        column("Model", most=max(width // 4, 12)),
        column("Memory", "right"),
        column("Use", "right"),
        column("State"),
        wrapping("Held by"),
    )
    for gpu in overview["gpus"]:
        state = cell(gpu["state"], STATE_STYLES[gpu["state"]])
        held = Text(", ").join(holders(gpu, overview["jobs"]))
        rows.add_row(gpu["label"], cell(model(gpu)), memory(gpu), percent(gpu["utilization"]), state, held)
    return rows


def _holding(jobs: list[Json], now: float, width: int) -> Table:
    rows = table(
        column("Job", "right"),
        column("User", most=12),
        column("GPU", most=12),
        column("State"),
        column("Time", "right"),
        column("Memory", "right"),
        wrapping("Name"),
    )
    for job in jobs:
        booked = "" if job["memory_booked"] is None else f"/{size(job['memory_booked'])}"
        name = cell(title(job))
        name.truncate(max(width - 50, 20), overflow="ellipsis")
        if job["reason"]:
            name = Text("\n").join(filter(None, (name, cell(job["reason"], "dim" if job["holder"] else "yellow"))))
        state = cell(job["state"], STATE_STYLES.get(job["state"], ""))
        gpus = cell(gpu_range(job["labels"]))
        rows.add_row(
            str(job["id"]), cell(job["user"]), gpus, state, elapsed(job, now), size(job["memory_used"]) + booked, name
        )
    return rows


def _waiting(jobs: list[Json], now: float, width: int) -> Table:
    rows = table(
        column("Job", "right"),
        column("User", most=12),
        column("Wants"),
        column("Waited", "right"),
        column("Name", most=max(width // 5, 12)),
        wrapping("Waits because"),
    )
    for job in jobs:
        waited = span(int(now - job["submitted"]))
        rows.add_row(str(job["id"]), cell(job["user"]), job["wants"], waited, cell(title(job)), cell(outlook(job, now)))
    return rows
