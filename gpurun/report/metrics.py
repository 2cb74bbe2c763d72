"""The status, and the counters of past use, in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from gpurun.ledger.totals import WAIT_BOUNDS, Totals
from gpurun.report.documents import GpuStatus, JobStatus, Status, seconds_waited
from gpurun.text import printable

Labels = Mapping[str, object]
_GPU_STATES = ("idle", "exclusive", "shared", "unmanaged", "reserved", "drained", "unavailable")
_JOB_STATES = ("waiting", "running", "lingering", "orphaned", "reserved", "held", "suspended")


# Each user's counters have these from the start, because Prometheus does not count the step by which a series appears.
_OUTCOMES = ("succeeded", "failed", "cancelled", "time-limit", "hook", "lost")


class _Metric(NamedTuple):
    """A metric and its samples. A sample whose value is None is not printed."""

    name: str
    help: str
    samples: Sequence[tuple[Labels, float | None]]
    kind: str = "gauge"


def exposition(status: Status, usage: Mapping[str, float], totals: Mapping[str, Totals]) -> str:
    """The text that `gpuctl metrics` prints. `usage` is fair share's, in GPU-seconds. It and `totals` are by user."""
    totals = {job["user"]: Totals() for job in status["jobs"]} | dict(totals)
    versions = {"driver": status["driver"], "cuda": status["cuda"]}
    usage_samples = [({"user": user}, round(seconds, 3)) for user, seconds in usage.items()]
    metrics = chain(
        [_Metric("status_timestamp_seconds", "When these metrics were made.", [({}, status["time"])])],
        [_Metric("driver_info", "The driver's versions.", [(versions, 1)])],
        _gpu_state_gauges(status["gpus"]),
        _gpu_use_gauges(status["gpus"]),
        [_double_booking_gauge(status)],
        _job_gauges(status["jobs"], status["time"]),
        [_Metric("user_usage_seconds", "Decayed GPU time of ended jobs, as fair share counts it.", usage_samples)],
        _counters(totals),
    )
    lines = []
    for metric in metrics:
        lines += _header(metric.name, metric.help, metric.kind)
        lines += [_sample(metric.name, labels, value) for labels, value in metric.samples if value is not None]
    return "\n".join([*lines, *_wait_histogram(list(totals.values()))]) + "\n"


def _header(name: str, help_text: str, kind: str) -> list[str]:
    return [f"# HELP gpurun_{name} {help_text}", f"# TYPE gpurun_{name} {kind}"]


def _sample(name: str, labels: Labels, value: float) -> str:
    return f"gpurun_{name}{_format_labels(labels)} {float(value)!r}"


def _counters(totals: Mapping[str, Totals]) -> Iterator[_Metric]:
    held = [({"user": user}, round(own.held, 3)) for user, own in totals.items()]
    yield _Metric("gpu_held_seconds_total", "GPU-seconds that jobs have held.", held, "counter")
    busy = [({"user": user}, round(own.busy, 3)) for user, own in totals.items()]
    yield _Metric("gpu_busy_seconds_total", "GPU-seconds in which jobs were seen to work.", busy, "counter")
    ended = [
        ({"user": user, "outcome": outcome}, count)
        for user, own in totals.items()
        for outcome, count in (dict.fromkeys(_OUTCOMES, 0) | dict(own.outcomes)).items()
    ]
    yield _Metric("jobs_ended_total", "Runs of jobs that have ended, by outcome.", ended, "counter")


def _wait_histogram(totals: Sequence[Totals]) -> list[str]:
    name, bounds = "job_wait_seconds", (*map(str, WAIT_BOUNDS), "+Inf")
    valid = [own for own in totals if len(own.waits) == len(bounds)]
    counts = [sum(own.waits[position] for own in valid) for position in range(len(bounds))]
    return [
        *_header(name, "How long the jobs that have ended had waited for their GPUs.", "histogram"),
        *(_sample(f"{name}_bucket", {"le": bound}, count) for bound, count in zip(bounds, counts, strict=True)),
        _sample(f"{name}_sum", {}, round(sum(own.waited for own in valid), 3)),
        _sample(f"{name}_count", {}, counts[-1]),
    ]


def _gpu_state_gauges(gpus: list[GpuStatus]) -> Iterator[_Metric]:
    yield _Metric("gpu_info", "Each GPU's model.", [(_gpu_labels(gpu, model=gpu["name"]), 1) for gpu in gpus])
    states = [(_gpu_labels(gpu, state=state), gpu["state"] == state) for gpu in gpus for state in _GPU_STATES]
    yield _Metric("gpu_state", "1 for the state that the GPU is in.", states)
    counts = [(_gpu_labels(gpu), len(gpu["health"])) for gpu in gpus]
    yield _Metric("gpu_health_problems", "How many things are wrong with the GPU.", counts)
    problems = [(_gpu_labels(gpu, problem=problem), 1) for gpu in gpus for problem in gpu["health"]]
    yield _Metric("gpu_health_info", "1 for each thing that is wrong with the GPU.", problems)


def _gpu_use_gauges(gpus: list[GpuStatus]) -> Iterator[_Metric]:
    yield _Metric("gpu_memory_total_bytes", "Memory total.", [(_gpu_labels(gpu), gpu["memory_total"]) for gpu in gpus])
    yield _Metric("gpu_memory_used_bytes", "Memory used.", [(_gpu_labels(gpu), gpu["memory_used"]) for gpu in gpus])
    booked = [(_gpu_labels(gpu), gpu["memory_booked"]) for gpu in gpus]
    yield _Metric("gpu_memory_booked_bytes", "Memory booked.", booked)
    loads = [(_gpu_labels(gpu), gpu["utilization"] / 100) for gpu in gpus if gpu["utilization"] is not None]
    yield _Metric("gpu_utilization_ratio", "The part of the time that a kernel was running.", loads)
    unmanaged = [(_gpu_labels(gpu), len(gpu["unmanaged"])) for gpu in gpus]
    yield _Metric("gpu_unmanaged_processes", "Compute processes outside any lease.", unmanaged)


def _double_booking_gauge(status: Status) -> _Metric:
    uuids = {found["uuid"] for found in status["double_bookings"]}
    samples = [(_gpu_labels(gpu), gpu["uuid"] in uuids) for gpu in status["gpus"]]
    return _Metric("gpu_double_booked", "1 if the jobs that hold the GPU do not fit on it together.", samples)


def _job_gauges(jobs: list[JobStatus], now: float) -> Iterator[_Metric]:
    by_state = Counter(job["state"] for job in jobs)
    yield _Metric("jobs", "Jobs in each state.", [({"state": state}, by_state[state]) for state in _JOB_STATES])
    by_user = Counter((job["user"], job["state"]) for job in jobs)
    counts = [({"user": user, "state": state}, count) for (user, state), count in by_user.items()]
    yield _Metric("user_jobs", "Each user's jobs.", counts)
    longest_wait = max((seconds_waited(job, now) for job in jobs if job["state"] == "waiting"), default=0)
    yield _Metric("longest_wait_seconds", "How long the oldest waiter has waited.", [({}, round(longest_wait, 3))])
    idle_count = sum(1 for job in jobs if job["idle"])
    yield _Metric("idle_leases", "Leases that have done no GPU work for idle_warn.", [({}, idle_count)])
    gpu_counts = [(_job_labels(job), len(job["uuids"])) for job in jobs if job["uuids"] and job["state"] != "suspended"]
    yield _Metric("job_gpus", "GPUs that each job or reservation holds.", gpu_counts)


def _gpu_labels(gpu: GpuStatus, **extra: object) -> Labels:
    return {"gpu": gpu["label"], "uuid": gpu["uuid"], **extra}


def _job_labels(job: JobStatus) -> Labels:
    # Prometheus sets a label named `job` itself, so the job's id is under `id`.
    return {"id": job["id"], "user": job["user"], "name": job["name"]}


def _format_labels(labels: Labels) -> str:
    if not labels:
        return ""
    pairs = ",".join(f'{name}="{_escape(value)}"' for name, value in labels.items())
    return f"{{{pairs}}}"


def _escape(value: object) -> str:
    if value is None:
        return ""
    return printable(str(value)).replace("\\", "\\\\").replace('"', '\\"')
