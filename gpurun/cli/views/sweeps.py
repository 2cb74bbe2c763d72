"""Showing a sweep as one row, in place of a row for each of its lines."""

from collections import defaultdict
from collections.abc import Sequence

from gpurun.report.documents import JobStatus, Lines
from gpurun.state import explain


def folded(jobs: Sequence[JobStatus], *, keep_running: bool) -> list[JobStatus]:
    """The jobs, with each sweep's lines merged into its own entry. A line with a note of its own is also kept.

    A sweep that waits takes the place of its first line in the queue.
    """
    sweeps = {(job["uid"], job["id"]): job for job in jobs if job["wants"] == "sweep"}
    lines: defaultdict[int, list[JobStatus]] = defaultdict(list)
    rows: dict[int, JobStatus] = {}
    for job in jobs:
        sweep = sweeps.get((job["uid"], job["sweep"] or 0))
        if sweep is None:
            rows.setdefault(job["id"], job)
            continue
        lines[sweep["id"]].append(job)
        rows.setdefault(sweep["id"], sweep)
        if job["state"] != "waiting" and (keep_running or job["reason"]):
            rows[job["id"]] = job
    return [_merged(job, lines[job["id"]]) if job["wants"] == "sweep" else job for job in rows.values()]


def progress(lines: Lines) -> str:
    return explain.sweep_progress(lines["done"], lines["failed"], lines["left"] + lines["running"])


def _merged(sweep: JobStatus, lines: Sequence[JobStatus]) -> JobStatus:
    merged = sweep.copy()
    running = [line for line in lines if line["state"] not in ("waiting", "suspended")]
    labels = {label for line in running for label in line["labels"]}
    merged["labels"] = sorted(labels, key=lambda label: (len(label), label))
    counts, notes = progress(sweep["lines"]) if sweep["lines"] else "", []
    if running:
        merged["state"] = "running" if sweep["state"] == "waiting" else sweep["state"]
        notes.append(f"{len(running)} running")
    elif lines:
        merged["estimated_start"] = lines[0]["estimated_start"]
        notes.append(lines[0]["reason"] or "")
    if not lines or sweep["state"] == "held":
        notes.insert(0, (sweep["reason"] or "").removesuffix(counts).removesuffix("; "))
    merged["reason"] = "; ".join(filter(None, (counts, *notes)))
    return merged
